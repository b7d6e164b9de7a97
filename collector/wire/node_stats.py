"""TensorFlow's `NodeExecStats` as an op and an event, the same way through every door."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from collector.model.errors import InputError
from collector.model.tracing.collectives import is_collective_type
from collector.model.tracing.events import EventBatch, StepId
from collector.model.tracing.ops import Kind, Op
from collector.proto.v1.step_stats_pb2 import NodeExecStats

_KINDS = {
    Kind.COPY: re.compile(r"_?(Host)?(Send|Recv)|RecvTensor|Copy(Host)?|MEMCPY.*|Memcpy.*"),
    Kind.INPUT: re.compile(r"(MultiDevice)?IteratorGetNext.*|QueueDequeue.*|InfeedDequeue.*"),
}


class NodeEvent(NamedTuple):
    """The fields are named as the arguments of `EventBatch.of`."""

    op_id: int
    start_ns: int
    duration_ns: int
    micros: int
    requested_bytes: int
    peak_bytes: int
    residual_bytes: int
    output_bytes: int
    bytes_in_use: int
    lane: str
    label: str
    details: str
    shapes: str = ""


@lru_cache(maxsize=16384)
def node_op(node_name: str, op_type: str = "", is_copy: bool = False) -> Op:
    if not node_name:
        raise InputError("the op's stats have no node_name")
    return Op(node_name, op_type, node=True, kind=Kind.COPY if is_copy else kind_of(op_type))


@lru_cache(maxsize=4096)
def kind_of(op_type: str) -> Kind:
    """The kind of one of TensorFlow's op types."""
    if is_collective_type(op_type):
        return Kind.COLLECTIVE
    return next((kind for kind, types in _KINDS.items() if types.fullmatch(op_type)), Kind.COMPUTE)


NodeRun = tuple[int, int, int, int, str]
"""What differs from one run of a node to the next: `start_ns`, `duration_ns`, `micros`, `bytes_in_use` and `lane`."""


def node_run(stats: NodeExecStats) -> NodeRun:
    micros = stats.op_end_rel_micros
    duration_ns = stats.op_end_rel_nanos or (micros or 1) * 1000
    in_use = 0
    for memory in stats.memory[:]:
        if (held := memory.allocator_bytes_in_use) > in_use:
            in_use = held
    start_ns = stats.all_start_nanos or stats.all_start_micros * 1000
    return start_ns, duration_ns, micros or duration_ns // 1000 or 1, in_use, str(stats.thread_id or "")


def node_event(op_id: int, stats: NodeExecStats, label: str = "", details: str = "", shapes: str = "") -> NodeEvent:
    """Time and memory are counted as tfprof does, except that the duration keeps nanoseconds where there are some."""
    start_ns, duration_ns, micros, in_use, lane = node_run(stats)
    requested = peak = residual = output = 0
    for memory in stats.memory[:]:  # a slice is a plain list, which is far quicker to walk
        requested += memory.total_bytes
        peak += memory.peak_bytes
        residual += memory.live_bytes
    for tensor in stats.output[:]:
        allocation = tensor.tensor_description.allocation_description
        allocated, asked = allocation.allocated_bytes, allocation.requested_bytes
        output += allocated if allocated > asked else asked
    if stats.HasField("memory_stats"):
        sizes = stats.memory_stats
        temporary, persistent = sizes.temp_memory_size, sizes.persistent_memory_size
        requested += temporary + persistent
        peak += temporary + persistent
        residual += persistent
    if (requested | peak | residual | output) < 0:  # an op that frees memory reports negative sizes
        requested, peak, residual, output = (max(size, 0) for size in (requested, peak, residual, output))
    return NodeEvent(
        op_id,
        start_ns,
        duration_ns,
        micros,
        requested,
        peak,
        residual,
        output,
        in_use,
        lane,
        label,
        details,
        shapes,
    )


def node_events(device: str, step: StepId | None, events: Sequence[NodeEvent]) -> EventBatch:
    """Packs at least one event of one device, whose name is lower-cased as in tfprof."""
    return EventBatch.of(device.lower(), step, **dict(zip(NodeEvent._fields, zip(*events, strict=True), strict=True)))
