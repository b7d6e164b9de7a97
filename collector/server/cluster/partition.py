"""One partition while this collector holds it: its fold, its archive on this disk, and its checkpoints in NATS."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, replace
from hashlib import blake2b
from pathlib import Path

import structlog

from collector.fold.fold import Changes
from collector.proto.v1.journal_pb2 import FoldLimits, Record
from collector.server import clock
from collector.server.background.tasks import Tasks
from collector.server.cluster.lost_tail import CheckedJournal, holds_unseen
from collector.server.ingest.follower import Follower
from collector.server.settings import Settings
from collector.store.archive import Archive
from collector.store.budgets import Budgets
from collector.store.checkpoints import Checkpoint
from collector.store.errors import DamagedError, StorageError
from collector.store.jetstream import handover
from collector.store.jetstream.checkpoints import CheckpointObjects
from collector.store.jetstream.connection import with_retries
from collector.store.jetstream.journal import NatsJournal
from collector.store.jetstream.objects import Objects
from collector.store.jetstream.roster import FencedError, Roster

log = structlog.get_logger()

_LEAST_STEP_ROWS = 64


def partition_of(run: str, worker: str, partitions: int) -> int:
    """Where a worker's data goes. Stored data depends on this, so it must never change.

    With an empty `worker` it is the run's home: the holder of that partition does the run's background work.
    """
    digest = blake2b(f"{run}/{worker}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") % partitions


@dataclass(frozen=True, slots=True)
class Dependencies:
    """What all partitions of one collector share. `holder` is the id of its claims."""

    holder: str
    roster: Roster
    objects: Objects
    journals: list[NatsJournal]
    folder: Path
    thread: ThreadPoolExecutor
    remove_snapshots: Callable[[str], None]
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
    stored = CheckpointObjects(dependencies.objects, dependencies.roster, number, dependencies.holder)
    start = await with_retries(stored.load)
    journal = CheckedJournal(dependencies.journals[number], start.position, lambda: start.state.latest_ns)
    end = await with_retries(journal.end)
    archive = await _recover_archive(number, dependencies, start, end)
    tasks = dependencies.tasks
    try:
        follower = Follower(journal, stored, start, archive, dependencies.thread, dependencies.remove_snapshots)
        async with tasks.running(_follow(follower, number, dependencies)) as following:
            checkpointing = _keep_checkpoints(follower, number, dependencies.settings)
            async with tasks.running(checkpointing), tasks.running(journal.keep_checking()):
                await _wait_for_replay(follower, end, following, tasks)
                await _apply_limits(follower, dependencies.settings)
                yield follower
            if following.done() and following.exception():
                return  # a fold that failed may have left its state half changed
        with _failure_logged("could not leave a checkpoint", number):
            await asyncio.wrap_future(follower.archive_changes())
            if dependencies.holds(number):
                await follower.checkpoint()
    finally:
        await asyncio.wrap_future(dependencies.thread.submit(archive.close))
    with _failure_logged("could not hand over the history", number):
        await _hand_over(number, dependencies, archive.position)


async def _hand_over(number: int, dependencies: Dependencies, position: int) -> None:
    """Uploads the closed archive, and removes it from this disk if another collector holds the partition now."""
    path = dependencies.archive_path(number)
    if position:
        await handover.upload(dependencies.objects, number, path, position)
    if not dependencies.holds(number):
        handover.remove_archive(path)


def _budgets_of_one_partition(dependencies: Dependencies) -> Budgets:
    whole = dependencies.settings.budgets
    partitions = len(dependencies.journals)
    return replace(
        whole,
        step_rows=max(whole.step_rows // partitions, _LEAST_STEP_ROWS),
        retained_bytes=whole.retained_bytes // partitions,
    )


async def _recover_archive(number: int, dependencies: Dependencies, start: Checkpoint, end: int) -> Archive:
    """The archive on this disk or the last holder's, if the journal can continue it; or else a new one."""
    path = dependencies.archive_path(number)
    budgets = _budgets_of_one_partition(dependencies)
    local = Archive(path, budgets)
    local.close()
    # An uploaded archive is of use if it is newer than the local one, and reaches the checkpoint.
    newer_than = max(local.position, start.position - 1)
    with suppress(DamagedError):
        await with_retries(lambda: handover.download(dependencies.objects, number, path, newer_than))

    archive = Archive(path, budgets)
    journal = dependencies.journals[number]
    is_within_the_journal = start.position <= archive.position <= end
    # After the checkpoint, the archive may have taken in messages that NATS has since lost.
    is_ahead = archive.position > start.position
    has_lost = is_ahead and await with_retries(lambda: holds_unseen(journal, archive.position, archive.latest_ns))
    if is_within_the_journal and not has_lost:
        return archive

    # An archive with a gap could hold a run that was deleted within the gap.
    archive.close()
    handover.remove_archive(path)
    if start.state.runs:
        log.warning("history and retained events begin after the last checkpoint", partition=number)
    archive = Archive(path, budgets)
    archive.write(Changes(latest_ns=start.state.latest_ns), start.position, {})
    return archive


async def _follow(follower: Follower, number: int, dependencies: Dependencies) -> None:
    try:
        await follower.follow()
    except DamagedError:
        await with_retries(dependencies.roster.refresh)
        if dependencies.holds(number):  # or else a newer holder has cut the journal, as it may
            raise


async def _wait_for_replay(follower: Follower, position: int, following: "asyncio.Task[None]", tasks: Tasks) -> None:
    """Returns once the fold has passed a position, or has stopped following the journal."""
    passed = asyncio.create_task(follower.passed(position))
    try:
        await tasks.unless_failed(asyncio.wait([passed, following], return_when=asyncio.FIRST_COMPLETED))
    finally:
        passed.cancel()


async def _apply_limits(follower: Follower, settings: Settings) -> None:
    """Changed limits go through the journal, so that a replay gives the same state."""
    bounds = follower.fold.settled().bounds
    if bounds.max_ops == settings.max_ops_per_run and bounds.series.limit == settings.max_series:
        return
    limits = FoldLimits(max_ops_per_run=settings.max_ops_per_run, max_series=settings.max_series)
    record = Record(arrival_ns=clock.now_ns(), limits=limits).SerializeToString()
    await with_retries(lambda: follower.journal.append([record]))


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
def _failure_logged(event: str, number: int) -> Iterator[None]:
    try:
        yield
    except StorageError as error:
        log.warning(event, partition=number, cause=str(error))
