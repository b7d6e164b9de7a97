"""Past a limit comes a refusal that names it. The daemon runs under a cap on memory, and each call has a deadline."""

import asyncio
import resource
from dataclasses import replace

import grpc
import psutil
import pytest

from collector.model.ops import Frame, Op
from collector.model.recording import Recording
from collector.proto.v1.batch_pb2 import Batch
from collector.proto.v1.ingest_pb2 import RecordOneOpRequest
from collector.proto.v1.ingest_pb2_grpc import IngestStub
from collector.server.engine import Engine
from collector.server.errors import BusyError
from collector.server.settings import Settings
from tests.daemons import Daemon
from tests.recordings import batch, steps, stream

LIMITS = {
    "max-message-bytes": "1MiB",
    "max-name-length": 100,
    "max-depth": 10,
    "max-workers-per-run": 2,
    "max-cores-per-worker": 2,
    "max-streams-per-run": 3,
    "max-runs": 2,
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("limits"), *(f"--{name}={value}" for name, value in LIMITS.items())) as small:
        for run, worker, stream_id, device in (
            ("r", "w", 1, "a"),
            ("r", "w", 2, "b"),
            ("r", "v", 1, "a"),
            ("s", "w", 1, "a"),
        ):
            assert not stream(small, [batch(steps([0], worker=worker, device=device), run, stream_id)])[0].refusal
        process = psutil.Process(small.process.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + 256 * 2**20,) * 2)
        yield small


def at_a(number):
    return steps([number], device="a")


@pytest.mark.parametrize(
    ("too_much", "limit"),
    [
        (batch(Recording("w", ops=[Op("x" * 101)]), number=1), "max_name_length"),
        (batch(Recording("w", ops=[Op("x", stack=(Frame("f", 1, "g"),) * 11)]), number=1), "max_depth"),
        (batch(Recording("w", ops=[Op("x", scope=("s",) * 11)]), number=1), "max_depth"),
        (batch(Recording("w", ops=[Op("s/" * 12, node=True)]), number=1), "max_depth"),
        (batch(replace(at_a(1), worker="third"), stream=0), "max_workers_per_run"),
        (batch(steps([1], device="third"), number=1), "max_cores_per_worker"),
        (batch(at_a(1), stream=4), "max_streams_per_run"),
        (batch(at_a(1), run="third"), "max_runs"),
        (Batch(run="r", worker="w", ops=[{"name": "x" * 90}] * 6000), "512000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_batch_past_a_limit_is_refused_by_name_and_the_run_goes_on(daemon, too_much, limit):
    before = daemon.metric("opcollector_ingested_events_total")
    refused, accepted = stream(daemon, [too_much, batch(at_a(2), stream=0)])
    assert limit in refused.refusal
    assert not accepted.refusal
    assert daemon.metric("opcollector_ingested_events_total") == before + 2


@pytest.mark.parametrize(
    ("megabytes", "compression"), [(2, grpc.Compression.NoCompression), (300, grpc.Compression.Gzip)]
)
def test_message_past_the_limit_is_refused_also_when_it_arrives_small(daemon, megabytes, compression):
    call = RecordOneOpRequest(
        run="r", worker="w", device="a", stats={"node_name": "n"}, details="x" * megabytes * 2**20
    )
    with grpc.insecure_channel(daemon.address) as channel, pytest.raises(grpc.RpcError) as refusal:
        IngestStub(channel).RecordOneOp(call, compression=compression, timeout=120)
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED, refusal.value
    assert daemon.get("/readyz") == "ok\n"


async def test_a_run_that_floods_the_daemon_with_queries_leaves_room_for_others():
    engine, release = Engine(backend=None, settings=Settings(max_queries=2)), asyncio.Event()

    async def slow_query():
        async with engine.query_slot("noisy"):
            await release.wait()

    flood = [asyncio.create_task(slow_query()) for _ in range(100)]
    await asyncio.sleep(0)
    async with engine.query_slot("quiet"):
        release.set()
    outcomes = await asyncio.gather(*flood, return_exceptions=True)
    assert outcomes.count(None) == 17
    assert all(isinstance(outcome, BusyError) and "max_queries" in str(outcome) for outcome in outcomes[17:])
