"""Writes tfprof's `ProfileProto` one node at a time. Serialized messages merge when joined, so pieces make a file."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.model.ops import Op
from collector.model.profile import Profile, WorkerEvents
from collector.model.recording import is_accelerator
from collector.model.tfprof.rules import producer, tfprof_ops
from collector.proto.v1.tfprof_pb2 import ExecProfile, ProfileNode, ProfileProto

_MEMORY = ("requested_bytes", "peak_bytes", "residual_bytes", "output_bytes")
_OUTSIDE = -1  # in place of a step number
_INT32_MAX, _INT64_MAX = 2**31 - 1, 2**63 - 1


class _Core(NamedTuple):
    device: str
    is_accelerator: bool


class _Execution(NamedTuple):
    step: int
    core: int
    start_us: int
    time_us: int
    flops: int
    memory: tuple[int, ...]


class ProfileProtoWriter:
    """Writes a node for each op of the profile's graph and of its retained events, with any part of those events."""

    def __init__(self, profile: Profile) -> None:
        self._by_worker = len({events.worker for events in profile.events}) > 1
        self.ran: set[int] = set()
        op_tables = {id(events.batch.op_ids): events.batch.op_ids for events in profile.events}  # batches share them
        for op_ids in op_tables.values():
            self.ran.update(op_ids.tolist())

        ops = tfprof_ops(profile, self.ran)
        # Of the ops with one path, a graph's node comes first, and so keeps its name.
        in_order = sorted(ops, key=lambda op_id: (ops[op_id].path, not ops[op_id].node, op_id))
        self._ops = {op_id: ops[op_id] for op_id in in_order}
        self._names = _distinct_names([op.path for op in self._ops.values()])
        self._node_ids = {name: node_id for node_id, name in enumerate(self._names)}

    def size_bound(self, events: WorkerEvents) -> int:
        """At least as many bytes as these events add to the file."""
        batch = events.batch
        memory = sum(batch.packed[name].itemsize + 3 for name in _MEMORY if name in batch.packed)
        per_event = 16 + batch.packed["duration_ns"].itemsize + (12 + memory if memory else 0)
        per_op = 72 + 3 * len(self._device(events).encode())
        return len(batch) * per_event + len(batch.op_ids) * per_op

    def placement_bound(self, retained: Sequence[WorkerEvents]) -> int:
        """What the events add beyond that: each node that ran names its first device twice more."""
        longest_device = max((len(self._device(events).encode()) for events in retained), default=0)
        return len(self.ran) * 2 * longest_device

    def pieces(self, retained: Sequence[WorkerEvents]) -> Iterator[bytes]:
        """tfprof has no events outside a step, so those join the oldest step in which their op ran."""
        steps = sorted({events.batch.step.number for events in retained if events.batch.step})
        if retained and not steps:
            steps = [0]
        cores = sorted({_Core(self._device(events), is_accelerator(events.batch.device)) for events in retained})
        positions = {core.device: position for position, core in enumerate(cores)}
        columns = _by_op([_columns(events, positions[self._device(events)]) for events in retained])

        texts: dict[str, int] = {"": 0}
        for node_id, (op_id, op) in enumerate(self._ops.items()):
            piece = ProfileProto(has_trace=bool(op.stack))
            self._define(piece.nodes[node_id], node_id, op, texts)
            _add_executions(piece.nodes[node_id], _executions(columns, op_id, steps), cores)
            yield piece.SerializeToString(deterministic=True)
        ending = ProfileProto(steps=steps, id_to_string={text_id: text for text, text_id in texts.items()})
        yield ending.SerializeToString(deterministic=True)

    def _device(self, events: WorkerEvents) -> str:
        device = events.batch.device.lower()
        return f"/worker:{events.worker}/{device.lstrip('/')}" if self._by_worker else device

    def _define(self, node: ProfileNode, node_id: int, op: Op, texts: dict[str, int]) -> None:
        node.id = node_id
        node.name = self._names[node_id]
        node.op = op.type
        node.float_ops = min(op.flops, _INT64_MAX)
        node.op_types.extend(sorted({op.type, *op.extra_types}))
        node.shape.extend(op.shape)
        for slot, name in enumerate(map(producer, op.inputs)):
            if name in self._node_ids:  # tfprof aborts on an input that is not in the file
                node.inputs[slot] = self._node_ids[name]
                node.src_output_index[self._node_ids[name]] = 0
        for shapes, field in ((op.input_shapes, node.input_shapes), (op.output_shapes, node.output_shapes)):
            for slot, dims in shapes:
                field[slot].int64_values[:] = dims
        for frame in op.stack:
            node.trace.traces.add(
                file_id=texts.setdefault(frame.file, len(texts)),
                lineno=min(frame.line, _INT32_MAX),
                function_id=texts.setdefault(frame.function, len(texts)),
                func_start_line=min(frame.function_line, _INT32_MAX),
            )


def _distinct_names(paths: Sequence[str]) -> list[str]:
    """tfprof keeps one node for each name, so a name that recurs gets a suffix, as it would in TensorFlow."""
    taken = set(paths)
    seen: Counter[str] = Counter()
    names = []
    for path in paths:
        name = path
        while seen[path] and name in taken:
            name = f"{path}_{seen[path]}"
            seen[path] += 1
        seen[path] = seen[path] or 1
        taken.add(name)
        names.append(name)
    return names


def _columns(events: WorkerEvents, core: int) -> dict[str, NDArray[Any]]:
    batch = events.batch
    micros = batch.column("micros")
    return {
        "op_id": batch.op_id,
        "step": np.full(len(batch), _OUTSIDE if batch.step is None else batch.step.number),
        "core": np.full(len(batch), core, np.int32),
        "start_us": batch.column("start_ns") // 1000,
        "time_ns": np.where(micros > 0, micros * 1000, batch.column("self_ns")),
        **{name: batch.column(name) for name in ("flops", *_MEMORY) if name in batch.packed},
    }


def _by_op(parts: Sequence[Mapping[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
    """Joins columns, ordered by op and then by step."""
    if not parts:
        return {}

    def joined(name: str) -> NDArray[Any]:
        return np.concatenate([part.get(name, np.zeros(len(part["step"]), np.int64)) for part in parts])

    order = np.lexsort((joined("step"), joined("op_id")))
    names = {name for part in parts for name in part}
    return {name: joined(name)[order] for name in names}


def _executions(columns: Mapping[str, NDArray[Any]], op_id: int, steps: Sequence[int]) -> list[_Execution]:
    if not columns:
        return []
    ids, wanted = columns["op_id"], np.uint64(op_id)
    rows = slice(ids.searchsorted(wanted), ids.searchsorted(wanted, "right"))

    def values(name: str) -> list[int]:
        return columns[name][rows].tolist() if name in columns else [0] * (rows.stop - rows.start)

    # Rounding the running sum keeps the op's total true, even if each execution takes less than a microsecond.
    running_ns = np.cumsum(columns["time_ns"][rows].astype(object))
    running_us = (running_ns + 500) // 1000
    times_us = np.diff(running_us, prepend=0).tolist()

    memory = zip(*map(values, _MEMORY), strict=True)
    oldest = next((step for step in values("step") if step != _OUTSIDE), steps[0])
    own_steps = [oldest if step == _OUTSIDE else step for step in values("step")]
    return list(map(_Execution, own_steps, values("core"), values("start_us"), times_us, values("flops"), memory))


def _add_executions(node: ProfileNode, executions: Sequence[_Execution], cores: Sequence[_Core]) -> None:
    if not executions:
        return
    used = {one.core for one in executions}
    # An op with both sides launched its own kernels, and they are not further runs of it.
    runners = {core for core in used if not cores[core].is_accelerator} or used
    node.canonical_device = node.host_device = cores[min(runners)].device
    node.op_types.extend(cores[core].device for core in sorted(runners))
    if flops := sum(one.flops for one in executions):
        runs = sum(one.core in runners for one in executions)
        node.float_ops = min(flops // runs, _INT64_MAX)
    for step, of_step in groupby(executions, attrgetter("step")):
        _fill_step(node.execs[step], list(of_step), cores, runners)


def _fill_step(
    message: ExecProfile, executions: Sequence[_Execution], cores: Sequence[_Core], runners: set[int]
) -> None:
    message.run_count = sum(one.core in runners for one in executions)
    message.all_start_micros = min(one.start_us for one in executions)
    message.latest_end_micros = max(one.start_us + one.time_us for one in executions)
    message.devices.extend(cores[core].device for core in sorted({one.core for one in executions}))
    for one in executions:
        core = cores[one.core]
        side = message.accelerator_execs if core.is_accelerator else message.cpu_execs
        side[core.device].times.add().int64_values.extend((one.start_us, one.time_us))
        if any(one.memory):
            used = message.memory_execs.add()
            used.memory_micros = one.start_us + one.time_us
            used.requested_bytes, used.peak_bytes, used.residual_bytes, used.output_bytes = one.memory
