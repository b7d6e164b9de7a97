"""The one place that decides what may enter the journal. It needs no run state; what passes cannot fail the fold."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from google.protobuf.message import Message

from collector.model.errors import InputError, LimitError
from collector.model.events import EventBatch, StepId
from collector.model.history import op_vitals
from collector.model.ops import Op
from collector.model.pulses import Pulse
from collector.model.recording import Recording, Step
from collector.model.totals import largest
from collector.model.xprof import op_metrics
from collector.proto.v1.batch_pb2 import Batch
from collector.proto.v1.ingest_pb2 import RecordOneOpRequest, StepDoneRequest
from collector.wire import calls
from collector.wire.batches import decode
from collector.wire.limits import (
    MAX_BATCH_BYTES,
    MAX_DURATION_NS,
    MAX_ERROR_LENGTH,
    MAX_FRAME_TEXT_LENGTH,
    MAX_INFO_BYTES,
    MAX_LABEL_LENGTH,
    MAX_PULSE_BYTES,
    MAX_VITAL_NAME_LENGTH,
    MAX_VITAL_VALUE,
    MAX_VITALS,
    Limits,
)
from collector.wire.workers import encode_info, encode_pulse

_RUN_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_LARGEST = 2**63 - 2


def check_run_name(run: str) -> None:
    if not (isinstance(run, str) and _RUN_NAME.fullmatch(run)):
        raise InputError(
            f"the run name {run!r:.140} is not allowed: use up to 128 letters, digits, '.', '_' and '-', "
            "starting with a letter or a digit"
        )


def check_label(what: str, name: str) -> None:
    if not isinstance(name, str):
        raise InputError(f"a {what}'s name must be text, not {name!r}")
    if not 0 < len(name) <= MAX_LABEL_LENGTH:
        raise InputError(f"a {what} needs a name of 1 to {MAX_LABEL_LENGTH} characters, not {len(name)}")


def check_batch(batch: Batch, limits: Limits) -> None:
    _check_message(batch)
    _check_range("dropped_steps", batch.dropped_steps, 2**40)
    _check_length("the error with which the worker ended", batch.idle.error, MAX_ERROR_LENGTH)
    check_recording(decode(batch), limits)


def check_recording(recording: Recording, limits: Limits) -> None:
    for op in recording.ops:
        _check_op(op, limits)
    for core in recording.cores:
        check_label("device", core.device)
        _check_text("a core's model", core.model, limits)
        rates = (core.clock_ghz, core.peak_flops_per_second, core.peak_bytes_per_second)
        if not all(math.isfinite(rate) and rate >= 0 for rate in rates):
            raise InputError(f"the rates of {core.device} must be finite and not negative")
    for events in recording.events:
        _check_events(events)
    for step in recording.steps:
        _check_step(step, limits)
    _check_stacks(recording)
    if recording.pulse:
        _check_pulse(recording.pulse)
    if recording.info:
        _check_size("the worker's description", encode_info(recording.info), MAX_INFO_BYTES)
    for device, db in recording.op_metrics:
        check_label("device", device)
        op_metrics.check(db)
        for row in db.metrics_db:
            _check_text("an op's name or category", max(row.name, row.category, key=len), limits)


def check_one_op(call: RecordOneOpRequest, limits: Limits) -> None:
    _check_message(call)
    check_label("device", call.device)
    _check_step_id(StepId(call.step.index, call.step.number))
    # Before the op is made, since that is cached.
    _check_text("an op's name or type", max(call.stats.node_name, call.op_type, key=len), limits)
    op, event = calls.one_op(call)
    _check_op(op, limits)
    _check_range("the op's duration_ns", event.duration_ns, MAX_DURATION_NS)
    for name, value in zip(event._fields[1:], event[1:], strict=True):
        if isinstance(value, int) and not 0 <= value <= _LARGEST - MAX_DURATION_NS:
            _check_range(f"the op's {name}", value, _LARGEST - MAX_DURATION_NS)


def check_step_done(call: StepDoneRequest, limits: Limits) -> None:
    _check_message(call)
    _check_step(calls.step_done(call, StepId(call.step.index, call.step.number)), limits)


def _check_message(message: Batch | RecordOneOpRequest | StepDoneRequest) -> None:
    if (size := message.ByteSize()) > MAX_BATCH_BYTES:
        raise LimitError(f"the message has {size} bytes; the limit for a batch or a single op is {MAX_BATCH_BYTES}")
    check_run_name(message.run)
    check_label("worker", message.worker)
    sequence = message.sequence
    if sequence.lowest_held > sequence.number:
        raise InputError(f"lowest_held is {sequence.lowest_held}, above the message's own number {sequence.number}")


def _check_op(op: Op, limits: Limits) -> None:
    if not op.name:
        raise InputError("an op needs a name")
    _check_text("an op's name, type or scope", max(op.name, op.type, op.launcher, *op.scope, key=len), limits)
    depth = max(len(op.stack), len(op.scope) + op.node * op.name.count("/"))
    if depth > limits.max_depth:
        raise LimitError(f"op {op.name[:80]!r} has a stack or scope {depth} deep; max_depth is {limits.max_depth}")


def _check_text(what: str, text: str, limits: Limits) -> None:
    if len(text) > limits.max_name_length:
        raise LimitError(f"{what} has {len(text)} characters; max_name_length is {limits.max_name_length}")


def _check_events(events: EventBatch) -> None:
    check_label("device", events.device)
    if events.step is not None:
        _check_step_id(events.step)
    _check_range("base_ns", events.base_ns, _LARGEST - MAX_DURATION_NS)
    bounds = {
        "op": len(events.op_ids) - 1,
        "start_ns": _LARGEST - MAX_DURATION_NS - events.base_ns,
        "duration_ns": MAX_DURATION_NS,
        "lane": len(events.lanes) - 1,
        "label": len(events.texts) - 1,
        "details": len(events.texts) - 1,
        "shapes": len(events.texts) - 1,
        "collective": len(events.texts) - 1,
        "python_line": len(events.texts) - 1,
        "duration_ps": 999,
        "self_ps": 999,
    }
    for name, values in events.packed.items():
        limit = bounds.get(name, _LARGEST)
        if limit < 256**values.itemsize:
            _check_range(f"a value in column {name}", largest(values), limit)
    used = np.zeros(len(events.op_ids), bool)
    used[events.packed["op"].astype(np.intp)] = True
    if np.count_nonzero(used) < len(used):
        raise InputError("op_ids lists an op that no event uses")
    if "self_ns" in events.packed and (events.packed["self_ns"] > events.packed["duration_ns"]).any():
        raise InputError("an event's self_ns is greater than its duration_ns")
    for peak in events.memory_peaks:
        check_label("device", peak.device)
        for figure in (peak.time_ns, peak.allocated_bytes, peak.reserved_bytes, sum(peak.alive_bytes.values())):
            _check_range("a figure of a memory peak", figure, _LARGEST)


def _check_step(step: Step, limits: Limits) -> None:
    _check_step_id(step.id)
    for name in ("start_ns", "finish_ns", "cleanup_ns"):
        _check_range(f"the step's {name}", getattr(step, name), _LARGEST)
    if step.finish_ns < step.start_ns:
        raise InputError("the step finishes before it starts")
    _check_range("the step's duration in ns", step.finish_ns - step.start_ns, MAX_DURATION_NS)
    _check_range("the step's number of ops", step.expected_events, 2**40)
    _check_range("the step's overhead_ns", step.overhead_ns, MAX_DURATION_NS)
    _check_text("the step's status message", step.status_message, limits)
    if step.vitals:
        _check_vitals(step.vitals)


def check_vital_name(name: str) -> None:
    if not 0 < len(name) <= MAX_VITAL_NAME_LENGTH:
        raise LimitError(f"the vital {name[:100]!r} needs a name of 1 to {MAX_VITAL_NAME_LENGTH} characters")
    if name.startswith(op_vitals.PREFIX):
        raise InputError(f"the vital {name!r} needs another name: the daemon's own start with {op_vitals.PREFIX!r}")


@lru_cache(maxsize=256)  # a job's steps mostly have the same
def _check_vital_names(names: tuple[str, ...]) -> None:
    if len(names) > MAX_VITALS:
        raise LimitError(f"a step has {len(names)} vitals; the limit is {MAX_VITALS}")
    for name in names:
        check_vital_name(name)


def _check_vitals(vitals: Mapping[str, int]) -> None:
    _check_vital_names(tuple(vitals))
    if min(vitals.values()) < 0 or max(vitals.values()) > MAX_VITAL_VALUE:
        for name, value in vitals.items():
            _check_range(f"the vital {name!r}", value, MAX_VITAL_VALUE)


def _check_stacks(recording: Recording) -> None:
    for node in recording.stack_nodes:
        for text in (node.frame.file, node.frame.function):
            _check_length("a frame's file or function", text, MAX_FRAME_TEXT_LENGTH)
    for samples in recording.stack_samples:
        _check_range("the samples' last step", samples.last_step, 2**62)
        _check_range("the samples' first step", samples.first_step, samples.last_step)
        _check_range("the samples' time in ns", sum(samples.weights_ns.values()), MAX_DURATION_NS)
        _check_range("a stack's time in ns", min(samples.weights_ns.values(), default=0), MAX_DURATION_NS)


def _check_pulse(pulse: Pulse) -> None:
    _check_range("the pulse's step", pulse.after_step or 0, 2**62)
    _check_range("the pulse's elapsed_ns", pulse.elapsed_ns, MAX_DURATION_NS)
    _check_range("the pulse's still_ns", pulse.still_ns, MAX_DURATION_NS)
    _check_size("the pulse", encode_pulse(pulse), MAX_PULSE_BYTES)


def _check_size(what: str, message: Message, most: int) -> None:
    if (size := message.ByteSize()) > most:
        raise LimitError(f"{what} has {size} bytes; the limit is {most}")


def _check_length(what: str, text: str, most: int) -> None:
    if len(text) > most:
        raise LimitError(f"{what} has {len(text)} characters; the limit is {most}")


def _check_step_id(step: StepId) -> None:
    _check_range("the step's index", step.ordinal, 2**62)
    _check_range("the step's number", step.number, 2**62)


def _check_range(what: str, value: int, most: int) -> None:
    if value < 0:
        raise InputError(f"{what} is negative ({value})")
    if value > most:
        raise InputError(f"{what} is {value}, above {most}; is it negative, or in the wrong unit?")
