"""The journal: the durable, ordered log of all that was accepted."""

import asyncio
import os
import sqlite3
import struct
import zlib
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from collector.store.errors import DamagedError, StorageError
from collector.store.files import sync_folder

# SQLite takes a damaged write-ahead log for a short one. So a file beside it, the mark, holds the last position
# committed, with its complement as a check.
_MARK = struct.Struct("<QQ")
_ALL_BITS = 2**64 - 1
_GROUP_BYTES = 8 * 2**20
_SMALL_GROUP_BYTES = 64 * 2**10
_LINGER_SECONDS = 0.003


class Entry(NamedTuple):
    position: int
    records: Sequence[bytes]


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


class SqliteJournal:
    """One row for each group commit: whatever arrives while the disk is busy shares the next sync."""

    def __init__(self, folder: Path, thread: ThreadPoolExecutor, start: int) -> None:
        self._path = folder / "journal.db"
        self._thread = thread
        self._end = _verify(folder, start)
        self._db = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        self._db.executescript(
            """
            PRAGMA page_size = 16384;
            PRAGMA journal_mode = WAL;
            PRAGMA synchronous = FULL;
            PRAGMA secure_delete = OFF;
            PRAGMA wal_autocheckpoint = 2048;
            CREATE TABLE IF NOT EXISTS entries (position INTEGER PRIMARY KEY, checksum INTEGER, records BLOB);
            """
        )
        self._mark = os.open(folder / "mark", os.O_WRONLY | os.O_CREAT, 0o644)
        sync_folder(folder)
        self._waiting: deque[tuple[Sequence[bytes], asyncio.Future[int]]] = deque()
        self._has_waiting = asyncio.Event()
        self._has_grown = asyncio.Event()
        self._newest = Entry(0, ())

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
            entry = self._newest  # a reader that keeps up never touches the disk
            if entry.position != after + 1:
                entry = await asyncio.wrap_future(self._thread.submit(self._select, after + 1))
            yield entry
            after = entry.position

    async def end(self) -> int:
        return self._end

    async def cut(self, through: int) -> None:
        await asyncio.wrap_future(self._thread.submit(self._write, "DELETE FROM entries WHERE position <= ?", through))

    async def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self._path.parent.iterdir())

    async def commit_groups(self) -> None:
        """Commits what callers append, until it is cancelled."""
        loop = asyncio.get_running_loop()
        many_small_calls = False
        while await self._has_waiting.wait():
            if many_small_calls:  # a commit costs more than a small call does, so let more callers join it
                await asyncio.sleep(_LINGER_SECONDS)
            group = self._next_group()
            position = self._end + 1
            try:
                data = msgspec.msgpack.encode(group.records)
                await loop.run_in_executor(self._thread, self._insert, position, data)
            except Exception as error:  # of any kind, or every later caller would wait for ever
                answer_callers(group.callers, error)
                continue
            several_callers = len(group.callers) + len(self._waiting) > 1
            many_small_calls = several_callers and group.size_bytes < _SMALL_GROUP_BYTES
            self._end = position
            self._newest = Entry(position, group.records)
            self._has_grown.set()
            answer_callers(group.callers, position)

    def close(self) -> None:
        self._db.close()
        os.close(self._mark)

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

    def _insert(self, position: int, data: bytes) -> None:
        # A commit that reported failure may have reached the disk all the same, so its row is replaced.
        self._write("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", position, _checksum(position, data), data)
        with suppress(OSError):
            os.pwrite(self._mark, _MARK.pack(position, position ^ _ALL_BITS), 0)

    def _write(self, statement: str, *values: object) -> None:
        try:
            self._db.execute(statement, values)
        except sqlite3.Error as error:
            raise StorageError(f"cannot write {self._path}: {error}") from None

    def _select(self, position: int) -> Entry:
        row = self._db.execute("SELECT checksum, records FROM entries WHERE position = ?", (position,)).fetchone()
        checksum, data = row or (None, b"")
        if checksum != _checksum(position, data):
            raise _damaged(self._path.parent, f"entry {position} is missing or fails its checksum")
        return Entry(position, msgspec.msgpack.decode(data))


@asynccontextmanager
async def open_journal(folder: Path, after: int) -> AsyncIterator[SqliteJournal]:
    """Raises DamagedError, having changed nothing, unless all that follows `after` is whole."""
    with ThreadPoolExecutor(1, "journal") as thread:
        try:
            journal = SqliteJournal(folder, thread, after)
        except sqlite3.Error as error:
            raise StorageError(f"cannot open the journal in {folder}: {error}") from None
        committing = asyncio.create_task(journal.commit_groups())
        try:
            yield journal
        finally:
            committing.cancel()
            await asyncio.wait([committing])
            await asyncio.wrap_future(thread.submit(journal.close))


def _verify(folder: Path, after: int) -> int:
    """Checks the entries that follow a position, and returns the last position. Raises DamagedError."""
    if not folder.is_dir():
        raise DamagedError(
            f"{folder} is missing; restore a backup, or create it empty to give up what came after the last checkpoint"
        )
    end = after
    try:
        for position, checksum, data in _stored_entries(folder / "journal.db", after):
            if position != end + 1:
                raise _damaged(folder, f"entries {end + 1} to {position - 1} are missing")
            if not isinstance(data, bytes) or checksum != _checksum(position, data):
                raise _damaged(folder, f"entry {position} fails its checksum")
            end = position
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        raise _damaged(folder, str(error)) from None
    marked = _marked_position(folder / "mark")
    if marked > end:
        raise _damaged(folder, f"entries {end + 1} to {marked} are missing")
    return end


def _marked_position(path: Path) -> int:
    """0 if the mark is missing, or is damaged itself."""
    mark = path.read_bytes() if path.exists() else b""
    if len(mark) != _MARK.size:
        return 0
    position, complement = _MARK.unpack(mark)
    return int(position) if position ^ complement == _ALL_BITS else 0


def _stored_entries(path: Path, after: int) -> Iterator[tuple[int, int, object]]:
    if path.exists():
        # Read-only, since a writer would fold a damaged write-ahead log into the database and remove the evidence.
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as db:
            if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'entries'").fetchone():
                yield from db.execute("SELECT * FROM entries WHERE position > ? ORDER BY position", (after,))


def _checksum(position: int, data: bytes) -> int:
    return zlib.crc32(data, position % 2**32)


def _damaged(folder: Path, cause: str) -> DamagedError:
    return DamagedError(
        f"{folder / 'journal.db'} is damaged: {cause}; restore a backup, or move the files in {folder} elsewhere "
        "to give up what came after the last checkpoint"
    )
