"""One partition while this collector holds it: its fold, its archive on this disk, and its checkpoints in NATS."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from hashlib import blake2b
from pathlib import Path

import structlog

from collector.fold.fold import Changes
from collector.proto.v1.journal_pb2 import FoldLimits, Record
from collector.server.background.tasks import Tasks
from collector.server.ingest.follower import Follower
from collector.server.settings import Settings
from collector.store.archive import Archive
from collector.store.checkpoints import Checkpoint
from collector.store.errors import DamagedError, StorageError
from collector.store.jetstream import handover
from collector.store.jetstream.checkpoints import CheckpointObjects
from collector.store.jetstream.connection import patiently
from collector.store.jetstream.journal import NatsJournal
from collector.store.jetstream.objects import Objects
from collector.store.jetstream.roster import FencedError, Roster
from collector.store.packing import Packed

log = structlog.get_logger()

_LEAST_STEP_ROWS = 64


def partition_of(run: str, worker: str, partitions: int) -> int:
    """A stored format. With no worker, this is the run's home, whose holder looks after the run."""
    return int.from_bytes(blake2b(f"{run}/{worker}".encode(), digest_size=8).digest(), "little") % partitions


@dataclass(frozen=True, slots=True)
class Dependencies:
    """What all partitions of one collector share. `holder` is the id of its claims."""

    holder: str
    roster: Roster
    objects: Objects
    journals: list[NatsJournal]
    folder: Path
    thread: ThreadPoolExecutor
    forget: Callable[[str], None]
    settings: Settings
    tasks: Tasks

    def holds(self, partition: int) -> bool:
        return self.roster.table.assignments[partition].holder.id == self.holder

    def archive_path(self, partition: int) -> Path:
        """Positions mean nothing in another cluster, so the name has the cluster's id."""
        return self.folder / f"{self.roster.table.cluster}-{partition}.db"


@asynccontextmanager
async def open_partition(number: int, dependencies: Dependencies) -> AsyncIterator[Follower]:
    """Recovers a claimed partition. At the end it leaves a checkpoint, and its archive for the next holder."""
    journal, stored = (
        dependencies.journals[number],
        CheckpointObjects(dependencies.objects, dependencies.roster, number, dependencies.holder),
    )
    start, end = await patiently(stored.load), await patiently(journal.end)
    if start.position > end:
        raise DamagedError(f"the NATS stream {journal.stream} ends before its checkpoint; restore NATS from a backup")
    archive = await _recover_archive(number, dependencies, start, end)
    try:
        checkpoints = _Checkpoints(stored, archive, dependencies.thread)
        follower = Follower(journal, checkpoints, start, archive, dependencies.thread, dependencies.forget)
        async with dependencies.tasks.running(_follow(follower, number, dependencies)) as following:
            async with dependencies.tasks.running(_keep_checkpoints(follower, number, dependencies.settings)):
                await _reach(follower, end, following, dependencies.tasks)
                await _apply_limits(follower, dependencies.settings)
                yield follower
            if following.done() and following.exception():
                return  # a fold that failed may have left its state half changed
        with _logged("could not leave a checkpoint", number):
            await asyncio.wrap_future(follower.archive_changes())
            if dependencies.holds(number):
                await follower.checkpoint()
    finally:
        await asyncio.wrap_future(dependencies.thread.submit(archive.close))
    with _logged("could not hand over the history", number):
        if archive.position:
            await handover.deposit(dependencies.objects, number, dependencies.archive_path(number), archive.position)
        if not dependencies.holds(number):
            handover.remove_archive(dependencies.archive_path(number))


class _Checkpoints:
    """Notes each checkpoint's position in the archive first, so an archive that lags one is known to have a gap."""

    def __init__(self, stored: CheckpointObjects, archive: Archive, thread: ThreadPoolExecutor) -> None:
        self._stored, self._archive, self._thread = stored, archive, thread

    async def save(self, position: int, packed: Packed[Checkpoint]) -> int:
        await asyncio.wrap_future(self._thread.submit(self._reach, position))
        return await self._stored.save(position, packed)

    def _reach(self, position: int) -> None:
        if self._archive.position < position:
            self._archive.write(Changes(), position, {})


async def _recover_archive(number: int, dependencies: Dependencies, start: Checkpoint, end: int) -> Archive:
    """This disk's or the last holder's, if the journal can continue it; or else a new one."""
    path, budgets, partitions = (
        dependencies.archive_path(number),
        dependencies.settings.budgets,
        len(dependencies.journals),
    )
    budgets = replace(
        budgets,
        step_rows=max(budgets.step_rows // partitions, _LEAST_STEP_ROWS),
        retained_bytes=budgets.retained_bytes // partitions,
    )
    own = Archive(path, budgets)
    own.close()
    with suppress(DamagedError):
        await patiently(
            lambda: handover.collect(dependencies.objects, number, path, max(own.position, start.position - 1))
        )
    archive = Archive(path, budgets)
    if start.position <= archive.position <= end:
        return archive
    # One with a gap could hold a run that was deleted within the gap.
    archive.close()
    handover.remove_archive(path)
    if start.state.runs:
        log.warning("history and retained events begin after the last checkpoint", partition=number)
    archive = Archive(path, budgets)
    archive.write(Changes(), start.position, {})
    return archive


async def _follow(follower: Follower, number: int, dependencies: Dependencies) -> None:
    try:
        await follower.follow()
    except DamagedError:
        await patiently(dependencies.roster.refresh)
        if dependencies.holds(number):  # or else a newer holder has cut the journal, as it may
            raise


async def _reach(follower: Follower, position: int, following: "asyncio.Task[None]", tasks: Tasks) -> None:
    passed = asyncio.create_task(follower.passed(position))
    try:
        await tasks.unless_failed(asyncio.wait([passed, following], return_when=asyncio.FIRST_COMPLETED))
    finally:
        passed.cancel()


async def _apply_limits(follower: Follower, settings: Settings) -> None:
    bounds = follower.fold.settled().bounds
    if (bounds.max_ops, bounds.series.limit) != (settings.max_ops_per_run, settings.max_series):
        limits = FoldLimits(max_ops_per_run=settings.max_ops_per_run, max_series=settings.max_series)
        record = Record(arrival_ns=time.time_ns(), limits=limits).SerializeToString()
        await patiently(lambda: follower.journal.append([record]))


async def _keep_checkpoints(follower: Follower, number: int, settings: Settings) -> None:
    failing = False
    while True:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(follower.checkpoint_due.wait(), settings.checkpoint_interval)
        # A failing disk ends the collector: its peers would go on taking data, and its changes pile up in memory.
        await asyncio.wrap_future(follower.archive_changes())
        try:
            await follower.checkpoint()
            failing = False
        except FencedError:
            return
        except StorageError as error:
            if not failing:
                log.error("could not write a checkpoint", partition=number, cause=str(error))
            failing = True
            await asyncio.sleep(1)


@contextmanager
def _logged(event: str, number: int) -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        log.warning(event, partition=number, cause=str(error))
