"""Reads a `ProfileProto` that tfprof wrote."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any

from collector.formats.tfprof.graph import read_stack, with_input_shapes
from collector.model.errors import InputError
from collector.model.events import EventBatch, StepId
from collector.model.ops import Op, Shape
from collector.model.recording import Recording, Step
from collector.model.shapes import shapes_text
from collector.proto.v1.tfprof_pb2 import ExecProfile, ProfileNode, ProfileProto
from collector.wire.node_stats import kind_of

_MEMORY = ("requested_bytes", "peak_bytes", "residual_bytes", "output_bytes")


def read_tfprof(profile: ProfileProto, worker: str) -> Recording:
    """A step spans its events, since the file has no other record of it."""
    nodes = [node for _, node in sorted(profile.nodes.items())]
    if not nodes or not all(node.name and node.op and node.float_ops >= 0 for node in nodes):
        raise InputError("not a ProfileProto: it has no nodes, or one without a name or a type")
    names, texts = {node_id: node.name for node_id, node in profile.nodes.items()}, dict(profile.id_to_string)
    ops = with_input_shapes([_op(node, names, texts) for node in nodes])

    rows = defaultdict(list)
    for op, node in zip(ops, nodes, strict=True):
        for step, executions in node.execs.items():
            for device, *values in _executions(executions):
                rows[step, device].append((op.id, *values))
    numbers = sorted({step for step, _ in rows})
    if not set(numbers) <= set(profile.steps) or min(numbers, default=0) < 0:
        raise InputError("the ProfileProto has events of a step that it does not list; was it cut short?")
    step_ids = {number: StepId(ordinal, number) for ordinal, number in enumerate(numbers)}

    shapes = {op.id: shapes_text(op.input_shapes) for op in ops}
    events = []
    spans: dict[int, list[int]] = defaultdict(list)
    for (step, device), of_core in sorted(rows.items()):
        op_ids, starts_us, times_us, *memory = zip(*of_core, strict=True)
        starts, durations = [start * 1000 for start in starts_us], [time * 1000 for time in times_us]
        optional = dict(zip(_MEMORY, memory, strict=True), micros=times_us, shapes=[shapes[one] for one in op_ids])
        events.append(EventBatch.of(device, step_ids[step], op_ids, starts, durations, **optional))
        spans[step] += [min(starts), max(map(sum, zip(starts, durations, strict=True)))]
    steps = [Step(step_ids[step], min(times), max(times), profiled=True) for step, times in spans.items()]
    return Recording(worker, ops, (), events, steps)


def _op(node: ProfileNode, names: Mapping[int, str], texts: Mapping[int, str]) -> Op:
    sources = [source for _, source in sorted(node.inputs.items())]
    if not all(source in names for source in sources):
        raise InputError(f"node {node.name[:80]!r} has an input that is not in the file; was it cut short?")
    return Op(
        node.name,
        node.op,
        stack=read_stack(node.trace, texts),
        node=True,
        kind=kind_of(node.op),
        in_graph=True,
        inputs=tuple(names[source] for source in sources),
        output_shapes=tuple(Shape(slot, tuple(dims.int64_values)) for slot, dims in sorted(node.output_shapes.items())),
        shape=tuple(node.shape),
        extra_types=tuple(sorted(set(node.op_types) - {node.op, node.canonical_device})),
        flops=node.float_ops,
    )


def _executions(step: ExecProfile) -> Iterator[tuple[Any, ...]]:
    """Device, start, time and memory. tfprof lists the memory of the executions on the host in their order."""
    timed = [
        (device, *pair.int64_values)
        for side in (step.cpu_execs, step.accelerator_execs)
        for device, times in sorted(side.items())
        for pair in times.times
    ]
    memory = [[getattr(one, name) for name in _MEMORY] for one in step.memory_execs]
    if len(memory) > len(timed) or any(len(one) != 3 for one in timed):
        raise InputError("not a ProfileProto: an execution lacks its start or its time")
    for one, used in zip_longest(timed, memory):
        yield *one, *(used or [0] * len(_MEMORY))
