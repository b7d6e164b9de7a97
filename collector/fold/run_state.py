"""The live state of one run, and how a recording changes it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from collector.fold.counters import Counters, SeriesBudget
from collector.fold.op_table import UNDEFINED, OpTable
from collector.fold.recent import Recent
from collector.fold.worker_state import WorkerState
from collector.model.events import EventBatch
from collector.model.ops import OTHER, Op
from collector.model.profile import Profile, WorkerEvents
from collector.model.ranges import Ranges
from collector.model.recording import Recording, Step
from collector.model.run_settings import RunSettings
from collector.model.totals import Totals, contains, merge_totals
from collector.model.xprof import op_metrics
from collector.wire.batches import in_step_order

_MAX_STEP_RANGES = 8192  # step numbers that skip make one each


@dataclass(slots=True)
class Bounds:
    """What keeps the state from growing without end."""

    max_ops: int
    series: SeriesBudget
    open_steps: int = 32  # per worker; events of a step older than that count as a step of their own in `steps`


class Source(NamedTuple):
    """Where data came from, and where its history goes."""

    worker: str
    stream: int
    arrival_ns: int
    recent: Recent


@dataclass(slots=True)
class RunState:
    table: OpTable = field(default_factory=OpTable)
    workers: dict[str, WorkerState] = field(default_factory=dict)
    step_numbers: Ranges = field(default_factory=Ranges)
    counters: Counters = field(default_factory=Counters)
    uncounted: dict[str, Totals] = field(default_factory=dict)  # by worker: undefined ops, not yet in the counters
    settings: RunSettings = field(default_factory=RunSettings)
    streams: int = 0
    changed_ns: int = 0  # when data last arrived; it rises with every message, even if the clock steps back
    announced: bool = False  # in a cluster: a record that goes to every partition has named the run

    def profile(self) -> Profile:
        """Without history and events. Costs time for each core, not for each op."""
        workers = {name: worker.frozen() for name, worker in self.workers.items()}
        profile = Profile(self.table.ops, workers, replace(self.step_numbers, edges=list(self.step_numbers.edges)))
        if OTHER.id in self.table.ops:
            return profile.noting("the run has more ops than max_ops_per_run; the rest count under 'other'")
        return profile

    def worker(self, name: str, bounds: Bounds) -> WorkerState:
        if name not in self.workers:
            self.workers[name] = WorkerState()
            self.counters.admit_worker(name, bounds.series)
        return self.workers[name]

    def add(self, recording: Recording, source: Source, bounds: Bounds) -> None:
        worker = self.worker(source.worker, bounds)
        self.define(recording.ops, bounds)
        for spec in recording.cores:
            worker.specs[spec.device] = worker.specs.get(spec.device, spec).merge(spec)
        added: dict[str, list[Totals]] = defaultdict(list)
        for item in in_step_order(recording):
            if isinstance(item, Step):
                self._add_step(item, source, bounds)
            else:
                added[item.device].append(self._add_events(item, source, bounds))
        for device, parts in added.items():  # once, since each merge into a core costs as much as the core has ops
            worker.add_totals(device, merge_totals(parts))
        self.step_numbers.shrink(_MAX_STEP_RANGES)
        for device, db in recording.op_metrics:
            ops, totals = op_metrics.totals_of(db)
            self.define(ops, bounds)
            if not contains(self.table.ids, totals.op_ids).all():
                totals = Totals.of_rows(self.table.or_other(totals.op_ids), totals.columns, totals.scalars)
            worker.add_totals(device, totals)
            self._count(source.worker, totals)

    def define(self, ops: Iterable[Op], bounds: Bounds) -> None:
        if self.table.define(ops, bounds.max_ops, lambda op_type: self.counters.series_of(op_type, bounds.series)):
            uncounted, self.uncounted = self.uncounted, {}
            for worker, totals in uncounted.items():
                self._count(worker, totals)

    def missing_ops(self, worker: str) -> list[int]:
        """The ops for which a worker has sent events, and nobody a definition."""
        return self.uncounted[worker].op_ids.tolist() if worker in self.uncounted else []

    def _add_events(self, events: EventBatch, source: Source, bounds: Bounds) -> Totals:
        """Returns what they add to their core."""
        worker = self.workers[source.worker]
        events = self.table.within_cap(events, bounds.max_ops)
        totals, opens_step = Totals.of_events(events), False
        if events.step is not None:
            state = worker.open_step(source.stream, events.step, bounds.open_steps)
            opens_step = not state.events
            totals = worker.join_step(state, events.device, totals, len(events))
            self.step_numbers.add(events.step.number, events.step.number)
        by_kind = self._count(source.worker, totals)
        retained = WorkerEvents(source.worker, source.stream, events)
        source.recent.add_events(retained, totals, by_kind, opens_step, source.arrival_ns)
        return totals

    def _add_step(self, step: Step, source: Source, bounds: Bounds) -> None:
        worker = self.workers[source.worker]
        state = worker.open_step(source.stream, step.id, bounds.open_steps)
        first_record, was_incomplete = state.span is None, state.incomplete
        worker.finish_step(state, step, source.arrival_ns)
        self.counters.incomplete_steps += state.incomplete and not was_incomplete
        if first_record:
            self.counters.steps.observe(step.finish_ns - step.start_ns)
            if state.profiled:
                self.counters.profiled_steps.observe(step.finish_ns - step.start_ns)
        self.step_numbers.add(step.id.number, step.id.number)
        source.recent.add_step(source.worker, source.stream, step, source.arrival_ns)

    def _count(self, worker: str, totals: Totals) -> list[float]:
        """Adds to the counters, or sets aside until the op is defined. Returns the self time by kind."""
        kinds, series = self.table.look_up(totals.op_ids)
        if len(self.table.ops) < len(self.table.ids) and (kinds == UNDEFINED).any():
            defined = kinds != UNDEFINED
            self.uncounted[worker] = self.uncounted.get(worker, Totals()).merge(totals.take(~defined))
            kinds, series, totals = kinds[defined], series[defined], totals.take(defined)
        count, self_ns = totals["count"].astype(np.float64), totals["self_ns"].astype(np.float64)
        return self.counters.add_ops(worker, kinds, series, count, self_ns)
