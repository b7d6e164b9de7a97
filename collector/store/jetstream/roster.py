"""Who folds each partition, and where its checkpoints are: one value, changed only by compare-and-set.

A checkpoint counts once it is named here, and only the partition's holder can name one. That is the fence.
"""

import asyncio
import copy
import secrets
from collections.abc import Callable
from contextlib import suppress

import msgspec
from nats.aio.client import Client
from nats.js.errors import KeyWrongLastSequenceError, NotFoundError

from collector.store.directory import FORMAT_VERSION
from collector.store.errors import DamagedError, StorageError
from collector.store.jetstream.connection import TIMEOUT_SECONDS, as_storage_error, ensure_stream

_BUCKET = "opcollector"
_KEY = "roster"
_STREAM = f"KV_{_BUCKET}"
_SUBJECT = f"$KV.{_BUCKET}.{_KEY}"


class FencedError(StorageError):
    """A newer collector has claimed the partition."""


class Holder(msgspec.Struct, frozen=True):
    """One life of a collector. It has no address until it serves."""

    id: str = ""
    shard: str = ""
    address: str = ""


class Assignment(msgspec.Struct):
    """One partition. `checkpoints` are positions and object names, oldest first."""

    holder: Holder = Holder()
    checkpoints: list[tuple[int, str]] = []


class Table(msgspec.Struct, rename={"assignments": "seats"}):  # the key under which it is stored
    """`token` admits collectors to each other. Whoever can read it can read the journal too."""

    assignments: list[Assignment]
    format: int
    cluster: str
    token: str

    @classmethod
    def new(cls, partitions: int) -> "Table":
        return cls(
            [Assignment() for _ in range(partitions)], FORMAT_VERSION, secrets.token_hex(8), secrets.token_hex(32)
        )


class Roster:
    """`table` is the newest that this process has seen. It has no assignments until there is a cluster."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._js = client.jetstream(timeout=TIMEOUT_SECONDS)
        self.table = Table.new(0)
        self._revision = 0
        self._changing = asyncio.Lock()

    async def create(self, partitions: int) -> None:
        """Unless another collector is first."""
        await ensure_stream(
            self._client, _STREAM, lambda replicas: self._js.create_key_value(bucket=_BUCKET, replicas=replicas)
        )
        await self._set(Table.new(partitions), 0)
        await self.refresh()
        if not self.table.assignments:
            raise StorageError("cannot create the roster in NATS")

    async def refresh(self) -> None:
        known_revision = self._revision
        stored = None
        with as_storage_error("read the roster"), suppress(NotFoundError):
            stored = await self._js.get_last_msg(_STREAM, _SUBJECT)
        if stored is None:
            if self._revision:
                raise StorageError("the cluster's roster is gone from NATS; restore it, or restart to begin empty")
            return
        try:
            table = msgspec.json.decode(stored.data or b"", type=Table)
        except msgspec.DecodeError as error:
            raise DamagedError(f"{_SUBJECT} in NATS is not a roster ({error}); restore NATS from a backup") from None
        if table.format > FORMAT_VERSION:
            raise DamagedError(f"the cluster has format {table.format}, newer than this version's; upgrade opcollector")
        if self._revision and table.cluster != self.table.cluster:
            raise DamagedError("NATS now holds another cluster than the one that this collector joined; restart it")
        if (stored.seq or 0) < known_revision:
            self._go_back_to(table, stored.seq or 0)
        self._note(table, stored.seq or 0)

    async def change(self, edit: Callable[[Table], None]) -> None:
        """After a StorageError the edit may have been made or not."""
        async with self._changing:
            while True:
                await self.refresh()
                table = copy.deepcopy(self.table)
                revision = self._revision
                edit(table)
                if await self._set(table, revision):
                    return
                await asyncio.sleep(0.01)

    async def _set(self, table: Table, revision: int) -> bool:
        with as_storage_error("change the roster"), suppress(KeyWrongLastSequenceError):
            bucket = await self._js.key_value(_BUCKET)
            self._note(table, await bucket.update(_KEY, msgspec.json.encode(table), revision))
            return True
        return False

    def _go_back_to(self, table: Table, revision: int) -> None:
        """NATS has lost the latest changes. Checkpoints are soon entered again, but a claim is made only at a start."""
        if [one.holder for one in table.assignments] != [one.holder for one in self.table.assignments]:
            raise DamagedError("NATS has lost the latest claims in the cluster's roster; restart this collector")
        self.table = table
        self._revision = revision

    def _note(self, table: Table, revision: int) -> None:
        if revision > self._revision:  # answers can overtake each other
            self.table = table
            self._revision = revision
