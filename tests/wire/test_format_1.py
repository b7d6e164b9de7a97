"""Clients and daemons of this version and of the last release work with each other."""

import socket
import subprocess
import sys

from collector import Client, QueryClient
from collector.model.recording import Recording, Step
from collector.model.tracing.events import StepId
from collector.proto.v1.batch_pb2 import Batch
from collector.wire.batches import decode
from collector.wire.format_1 import RECORD_BYTES, in_format_1
from tests.daemons import Daemon
from tests.recordings import batch

RELEASED_WORKER = """
import sys
import collector
from collector import Client

assert collector.__file__.startswith(sys.argv[3])
with Client(sys.argv[1], run=sys.argv[2], worker="w") as client:
    for _ in range(5):
        with client.step(), client.op("sum", kind="collective"):
            pass
    assert client.flush()
"""


def test_steps_in_columns_become_the_same_records_within_their_room():
    ids = [StepId(2**62 - n, 2**62) for n in range(3)]
    plain = [Step(one, 2**62, 2**62 + 2**52, profiled=True, overhead_ns=2**52) for one in ids]
    with_vitals = [Step(one, 2**62, 2**62 + 2**52, profiled=True, overhead_ns=2**52, vitals={"a": 1}) for one in ids]
    converted = Batch.FromString(in_format_1(batch(Recording("w", steps=with_vitals)).SerializeToString()))
    assert not converted.step_columns
    assert decode(converted).steps == plain[::-1]
    assert converted.steps[0].ByteSize() + 2 <= RECORD_BYTES


def test_a_released_client_is_counted_and_gets_vitals_from_its_ops(shared_daemon, released, run):
    subprocess.run(
        [sys.executable, "-c", RELEASED_WORKER, shared_daemon.address, run, released], cwd=released, check=True
    )
    with QueryClient(shared_daemon.address) as client:
        rows = client.steps(run).rows
        (top,) = client.top(run).rows
    assert [row.step for row in rows] == list(range(5))
    assert sum(row.vitals["wait_ns"] for row in rows) == top.self_ns > 0


def test_a_released_daemon_gets_every_step_of_a_backlog(released, tmp_path):
    """The steps are packed before it is known who will read them, and as records they fill several batches."""
    count = 30_000
    daemon = Daemon(tmp_path, cwd=released)
    with socket.create_server(("127.0.0.1", 0)) as free:
        daemon.address = f"127.0.0.1:{free.getsockname()[1]}"
    with Client(daemon.address, run="r", worker="w") as worker:
        for _ in range(count):
            with worker.step():
                pass
        with daemon, QueryClient(daemon.address) as client:
            assert worker.flush(timeout=120)
            assert client.list_runs().runs[0].steps == count
            assert daemon.metric("opcollector_step_duration_seconds_count") == count
