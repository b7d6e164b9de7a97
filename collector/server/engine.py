"""What every service works with: writing records, and asking questions without holding up ingest."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import TypeVar
from weakref import WeakValueDictionary

from prometheus_client import CollectorRegistry

from collector.fold.run_state import RunState
from collector.model.errors import NotFoundError
from collector.model.profile import Profile
from collector.model.selection import select, selects_steps, step_range
from collector.model.tiers import Tier
from collector.proto.v1.journal_pb2 import Record
from collector.proto.v1.query_pb2 import Selector
from collector.server.backend import Backend
from collector.server.errors import BusyError
from collector.server.settings import Settings
from collector.wire.validation import check_run_name

T = TypeVar("T")

_WAITING_PER_RUNNING = 16


class Engine:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend, self.settings = backend, settings
        self.registry = CollectorRegistry()
        self.stopping = False
        self._running = asyncio.Semaphore(settings.max_queries)
        self._running_by_run: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._asking: Counter[str] = Counter()

    @property
    def runs(self) -> Mapping[str, RunState]:
        """The runs that this process looks after. Live state, to be read on the event loop and never changed."""
        return self.backend.runs

    @property
    def unready_reason(self) -> str:
        """Why the daemon is not ready; empty when it is."""
        return "it is stopping" if self.stopping else self.backend.unready_reason

    def run(self, name: str) -> RunState:
        check_run_name(name)
        if name not in self.backend.known_runs:
            raise NotFoundError(f"there is no run {name!r}; `opcollector runs` lists them")
        return self.runs.get(name) or self.backend.known_runs[name]

    async def current(self, name: str) -> RunState:
        """As `run`, but in a cluster first waits for what other collectors have acknowledged."""
        await self.backend.refresh()
        return self.run(name)

    async def append(self, *records: Record) -> None:
        """Stamps valid records with the time, and returns once they are durable and queries see them."""
        arrival_ns = time.time_ns()
        for record in records:
            record.arrival_ns = arrival_ns
            record.DiscardUnknownFields()  # nothing has validated them, and they can nest too deep to parse again
        await self.backend.append(records)

    async def ask(
        self,
        run: str,
        selector: Selector | None,
        question: Callable[[Profile], T],
        *,
        history: bool = False,
        events: bool = False,
        by_worker: bool = False,
        inside: bool = False,
        summed: bool = False,
    ) -> T:
        """Answers on a thread. `history` and `events` say which tiers on disk the question needs.

        `summed` says that of the cores' totals it needs at most their sum, which is less for a cluster to gather.
        `by_worker` and `inside` are those of `select`.
        """
        loading = self.profile(
            run, selector, history=history, events=events, by_worker=by_worker, inside=inside, summed=summed
        )
        async with loading as profile:
            return await in_thread(lambda: question(profile))

    @asynccontextmanager
    async def profile(
        self,
        run: str,
        selector: Selector | None = None,
        *,
        history: bool = False,
        events: bool = False,
        by_worker: bool = False,
        inside: bool = False,
        summed: bool = False,
    ) -> AsyncIterator[Profile]:
        """The selected part of a run. The block counts as a running query; do its work off the event loop."""
        check_run_name(run)
        selector = selector or Selector()
        step_range(selector)
        by_steps = selects_steps(selector)
        async with self.query_slot(run):
            history, events = history or by_steps, events or by_steps
            whole = await self.backend.load(run, selector, history=history, events=events, summed=summed)
            needs = (Tier.BY_WORKER if by_worker else Tier.SUMS) | (Tier.INSIDE if inside else Tier.SUMS)
            yield await in_thread(lambda: select(whole, selector, time.time_ns(), needs))

    @asynccontextmanager
    async def query_slot(self, run: str) -> AsyncIterator[None]:
        """One run gets at most half of the places, running and waiting, so that it cannot starve the others."""
        most = self.settings.max_queries
        places = most * (1 + _WAITING_PER_RUNNING)
        if self._asking.total() >= places or self._asking[run] >= places // 2:
            raise BusyError(f"too many queries are waiting (max_queries is {most}); try again shortly")
        own = self._running_by_run.setdefault(run, asyncio.Semaphore(max(most // 2, 1)))
        self._asking[run] += 1
        try:
            async with own, self._running:
                yield
        finally:
            self._asking -= Counter([run])


async def in_thread(work: Callable[[], T]) -> T:
    """A thread cannot be stopped, so a cancelled caller waits for it, and holds its place until then."""
    running = asyncio.get_running_loop().run_in_executor(None, work)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise
