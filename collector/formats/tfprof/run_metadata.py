"""TensorFlow's `RunMetadata` as a recording of one step."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from collector.formats.bad_times import clock_shift, find_strays, is_possible, lost_warnings, other_clock_warning
from collector.formats.tfprof.input_shapes import InputShapes
from collector.model.errors import InputError
from collector.model.recording import Recording, Step, is_accelerator
from collector.model.tracing.events import EventBatch, StepId
from collector.model.tracing.ops import Op
from collector.proto.v1.step_stats_pb2 import RunMetadata
from collector.wire.node_stats import NodeEvent, node_event, node_events, node_op

_EXECUTOR = re.compile(r"[/:](cpu|gpu):\d+$")


def read_run_metadata(
    run_metadata: RunMetadata, *, worker: str, step: int, warn: Callable[[str], None] | None = None
) -> Recording:
    """The step's index is its number, so that recordings of one step group together. It spans its events.

    With `warn`, an event whose time is impossible is skipped. Without, it is kept for validation to refuse.
    """
    if step < 0:
        raise InputError(f"the step number {step} is negative")
    step_id = StepId(step, step)
    traced = [(stats.device.lower(), stats.node_stats) for stats in run_metadata.step_stats.dev_stats]
    repeats = _repeating(tuple(device for device, node_stats in traced if node_stats))

    shapes = InputShapes(run_metadata)
    ops: dict[int, Op] = {}
    batches = []
    lost = 0
    for device, node_stats in traced:
        if device in repeats:
            continue
        copies = device.endswith("/memcpy")
        events = []
        for stats in node_stats[:]:  # a slice is a plain list, which is far quicker to walk
            label = stats.timeline_label
            op = _op(stats.node_name, label, copies)
            if op.type or op.id not in ops:
                ops[op.id] = op
            events.append(node_event(op.id, stats, label, shapes=shapes.text_of(op.name)))
        timed = _with_true_times(events) if warn else events
        if timed:
            batches.append(node_events(device, step_id, timed))
        lost += len(events) - len(timed)
    if lost and not batches:
        raise InputError("the times of all the RunMetadata's events are negative or out of range; record it again")
    if not batches:
        raise InputError("the RunMetadata has no step stats; run the step with trace_level=FULL_TRACE")

    warn = warn or _ignore
    for warning in lost_warnings(lost):
        warn(warning)
    return step_recording(list(ops.values()), batches, worker=worker, step=step_id, warn=warn)


def _ignore(warning: str) -> None:
    pass


def step_recording(
    ops: Sequence[Op],
    batches: Sequence[EventBatch],
    *,
    worker: str,
    step: StepId,
    warn: Callable[[str], None] = _ignore,
) -> Recording:
    """Puts the devices' events on one clock, and gives them a step that spans them."""
    batches = _on_one_clock(batches, warn)
    start_ns = min(batch.base_ns for batch in batches)
    record = Step(step, start_ns, max(map(_end_ns, batches)), profiled=True)
    return Recording(worker, ops=ops, events=batches, steps=[record])


def _with_true_times(events: Sequence[NodeEvent]) -> list[NodeEvent]:
    possible = [event for event in events if is_possible(event.start_ns, event.duration_ns)]
    starts_ns = np.array([event.start_ns for event in possible], np.int64)
    durations_ns = np.array([event.duration_ns for event in possible], np.int64)
    strays = find_strays(starts_ns, durations_ns).tolist()
    return [event for event, is_stray in zip(possible, strays, strict=True) if not is_stray]


def _on_one_clock(batches: Sequence[EventBatch], warn: Callable[[str], None]) -> list[EventBatch]:
    """Some versions of TensorFlow count a GPU's streams from the start of the trace, and the executor from 1970."""
    host = [batch for batch in batches if not is_accelerator(batch.device)]
    others = [batch for batch in batches if host and is_accelerator(batch.device) and _shift_ns([batch], host)]
    if not others:
        return list(batches)
    shift_ns = _shift_ns(others, host)
    for batch in others:
        warn(other_clock_warning(batch.device))
    return [replace(batch, base_ns=batch.base_ns + shift_ns) if batch in others else batch for batch in batches]


def _shift_ns(batches: Sequence[EventBatch], host: Sequence[EventBatch]) -> int:
    starts_ns = np.concatenate([batch.column("start_ns") for batch in batches])
    return clock_shift(starts_ns, min(batch.base_ns for batch in host), max(map(_end_ns, host)))


def _end_ns(batch: EventBatch) -> int:
    return int((batch.column("start_ns") + batch.column("duration_ns")).max())


@lru_cache(maxsize=16384)
def _op(node_name: str, label: str, is_copy: bool) -> Op:
    """On a GPU's streams an op is named `node:Type`, and a copy `node:MEMCPYHtoD`, which is not that node's time."""
    name, _, suffix = node_name.partition(":")
    if is_copy or suffix.startswith("MEMCPY"):
        return node_op(suffix or name, suffix or name, is_copy=True)
    labelled_type = label.partition(" = ")[2].partition("(")[0]
    if labelled_type.isidentifier():
        return node_op(name, labelled_type)
    return node_op(name, suffix if suffix.isidentifier() else "")


@lru_cache(maxsize=64)
def _repeating(devices: Sequence[str]) -> frozenset[str]:
    """The devices whose events another one has too: single streams beside `stream:all`, and the host's tracer."""
    merged = {device.removesuffix("all") for device in devices if device.endswith("stream:all")}
    repeats = {device for device in devices if device.rstrip("0123456789") in merged}
    if any(map(_EXECUTOR.search, devices)):
        repeats.update(device for device in devices if device.endswith("/host:cpu"))
    return frozenset(repeats)
