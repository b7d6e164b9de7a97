"""How one batch, or one recording, changes a run. Arrays are worked on once for a whole group of steps."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from collector.fold.recent import Recent, StepTotals
from collector.fold.run_state import Bounds, RunState
from collector.fold.step_buffer import NewRows, Origin
from collector.fold.worker_state import WorkerState
from collector.model.history.op_vitals import exposed_ns, names_for
from collector.model.tracing.ops import Kind
from collector.model.tracing.totals import Totals, TotalsRows, merge_totals
from collector.wire.contents import Contents
from collector.wire.event_groups import EventGroup
from collector.wire.limits import MAX_DURATION_NS
from collector.wire.steps import StepList

_COPIED_COLUMNS = ("profiled", "cleanup_ns", "overhead_ns", "expected_events")


def add_contents(run: RunState, contents: Contents, origin: Origin, recent: Recent, bounds: Bounds) -> None:
    """What belongs to the tiers on disk goes to `recent`."""
    worker = run.worker(origin.worker, bounds)
    rest = contents.rest
    if rest.ops:
        run.define(rest.ops, bounds)
    for spec in rest.cores:
        worker.specs[spec.device] = worker.specs.get(spec.device, spec).merge(spec)
    if contents.events or contents.steps:
        _Folding(run, worker, origin, recent, bounds).add(contents.events, contents.steps)
    for device, db in rest.op_metrics:
        run.add_op_metrics(origin.worker, device, db, bounds)
    if rest.stack_nodes:
        run.define_stacks(rest.stack_nodes)
    for samples in rest.stack_samples:
        recent.add_samples(origin, samples)
    if rest.info:
        worker.info = rest.info
    if rest.pulse:
        worker.note_pulse(rest.pulse, origin.arrival_ns)


@dataclass(slots=True)
class _Folding:
    """Events go before the ends of steps, so that a step that comes whole never counts as incomplete."""

    run: RunState
    worker: WorkerState
    origin: Origin
    recent: Recent
    bounds: Bounds

    def add(self, groups: Sequence[EventGroup], step_lists: Sequence[StepList]) -> None:
        if groups:
            self._add_events(groups)
        for steps in step_lists:
            self._add_steps(steps)
        if step_lists:
            self.worker.note_last_step(step_lists, self.origin.arrival_ns)

        indexes: set[int] = set()
        numbers: set[int] = set()
        parts: list[EventGroup | StepList] = [*groups, *step_lists]
        for part in parts:
            indexes.update(part.indexes)
            numbers.update(part.numbers)
        self.worker.forget_old_steps(self.origin.stream, indexes, self.bounds.open_steps)
        self.run.note_step_numbers(self.worker, numbers)

    def _add_events(self, groups: Sequence[EventGroup]) -> None:
        admitted = [self._within_cap(group) for group in groups]
        self.recent.add_events(self.origin, [replace(group) for group in admitted])  # without their cached `cells`
        added: dict[str, list[Totals]] = defaultdict(list)
        for group in admitted:
            added[group.joined.device].append(self._add_group(group))
        for device, parts in added.items():  # once, since each merge into a core costs as much as the core has ops
            self.worker.add_totals(device, merge_totals(parts))

    def _within_cap(self, group: EventGroup) -> EventGroup:
        joined = self.run.table.within_cap(group.joined, self.bounds.max_ops)
        return group if joined is group.joined else replace(group, joined=joined)

    def _add_group(self, group: EventGroup) -> Totals:
        """Returns what it adds to its core."""
        rows = TotalsRows.of_events(group.joined, group.cells, len(group))
        if not group.indexes:
            totals = rows.summed()
            self.run.count(self.origin.worker, totals)
            return totals

        sizes = group.sizes()
        opens_step, seen_before = self.worker.join_steps(self.origin.stream, group, sizes)
        rows = rows.without_steps(seen_before)
        self.recent.add_op_totals(StepTotals(group.numbers, opens_step, self.origin.arrival_ns, rows))
        totals = rows.summed()
        by_kind = self.run.count(self.origin.worker, totals)

        columns = {"index": group.indexes, "step": group.numbers, "profiled": [1] * len(group), "events": sizes}
        vitals = self._op_vitals(group, rows, by_kind)
        new_rows = NewRows(self.origin, self.run.table.version, columns, vitals)
        self.recent.steps.add(new_rows, names_for(group.joined.device))
        return totals

    def _op_vitals(self, group: EventGroup, rows: TotalsRows, by_kind: Sequence[float]) -> NDArray[np.float64]:
        """A row for each vital of `names_for`, and a column for each member. `by_kind` is the whole group's time."""
        kinds, _ = self.run.table.look_up(group.joined.op_ids)
        times_ns = np.zeros((len(Kind) + 1, len(group)))
        for kind, time_ns in enumerate(by_kind):
            if time_ns:
                times_ns[kind] = time_ns if len(group) == 1 else rows.sum_of_each_row("self_ns", kinds == kind)
        if by_kind[Kind.COLLECTIVE]:
            for place in np.flatnonzero(times_ns[Kind.COLLECTIVE]).tolist():
                times_ns[-1, place] = exposed_ns(group.member(place), kinds)
        return np.minimum(times_ns, MAX_DURATION_NS)

    def _add_steps(self, steps: StepList) -> None:
        counters = self.run.counters
        finished = self.worker.finish_steps(self.origin.stream, steps, self.origin.arrival_ns)
        counters.steps.observe(finished.durations_ns)
        counters.profiled_steps.observe(finished.profiled_durations_ns)
        counters.incomplete_steps += finished.incomplete

        columns = {
            "index": steps.indexes,
            "step": steps.numbers,
            "start_ns": steps.starts_ns,
            "finish_ns": steps.finishes_ns,
        }
        if steps.optional:
            columns |= {name: steps.optional[name] for name in _COPIED_COLUMNS if name in steps.optional}
            columns["failed"] = [code != 0 for code in steps.column("status_code")]

        names = tuple(steps.summaries)
        values = steps.values
        if not self.run.admit_vitals(steps.summaries):
            values = values[[name in self.run.vitals for name in names]]
            names = tuple(name for name in names if name in self.run.vitals)
        self.recent.steps.summaries = self.run.vitals
        self.recent.steps.add(NewRows(self.origin, self.run.table.version, columns, values), names)
