"""The critical path by op: what would shorten a step if it were faster."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from collector.analysis.device_time.activity import Activity
from collector.analysis.device_time.critical_path import BETWEEN_STEPS, GAP, PYTHON, Path, find_path
from collector.analysis.device_time.op_index import OpIndex
from collector.analysis.device_time.spans import (
    StepSpans,
    by_stream,
    by_stretch,
    by_worker,
    coverage_of_events,
    step_numbers,
)
from collector.model.errors import InputError
from collector.model.profile import Profile, WorkerEvents
from collector.model.tracing.events import EventBatch
from collector.model.tracing.intervals import Times, sums_by
from collector.proto.v1.device_time_pb2 import CriticalPathRequest, CriticalPathResponse

_By = CriticalPathRequest


class _Part(NamedTuple):
    """Something that has time on the path."""

    side: str
    kind: str
    type: str
    path: str
    line: str = ""


def _no_op(side: str, kind: str, name: str, line: str = "") -> _Part:
    return _Part(side, kind, name, name, line)


_GAPS = _no_op("device", "gap", "(gaps between device ops)")
_BETWEEN_STEPS = _no_op("host", "gap", "(between steps)")


class CriticalPaths:
    """Takes events a few workers at a time. Each worker has a path of its own, and the answer is their mean."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._ops = OpIndex(profile)
        self._spans = StepSpans(profile)
        self._time_ns: Counter[_Part] = Counter()
        self._steps = 0  # each worker's count on their own
        self._numbers: set[int] = set()
        self._lacks_launches = False

    def add(self, events: Iterable[WorkerEvents]) -> None:
        for _, own in by_worker(events):
            self._numbers |= step_numbers(own)
            for activity, path in self._paths(own):
                self._steps += len({batch.step for batch in activity.batches} - {None}) or 1
                self._lacks_launches |= bool(activity.on_device.any() and (activity.launch < 0).all())
                self._add_ops(activity, path)
                self._add_python(activity, path)

    def time_by_event(self, events: Sequence[WorkerEvents]) -> dict[EventBatch, Times]:
        """For each of one worker's events, its time on the path."""
        found: dict[EventBatch, Times] = {}
        for activity, path in self._paths(events):
            in_op = path.row >= 0
            time_ns = np.zeros(len(activity.op), np.int64)
            np.add.at(time_ns, path.row[in_op], path.length_ns[in_op])
            found.update(zip(activity.batches, np.split(time_ns, activity.first_rows[1:-1]), strict=True))
        return found

    def response(self, request: CriticalPathRequest) -> CriticalPathResponse:
        if request.by not in _By.By.values():
            raise InputError(f"cannot group by {request.by}")
        groups: defaultdict[tuple[str, str], Counter[_Part]] = defaultdict(Counter)
        for part, time_ns in (+self._time_ns).items():
            groups[_name(part, request.by), part.side][part] = time_ns

        whole_ns, steps = self._time_ns.total(), max(self._steps, 1)
        response = CriticalPathResponse(
            coverage=coverage_of_events(self._profile, self._numbers),
            total_rows=len(groups),
            step_ns=whole_ns // steps,
            device_ns=sum(time_ns for part, time_ns in self._time_ns.items() if part.side == "device") // steps,
        )
        ranked = sorted(groups.items(), key=lambda group: (-group[1].total(), group[0]))
        for (name, side), parts in ranked[: request.limit or None]:
            largest = max(sorted(parts), key=parts.__getitem__)
            row = response.rows.add(name=name, side=side, kind=largest.kind, type=largest.type, line=largest.line)
            row.time_ns, row.share = parts.total() // steps, parts.total() / whole_ns

        if not self._steps:
            response.coverage.notes.append(
                "no events are retained here, and a critical path needs them; it covers the latest profiled steps"
            )
        if self._lacks_launches:
            response.coverage.notes.append("no launch is linked to a device op here, so the path cannot cross over")
        return response

    def _paths(self, events: Sequence[WorkerEvents]) -> Iterator[tuple[Activity, Path]]:
        for stream in by_stream(events):
            for stretch in by_stretch(stream):
                activity = Activity(stretch, self._ops, self._spans.of(stretch))
                yield activity, find_path(activity)

    def _add_ops(self, activity: Activity, path: Path) -> None:
        in_op = path.row >= 0
        rows, lengths_ns = path.row[in_op], path.length_ns[in_op]
        for side, own in (("device", activity.on_device[rows]), ("host", ~activity.on_device[rows])):
            for number, time_ns in sums_by(activity.op[rows[own]], lengths_ns[own]).items():
                op = self._ops.ops[number]
                self._time_ns[_Part(side, op.kind.label, op.type_or_name, op.path, self._ops.line(number))] += time_ns
        self._time_ns[_GAPS] += int(path.length_ns[path.row == GAP].sum())
        self._time_ns[_BETWEEN_STEPS] += int(path.length_ns[path.row == BETWEEN_STEPS].sum())

    def _add_python(self, activity: Activity, path: Path) -> None:
        is_python = path.row == PYTHON
        for line, _, time_ns in activity.python_places(path.end_ns[is_python], path.length_ns[is_python]):
            self._time_ns[_no_op("host", "python", "(outside every op)", line)] += time_ns


def _name(part: _Part, by: int) -> str:
    if by == _By.BY_LINE:
        return part.line or (part.type if part.kind == "gap" else "(no line)")
    return part.path if by == _By.BY_OP else part.type
