"""The live state of one run, and how a recording changes it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from collector.fold.counters import Counters, SeriesBudget
from collector.fold.op_table import UNDEFINED, OpTable
from collector.fold.recent import Origin, Recent
from collector.fold.worker_state import WorkerState
from collector.model.events import EventBatch
from collector.model.finding_log import FindingLog
from collector.model.history.op_vitals import exposed_ns
from collector.model.ops import OTHER, Kind, Op
from collector.model.profile import Profile, WorkerEvents
from collector.model.ranges import Ranges
from collector.model.recording import Recording, Step
from collector.model.run_settings import RunSettings
from collector.model.stacks import StackNode
from collector.model.totals import Totals, contains, merge_totals
from collector.model.vitals import Summary, summary_of
from collector.model.xprof import op_metrics
from collector.proto.v1.op_metrics_pb2 import OpMetricsDb
from collector.wire.batches import in_step_order
from collector.wire.limits import MAX_STACK_NODES, MAX_VITALS

_MAX_STEP_RANGES = 8192  # step numbers that skip make one each


@dataclass(slots=True)
class Bounds:
    """What keeps the state from growing without end."""

    max_ops: int
    series: SeriesBudget
    open_steps: int = 32  # per worker; events of a step older than that count as a step of their own in `steps`


@dataclass(slots=True)
class RunState:
    """`vitals` and `stacks` are replaced, never changed, so that profiles can share them."""

    table: OpTable = field(default_factory=OpTable)
    workers: dict[str, WorkerState] = field(default_factory=dict)
    step_numbers: Ranges = field(default_factory=Ranges)
    counters: Counters = field(default_factory=Counters)
    uncounted: dict[str, Totals] = field(default_factory=dict)  # by worker: undefined ops, not yet in the counters
    settings: RunSettings = field(default_factory=RunSettings)
    streams: int = 0
    changed_ns: int = 0  # when data last arrived; it rises with every message, even if the clock steps back
    announced: bool = False  # in a cluster: a record that goes to every partition has named the run
    vitals: dict[str, Summary] = field(default_factory=dict)  # the names that found room
    vital_left_out: str = ""  # the latest that found none
    stacks: dict[int, StackNode] = field(default_factory=dict)
    finding_log: FindingLog = field(default_factory=FindingLog)

    def profile(self) -> Profile:
        """Without the tiers on disk. Costs time for each core, not for each op."""
        workers = {name: worker.frozen() for name, worker in self.workers.items()}
        ops = self.table.named_ops()
        notes = []
        if OTHER.id in ops:
            notes.append(f"the run has more ops than max_ops_per_run; the rest count under {ops[OTHER.id].name!r}")
        if self.vital_left_out:
            notes.append(f"the run has more than {MAX_VITALS} vitals, so some are left out: {self.vital_left_out!r}")
        numbers = self.step_numbers.copy()
        return Profile(ops, workers, numbers, stacks=self.stacks, notes=tuple(notes), finding_log=self.finding_log)

    def worker(self, name: str, bounds: Bounds) -> WorkerState:
        if name not in self.workers:
            self.workers[name] = WorkerState()
            self.counters.admit_worker(name, bounds.series)
        return self.workers[name]

    def add(self, recording: Recording, origin: Origin, recent: Recent, bounds: Bounds) -> None:
        """What belongs to the tiers on disk goes to `recent`."""
        worker = self.worker(origin.worker, bounds)
        self.define(recording.ops, bounds)
        for spec in recording.cores:
            worker.specs[spec.device] = worker.specs.get(spec.device, spec).merge(spec)

        added: dict[str, list[Totals]] = defaultdict(list)
        for item in in_step_order(recording):
            if isinstance(item, Step):
                self._add_step(item, origin, bounds)
                recent.add_step(origin, item, self._admitted(item.vitals, recording.summaries), self.table.version)
            else:
                added[item.device].append(self._add_events(item, origin, recent, bounds))
        for device, parts in added.items():  # once, since each merge into a core costs as much as the core has ops
            worker.add_totals(device, merge_totals(parts))
        self.step_numbers.shrink(_MAX_STEP_RANGES)
        recent.summaries = self.vitals

        for device, db in recording.op_metrics:
            self._add_op_metrics(origin.worker, device, db, bounds)
        self._define_stacks(recording.stack_nodes)
        for samples in recording.stack_samples:
            recent.add_samples(origin, samples)
        if recording.info:
            worker.info = recording.info
        if recording.pulse:
            worker.note_pulse(recording.pulse, origin.arrival_ns)

    def define(self, ops: Iterable[Op], bounds: Bounds) -> None:
        if self.table.define(ops, bounds.max_ops, lambda op_type: self.counters.series_of(op_type, bounds.series)):
            uncounted, self.uncounted = self.uncounted, {}
            for worker, totals in uncounted.items():
                self._count(worker, totals)

    def missing_ops(self, worker: str) -> list[int]:
        """The ops for which a worker has sent events, and nobody a definition."""
        return self.uncounted[worker].op_ids.tolist() if worker in self.uncounted else []

    def _add_events(self, events: EventBatch, origin: Origin, recent: Recent, bounds: Bounds) -> Totals:
        """Returns what they add to their core."""
        events = self.table.within_cap(events, bounds.max_ops)
        retained = WorkerEvents(origin.worker, origin.stream, events)
        recent.events.append(retained)
        totals = Totals.of_events(events)
        by_kind = self._count(origin.worker, totals)
        if events.step is None:
            return totals

        worker = self.workers[origin.worker]
        state = worker.open_step(origin.stream, events.step, bounds.open_steps)
        opens_step = not state.events
        totals = worker.join_step(state, events.device, totals, len(events))
        self._note_step(worker, events.step.number)

        wait_ns = exposed_ns(events, self.table.look_up(events.op_ids)[0]) if by_kind[Kind.COLLECTIVE] else 0
        recent.add_op_vitals(origin, retained, [*by_kind, wait_ns], self.table.version)
        recent.add_op_totals(events.step.number, totals, opens_step=opens_step, arrival_ns=origin.arrival_ns)
        return totals

    def _add_step(self, step: Step, origin: Origin, bounds: Bounds) -> None:
        worker = self.workers[origin.worker]
        state = worker.open_step(origin.stream, step.id, bounds.open_steps)
        is_first_record = state.span is None
        was_incomplete = state.incomplete
        worker.finish_step(state, step, origin.arrival_ns)
        if state.incomplete and not was_incomplete:
            self.counters.incomplete_steps += 1
        if is_first_record:
            self.counters.steps.observe(step.finish_ns - step.start_ns)
            if state.profiled:
                self.counters.profiled_steps.observe(step.finish_ns - step.start_ns)
        self._note_step(worker, step.id.number)

    def _note_step(self, worker: WorkerState, number: int) -> None:
        self.step_numbers.add(number, number)
        worker.note_step(number)

    def _admitted(self, vitals: Mapping[str, int], summaries: Mapping[str, Summary]) -> Mapping[str, int]:
        """Those of a step's vitals whose names the run has, or has room for."""
        if vitals.keys() <= self.vitals.keys():
            return vitals
        for name in vitals:
            if name in self.vitals:
                continue
            if len(self.vitals) < MAX_VITALS:
                self.vitals = self.vitals | {name: summaries.get(name, summary_of(name))}
            else:
                self.vital_left_out = name
        return {name: value for name, value in vitals.items() if name in self.vitals}

    def _add_op_metrics(self, worker: str, device: str, db: OpMetricsDb, bounds: Bounds) -> None:
        ops, totals = op_metrics.totals_of(db)
        self.define(ops, bounds)
        if not contains(self.table.ids, totals.op_ids).all():
            totals = Totals.of_rows(self.table.or_other(totals.op_ids), totals.columns, totals.scalars)
        self.workers[worker].add_totals(device, totals)
        self._count(worker, totals)

    def _define_stacks(self, nodes: Sequence[StackNode]) -> None:
        """Samples of a stack that finds no room count as those of an unknown one."""
        by_id = {node.id: node for node in nodes}
        new = [(stack_id, node) for stack_id, node in by_id.items() if stack_id not in self.stacks]
        room = max(MAX_STACK_NODES - len(self.stacks), 0)
        if new and room:
            self.stacks = self.stacks | dict(new[:room])

    def _count(self, worker: str, totals: Totals) -> list[float]:
        """Adds to the counters, or sets aside until the op is defined. Returns the self time by kind."""
        kinds, series = self.table.look_up(totals.op_ids)
        some_are_undefined = len(self.table.ops) < len(self.table.ids)
        if some_are_undefined and (kinds == UNDEFINED).any():
            defined = kinds != UNDEFINED
            self.uncounted[worker] = self.uncounted.get(worker, Totals()).merge(totals.take(~defined))
            kinds, series, totals = kinds[defined], series[defined], totals.take(defined)
        count, self_ns = totals["count"].astype(np.float64), totals["self_ns"].astype(np.float64)
        return self.counters.add_ops(worker, kinds, series, count, self_ns)
