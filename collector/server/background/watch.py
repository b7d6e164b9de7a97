"""Keeps the findings of the runs fresh for Prometheus, and profiles a run whose steps have become slower."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import structlog
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from collector.analysis.diagnosis.regressions import find_regressions, step_regression
from collector.analysis.diagnosis.step_times import StepTimes
from collector.analysis.diagnosis.stragglers import MIN_SILENCE_NS
from collector.fold.run_state import RunState
from collector.model.errors import NotFoundError
from collector.model.profile import LIVE_NS, Profile
from collector.model.sampling import rate_at
from collector.model.tiers import Tier
from collector.proto.v1.diagnosis_pb2 import Regression, RegressionsResponse, StragglersRequest, StragglersResponse
from collector.queries.stragglers import STRAGGLERS
from collector.server.background.sampling import capture
from collector.server.engine import Engine
from collector.server.errors import EXPECTED

log = structlog.get_logger()

CAPTURED_STEPS = 12  # enough for a verdict on a straggler, even if a few are lost
CAPTURE_GAP_SECONDS = 600

_URGENT_RATIO = 1.5
_INTERVAL_SECONDS = 2.0
_REST_PER_WORK = 20  # watching takes a twentieth of the daemon's time
_AMPLE_REST_SECONDS = 20  # or up to a third, where findings would otherwise be minutes late


@dataclass(slots=True)
class _Watched:
    """`changed_ns` and `looked_ns` say what data the findings rest on, and when they were worked out."""

    changed_ns: int = -1
    looked_ns: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    captured_at: float = float("-inf")


_COUNTS = {
    "stragglers": "Workers that are slower than their peers by more than noise explains.",
    "silent_workers": "Workers that stopped reporting while others went on, or waited.",
    "open_regressions": "Op types, and the step time, that became slower and still are.",
}


class Watch(Collector):
    """A scrape reads only what `run` has worked out."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._runs: dict[str, _Watched] = {}

    def collect(self) -> Iterator[Metric]:
        text = "Time that a worker takes beyond its peers, as a share of the step."
        scores = GaugeMetricFamily("opcollector_straggler_score", text, labels=["run", "worker"])
        counts = {
            name: GaugeMetricFamily(f"opcollector_{name}", text, labels=["run"]) for name, text in _COUNTS.items()
        }
        for run, watched in list(self._runs.items()):
            if (state := self._engine.runs.get(run)) and not state.counters.resting:
                for worker, score in watched.scores.items():
                    scores.add_metric([run, worker], score)
                for name, count in watched.counts.items():
                    counts[name].add_metric([run], count)
        yield scores
        yield from counts.values()

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            self._runs = {name: self._runs.get(name) or _Watched() for name in self._engine.runs}
            for name, watched in self._runs.items():
                try:
                    await self._look(name, watched)
                except NotFoundError:
                    pass  # deleted meanwhile
                except EXPECTED as error:
                    log.warning("cannot diagnose", run=name, cause=str(error))
                except Exception:  # an answer that nobody asked for must not take ingest down with it
                    log.exception("cannot diagnose", run=name)
            spent = time.monotonic() - began
            rest = min(spent * _REST_PER_WORK, _AMPLE_REST_SECONDS + 2 * spent)
            await asyncio.sleep(max(rest, _INTERVAL_SECONDS))

    async def _look(self, name: str, watched: _Watched) -> None:
        state = self._engine.run(name)
        now_ns = time.time_ns()
        changed_ns = state.changed_ns
        if changed_ns == watched.changed_ns and not _silence_is_news(state, watched.looked_ns, now_ns):
            return
        workers = await self._engine.ask(STRAGGLERS, StragglersRequest(run=name))
        regressions, slower = await self._engine.compute(name, None, Tier.HISTORY, _regressions)
        watched.changed_ns, watched.looked_ns = changed_ns, now_ns
        # The series budget has set a score aside for each of these workers, and for no other.
        watched.scores = {row.worker: row.score for row in workers.workers if row.worker in state.counters.worker_ns}
        watched.counts = _count(workers, regressions)
        if slower and now_ns - changed_ns < LIVE_NS:
            await self._capture(name, watched, slower)

    async def _capture(self, name: str, watched: _Watched, slower: Regression) -> None:
        state = self._engine.run(name)
        settings = state.settings
        looked_into = any(first >= slower.since_step for first, _ in settings.captures)
        needless = settings.profile_every == 1 or rate_at(settings.rates, slower.since_step) == 1
        too_soon = time.monotonic() - watched.captured_at < CAPTURE_GAP_SECONDS
        if worth_its_cost(state, slower) and not (looked_into or needless or too_soon):
            steps = await capture(self._engine, name, CAPTURED_STEPS)
            watched.captured_at = time.monotonic()
            log.info("capturing", run=name, cause=slower.sentence, first=steps.first, last=steps.last)


def worth_its_cost(state: RunState, slower: Regression) -> bool:
    """A large rise always is. A small one waits until sampling has had as many steps as a capture takes.

    Captures for small rises, which a drifting machine causes often, then cost at most what the budget does.
    """
    _, rate = state.settings.rates[-1] if state.settings.rates else (0, 0.0)
    counts = [worker.counts for worker in state.workers.values()]
    cost_is_known = rate and any(own.profiled for own in counts)
    if slower.after_ns >= _URGENT_RATIO * slower.before_ns or not cost_is_known:
        return True
    steps = max((own.finished for own in counts), default=0)
    if state.settings.captures:
        _, last_captured = state.settings.captures[-1]
        last_step = max((own.last_step for own in counts), default=0)
        steps = min(steps, last_step - last_captured)
    return steps * rate >= CAPTURED_STEPS


def _regressions(profile: Profile) -> tuple[RegressionsResponse, Regression | None]:
    return find_regressions(profile), step_regression(StepTimes.of(profile.steps))


def _count(workers: StragglersResponse, regressions: RegressionsResponse) -> dict[str, int]:
    silent = sum(row.cause == "silent" for row in workers.workers)
    slow = sum(row.straggler for row in workers.workers) - silent
    return {"stragglers": slow, "silent_workers": silent, "open_regressions": len(regressions.regressions)}


def _silence_is_news(state: RunState, looked_ns: int, now_ns: int) -> bool:
    """With no new data a worker can still turn silent, so a quiet run is looked at whenever its quiet has doubled."""
    quiet_ns = now_ns - state.changed_ns
    return quiet_ns > max(MIN_SILENCE_NS, 2 * (looked_ns - state.changed_ns))
