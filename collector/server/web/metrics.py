"""The Prometheus series of the runs and of the daemon itself."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from collector.fold.counters import OVERFLOW, STEP_BUCKETS_NS, Histogram
from collector.fold.run_state import RunState
from collector.model.tracing.ops import Kind, overflow_name
from collector.server import clock
from collector.server.background.snapshotter import Snapshotter
from collector.server.engine import Engine

_MAX_LABEL_LENGTH = 1024

Labels = tuple[str, ...]

_RUN, _WORKER, _TYPE = ["run"], ["run", "worker"], ["run", "op_type"]
_COUNTERS = {
    "op_self_seconds": (_TYPE, "Time in ops without their nested ops, in profiled steps."),
    "op_executions": (_TYPE, "Executions of ops, in profiled steps."),
    "worker_op_self_seconds": ([*_WORKER, "kind"], "Time in ops without their nested ops, in profiled steps."),
    "failed_steps": (_RUN, "Workers' steps that ended with an error status."),
    "incomplete_steps": (_RUN, "Workers' steps that ended with fewer ops recorded than had run."),
    "dropped_steps": (_RUN, "Workers' steps that were dropped because a client's buffer was full."),
    "ingested_events": ([], "Events counted, over all runs."),
    "ingested_bytes": ([], "Bytes of journal records folded, over all runs."),
    "snapshot_failures": ([], "Snapshots that could not be written since the daemon started."),
}
_GAUGES = {
    "workers": (_RUN, "Workers that the run has had."),
    "worker_last_seen_timestamp_seconds": (_WORKER, "When the worker's data last arrived."),
    "snapshot_age_seconds": (_RUN, "Time since the run's newest snapshot."),
    "fold_lag_seconds": ([], "Time from the arrival of the latest record until it was counted."),
    "journal_size_bytes": ([], "Size of the journal."),
    "series_budget_used_ratio": ([], "The share of max_series that is taken."),
    "ready": ([], "1 while the daemon takes data."),
}
_HISTOGRAMS = {
    "step_duration_seconds": "Duration of workers' steps, profiled or not.",
    "profiled_step_duration_seconds": "Duration of those steps that were profiled, which slows them.",
}


@dataclass
class _Reading:
    """Values by metric name and labels. Those of several folds add up."""

    values: dict[str, defaultdict[Labels, float]] = field(
        default_factory=lambda: {name: defaultdict(float) for name in (*_COUNTERS, *_GAUGES)}
    )
    histograms: dict[str, defaultdict[str, Histogram]] = field(
        default_factory=lambda: {name: defaultdict(Histogram) for name in _HISTOGRAMS}
    )

    def add_run(self, name: str, run: RunState) -> None:
        values, counters = self.values, run.counters
        by_type = zip(counters.types, counters.type_count.tolist(), counters.type_ns.tolist(), strict=False)
        for op_type, count, self_ns in by_type:
            if count or self_ns:
                values["op_executions"][name, _label(op_type)] += count
                values["op_self_seconds"][name, _label(op_type)] += self_ns / 1e9
        for worker, by_kind in counters.worker_ns.items():
            for kind, self_ns in zip(_KINDS, by_kind, strict=True):
                if self_ns:
                    values["worker_op_self_seconds"][name, worker, kind] += self_ns / 1e9
            if worker in run.workers:
                last_seen_ns = run.workers[worker].counts.last_seen_ns
                values["worker_last_seen_timestamp_seconds"][name, worker] = last_seen_ns / 1e9

        values["workers"][name,] += len(run.workers)
        values["failed_steps"][name,] += sum(worker.counts.failed for worker in run.workers.values())
        values["dropped_steps"][name,] += sum(worker.counts.dropped for worker in run.workers.values())
        values["incomplete_steps"][name,] += counters.incomplete_steps
        for by_run, own in zip(self.histograms.values(), (counters.steps, counters.profiled_steps), strict=True):
            total = by_run[name]
            total.counts = [so_far + count for so_far, count in zip(total.counts, own.counts, strict=True)]
            total.sum_ns += own.sum_ns


_KINDS = [kind.label for kind in Kind]


class Metrics(Collector):
    """`read` copies the figures on the event loop; `collect`, the slow part, may then run on any thread."""

    def __init__(self, engine: Engine, snapshotter: Snapshotter) -> None:
        self._engine, self._snapshotter = engine, snapshotter
        self._reading = _Reading()

    async def read(self) -> None:
        reading = _Reading()
        values = reading.values
        for follower in self._engine.backend.followers:
            values["journal_size_bytes"][()] += await follower.journal.size_bytes()
            state = follower.fold.settled()
            for name, run in state.runs.items():
                if not run.counters.resting:
                    reading.add_run(name, run)
            used_ratio = state.bounds.series.used / max(state.bounds.series.limit, 1)
            values["series_budget_used_ratio"][()] = max(values["series_budget_used_ratio"][()], used_ratio)
            values["ingested_events"][()] += state.folded_events
            values["ingested_bytes"][()] += state.folded_bytes
            values["fold_lag_seconds"][()] = max(values["fold_lag_seconds"][()], follower.lag_ns / 1e9)
        for name, written_ns in self._snapshotter.written_ns.items():
            if (name,) in values["workers"]:
                values["snapshot_age_seconds"][name,] = max(clock.now_ns() - written_ns, 0) / 1e9
        values["snapshot_failures"][()] = self._snapshotter.failures
        values["ready"][()] = not self._engine.unready_reason
        self._reading = reading

    def collect(self) -> Iterator[Metric]:
        reading = self._reading
        for table, kind in ((_COUNTERS, CounterMetricFamily), (_GAUGES, GaugeMetricFamily)):
            for name, (labels, description) in table.items():
                family = kind(f"opcollector_{name}", description, labels=labels)
                for label_values, value in _with_overflow_named(reading.values[name]).items():
                    family.add_metric(label_values, value)
                yield family
        bounds = [*(str(bound / 1e9) for bound in STEP_BUCKETS_NS), "+Inf"]
        for name, description in _HISTOGRAMS.items():
            histograms = HistogramMetricFamily(f"opcollector_{name}", description, labels=_RUN)
            for run, own in reading.histograms[name].items():
                buckets = list(zip(bounds, accumulate(own.counts), strict=True))
                histograms.add_metric([run], buckets, own.sum_ns / 1e9)
            yield histograms


def _with_overflow_named(values: Mapping[Labels, float]) -> Mapping[Labels, float]:
    """Gives the op types or workers that have no series of their own a label that none of their run's has."""
    taken = defaultdict(set)
    for run, *others in filter(None, values):
        taken[run].update(others[:1])

    def named(labels: Labels) -> Labels:
        if labels[1:2] != (OVERFLOW,):
            return labels
        run, _, *others = labels
        return run, overflow_name(taken[run]), *others

    return {named(labels): value for labels, value in values.items()}


def _label(text: str) -> str:
    if len(text) <= _MAX_LABEL_LENGTH:
        return text
    return f"{text[: _MAX_LABEL_LENGTH - 17]}~{blake2b(text.encode(), digest_size=8).hexdigest()}"
