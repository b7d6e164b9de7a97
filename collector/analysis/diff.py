"""How the ops and the step time of two selections differ, per step."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from collector.analysis.diagnosis.step_times import StepTimes
from collector.model.errors import InputError
from collector.model.ops import Op
from collector.model.profile import Profile
from collector.model.selection import ALL, selects_steps
from collector.model.units import duration, percent_change
from collector.proto.v1.diagnosis_pb2 import DiffRequest, DiffResponse, DiffRow
from collector.proto.v1.query_pb2 import Coverage, Selector

_NAMES: Mapping[int, Callable[[Op], str]] = {
    DiffRequest.BY_TYPE: lambda op: op.type_or_name,
    DiffRequest.BY_OP: lambda op: op.path,
    DiffRequest.BY_SCOPE: lambda op: "/".join(op.segments[:-1]) or "(no scope)",
}


class Cost(NamedTuple):
    self_ns: float = 0
    runs: float = 0


class Side(NamedTuple):
    """All that a diff needs of one profile. `step_ns` has the median step time, by whether steps were profiled."""

    costs: Mapping[str, Cost]
    step_ns: Mapping[bool, float]
    coverage: Coverage


def diff(before: Profile, after: Profile, request: DiffRequest) -> DiffResponse:
    """Both profiles are already selected, and have their history."""
    sides = side_of(before, request.before.selector, request.by), side_of(after, request.after.selector, request.by)
    return compare(*sides, request.limit)


def side_of(profile: Profile, selector: Selector, by: int) -> Side:
    if by not in _NAMES:
        raise InputError(f"by is {by}; use BY_TYPE, BY_OP or BY_SCOPE")
    totals, steps = profile.totals(), _profiled_steps(profile, selector)
    if len(totals) and not steps:
        profile = profile.noting("the ops belong to no step, so each worker's totals count as one")
        steps = len(profile.workers)
    sums: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    columns = totals.op_ids.tolist(), totals["self_ns"].tolist(), totals["count"].tolist()
    for op_id, self_ns, count in zip(*columns, strict=True):
        entry = sums[_NAMES[by](profile.op(op_id))]
        entry[0] += self_ns
        entry[1] += count
    times = StepTimes.of(profile.steps)
    return Side(
        {name: Cost(self_ns / steps, count / steps) for name, (self_ns, count) in sums.items()},
        {kind: float(np.median(times.duration_ns[times.profiled == kind])) for kind in set(times.profiled.tolist())},
        profile.coverage(),
    )


def compare(before: Side, after: Side, limit: int) -> DiffResponse:
    response = DiffResponse(before=before.coverage, after=after.coverage)
    # Profiling slows a step, so like is compared with like, and steps that were left alone if possible.
    if alike := before.step_ns.keys() & after.step_ns.keys():
        response.step.CopyFrom(_row("step", *(Cost(side.step_ns[min(alike)], 1) for side in (before, after))))
    if before.costs and after.costs:
        names = before.costs.keys() | after.costs.keys()
        rows = [_row(name, before.costs.get(name), after.costs.get(name)) for name in names]
        rows.sort(key=lambda row: (-abs(row.change_ns), row.name))
        response.rows.extend(rows[: limit or None])
        response.total_rows = len(rows)
        response.ops.CopyFrom(_row("ops", _total(before), _total(after)))
    else:
        label, side = ("after", after) if before.costs else ("before", before)
        if not alike:
            raise InputError("; ".join([f"nothing to compare: the {label} side has no ops", *side.coverage.notes]))
        getattr(response, label).notes.append("it has no ops, so only step times are compared")
    parts = [(text, getattr(response, name)) for name, text in (("step", "A step"), ("ops", "The ops' time in a step"))]
    response.sentence = " ".join(f"{text} {_went(row)}." for text, row in parts if row.name)
    return response


def _profiled_steps(profile: Profile, selector: Selector) -> int:
    """How many steps of single workers the totals stand for, which depends on the tier that they came from."""
    if not selects_steps(selector):
        return sum(worker.counts.profiled for worker in profile.workers.values() if worker.totals)
    if ALL in profile.workers:
        return sum(window.worker_steps for window in profile.op_history)
    return len({(one.worker, one.stream, one.batch.step) for one in profile.events})


def _total(side: Side) -> Cost:
    return Cost(*(sum(column) for column in zip(*side.costs.values(), strict=True)))


def _row(name: str, before: Cost | None, after: Cost | None) -> DiffRow:
    status = "appeared" if before is None else "went" if after is None else ""
    before, after = before or Cost(), after or Cost()
    before_ns, after_ns = (min(round(cost.self_ns), 2**63 - 1) for cost in (before, after))
    return DiffRow(
        name=name,
        before_ns=before_ns,
        after_ns=after_ns,
        change_ns=after_ns - before_ns,
        change_pct=100 * (after_ns - before_ns) / before_ns if before_ns else None,
        before_count=before.runs,
        after_count=after.runs,
        status=status,
    )


def _went(row: DiffRow) -> str:
    change = f" ({percent_change(row.change_pct)})" if row.HasField("change_pct") else ""
    return f"went from {duration(row.before_ns)} to {duration(row.after_ns)}{change}"
