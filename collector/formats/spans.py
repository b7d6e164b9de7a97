"""Turns timed spans into a recording, for the formats in which an event says by itself which op it is."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collector.formats.bad_times import clock_shift, cut_overruns, find_strays, is_possible, other_clock_warning
from collector.formats.step_markers import by_step_and_core, marked_steps, step_at
from collector.model.recording import Recording, Step, is_accelerator
from collector.model.tracing.events import EventBatch, StepId
from collector.model.tracing.ops import Op


@dataclass(slots=True)
class Span:
    """One execution of an op. A launch and its kernels share a `flow`.

    `issued_ps` is the time that decides its step, where that is not its start.
    """

    op: Op
    device: str
    lane: str
    start_ps: int
    duration_ps: int
    nested_ps: int = 0
    flow: int = 0
    details: str = ""
    flops: int = 0
    bytes_accessed: int = 0
    issued_ps: int | None = None

    @property
    def end_ps(self) -> int:
        return self.start_ps + self.duration_ps


@dataclass(slots=True)
class Mended:
    """The spans whose times can be true, how many others there were, and warnings on the clocks that were moved."""

    spans: list[Span] = field(default_factory=list)
    lost: int = 0
    warnings: list[str] = field(default_factory=list)


def mend_times(spans: Sequence[Span]) -> Mended:
    by_clock: defaultdict[str, list[Span]] = defaultdict(list)
    for span in spans:
        if is_possible(span.start_ps // 1000, span.duration_ps // 1000):
            by_clock[span.device if is_accelerator(span.device) else "host"].append(span)
    for clock, own in by_clock.items():
        durations_ns = np.array([span.duration_ps // 1000 for span in own], np.int64)
        strays = find_strays(_starts_ns(own), durations_ns)
        by_clock[clock] = [span for span, is_stray in zip(own, strays.tolist(), strict=True) if not is_stray]

    mended = Mended([span for own in by_clock.values() for span in own])
    mended.lost = len(spans) - len(mended.spans)
    if host := by_clock.pop("host", None):
        host_start_ns = min(span.start_ps for span in host) // 1000
        host_end_ns = max(span.end_ps for span in host) // 1000
        for device, own in by_clock.items():
            if own and (shift_ns := clock_shift(_starts_ns(own), host_start_ns, host_end_ns)):
                mended.warnings.append(other_clock_warning(device))
                for span in own:
                    span.start_ps += shift_ns * 1000
    return mended


def cut_stream_overruns(stream: Iterable[Span]) -> list[str]:
    """Cuts the launched kernels of one stream whose durations are impossible, and returns their names."""
    kernels = sorted((span for span in stream if span.flow), key=lambda span: span.start_ps)
    stated_ns = np.array([span.duration_ps // 1000 for span in kernels], np.int64)
    launches = np.array([span.flow for span in kernels], np.int64)
    possible_ns = cut_overruns(_starts_ns(kernels), stated_ns, launches)

    names = []
    for index in np.flatnonzero(possible_ns != stated_ns).tolist():
        kernels[index].duration_ps = int(possible_ns[index]) * 1000
        names.append(kernels[index].op.name)
    return names


def subtract_nested(lane: Iterable[Span]) -> None:
    """Sets `nested_ps` for the spans of one thread. A child that outlives its parent takes only what they share."""
    running: list[Span] = []
    for span in sorted(lane, key=lambda span: (span.start_ps, -span.duration_ps)):
        while running and running[-1].end_ps <= span.start_ps:
            running.pop()
        if running:
            parent = running[-1]
            parent.nested_ps += min(span.end_ps, parent.end_ps) - span.start_ps
        running.append(span)


def recording_of(spans: Sequence[Span], steps: Sequence[Step]) -> Recording:
    """A recording with no worker's name. Without `steps` all is one step, numbered 0."""
    if not spans:
        return Recording()
    starts_ns = _starts_ns(spans)
    if steps:
        issued_ps = [span.start_ps if span.issued_ps is None else span.issued_ps for span in spans]
        step_of_span = step_at(steps, np.array([time_ps // 1000 for time_ps in issued_ps], np.int64))
    else:
        finish_ns = (max(span.end_ps for span in spans) + 999) // 1000
        steps = marked_steps([(int(starts_ns.min()), finish_ns, 0)])
        step_of_span = np.zeros(len(spans), np.intp)

    _, core_of_span = np.unique([span.device for span in spans], return_inverse=True)
    batches = [
        _batch([spans[member] for member in members.tolist()], step)
        for step, _, members in by_step_and_core(steps, step_of_span, core_of_span, starts_ns)
    ]
    ops: dict[int, Op] = {}
    for span in spans:
        ops[span.op.id] = span.op.merge(ops.get(span.op.id, span.op))
    return Recording(ops=list(ops.values()), events=batches, steps=steps)


def _starts_ns(spans: Sequence[Span]) -> NDArray[np.int64]:
    return np.array([span.start_ps // 1000 for span in spans], np.int64)


def _batch(spans: Sequence[Span], step: StepId | None) -> EventBatch:
    duration_ns, duration_ps = np.divmod([span.duration_ps for span in spans], 1000)
    self_ns, self_ps = np.divmod([span.duration_ps - span.nested_ps for span in spans], 1000)
    columns: dict[str, Any] = {
        "duration_ps": duration_ps,
        "self_ns": self_ns,
        "self_ps": self_ps,
        "lane": [span.lane for span in spans],
        "details": [span.details for span in spans],
        "flow": [span.flow for span in spans],
        "flops": [span.flops for span in spans],
        "bytes_accessed": [span.bytes_accessed for span in spans],
    }
    op_ids = [span.op.id for span in spans]
    return EventBatch.of(spans[0].device, step, op_ids, _starts_ns(spans), duration_ns, **columns)
