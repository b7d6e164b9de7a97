"""What a worker says of itself, on the wire: stacks, their samples, pulses, and who it is."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import islice

from collector.model.errors import InputError
from collector.model.tracing.ops import Frame, shared_stack
from collector.model.watching.pulses import GroupProgress, Pulse, ThreadStack
from collector.model.watching.stacks import SampleSource, StackNode, StackSamples
from collector.model.watching.worker_info import Overhead, ProcessGroup, WorkerInfo, shared_group
from collector.proto.v1 import batch_pb2 as pb

_STACKS_AT_ONCE = 10_000


def encode_frames(frames: Iterable[Frame]) -> list[pb.StackFrame]:
    return [pb.StackFrame(**frame._asdict()) for frame in frames]


def decode_frames(frames: Iterable[pb.StackFrame]) -> tuple[Frame, ...]:
    return shared_stack(Frame(frame.file, frame.line, frame.function, frame.function_line) for frame in frames)


def encode_node(node: StackNode) -> pb.StackNode:
    return pb.StackNode(parent=node.parent, frame=encode_frames([node.frame])[0])


def decode_node(message: pb.StackNode) -> StackNode:
    return StackNode(message.parent, decode_frames([message.frame])[0])


def encode_samples(samples: StackSamples) -> Iterator[pb.StackSamples]:
    remaining = iter(samples.weights_ns.items())
    while some := dict(islice(remaining, _STACKS_AT_ONCE)):
        yield pb.StackSamples(
            source=pb.StackSamples.Source.ValueType(samples.source),
            first_step=samples.first_step,
            last_step=samples.last_step,
            unusual=samples.unusual,
            stack_ids=some.keys(),
            weights_ns=some.values(),
        )


def decode_samples(message: pb.StackSamples) -> StackSamples:
    weights_ns = dict(zip(message.stack_ids[:], message.weights_ns[:], strict=False))
    if not len(weights_ns) == len(message.stack_ids) == len(message.weights_ns):
        raise InputError("stack samples need distinct stack ids, and one weight for each")
    if message.source not in pb.StackSamples.Source.values():
        raise InputError(f"stack samples have the unknown source {message.source}")
    source = SampleSource(message.source)
    return StackSamples(message.first_step, message.last_step, weights_ns, source, message.unusual)


def encode_pulse(pulse: Pulse) -> pb.Pulse:
    message = pb.Pulse(
        after_step=pulse.after_step,
        overdue=pulse.overdue,
        request=pulse.request,
        elapsed_ns=pulse.elapsed_ns,
        still_ns=pulse.still_ns,
        phase=pulse.phase,
    )
    for thread in pulse.threads:
        message.threads.add(name=thread.name, runs_steps=thread.runs_steps, frames=encode_frames(thread.frames))
    for group in pulse.groups:
        message.groups.add(
            group=group.group,
            enqueued=group.enqueued,
            completed=group.completed,
            pending=group.pending,
            pending_peers=group.pending_peers,
        )
    return message


def decode_pulse(message: pb.Pulse) -> Pulse:
    threads = (ThreadStack(thread.name, thread.runs_steps, decode_frames(thread.frames)) for thread in message.threads)
    groups = (
        GroupProgress(group.group, group.enqueued, group.completed, group.pending, tuple(group.pending_peers))
        for group in message.groups
    )
    return Pulse(
        after_step=message.after_step if message.HasField("after_step") else None,
        overdue=message.overdue,
        request=message.request,
        elapsed_ns=message.elapsed_ns,
        still_ns=message.still_ns,
        phase=message.phase,
        threads=tuple(threads),
        groups=tuple(groups),
    )


def encode_info(info: WorkerInfo) -> pb.WorkerInfo:
    groups = [pb.ProcessGroup(name=one.name, description=one.description, ranks=one.ranks) for one in info.groups]
    return pb.WorkerInfo(
        host=info.host,
        pid=info.pid,
        rank=info.rank,
        devices=info.devices,
        groups=groups,
        versions=info.versions,
        warnings=info.warnings,
        overhead=pb.Overhead(**asdict(info.overhead)) if info.overhead else None,
    )


def decode_info(message: pb.WorkerInfo) -> WorkerInfo:
    return WorkerInfo(
        host=message.host,
        pid=message.pid,
        rank=message.rank if message.HasField("rank") else None,
        devices=tuple(message.devices),
        groups=tuple(shared_group(ProcessGroup(one.name, one.description, tuple(one.ranks))) for one in message.groups),
        versions=dict(message.versions),
        warnings=tuple(message.warnings),
        overhead=_decode_overhead(message.overhead) if message.HasField("overhead") else None,
    )


def _decode_overhead(message: pb.Overhead) -> Overhead:
    figures = {field.name: value for field, value in message.ListFields()}
    if not all(abs(value) < 2**62 for value in figures.values()):
        raise InputError("the figures of a worker's overhead must be finite, and below 2^62")
    return Overhead(**figures)
