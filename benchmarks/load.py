"""Made-up load, as serialized batches."""

import random

import numpy as np

from collector.client.transport.connection import open_channel
from collector.model.recording import Recording, Step
from collector.model.tracing.events import EventBatch, StepId
from collector.model.tracing.ops import Op
from collector.proto.v1.batch_pb2 import Batch
from collector.proto.v1.ingest_pb2 import Ack
from collector.wire.batches import cut, encode_op
from collector.wire.limits import MAX_BATCH_BYTES

_EPOCH_NS = 1_800_000_000 * 10**9


def made_up_ops(count):
    return [Op(f"op{i}", f"Type{i % 200}", (f"layer{i // 20}",)) for i in range(count)]


def serialized(ops, numbers, *, run="bench", worker="w", stream=1, define=True):
    """Batches as full as the limit allows. In each step each op runs once, in a random order and for a random time."""
    rng, ids = np.random.default_rng([stream, numbers[0]]), np.array([op.id for op in ops], np.uint64)
    events, steps = [], []
    for number in numbers:
        durations = rng.integers(1_000, 200_000, len(ids))
        starts = number * 10**10 + np.cumsum(durations) - durations
        events.append(EventBatch.of("gpu:0", StepId(number, number), rng.permutation(ids), starts, durations))
        steps.append(Step(StepId(number, number), int(starts[0]), int(starts[-1] + durations[-1])))
    recording = Recording(worker, ops if define else (), events=events, steps=steps)
    return [batch.SerializeToString() for batch in cut(recording, run, stream, first_number=numbers[0] * 100)]


def pour(address, batches):
    """Returns once every batch is acknowledged."""
    with open_channel(address) as channel:
        call = channel.stream_stream("/opcollector.v1.Ingest/Stream", response_deserializer=Ack.FromString)
        for ack in call(iter(batches)):
            assert not (ack.refusal or ack.duplicate), ack


def one_op_steps(numbers, *, run="bench", define=True):
    """As a client with a backlog sends them: each step is encoded by itself, and a batch joins as many as fit."""
    (op,) = made_up_ops(1)
    op_ids, rng = np.array([op.id], "<u8").tobytes(), random.Random(numbers[0])
    pieces = [Batch(ops=[encode_op(op)]).SerializeToString()] if define else []
    for number in numbers:
        step, start_ns = {"index": number, "number": number}, _EPOCH_NS + number * 10**6
        duration = {"width": 4, "data": rng.randrange(10**5, 10**6).to_bytes(4, "little")}
        zero = {"width": 1, "data": b"\0"}
        columns = {"op": zero, "start_ns": zero, "duration_ns": duration}
        events = {"device": "cpu:0", "step": step, "op_ids": op_ids, "base_ns": start_ns, **columns}
        record = {"step": step, "start_ns": start_ns, "finish_ns": start_ns + 10**6, "profiled": True}
        pieces.append(Batch(events=[events], steps=[record | {"overhead_ns": 50_000}]).SerializeToString())

    at_once = (MAX_BATCH_BYTES - 2048) // max(map(len, pieces))
    return [
        Batch(run=run, worker="w", sequence={"stream": 1, "number": numbers[0] + first}).SerializeToString()
        + b"".join(pieces[first : first + at_once])
        for first in range(0, len(pieces), at_once)
    ]


def step_with_vitals(number, rng, step_ns=10**6):
    """With the 14 vitals of a PyTorch job on CPUs."""
    phases = ("wait_ns", "input_ns", "forward_ns", "backward_ns", "optimizer_ns", "between_ns", "runqueue_ns", "cpu_ns")
    vitals = {name: step_ns // 10 + rng.randrange(step_ns // 100) for name in phases}
    vitals |= dict.fromkeys(("compile_ns", "checkpoint_ns", "evaluation_ns", "gc_ns"), 0)
    vitals |= {"rss_bytes": 2**31 + 4096 * rng.randrange(100), "memory_limit_bytes": 2**36}
    start_ns = _EPOCH_NS + number * step_ns
    return Step(StepId(number, number), start_ns, start_ns + step_ns - vitals["between_ns"], vitals=vitals)


def steps_with_vitals(numbers, *, run="bench"):
    rng = random.Random(numbers[0])
    recording = Recording("w", steps=[step_with_vitals(number, rng) for number in numbers])
    return [batch.SerializeToString() for batch in cut(recording, run, 1, first_number=numbers[0])]
