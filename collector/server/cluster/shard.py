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

_LOOK_SECONDS = 1
_CATCH_UP_SECONDS = 20


class Shard:
    """Every partition knows every run, so runs and settings are read from the lowest one held, the `reference`."""

    def __init__(self, dependencies: Dependencies, client: Client) -> None:
        self.dependencies, self._client = dependencies, client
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
        return self._last_nats_error if self._client.is_connected else "no NATS server can be reached"

    @asynccontextmanager
    async def holding(self, partitions: Collection[int]) -> AsyncIterator[None]:
        async def recover(number: int) -> None:
            stack = self._open[number] = AsyncExitStack()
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
        self._let_go(partitions)
        await all_of([asyncio.shield(self._closing[number]) for number in partitions if number in self._closing])

    async def look(self) -> None:
        """Reads the roster, which also shows whether NATS works."""
        try:
            await self.dependencies.roster.refresh()
            unready_reason = ""
        except DamagedError:
            raise
        except StorageError as error:
            unready_reason = str(error)
        if unready_reason and not self._last_nats_error:
            log.error("refusing new data", cause=unready_reason)
        elif self._last_nats_error and not unready_reason:
            log.info("taking data again")
        self._last_nats_error = unready_reason
        if lost := [number for number in self.followers if not self.dependencies.holds(number)]:
            log.warning("a newer collector has claimed partitions", partitions=lost)
            self._let_go(lost)

    async def catch_up(self, partitions: Collection[int]) -> list[int]:
        """Waits for the folds to pass all that was acknowledged. Returns those of which that cannot be said."""
        behind = set(partitions)

        async def reach_end(number: int, follower: Follower) -> None:
            with suppress(StorageError, asyncio.TimeoutError):
                await asyncio.wait_for(follower.passed(await follower.journal.end()), _CATCH_UP_SECONDS)
                behind.remove(number)

        await all_of([reach_end(number, self.followers[number]) for number in behind & self.followers.keys()])
        return sorted(behind)

    def _let_go(self, partitions: Collection[int]) -> None:
        for number in self._open.keys() & partitions:
            self.followers.pop(number, None)
            self._closing[number] = asyncio.create_task(self._open.pop(number).aclose())
        self._choose_reference()

    def _choose_reference(self) -> None:
        if self.followers:  # after the last one, old settings serve workers better than none
            self.reference = min(self.followers)
            self.known_runs = self.followers[self.reference].fold.runs

    async def _watch_roster(self) -> None:
        names = set(self.known_runs)
        while not self._client.is_closed:
            await self.look()
            if names - self.known_runs.keys():  # a deleted run's files need not wait for the next checkpoint
                for follower in self.followers.values():
                    follower.archive_changes()
            names = set(self.known_runs)
            await asyncio.sleep(_LOOK_SECONDS)
        raise StorageError(f"NATS has closed the connection for good: {self._client.last_error}")
