"""Made-up load: steps in which each op runs once, in a random order and for a random time."""

import numpy as np

from collector.client.transport.connection import open_channel
from collector.model.events import EventBatch, StepId
from collector.model.ops import Op
from collector.model.recording import Recording, Step
from collector.proto.v1.ingest_pb2 import Ack
from collector.wire.batches import cut


def made_up_ops(count):
    return [Op(f"op{i}", f"Type{i % 200}", (f"layer{i // 20}",)) for i in range(count)]


def serialized(ops, numbers, *, run="bench", worker="w", stream=1, define=True):
    """Batches as full as the limit allows."""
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
