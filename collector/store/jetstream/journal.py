"""One partition of the journal as a JetStream stream. A position is the stream's sequence number."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import msgspec
from nats.aio.client import Client
from nats.js.api import DiscardPolicy, RawStreamMsg, StreamState
from nats.js.errors import NotFoundError

from collector.store.errors import DamagedError, StorageError
from collector.store.jetstream.connection import (
    MAX_MESSAGE_BYTES,
    TIMEOUT_SECONDS,
    as_storage_error,
    cancel_until_done,
    ensure_stream,
)
from collector.store.journal import Entry, answer_callers

_FRAMING_BYTES = 8  # for each record, at most
_READ_AHEAD = 8
_SIZE_SECONDS = 0.3  # a scrape waits no longer for the stream's size
_POLL_SECONDS = 0.5  # for other processes' messages; a call of `end` finds them at once


class _Waiting(NamedTuple):
    records: deque[bytes]
    durable: asyncio.Future[int]


class NatsJournal:
    """Any number of processes may append. One message is on its way at a time, which keeps the order of this
    process's records, and whatever arrives meanwhile shares the next.

    Messages are read by number, from any replica. A JetStream consumer would be state to lose in every failover.
    """

    def __init__(self, client: Client, partition: int) -> None:
        self.stream = f"opcollector-journal-{partition}"
        self._subject = f"opcollector.journal.{partition}"
        self._client = client
        self._js = client.jetstream(timeout=TIMEOUT_SECONDS)
        self._waiting: deque[_Waiting] = deque()
        self._has_waiting = asyncio.Event()
        self._has_grown = asyncio.Event()
        self._known_end = 0
        self._size_bytes = 0
        # This process's newest messages by position, so that its reader need not fetch them. None without a reader.
        self._unread: dict[int, Entry] | None = None

    async def create(self) -> None:
        await ensure_stream(
            self._client,
            self.stream,
            lambda replicas: self._js.add_stream(
                name=self.stream,
                subjects=[self._subject],
                num_replicas=replicas,
                discard=DiscardPolicy.NEW,  # a full stream refuses, and forgets nothing
                allow_direct=True,
            ),
        )

    @property
    def reconnects(self) -> int:
        return int(self._client.stats["reconnects"])

    async def append(self, records: Sequence[bytes]) -> int:
        return await self.submit(records)

    def submit(self, records: Sequence[bytes]) -> asyncio.Future[int]:
        """As `append`, but the records have their place in the order when it returns."""
        durable: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(deque(records), durable))
        self._has_waiting.set()
        return durable

    async def read(self, after: int) -> AsyncGenerator[Entry, None]:
        """Outlasts any absence of NATS. Raises DamagedError if what comes next is gone. For one reader at a time."""
        guess = 1  # how many messages other processes may have added
        try:
            self._unread = {}
            while True:
                self._has_grown.clear()
                known_to_follow = self._known_end - after
                wanted = min(max(known_to_follow, guess), _READ_AHEAD)
                entries = await self._entries(after, wanted) if wanted else []
                for entry in entries:
                    yield entry
                    after = entry.position
                    self._unread.pop(after, None)
                # While the guess is met, others are writing, so ask for more. Otherwise wait before asking again.
                guess = min(2 * guess, _READ_AHEAD) if len(entries) >= guess else 0
                if not entries and not await self._grows_within(_POLL_SECONDS):
                    guess = 1
        finally:
            self._unread = None

    async def end(self) -> int:
        known_end = self._known_end
        state = await self._state()
        if state.last_seq < known_end:  # the stream has lost its end, and will use those numbers again
            self._known_end = state.last_seq
            self._unread = None if self._unread is None else {}
        self._grown_to(state.last_seq)
        return state.last_seq

    async def cut(self, through: int) -> None:
        if through:
            with as_storage_error(f"cut {self.stream}"):
                await self._js.purge_stream(self.stream, seq=through + 1)

    async def size_bytes(self) -> int:
        """The last size known, while NATS does not answer."""
        with suppress(StorageError, asyncio.TimeoutError):
            state = await asyncio.wait_for(self._state(), _SIZE_SECONDS)
            self._size_bytes = state.bytes
        return self._size_bytes

    async def entry_at(self, position: int) -> Entry | None:
        """As the stream's leader has it. None if it has no such message."""
        with as_storage_error(f"read {self.stream}"), suppress(NotFoundError):
            return _entry_of(await self._js.get_msg(self.stream, position))
        return None

    async def publish(self, records: Sequence[bytes]) -> int:
        """Writes one message at once, whatever else is on its way. Returns its position."""
        with as_storage_error(f"write to {self.stream}"):
            ack = await self._js.publish(self._subject, msgspec.msgpack.encode([memoryview(one) for one in records]))
        self._keep_for_reader(Entry(ack.seq, records))
        self._grown_to(ack.seq)
        return ack.seq

    async def publish_groups(self) -> None:
        """Publishes what callers submit, until it is cancelled."""
        while await self._has_waiting.wait():
            records, callers = self._next_group()
            try:
                position = await self.publish(records)
            except Exception as error:  # of any kind, or every later caller would wait for ever
                callers += [waiting.durable for waiting in self._waiting]  # or each would wait out its own timeout
                self._waiting.clear()
                answer_callers(callers, error)
            else:
                answer_callers(callers, position)
            if not self._waiting:
                self._has_waiting.clear()

    def _next_group(self) -> tuple[list[bytes], list[asyncio.Future[int]]]:
        """The records of one message, and the callers whose last record is among them."""
        records: list[bytes] = []
        callers: list[asyncio.Future[int]] = []
        room = MAX_MESSAGE_BYTES
        while self._waiting:
            first = self._waiting[0]
            while first.records:
                room -= len(first.records[0]) + _FRAMING_BYTES
                if records and room < 0:
                    return records, callers
                records.append(first.records.popleft())
            callers.append(first.durable)
            self._waiting.popleft()
        return records, callers

    def _keep_for_reader(self, entry: Entry) -> None:
        if self._unread is None:
            return
        self._unread[entry.position] = entry
        if len(self._unread) > _READ_AHEAD:
            del self._unread[min(self._unread)]

    def _grown_to(self, position: int) -> None:
        if position > self._known_end:
            self._known_end = position
            self._has_grown.set()

    async def _grows_within(self, seconds: float) -> bool:
        known_end = self._known_end
        timer = asyncio.get_running_loop().call_later(seconds, self._has_grown.set)
        try:
            await self._has_grown.wait()
        finally:
            timer.cancel()
        return self._known_end > known_end

    async def _entries(self, after: int, most: int) -> list[Entry]:
        """Those that follow a position without a gap, as far as they can be had now."""
        first = after + 1
        unread = self._unread or {}
        if first in unread:
            return [unread[first]]

        # Only those before this process's next own message need fetching.
        stop = min([first + most, *(position for position in unread if position > first)])
        positions = range(first, stop)
        fetched = await asyncio.gather(*(self._first_from(position) for position in positions))
        entries: list[Entry] = []
        for position, entry in zip(positions, fetched, strict=True):
            if entry is None:
                break
            if entry.position != position:
                if position == first:
                    await self._check_kept(first)
                break
            entries.append(entry)
        return entries

    async def _first_from(self, position: int) -> Entry | None:
        """The first message at or after a position. None if there is none yet, or NATS does not answer."""
        try:
            with as_storage_error(f"read {self.stream}"):
                message = await self._js.get_msg(self.stream, position, self._subject, direct=True, next=True)
        except StorageError:
            return None
        return _entry_of(message)

    async def _check_kept(self, position: int) -> None:
        """One replica lacks a message; the leader knows whether all do."""
        try:
            if await self.entry_at(position) is not None:
                return
        except StorageError:
            return
        raise DamagedError(
            f"the NATS stream {self.stream} lacks message {position}, which no checkpoint holds; restore NATS from a "
            "backup, and set no limit on the stream that discards old messages"
        )

    async def _state(self) -> StreamState:
        with as_storage_error(f"find the end of {self.stream}"):
            info = await self._js.stream_info(self.stream)
        if info.cluster and info.cluster.replicas and not info.cluster.leader:  # then any replica answers
            raise StorageError(f"the NATS stream {self.stream} has no leader")
        return info.state


def _entry_of(message: RawStreamMsg) -> Entry:
    try:
        records = msgspec.msgpack.decode(message.data or b"", type=list[bytes])
    except msgspec.DecodeError:
        records = []  # published by something else, so never acknowledged to a worker
    return Entry(message.seq or 0, records)


@asynccontextmanager
async def open_nats_journal(client: Client, partition: int) -> AsyncIterator[NatsJournal]:
    journal = NatsJournal(client, partition)
    publishing = asyncio.create_task(journal.publish_groups())
    try:
        yield journal
    finally:
        await cancel_until_done(publishing)
