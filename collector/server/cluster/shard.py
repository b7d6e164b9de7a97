"""The partitions that this collector holds: claiming them, and letting go of those that a newer one claims."""

import asyncio
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import structlog
from nats.aio.client import Client

from collector.fold.run_state import RunState
from collector.server.cluster.partition import Dependencies, open_partition
from collector.server.ingest.follower import Follower
from collector.store.errors import DamagedError, StorageError
from collector.store.jetstream.connection import all_of

log = structlog.get_logger()

_ROSTER_POLL_SECONDS = 1
_CATCH_UP_SECONDS = 20


class Shard:
    """Every partition knows every run, so runs and settings are read from the lowest one held, the `reference`."""

    def __init__(self, dependencies: Dependencies, client: Client) -> None:
        self.dependencies = dependencies
        self._client = client
        self.followers: dict[int, Follower] = {}
        self.known_runs: Mapping[str, RunState] = {}
        self.reference = 0
        self._last_nats_error = ""
        self._open: dict[int, AsyncExitStack] = {}
        self._closing: dict[int, asyncio.Task[None]] = {}

    @property
    def unready_reason(self) -> str:
        if not self.followers:
            return "newer collectors have claimed all its partitions; stop it, or restart it to claim them back"
        if not self._client.is_connected:
            return "no NATS server can be reached"
        return self._last_nats_error

    @asynccontextmanager
    async def holding(self, partitions: Collection[int]) -> AsyncIterator[None]:
        """Recovers the claimed partitions, folds them during the block, and releases them after it."""

        async def recover(number: int) -> None:
            stack = AsyncExitStack()
            self._open[number] = stack
            self.followers[number] = await stack.enter_async_context(open_partition(number, self.dependencies))

        try:
            await all_of([recover(number) for number in partitions])
            self._choose_reference()
            async with self.dependencies.tasks.running(self._watch_roster()):
                yield
        finally:
            await self.release([*self._open, *self._closing])

    async def release(self, partitions: Collection[int]) -> None:
        """Returns once their archives are with NATS."""
        self._start_closing(partitions)
        closing = [self._closing[number] for number in partitions if number in self._closing]
        await all_of([asyncio.shield(task) for task in closing])

    async def refresh_roster(self) -> None:
        """Reads the roster, which also shows whether NATS works, and closes partitions that others have claimed."""
        try:
            await self.dependencies.roster.refresh()
            nats_error = ""
        except DamagedError:
            raise
        except StorageError as error:
            nats_error = str(error)
        if nats_error and not self._last_nats_error:
            log.error("refusing new data", cause=nats_error)
        elif self._last_nats_error and not nats_error:
            log.info("taking data again")
        self._last_nats_error = nats_error

        if lost := [number for number in self.followers if not self.dependencies.holds(number)]:
            log.warning("a newer collector has claimed partitions", partitions=lost)
            self._start_closing(lost)

    async def catch_up(self, partitions: Collection[int]) -> list[int]:
        """Waits for the folds to pass all that was acknowledged. Returns those of which that cannot be said."""
        behind = set(partitions)

        async def reach_end(number: int, follower: Follower) -> None:
            with suppress(StorageError, asyncio.TimeoutError):
                end = await follower.journal.end()
                await asyncio.wait_for(follower.passed(end), _CATCH_UP_SECONDS)
                behind.remove(number)

        held = behind & self.followers.keys()
        await all_of([reach_end(number, self.followers[number]) for number in held])
        return sorted(behind)

    def _start_closing(self, partitions: Collection[int]) -> None:
        for number in self._open.keys() & partitions:
            self.followers.pop(number, None)
            stack = self._open.pop(number)
            self._closing[number] = asyncio.create_task(stack.aclose())
        self._choose_reference()

    def _choose_reference(self) -> None:
        if self.followers:  # once the last partition is gone, its old settings serve workers better than none
            self.reference = min(self.followers)
            self.known_runs = self.followers[self.reference].fold.runs

    async def _watch_roster(self) -> None:
        names = set(self.known_runs)
        while not self._client.is_closed:
            await self.refresh_roster()
            deleted_runs = names - self.known_runs.keys()
            if deleted_runs:  # a deleted run's files need not wait for the next checkpoint
                for follower in self.followers.values():
                    follower.archive_changes()
            names = set(self.known_runs)
            await asyncio.sleep(_ROSTER_POLL_SECONDS)
        raise StorageError(f"NATS has closed the connection for good: {self._client.last_error}")
