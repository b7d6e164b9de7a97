import random

import pytest
from google.protobuf.message import DecodeError

from collector.analysis.runs import summarize
from collector.analysis.top import top
from collector.fold.fold import Fold, State
from collector.model.errors import InputError
from collector.model.recording import CoreSpec, Recording, Step
from collector.model.tracing.events import EventBatch, StepId
from collector.model.tracing.ops import Frame, Op
from collector.proto.v1.ingest_pb2 import RecordOneOpRequest, StepDoneRequest
from collector.proto.v1.journal_pb2 import Record
from collector.proto.v1.op_metrics_pb2 import OpMetricsDb
from collector.proto.v1.query_pb2 import TopRequest
from collector.store.packing import pack, unpack
from collector.wire import validation
from collector.wire.limits import Limits
from tests.recordings import batch

CHECKS = {"batch": validation.check_batch, "one_op": validation.check_one_op, "step_done": validation.check_step_done}
EXTREMES = [0, 1, -1, 999, 1000, 2**31 - 1, 2**52, 2**62, 2**63 - 2, 2**63 - 1, -(2**63), 2**64 - 1]


def valid_records():
    op = Op("a", "T", ("s",), (Frame("f", 1, "g"),), flops=2)
    events = EventBatch.of(
        "gpu:0",
        StepId(0, 0),
        [op.id, 7],
        [1, 2**40],
        [2**40, 9],
        self_ns=[5, 9],
        lane=["x", "y"],
        flops=[2**60, 1],
        self_ps=[1, 2],
    )
    db = OpMetricsDb(
        total_time_ps=9, metrics_db=[{"name": "m", "occurrences": 1, "time_ps": 5, "self_time_ps": 5, "flops": 3}]
    )
    step = Step(StepId(1, 1), 1, 2, 3, 4, 5, "m", True, 6)
    whole = batch(Recording("w", [op], [CoreSpec("gpu:0", "m", 1.0)], [events], [step], [("d", db)]), stream=0)
    stats = {
        "node_name": "n",
        "all_start_micros": 1,
        "op_end_rel_micros": 2,
        "memory": [{"total_bytes": 1, "peak_bytes": 1}],
    }
    place = {"run": "r", "worker": "w", "step": {"index": 1, "number": 1}}
    return [
        Record(batch=whole),
        Record(one_op=RecordOneOpRequest(device="d", stats=stats, **place)),
        Record(step_done=StepDoneRequest(start_time=1, finish_time=2, cleanup_time=3, total_runops=1, **place)),
    ]


def numbers_in(message):
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from numbers_in(child)
        elif type(value) is int:
            yield message, field.name


def damaged(record, rng):
    if rng.random() < 0.5:
        data = bytearray(record.SerializeToString())
        data[rng.randrange(len(data))] = rng.choice([0, 1, 127, 255, rng.randrange(256)])
        return Record.FromString(bytes(data))
    message, name = rng.choice(list(numbers_in(record)))
    setattr(message, name, rng.choice(EXTREMES))
    return record


def test_whatever_passes_validation_can_be_folded_stored_and_shown():
    rng, fold, outcomes = random.Random(0), Fold(), {True: 0, False: 0}
    for _ in range(2500):
        try:
            record = damaged(rng.choice(valid_records()), rng)
        except (DecodeError, ValueError):
            continue
        if (body := record.WhichOneof("body")) not in CHECKS:
            continue
        try:
            CHECKS[body](getattr(record, body), Limits())
        except InputError:
            outcomes[False] += 1
        else:
            outcomes[True] += 1
            record.arrival_ns = 1
            fold.apply(record)
    assert min(outcomes.values()) > 300
    for recent in fold.take_changes().recent.values():
        assert (recent.steps.merged()["duration_ns"] >= 0).all()
    for name, run in unpack(pack(fold.settled()), State).runs.items():
        assert summarize(name, run.profile()).workers >= 1
        top(run.profile(), TopRequest())


@pytest.mark.parametrize("name", ["", ".", "..", "../x", "a/b", "-a", "a b", "a\n", "é", "a" * 129])
def test_a_run_name_cannot_leave_its_folder(name):
    with pytest.raises(InputError, match="run name"):
        validation.check_run_name(name)
