"""What each worker's devices did: compute, collectives, input, other work or nothing."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from collector.model.history.steps import worker_key
from collector.model.ops import Kind
from collector.model.profile import Profile, WorkerEvents
from collector.model.recording import is_accelerator
from collector.model.totals import contains
from collector.proto.v1.diagnosis_pb2 import BreakdownResponse, BreakdownRow

Times = NDArray[np.int64]
Mask = NDArray[np.bool_]

_SUMS = ("span_ns", "idle_ns", "compute_ns", "collective_ns", "input_ns", "other_ns")


def break_down(profile: Profile) -> BreakdownResponse:
    """Needs the retained events and the step history."""
    breakdown = Breakdown(profile)
    breakdown.add(profile.events)
    return breakdown.response()


class Breakdown:
    """Takes events a few workers at a time, so that a large run's need not be in memory together."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._op_ids = np.array(sorted(profile.ops), np.uint64)
        self._kinds = np.array([*(profile.ops[op_id].kind for op_id in self._op_ids.tolist()), Kind.COMPUTE])
        self._owners = np.ascontiguousarray(profile.steps["worker"])
        self._rows: list[BreakdownRow] = []
        self._numbers: set[int] = set()

    def add(self, events: Iterable[WorkerEvents]) -> None:
        """All of a worker's events must come together."""
        for worker, own in groupby(events, lambda one: one.worker):
            by_device = defaultdict(list)
            for one in own:
                by_device[one.batch.device if is_accelerator(one.batch.device) else ""].append(one)
            for device in sorted(by_device.keys() - {""}) or [""]:
                self._rows.append(self._row(worker, device, by_device[device]))

    def response(self) -> BreakdownResponse:
        coverage = self._profile.coverage()
        if not self._rows:
            coverage.notes.append(
                "no events are retained here, and a breakdown needs them; it covers the latest profiled steps"
            )
        elif self._numbers:
            coverage.first_step, coverage.last_step = min(self._numbers), max(self._numbers)
            coverage.steps = coverage.profiled_steps = len(self._numbers)
        return BreakdownResponse(rows=sorted(self._rows, key=lambda row: (row.worker, row.device)), coverage=coverage)

    def _row(self, worker: str, device: str, events: Sequence[WorkerEvents]) -> BreakdownRow:
        self._numbers.update(one.batch.step.number for one in events if one.batch.step)
        streams = defaultdict(list)  # each has a clock of its own
        for one in events:
            streams[one.stream].append(one)
        *sums, overlap_ns, collectives_ns = np.sum([self._sums(some, device) for some in streams.values()], axis=0)
        row = BreakdownRow(worker=worker, device=device)
        for name, value in zip(_SUMS, sums, strict=True):
            setattr(row, name, int(value))
        row.non_compute_ns = row.collective_ns + row.input_ns + row.other_ns
        row.overlap_pct = round(100 * int(overlap_ns) / max(int(collectives_ns), 1), 2)
        return row

    def _sums(self, events: Sequence[WorkerEvents], device: str) -> list[int]:
        """`_SUMS`, then the time in which collectives and compute both ran, and the time in which collectives did."""
        starts = np.concatenate([one.batch.column("start_ns") for one in events])
        ends = starts + np.concatenate([one.batch.column("duration_ns") for one in events])
        kinds = np.concatenate([self._kinds_of(one.batch.op_ids)[one.batch.packed["op"]] for one in events])
        spans = _stretches(events) if device else self._host_steps(events)
        line = _TimeLine(np.r_[starts, spans[:, 0]], np.r_[ends, spans[:, 1]])
        every = np.arange(len(starts))
        busy = line.covered(every)
        span = busy | line.covered(np.arange(len(starts), len(starts) + len(spans)))
        collective, waiting = (line.covered(every[kinds == kind]) for kind in (Kind.COLLECTIVE, Kind.INPUT))
        computing = kinds == Kind.COMPUTE
        compute = line.covered(every[computing]) if device else _host_compute(line, events, kinds)
        parts = (
            span,
            span & ~busy,
            compute,
            collective & ~compute,
            waiting & ~collective & ~compute,
            busy & ~waiting & ~collective & ~compute,
            collective & compute,
            collective,
        )
        return [line.length(part) for part in parts]

    def _kinds_of(self, op_ids: NDArray[np.uint64]) -> Times:
        return self._kinds[np.where(contains(self._op_ids, op_ids), np.searchsorted(self._op_ids, op_ids), -1)]

    def _host_steps(self, events: Sequence[WorkerEvents]) -> Times:
        """The start and end of each step, by its record where it has one."""
        key = np.uint64(worker_key(events[0].worker))
        rows = self._profile.steps[np.searchsorted(self._owners, key) : np.searchsorted(self._owners, key, "right")]
        indexes = [one.batch.step.ordinal for one in events if one.batch.step]
        rows = rows[(rows["stream"] == events[0].stream) & (rows["finished"] > 0) & np.isin(rows["index"], indexes)]
        return np.column_stack([rows["start_ns"], rows["finish_ns"]]) if len(rows) else _stretches(events)


class _TimeLine:
    """Time, cut at every start and end of some intervals. A set of moments is a mask over the pieces."""

    def __init__(self, starts: Times, ends: Times) -> None:
        edges, places = np.unique(np.r_[starts, ends], return_inverse=True)
        self._lengths, self._first, self._after = np.diff(edges), places[: len(starts)], places[len(starts) :]

    def covered(self, intervals: NDArray[np.intp]) -> Mask:
        size = len(self._lengths) + 1
        opened, closed = (np.bincount(edge[intervals], minlength=size) for edge in (self._first, self._after))
        return np.cumsum(opened - closed)[:-1] > 0

    def length(self, moments: Mask) -> int:
        return int(self._lengths[moments].sum())


def _stretches(events: Sequence[WorkerEvents]) -> Times:
    """The first start and last end of each run of consecutive steps. Between runs nobody looked, so it is not idle."""
    ordinals = sorted({one.batch.step.ordinal for one in events if one.batch.step})
    run_of = {ordinal: ordinal - place for place, ordinal in enumerate(ordinals)}
    one_run = len(set(run_of.values())) <= 1
    runs: dict[int, tuple[int, int]] = {}
    for one in events:
        batch = one.batch
        if one_run or batch.step:
            run = run_of[batch.step.ordinal] if batch.step and not one_run else 0
            start, end = batch.base_ns, int((batch.column("start_ns") + batch.column("duration_ns")).max())
            known = runs.get(run, (start, end))
            runs[run] = min(start, known[0]), max(end, known[1])
    return np.array(list(runs.values()), np.int64)


def _host_compute(line: _TimeLine, events: Sequence[WorkerEvents], kinds: Times) -> Mask:
    """Host ops nest, so a thread that is inside an op of another kind does not compute, whatever is around that op."""
    numbers: dict[tuple[str, str], int] = {}
    per_batch = []
    for one in events:
        own = [numbers.setdefault((one.batch.device, lane), len(numbers)) for lane in one.batch.lanes or ("",)]
        per_batch.append(np.array(own)[one.batch.column("lane")])
    lanes, computing = np.concatenate(per_batch), kinds == Kind.COMPUTE
    mixed = np.intersect1d(lanes[computing], lanes[~computing])
    compute = line.covered(np.flatnonzero(computing & ~np.isin(lanes, mixed)))
    for lane in mixed.tolist():
        inside, other = (line.covered(np.flatnonzero((lanes == lane) & which)) for which in (computing, ~computing))
        compute |= inside & ~other
    return compute
