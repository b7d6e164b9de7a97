"""Reads a `ProfileProto` that tfprof wrote."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from collector.formats.tfprof.graph import read_stack, with_input_shapes
from collector.model.errors import InputError
from collector.model.recording import Recording, Step
from collector.model.tracing.events import EventBatch, StepId
from collector.model.tracing.ops import Op, Shape
from collector.proto.v1.tfprof_pb2 import ExecMemory, ExecProfile, ProfileNode, ProfileProto
from collector.wire.node_stats import kind_of

_MEMORY = ("requested_bytes", "peak_bytes", "residual_bytes", "output_bytes")
_NO_MEMORY = ExecMemory()


class _Execution(NamedTuple):
    op_id: int
    device: str
    start_us: int
    time_us: int
    memory: ExecMemory


def read_tfprof(profile: ProfileProto, worker: str) -> Recording:
    """A step spans its events, since the file has no other record of it."""
    nodes = [node for _, node in sorted(profile.nodes.items())]
    if not nodes or not all(node.name and node.op and node.float_ops >= 0 for node in nodes):
        raise InputError("not a ProfileProto: it has no nodes, or one without a name or a type")
    names = {node_id: node.name for node_id, node in profile.nodes.items()}
    texts = dict(profile.id_to_string)
    ops = with_input_shapes([_op(node, names, texts) for node in nodes])

    by_step: defaultdict[int, list[_Execution]] = defaultdict(list)
    for op, node in zip(ops, nodes, strict=True):
        for number, of_step in node.execs.items():
            for execution in _executions(op.id, of_step):
                by_step[number].append(execution)
    if not set(by_step) <= set(profile.steps) or min(by_step, default=0) < 0:
        raise InputError("the ProfileProto has events of a step that it does not list; was it cut short?")

    events, steps = [], []
    for ordinal, (number, executions) in enumerate(sorted(by_step.items())):
        step_id = StepId(ordinal, number)
        executions.sort(key=attrgetter("device"))
        for device, of_device in groupby(executions, attrgetter("device")):
            events.append(_batch(device, step_id, list(of_device)))
        start_us = min(one.start_us for one in executions)
        finish_us = max(one.start_us + one.time_us for one in executions)
        steps.append(Step(step_id, start_us * 1000, finish_us * 1000, profiled=True))
    return Recording(worker, ops=ops, events=events, steps=steps)


def _batch(device: str, step: StepId, executions: Sequence[_Execution]) -> EventBatch:
    op_ids = [one.op_id for one in executions]
    starts_ns = [one.start_us * 1000 for one in executions]
    durations_ns = [one.time_us * 1000 for one in executions]
    columns: dict[str, Any] = {name: [getattr(one.memory, name) for one in executions] for name in _MEMORY}
    columns["micros"] = [one.time_us for one in executions]
    return EventBatch.of(device, step, op_ids, starts_ns, durations_ns, **columns)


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


def _executions(op_id: int, step: ExecProfile) -> Iterator[_Execution]:
    """tfprof lists the memory of the executions on the host in their order."""
    by_device = [*sorted(step.cpu_execs.items()), *sorted(step.accelerator_execs.items())]
    timed = [(device, pair.int64_values) for device, times in by_device for pair in times.times]
    if len(step.memory_execs) > len(timed) or any(len(pair) != 2 for _, pair in timed):
        raise InputError("not a ProfileProto: an execution lacks its start or its time")
    for position, (device, (start_us, time_us)) in enumerate(timed):
        memory = step.memory_execs[position] if position < len(step.memory_execs) else _NO_MEMORY
        yield _Execution(op_id, device, start_us, time_us, memory)
