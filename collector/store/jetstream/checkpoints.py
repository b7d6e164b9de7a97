"""One partition's checkpoints in the object store."""

import asyncio
import io
import secrets
import zlib
from contextlib import suppress

import structlog

from collector.store.checkpoints import Checkpoint, checkpoint_parts, parse_checkpoint
from collector.store.errors import DamagedError, StorageError
from collector.store.jetstream.objects import Objects
from collector.store.jetstream.roster import FencedError, Roster, Table
from collector.store.packing import Packed

log = structlog.get_logger()


class CheckpointObjects:
    """Keeps the last two, and the journal behind the older, so that a damaged newest one costs nothing.

    `holder` is the id under which this collector has claimed the partition.
    """

    def __init__(self, objects: Objects, roster: Roster, partition: int, holder: str) -> None:
        self._objects, self._roster, self._partition, self._holder = objects, roster, partition, holder
        self._prefix = f"checkpoint.{partition}."
        self._whole: list[tuple[int, str]] = []  # the newest that is known to be whole

    async def load(self) -> Checkpoint:
        """The newest whole one, or else the empty state, from which the journal may still reach."""
        for position, name in self._roster.table.assignments[self._partition].checkpoints[::-1]:
            try:
                await self._objects.get(name, stored := io.BytesIO())
                checkpoint = await asyncio.to_thread(lambda: parse_checkpoint(zlib.decompress(stored.getbuffer())))
            except (DamagedError, zlib.error) as error:
                log.warning("passed over a damaged checkpoint", name=name, cause=str(error))
            else:
                self._whole = [(position, name)]
                return checkpoint
        return Checkpoint()

    async def save(self, position: int, packed: Packed[Checkpoint]) -> int:
        """Returns the position up to which the journal is of no further use. Raises FencedError."""
        name = f"{self._prefix}{position}.{secrets.token_hex(8)}"
        kept = [*self._whole, (position, name)]

        def enter(table: Table) -> None:
            assignment = table.assignments[self._partition]
            if assignment.holder.id != self._holder:
                raise FencedError(f"shard {assignment.holder.shard} has claimed partition {self._partition}")
            assignment.checkpoints = kept

        # Listed before the change that proves the claim, so none of these is a newer holder's.
        earlier = await self._objects.names(self._prefix)
        await self._objects.put(name, await asyncio.to_thread(_compressed, packed))
        await self._roster.change(enter)
        useless, self._whole = kept[0][0] if self._whole else 0, kept[-1:]
        with suppress(StorageError):  # the next one tries again
            for old in set(earlier) - {name for _, name in kept}:
                await self._objects.remove(old)
        return useless


def _compressed(packed: Packed[Checkpoint]) -> io.BytesIO:
    return io.BytesIO(zlib.compress(b"".join(checkpoint_parts(packed)), 1))
