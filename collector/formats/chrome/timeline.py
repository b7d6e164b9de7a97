"""A profile's retained events as a Chrome trace, which Perfetto and chrome://tracing open."""

import heapq
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, groupby, pairwise
from typing import Any, BinaryIO

import numpy as np

from collector.formats.chrome import trace_json
from collector.formats.chrome.trace_json import micros
from collector.model.errors import InputError
from collector.model.history.steps import StepRows, worker_key
from collector.model.profile import Profile, WorkerEvents
from collector.model.recording import is_accelerator
from collector.model.selection import coverage_of_steps
from collector.model.tfprof.rules import producer
from collector.model.tracing.events import EventBatch
from collector.model.tracing.intervals import Times
from collector.model.tracing.ops import Kind, Op
from collector.proto.v1.query_pb2 import Coverage

_FIGURES = ("flops", "bytes_accessed", "requested_bytes", "peak_bytes", "output_bytes")
_WORDS = ("label", "details")
_CRITICAL = "critical_path_ns"
_STEPS_LANE = "steps"
_NO_STEP = (0, -2)

CriticalTimes = Callable[[Sequence[WorkerEvents]], Mapping[EventBatch, Times]]
"""Gives each of one worker's events its time on the critical path."""


@dataclass(slots=True)
class _Span:
    """An event, or without `op` a step. `step` is the stream and the step index."""

    name: str
    op: Op | None
    device: str
    lane: str
    start_ns: int
    end_ns: int
    args: dict[str, Any]
    step: tuple[int, int]
    flow: int = 0
    bytes_in_use: int = 0
    pid: int = 0
    tid: int = 0


def write_timeline(
    profile: Profile, out: BinaryIO, *, op_ids: Collection[int] | None = None, critical: CriticalTimes | None = None
) -> Coverage:
    """Writes `timeline_chunks`, and says which steps they hold."""
    for chunk in timeline_chunks(profile, op_ids=op_ids, critical=critical):
        out.write(chunk)
    return coverage_of_steps(profile, sorted({one.batch.step.number for one in profile.events if one.batch.step}))


def timeline_chunks(
    profile: Profile, *, op_ids: Collection[int] | None = None, critical: CriticalTimes | None = None
) -> Iterator[bytes]:
    """The events of all ops, or of `op_ids`. Holds one worker's at a time. Raises at once where there are none."""
    if not profile.events:
        raise InputError(
            "the selection has no retained events for a timeline; only recent profiled steps keep theirs, "
            "and an OpMetricsDb has none"
        )
    writer = _Writer(profile, None if op_ids is None else set(op_ids), critical)
    return trace_json.document(writer.events(), writer.base_ns)


class _Writer:
    def __init__(self, profile: Profile, wanted: set[int] | None, critical: CriticalTimes | None) -> None:
        self._profile = profile
        self._wanted = wanted
        self._critical = critical
        self._steps = _steps_with_events(profile)
        self._pids, self._arrow_ids = count(1), count(1)
        self.base_ns = min([*(one.batch.base_ns for one in profile.events), *self._steps["start_ns"].tolist()])

    def events(self) -> Iterator[str]:
        ordered = sorted(self._profile.events, key=lambda one: one.worker)
        for worker, own in groupby(ordered, lambda one: one.worker):
            yield from self._of_worker(worker, list(own))

    def _of_worker(self, worker: str, events: Sequence[WorkerEvents]) -> Iterator[str]:
        critical_ns = self._critical(events) if self._critical else {}
        spans = [span for one in events for span in self._op_spans(one, critical_ns.get(one.batch))]
        if not spans:
            return
        first_device = min({span.device for span in spans}, key=lambda device: (is_accelerator(device), device))
        spans += _step_spans(self._steps[self._steps["worker"] == worker_key(worker)], first_device, self.base_ns)
        spans.sort(key=lambda span: (span.device, span.op is not None, span.lane, span.start_ns, -span.end_ns))
        for device, members in groupby(spans, lambda span: span.device):
            yield from _process(f"{worker} {device}", next(self._pids), list(members))

        by_step = defaultdict(list)
        for span in sorted(spans, key=lambda span: span.start_ns):
            by_step[span.step].append(span)
        for step in by_step.values():
            for name, find_arrows in _ARROWS.items():
                for source, target in find_arrows(step):
                    yield from self._arrow(name, source, target)

    def _arrow(self, name: str, source: _Span, target: _Span) -> Iterator[str]:
        flow = f'"name":"{name}","cat":"{name}","id":{next(self._arrow_ids)}'
        for phase, end in (('"s"', source), ('"f","bp":"e"', target)):
            yield f'{{"ph":{phase},{flow},"pid":{end.pid},"tid":{end.tid},"ts":{micros(end.start_ns)}}}'

    def _op_spans(self, events: WorkerEvents, critical_ns: Times | None) -> Iterator[_Span]:
        batch = events.batch
        step = (events.stream, batch.step.ordinal if batch.step else -1)
        op_ids = [op_id for op_id in batch.op_ids.tolist() if self._wanted is None or op_id in self._wanted]
        ops = {op_id: self._profile.op(op_id) for op_id in op_ids}
        step_args = {"step": batch.step.number} if batch.step else {}
        op_args = {op_id: _op_args(op) | step_args for op_id, op in ops.items()}

        own_args: dict[str, list[Any]] = {name: batch.words(name) for name in _WORDS if name in batch.packed}
        own_args |= {name: batch.column(name).tolist() for name in _FIGURES if name in batch.packed}
        if critical_ns is not None:
            own_args[_CRITICAL] = critical_ns.tolist()

        columns = (batch.column(name).tolist() for name in ("start_ns", "duration_ns", "flow", "bytes_in_use"))
        rows = zip(batch.op_id.tolist(), batch.words("lane"), *columns, strict=True)
        for index, (op_id, lane, start_ns, duration_ns, flow, in_use) in enumerate(rows):
            if op := ops.get(op_id):
                args = {name: values[index] for name, values in own_args.items() if values[index]} | op_args[op_id]
                lane = f"{lane} copies".lstrip() if op.kind is Kind.COPY else lane or "ops"
                start_ns -= self.base_ns
                yield _Span(op.name, op, batch.device, lane, start_ns, start_ns + duration_ns, args, step, flow, in_use)


def _steps_with_events(profile: Profile) -> StepRows:
    keys = {(worker_key(one.worker), one.stream, one.batch.step.ordinal) for one in profile.events if one.batch.step}
    steps = profile.steps[(profile.steps["finished"] > 0) & (profile.steps["profiled"] > 0)]
    return steps[np.array([key in keys for key in steps.step_keys()], bool)]


def _op_args(op: Op) -> dict[str, Any]:
    args = {
        "type": op.type if op.type != op.name else "",
        "scope": "/".join(op.scope),
        "source": str(op.stack[-1]) if op.stack else "",
    }
    return {name: value for name, value in args.items() if value}


def _step_spans(steps: StepRows, device: str, base_ns: int) -> Iterator[_Span]:
    columns = (steps[name].tolist() for name in ("step", "start_ns", "finish_ns", "failed"))
    for number, start_ns, finish_ns, failed in zip(*columns, strict=True):
        args = {"step": number, "failed": bool(failed)}
        start_ns, finish_ns = start_ns - base_ns, finish_ns - base_ns
        yield _Span(f"step {number}", None, device, _STEPS_LANE, start_ns, finish_ns, args, _NO_STEP)


def _process(name: str, pid: int, spans: Sequence[_Span]) -> Iterator[str]:
    """One core's spans, which come ordered by lane and start. Gives each its process and thread."""
    yield trace_json.title(name, pid)
    tids: dict[tuple[bool, str, int], int] = {}
    for (is_step, lane), members in groupby(spans, lambda span: (span.op is None, span.lane)):
        for span, track in _tracks(members):
            if (is_step, lane, track) not in tids:
                tids[is_step, lane, track] = len(tids) + 1
                yield trace_json.title(f"{lane} (overlap {track})" if track else lane, pid, len(tids))
            span.pid, span.tid = pid, tids[is_step, lane, track]
            category = span.op.kind.label if span.op else "step"
            duration_ns = span.end_ns - span.start_ns
            yield trace_json.span(span.name, category, pid, span.tid, span.start_ns, duration_ns, span.args)
    for end_ns, in_use in sorted((span.end_ns, span.bytes_in_use) for span in spans if span.bytes_in_use):
        yield f'{{"ph":"C","name":"memory","pid":{pid},"ts":{micros(end_ns)},"args":{{"bytes in use":{in_use}}}}}'


def _tracks(spans: Iterator[_Span]) -> Iterator[tuple[_Span, int]]:
    """The spans of a thread must nest, so one that would cross another's end moves to a spare track that is free."""
    open_ends: list[int] = []
    spare: list[tuple[int, int]] = []  # a heap of (end of its last span, track)
    for span in spans:
        while open_ends and open_ends[-1] <= span.start_ns:
            open_ends.pop()
        if not open_ends or span.end_ns <= open_ends[-1]:
            open_ends.append(span.end_ns)
            yield span, 0
        else:
            track = heapq.heappop(spare)[1] if spare and spare[0][0] <= span.start_ns else len(spare) + 1
            heapq.heappush(spare, (span.end_ns, track))
            yield span, track


def _launches(step: Sequence[_Span]) -> Iterator[tuple[_Span, _Span]]:
    """From each launch to its kernels. `step` is ordered by start, so no arrow points back in time."""
    launches: dict[int, _Span] = {}
    for span in step:
        if span.flow and not is_accelerator(span.device):
            launches[span.flow] = span
        elif span.flow in launches:
            yield launches[span.flow], span


def _graph_edges(step: Sequence[_Span]) -> Iterator[tuple[_Span, _Span]]:
    """To each op from the latest start of each of its inputs, on its own device if the input ran there."""
    runs: dict[tuple[str, str | None], list[_Span]] = defaultdict(list)
    if not any(span.op and span.op.inputs for span in step):
        return
    for span in step:
        runs[span.name, span.device].append(span)
        runs[span.name, None].append(span)
    for span in step:
        for name in dict.fromkeys(map(producer, span.op.inputs if span.op else ())):
            earlier = runs.get((name, span.device)) or runs.get((name, None), [])
            position = bisect_right(earlier, span.start_ns, key=lambda run: run.start_ns)
            if position and earlier[position - 1] is not span:
                yield earlier[position - 1], span


def _critical_crossings(step: Sequence[_Span]) -> Iterator[tuple[_Span, _Span]]:
    """Along the critical path, wherever it goes over to another thread or stream."""
    for earlier, later in pairwise(span for span in step if _CRITICAL in span.args):
        if (earlier.device, earlier.lane) != (later.device, later.lane):
            yield earlier, later


_ARROWS = {"launch": _launches, "input": _graph_edges, "critical_path": _critical_crossings}
