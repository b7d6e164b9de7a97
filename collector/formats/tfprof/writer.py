"""Writes tfprof's `ProfileProto` one node at a time. Serialized messages merge when joined, so pieces make a file."""

from collections import Counter
from collections.abc import Iterator, Sequence

from collector.formats.proto_columns import map_entry
from collector.formats.tfprof.executions import MEMORY, Core, Executions, executions_by_op
from collector.model.profile import Profile, WorkerEvents
from collector.model.recording import is_accelerator
from collector.model.tfprof.rules import producer, tfprof_ops
from collector.model.tracing.ops import Op
from collector.proto.v1.tfprof_pb2 import ProfileNode, ProfileProto

_INT32_MAX, _INT64_MAX = 2**31 - 1, 2**63 - 1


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
        memory = sum(batch.packed[name].itemsize + 3 for name in MEMORY if name in batch.packed)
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
        cores = sorted({Core(self._device(events), is_accelerator(events.batch.device)) for events in retained})
        positions = {core.device: position for position, core in enumerate(cores)}
        batches = [(positions[self._device(events)], events.batch) for events in retained]
        by_op = executions_by_op(list(self._ops), batches, cores, steps)

        texts: dict[str, int] = {"": 0}
        for node_id, (op, executions) in enumerate(zip(self._ops.values(), by_op, strict=True)):
            node = ProfileNode()
            self._define(node, node_id, op, texts)
            _place(node, executions, cores)
            parts = [map_entry(ProfileNode.EXECS_FIELD_NUMBER, step, data) for step, data in executions.by_step.items()]
            whole_node = b"".join([node.SerializeToString(deterministic=True), *parts])
            yield map_entry(ProfileProto.NODES_FIELD_NUMBER, node_id, whole_node)
            if op.stack:
                yield ProfileProto(has_trace=True).SerializeToString()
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


def _place(node: ProfileNode, executions: Executions, cores: Sequence[Core]) -> None:
    devices = [cores[core].device for core in executions.runners]
    if devices:
        node.canonical_device = node.host_device = devices[0]
        node.op_types.extend(devices)
    if executions.flops:
        node.float_ops = min(executions.flops // executions.runs, _INT64_MAX)
