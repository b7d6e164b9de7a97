"""Which partitions a record goes to."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from collector.fold.run_state import RunState
from collector.proto.v1.batch_pb2 import Batch
from collector.proto.v1.journal_pb2 import Record
from collector.server.cluster.partition import partition_of
from collector.server.cluster.shard import Shard
from collector.store.errors import StorageError
from collector.store.jetstream.connection import all_of

_OF_A_WORKER = ("batch", "one_op", "step_done")
_MOST_REMEMBERED = 250_000  # definitions of one run; forgetting them only has them shared again


@dataclass(slots=True)
class _Shared:
    """What every partition was told of a run. It holds while the run is that same `state`: until it is deleted."""

    state: RunState
    definitions: set[int] = field(default_factory=set)


class Writer:
    """A worker's data goes to its partition. What concerns a whole run goes to all: its being there, too."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._journals = shard, shard.dependencies.journals
        self._shared: dict[str, _Shared] = {}
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def append(self, records: Sequence[Record]) -> None:
        """The records are all of one worker, or all concern a whole run. Raises StorageError."""
        kind = records[0].WhichOneof("body") or ""
        if kind not in _OF_A_WORKER:
            await self._broadcast(records)
            return
        first = getattr(records[0], kind)
        journal = self._journals[partition_of(first.run, first.worker, len(self._journals))]
        data = [record.SerializeToString() for record in records]
        if first.run in self._turns or not self._known(first.run) or any(record.batch.ops for record in records):
            # Later batches queue up behind this one, or they would overtake their definitions.
            async with self._turns.setdefault(first.run, asyncio.Lock()):
                await self._share(first.run, records)
                durable = journal.submit(data)
        else:
            durable = journal.submit(data)
        await durable

    async def announce_strays(self) -> None:
        """Data that races a deletion brings its run back in one partition only, where the run's home cannot see it."""
        folds = [follower.fold for follower in self._shard.followers.values()]
        for name in {name for fold in folds for name, run in fold.runs.items() if run.workers and not run.announced}:
            await self._broadcast([Record(arrival_ns=time.time_ns(), definitions=Batch(run=name))])

    def _known(self, run: str) -> _Shared | None:
        shared = self._shared.get(run)
        return shared if shared and shared.state is self._shard.known_runs.get(run) else None

    async def _share(self, run: str, records: Sequence[Record]) -> None:
        """All workers of a run send the same definitions, and only the first one's are passed on."""
        known = self._known(run)
        messages: list[Record] = []
        told: set[int] = set()
        for record in records:
            new = {hash(op.SerializeToString()): op for op in record.batch.ops}
            new = {key: op for key, op in new.items() if not (known and key in known.definitions)}
            if new or not (known or messages):
                messages.append(Record(arrival_ns=record.arrival_ns, definitions=Batch(run=run, ops=new.values())))
                told.update(new)
        if not messages:
            return
        await self._broadcast(messages)
        if state := self._shard.known_runs.get(run):
            if not self._known(run) or len(self._shared[run].definitions) > _MOST_REMEMBERED:
                self._shared = {name: own for name, own in self._shared.items() if self._known(name)}
                self._shared[run] = _Shared(state)
            self._shared[run].definitions |= told

    async def _broadcast(self, records: Sequence[Record]) -> None:
        """The reference partition comes last: until all have a change, this collector sees it as yet to be made."""
        if self._shard.unready_reason:
            raise StorageError(self._shard.unready_reason)
        data, last = [record.SerializeToString() for record in records], self._shard.reference

        async def write() -> None:
            await all_of([journal.append(data) for number, journal in enumerate(self._journals) if number != last])
            await self._journals[last].append(data)

        await asyncio.shield(write())  # a caller that hangs up must not leave the partitions at odds
        await self._shard.catch_up([last])
