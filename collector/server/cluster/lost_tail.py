"""Gets over NATS servers that lose the end of a stream, as they can in a power cut before they have synced it.

The stream then gives the same sequence numbers to other messages, which a fold that is past them would never read.
Such a message is known by its time of arrival, which is later than that of all that the fold has seen.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, suppress

import structlog
from google.protobuf.message import DecodeError

from collector.proto.v1.journal_pb2 import Record
from collector.server.clock import now_ns
from collector.store.errors import StorageError
from collector.store.jetstream.connection import all_of
from collector.store.jetstream.journal import NatsJournal
from collector.store.journal import Entry

log = structlog.get_logger()

_SHORTEST_OUTAGE_SECONDS = 0.5
_CHECK_SECONDS = 2
_FILLERS_AT_ONCE = 256


class CheckedJournal:
    """A partition's journal as its fold sees it: positions always ascend, and no message is passed over.

    `position` is where the fold starts, and `latest_ns` gives the latest time of arrival that it has seen.
    """

    def __init__(self, journal: NatsJournal, position: int, latest_ns: Callable[[], int]) -> None:
        self._journal = journal
        self._position = position
        self._latest_ns = latest_ns
        self._filling = asyncio.Lock()
        self._checked_reconnects: int | None = None  # how often the client had reconnected at the last check

    async def append(self, records: Sequence[bytes]) -> int:
        return await self._journal.append(records)

    async def read(self, after: int) -> AsyncIterator[Entry]:
        """Records under numbers that were used again come first in the next entry."""
        last_read = float("-inf")
        async with aclosing(self._journal.read(after)) as entries:
            async for entry in entries:
                after_a_pause = time.monotonic() - last_read > _SHORTEST_OUTAGE_SECONDS
                unseen = await self._check() if after_a_pause or self._is_unchecked else []
                last_read = time.monotonic()
                self._position = entry.position
                yield Entry(entry.position, [*unseen, *entry.records])

    async def end(self) -> int:
        """Where the stream may have lost its end, fills it up to a message beyond the fold, which then checks it."""
        async with self._filling:
            position = self._position
            end = await self._journal.end()
            if end < position:
                log.error("NATS has lost the end of a stream", stream=self._journal.stream, messages=position - end)
            elif end > position or not self._is_unchecked:
                return end
            elif not await holds_unseen(self._journal, position, self._latest_ns()):
                self._checked_reconnects = self._journal.reconnects
                return end

            filler = Record(arrival_ns=now_ns()).SerializeToString()
            while end <= position:
                count = min(position + 1 - end, _FILLERS_AT_ONCE)
                end = max(await all_of([self._journal.publish([filler]) for _ in range(count)]))
            return end

    async def cut(self, through: int) -> None:
        if not self._is_unchecked:  # or it could remove messages that the fold has not seen
            await self._journal.cut(through)

    async def size_bytes(self) -> int:
        return await self._journal.size_bytes()

    async def keep_checking(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            with suppress(StorageError):
                await self.end()

    @property
    def _is_unchecked(self) -> bool:
        return self._checked_reconnects != self._journal.reconnects

    async def _check(self) -> list[bytes]:
        """The records up to the fold's position that it has not seen. Outlasts any absence of NATS."""
        while True:
            reconnects = self._journal.reconnects
            try:
                unseen = await self._unseen_entries()
                break
            except StorageError:
                await asyncio.sleep(_SHORTEST_OUTAGE_SECONDS)
        self._checked_reconnects = reconnects
        if unseen:
            log.error("NATS has used sequence numbers again", stream=self._journal.stream, messages=len(unseen))
        return [record for entry in unseen for record in entry.records]

    async def _unseen_entries(self) -> list[Entry]:
        newest_first = []
        for position in range(self._position, 0, -1):
            entry = await self._journal.entry_at(position)
            if entry is None or not _is_unseen(entry, self._latest_ns()):
                break
            newest_first.append(entry)
        return newest_first[::-1]


async def holds_unseen(journal: NatsJournal, position: int, latest_ns: int) -> bool:
    """Whether the message at a position is not the one that was folded there. Raises StorageError."""
    entry = await journal.entry_at(position) if position else None
    return entry is not None and _is_unseen(entry, latest_ns)


def _is_unseen(entry: Entry, latest_ns: int) -> bool:
    """`latest_ns` is 0 where it is unknown."""
    with suppress(IndexError, DecodeError):
        return 0 < latest_ns < Record.FromString(entry.records[-1]).arrival_ns
    return False
