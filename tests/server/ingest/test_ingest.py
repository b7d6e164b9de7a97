from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from collector import CollectorError, QueryClient
from collector.proto.v1 import ingest_pb2 as pb
from collector.proto.v1.batch_pb2 import Batch, Column
from collector.proto.v1.ingest_pb2_grpc import IngestStub
from collector.proto.v1.op_metrics_pb2 import OpMetricsDb
from tests.recordings import MATMUL, RELU, batch, steps, stream


@pytest.fixture
def channel(shared_daemon):
    with grpc.insecure_channel(shared_daemon.address) as opened:
        yield opened


@pytest.fixture
def query(shared_daemon):
    with QueryClient(shared_daemon.address) as client:
        yield client


def self_times(query, run):
    return {row.name: row.self_ns for row in query.top(run).rows}


def test_resent_batch_is_counted_once(shared_daemon, query, run):
    first, second = batch(steps([0]), run), batch(steps([1]), run, number=1)
    assert [ack.number for ack in stream(shared_daemon, [second, first, first])] == [1, 0, 0]
    assert [ack.duplicate for ack in stream(shared_daemon, [first, second])] == [True, True]
    assert self_times(query, run) == {"MatMul": 1400, "Relu": 60}


def test_ack_lists_missing_definitions(shared_daemon, run):
    (ack,) = stream(shared_daemon, [batch(replace(steps([0]), ops=[RELU]), run)])
    assert ack.missing_ops == [MATMUL.id]


def test_asking_for_settings_stores_nothing(shared_daemon, query, run):
    (ack,) = stream(shared_daemon, [Batch(run=run, worker="w")])
    assert ack.settings.overhead_budget == 0.005
    assert run not in [summary.name for summary in query.list_runs().runs]


def negative(values):
    return Column(width=8, data=b"".join(value.to_bytes(8, "little", signed=True) for value in values))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda b: b.events[0].duration_ns.CopyFrom(Column(width=1, data=b"\1")), "equal length"),
        (lambda b: b.events[0].duration_ns.CopyFrom(negative([5, -5])), "negative"),
        (lambda b: b.events[0].start_ns.CopyFrom(negative([0, -1])), "negative"),
        (lambda b: b.events[0].op.CopyFrom(Column(width=1, data=b"\0\2")), "column op"),
        (lambda b: b.events[0].op.CopyFrom(Column(width=3, data=b"\0" * 6)), "width"),
        (lambda b: b.events[0].self_ns.CopyFrom(negative([900, 900])), "self_ns is greater"),
        (lambda b: setattr(b.steps[0], "finish_ns", 0), "before it starts"),
        (lambda b: setattr(b, "run", "../etc"), "run name"),
        (lambda b: setattr(b, "worker", ""), "worker needs a name"),
    ],
)
def test_bad_batch_is_refused_for_good_and_the_stream_goes_on(shared_daemon, query, run, damage, words):
    bad = batch(steps([1]), run, number=1)
    damage(bad)
    acks = stream(shared_daemon, [batch(steps([0]), run), bad, batch(steps([2]), run, number=2)])
    assert (acks[0].refusal, acks[2].refusal) == ("", "")
    assert words in acks[1].refusal
    assert self_times(query, run) == {"MatMul": 1400, "Relu": 60}


def test_unary_calls_with_a_sequence_are_safe_to_retry(channel, query, run):
    stats = {"node_name": "a", "op_end_rel_micros": 3}
    call = pb.RecordOneOpRequest(run=run, worker="w", device="cpu:0", stats=stats, op_type="T", sequence={"stream": 9})
    assert [IngestStub(channel).RecordOneOp(call).duplicate for _ in range(2)] == [False, True]
    assert self_times(query, run) == {"T": 3000}


def test_failed_and_incomplete_steps_are_counted_and_shown(shared_daemon, channel, run):
    done = IngestStub(channel).StepDone
    done(pb.StepDoneRequest(run=run, worker="w", finish_time=9, total_runops=4))
    done(pb.StepDoneRequest(run=run, worker="w", finish_time=9, final_status={"code": 8, "message": "out of memory"}))
    (row,) = [row for row in shared_daemon.json("runs") if row["name"] == run]
    assert (row["steps"], row["failed_steps"], row["incomplete_steps"]) == (2, 1, 1)
    assert row["last_failure"] == "w, step 1, code 8: out of memory"
    assert shared_daemon.metric("opcollector_failed_steps_total", run=run) == 1
    assert shared_daemon.metric("opcollector_incomplete_steps_total", run=run) == 1


@pytest.mark.parametrize(
    ("method", "request_"),
    [
        ("RecordOneOp", pb.RecordOneOpRequest(device="d", stats={"node_name": "a", "op_end_rel_micros": -1})),
        ("RecordOneOp", pb.RecordOneOpRequest(device="d", stats={"node_name": "a", "all_start_micros": -1})),
        ("RecordOneOp", pb.RecordOneOpRequest(device="d")),
        ("RecordOneOp", pb.RecordOneOpRequest(stats={"node_name": "a"})),
        ("StepDone", pb.StepDoneRequest(start_time=-1)),
        ("StepDone", pb.StepDoneRequest(total_runops=-1)),
        ("AddOpMetrics", pb.AddOpMetricsRequest()),
    ],
)
def test_bad_unary_call_is_invalid_and_creates_no_run(channel, query, run, method, request_):
    request_.run, request_.worker = run, "w"
    with pytest.raises(grpc.RpcError) as refusal:
        getattr(IngestStub(channel), method)(request_)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    with pytest.raises(CollectorError, match="there is no run") as unknown:
        query.top(run)
    assert unknown.value.code == grpc.StatusCode.NOT_FOUND


def test_bytes_that_are_no_message_are_invalid(channel):
    with pytest.raises(grpc.RpcError) as unary:
        channel.unary_unary("/opcollector.v1.Ingest/StepDone")(b"\xff\xff")
    with pytest.raises(grpc.RpcError) as streamed:
        list(channel.stream_stream("/opcollector.v1.Ingest/Stream")(iter([b"\xff\xff"])))
    assert unary.value.code() == streamed.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_database_larger_than_a_record_is_split_and_still_safe_to_retry(channel, query, run):
    rows = [
        {"name": f"op{i}", "long_name": "x" * 2000, "occurrences": 1, "time_ps": 5, "self_time_ps": 5}
        for i in range(800)
    ]
    db = OpMetricsDb(metrics_db=rows, total_time_ps=9000, total_op_time_ps=4000)
    call = pb.AddOpMetricsRequest(run=run, worker="w", device="d", db=db, sequence={"stream": 3})
    assert [IngestStub(channel).AddOpMetrics(call).duplicate for _ in range(2)] == [False, True]
    combined = query.op_metrics(run).db
    assert (sum(row.occurrences for row in combined.metrics_db), combined.total_time_ps) == (800, 9000)


def test_graph_that_comes_after_the_events_gives_them_their_type(channel, query, run):
    stub = IngestStub(channel)
    stub.RecordOneOp(pb.RecordOneOpRequest(run=run, worker="w", device="d", stats={"node_name": "a"}, op_type="Guess"))
    stub.AddGraph(pb.AddGraphRequest(run=run, worker="w", graph={"node": [{"name": "a", "op": "MatMul"}]}))
    assert self_times(query, run) == {"MatMul": 1000}


def test_changed_settings_come_back_with_replies(shared_daemon, channel, run):
    call = pb.StepDoneRequest(run=run, worker="w")
    assert not IngestStub(channel).StepDone(call).settings.collect_rpcs
    shared_daemon.cli("settings", run, "--collect-rpcs", "--overhead-budget", "2%")
    settings = IngestStub(channel).StepDone(call).settings
    assert (settings.collect_rpcs, settings.overhead_budget) == (True, 0.02)


def test_standard_health_check_says_serving(channel):
    for service in ("", "opcollector.v1.Ingest", "opcollector.v1.Query"):
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
        assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_unknown_fields_nested_to_the_parsers_limit_do_not_reach_the_journal(channel, query, run):
    nested = batch(steps([0]), run).SerializeToString() + b"\xa3\x06" * 100 + b"\xa4\x06" * 100
    (ack,) = channel.stream_stream("/opcollector.v1.Ingest/Stream", response_deserializer=pb.Ack.FromString)(
        iter([nested])
    )
    assert (ack.refusal, self_times(query, run)) == ("", {"MatMul": 700, "Relu": 30})
