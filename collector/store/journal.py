"""The journal: the durable, ordered log of all that was accepted."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from collector.store import format_1
from collector.store.errors import DamagedError, StorageError
from collector.store.segments import Entry, SegmentWriter, damaged, stored_entries, verified_end

__all__ = ["Entry", "FileJournal", "Journal", "answer_callers", "open_journal"]

_MOST_UNREAD = 8  # entries that stay in memory for the reader
_GROUP_BYTES = 8 * 2**20
_SMALL_GROUP_BYTES = 64 * 2**10
_LINGER_SECONDS_PER_CALLER = 0.0015
_MOST_LINGER_SECONDS = 0.012


class _Group(NamedTuple):
    """What one commit writes, and the callers who wait for it."""

    records: list[bytes]
    callers: list[asyncio.Future[int]]
    size_bytes: int


class Journal(Protocol):
    """Positions ascend, from above 0."""

    async def append(self, records: Sequence[bytes]) -> int:
        """Returns the position of the last record once all are durable.

        After a StorageError or a cancellation the records may be in the journal or not.
        """

    def read(self, after: int) -> AsyncIterator[Entry]:
        """Yields all that follows a position, in order, and then waits for more."""

    async def end(self) -> int:
        """The position of the last durable record."""

    async def cut(self, through: int) -> None:
        """Gives up the records up to a position."""

    async def size_bytes(self) -> int: ...


def answer_callers(callers: Sequence[asyncio.Future[int]], outcome: int | Exception) -> None:
    """Tells those who still wait for a group commit its position, or why it failed."""
    for durable in callers:
        if durable.cancelled():
            continue
        if isinstance(outcome, Exception):
            durable.set_exception(StorageError(str(outcome) or repr(outcome)))
        else:
            durable.set_result(outcome)


class FileJournal:
    """One entry for each group commit: whatever arrives while the disk is busy shares the next sync.

    A reader that keeps up gets the very objects that were appended, and never touches the disk.
    """

    def __init__(self, folder: Path, thread: ThreadPoolExecutor, end: int) -> None:
        self._folder = folder
        self._thread = thread
        self._end = end
        self._cut_through = 0
        self._writer = SegmentWriter(folder, end)
        self._waiting: deque[tuple[Sequence[bytes], asyncio.Future[int]]] = deque()
        self._has_waiting = asyncio.Event()
        self._has_grown = asyncio.Event()
        self._unread: dict[int, Entry] = {}

    async def append(self, records: Sequence[bytes]) -> int:
        durable: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._waiting.append((records, durable))
        self._has_waiting.set()
        return await durable

    async def read(self, after: int) -> AsyncIterator[Entry]:
        while True:
            while after >= self._end:
                self._has_grown.clear()
                await self._has_grown.wait()
            if after + 1 in self._unread:
                after += 1
                yield self._unread.pop(after)
                continue

            stored = stored_entries(self._folder, after)
            last = self._end  # a later entry may be half written
            while after < last and after + 1 not in self._unread:
                entry = await asyncio.to_thread(next, stored, None)
                if entry is None or after < self._cut_through:
                    raise damaged(self._folder, f"entry {after + 1} is missing or fails its checksum")
                after = entry.position
                yield entry

    async def end(self) -> int:
        return self._end

    async def cut(self, through: int) -> None:
        self._cut_through = max(self._cut_through, through)
        self._unread = {position: entry for position, entry in self._unread.items() if position > through}
        await asyncio.wrap_future(self._thread.submit(self._writer.cut, through))

    async def size_bytes(self) -> int:
        size_bytes = 0
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):  # cut meanwhile
                size_bytes += path.stat().st_size
        return size_bytes

    async def commit_groups(self) -> None:
        """Commits what callers append, until it is cancelled."""
        loop = asyncio.get_running_loop()
        linger_seconds = 0.0
        while await self._has_waiting.wait():
            if linger_seconds:
                await asyncio.sleep(linger_seconds)
            group = self._next_group()
            position = self._end + 1
            try:
                await loop.run_in_executor(self._thread, self._writer.write, Entry(position, group.records))
            except Exception as error:  # of any kind, or every later caller would wait for ever
                answer_callers(group.callers, error)
                continue
            linger_seconds = self._linger_after(group)
            self._end = position
            self._unread[position] = Entry(position, group.records)
            self._unread.pop(position - _MOST_UNREAD, None)
            self._has_grown.set()
            answer_callers(group.callers, position)
            del group  # or its records would stay in memory for as long as nothing else arrives

    def close(self) -> None:
        self._writer.close()

    def _linger_after(self, group: _Group) -> float:
        """A commit costs more than a small call does. So the more such calls there are, the longer others may join."""
        callers = len(group.callers) + len(self._waiting)
        if callers < 2 or group.size_bytes >= _SMALL_GROUP_BYTES:
            return 0.0
        return min(callers * _LINGER_SECONDS_PER_CALLER, _MOST_LINGER_SECONDS)

    def _next_group(self) -> _Group:
        records: list[bytes] = []
        callers = []
        size_bytes = 0
        while self._waiting and size_bytes < _GROUP_BYTES:
            own_records, durable = self._waiting.popleft()
            records += own_records
            callers.append(durable)
            size_bytes += sum(map(len, own_records))
        if not self._waiting:
            self._has_waiting.clear()
        return _Group(records, callers, size_bytes)


@asynccontextmanager
async def open_journal(folder: Path, after: int) -> AsyncIterator[FileJournal]:
    """Raises DamagedError, having changed nothing, unless all that follows `after` is whole."""
    if not folder.is_dir():
        raise DamagedError(
            f"{folder} is missing; restore a backup, or create it empty to give up what came after the last checkpoint"
        )
    format_1.upgrade_journal(folder, after)
    with ThreadPoolExecutor(1, "journal") as thread:
        journal = FileJournal(folder, thread, verified_end(folder, after))
        committing = asyncio.create_task(journal.commit_groups())
        try:
            yield journal
        finally:
            committing.cancel()
            await asyncio.wait([committing])
            await asyncio.wrap_future(thread.submit(journal.close))
