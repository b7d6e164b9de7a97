"""Small made-up recordings, and a bare way to send them."""

import grpc

from collector.model.recording import Recording, Step
from collector.model.tracing.events import EventBatch, StepId
from collector.model.tracing.ops import Op
from collector.proto.v1.ingest_pb2_grpc import IngestStub
from collector.wire.batches import cut

MATMUL, RELU = Op("matmul", "MatMul", ("net",)), Op("relu", "Relu", ("net",))


def steps(numbers, durations=None, *, worker="w", device="cpu:0", step_ns=10**6):
    """In each step, each op runs once, for its duration in nanoseconds."""
    durations = durations or {MATMUL: 700, RELU: 30}
    ids = [op.id for op in durations]
    return Recording(
        worker,
        ops=list(durations),
        events=[
            EventBatch.of(device, StepId(n, n), ids, [n * step_ns] * len(ids), list(durations.values()))
            for n in numbers
        ],
        steps=[Step(StepId(n, n), n * step_ns, (n + 1) * step_ns) for n in numbers],
    )


def batch(recording, run="r", stream=1, number=0):
    (only,) = cut(recording, run, stream, number)
    return only


def stream(daemon, batches):
    """Returns the acks."""
    with grpc.insecure_channel(daemon.address) as channel:
        return list(IngestStub(channel).Stream(iter(batches), timeout=120))


def send(daemon, recording, run="r", stream_id=0):
    refusals = [ack.refusal for ack in stream(daemon, cut(recording, run, stream_id)) if ack.refusal]
    assert not refusals
