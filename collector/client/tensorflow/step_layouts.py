"""Reads a `RunMetadata` quickly if an earlier step had the same layout: the same nodes, with the same shapes and sizes.

Most steps of a TensorFlow job differ only in their order, times, threads and allocator totals. Reading the rest again
from Python would take most of the time, so protobuf's own C code cuts it out, and it is compared as bytes.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from collector.formats.tfprof.run_metadata import read_run_metadata, step_recording
from collector.model.recording import Recording
from collector.model.tracing.events import EventBatch, StepId
from collector.model.tracing.ops import Op
from collector.proto.v1 import graph_pb2, step_stats_pb2
from collector.wire.node_stats import NodeRun, node_run

_MAX_LAYOUTS = 8
_LAYOUT_FIELDS = {
    "DeviceStepStats": {"device", "node_stats"},
    "NodeExecStats": {"node_name", "timeline_label", "memory", "output", "memory_stats"},
    "AllocatorMemoryUsed": {"total_bytes", "peak_bytes", "live_bytes"},
    "AllocationDescription": {"requested_bytes", "allocated_bytes"},
    "MemoryStats": {"temp_memory_size", "persistent_memory_size"},
}
"""What is kept of these messages. All others stay whole."""

_Layout = tuple[tuple[str, tuple[bytes, ...]], ...]
"""Each device with its nodes, which are sorted."""


class _Known(NamedTuple):
    """`batches` are by the device's place in the layout, and have their events in the layout's order."""

    ops: Sequence[Op]
    batches: dict[int, EventBatch]


class StepLayouts:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._known: dict[_Layout, _Known | None] = {}  # None for a layout that has been seen only once

    def read(self, data: bytes) -> Recording:
        """Takes a serialized `StepStats`. Gives what `read_run_metadata` does for step 0, in some order."""
        run_metadata = step_stats_pb2.RunMetadata()
        run_metadata.step_stats.MergeFromString(data)
        layout, orders = _layout_of(data)
        if known := self._known.get(layout):
            devices = run_metadata.step_stats.dev_stats
            batches = []
            for place, batch in known.batches.items():
                nodes = devices[place].node_stats[:]
                batches.append(_with_runs(batch, [node_run(nodes[index]) for index in orders[place]]))
            return step_recording(known.ops, batches, worker="", step=StepId(0, 0))

        recording = read_run_metadata(run_metadata, worker="", step=0)
        is_repeated = layout in self._known
        if not is_repeated and len(self._known) >= _MAX_LAYOUTS:
            del self._known[next(iter(self._known))]
        self._known[layout] = _learn(recording, layout, orders) if is_repeated else None
        return recording


def _layout_of(data: bytes) -> tuple[_Layout, list[list[int]]]:
    """With, for each device, the places of its nodes in the layout's order."""
    pruned = _pruned_class(nodes_as_bytes=False).FromString(data)
    pruned.DiscardUnknownFields()
    layout = []
    orders = []
    for device in _pruned_class(nodes_as_bytes=True).FromString(pruned.SerializeToString()).dev_stats:
        nodes = device.node_stats[:]
        order = sorted(range(len(nodes)), key=nodes.__getitem__)
        layout.append((device.device.lower(), tuple(map(nodes.__getitem__, order))))
        orders.append(order)
    return tuple(layout), orders


def _learn(recording: Recording, layout: _Layout, orders: Sequence[Sequence[int]]) -> _Known | None:
    places = {device: place for place, (device, _) in enumerate(layout)}
    if len(places) < len(layout):
        return None  # a device is listed twice, so its name does not tell which batch is whose
    batches = {}
    for batch in recording.events:
        place = places[batch.device]
        batches[place] = batch.take(np.array(orders[place]))
    return _Known(tuple(recording.ops), batches)


def _with_runs(batch: EventBatch, runs: Sequence[NodeRun]) -> EventBatch:
    starts_ns, durations_ns, micros, bytes_in_use, lanes = zip(*runs, strict=True)
    return batch.with_times(starts_ns, durations_ns, lane=lanes, micros=micros, bytes_in_use=bytes_in_use)


@cache
def _pruned_class(*, nodes_as_bytes: bool) -> Any:
    """A `StepStats` that knows only the fields of a layout."""
    file = descriptor_pb2.FileDescriptorProto.FromString(step_stats_pb2.DESCRIPTOR.serialized_pb)
    for message in file.message_type:
        kept = _LAYOUT_FIELDS.get(message.name)
        for field in list(message.field):
            if kept is not None and field.name not in kept:
                message.field.remove(field)
            elif nodes_as_bytes and field.name == "node_stats":
                field.type = field.TYPE_BYTES
                field.ClearField("type_name")
        if kept is not None:
            message.ClearField("nested_type")
    pool: Any = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(graph_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(step_stats_pb2.StepStats.DESCRIPTOR.full_name))
