"""Nothing acknowledged is lost or counted twice, and damage is never passed over."""

import json
import resource
import shutil
import sqlite3
import subprocess
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from collector import Client, QueryClient, Selector
from collector.model.recording import CoreSpec, Recording
from collector.model.tracing.ops import Op
from collector.proto.v1.ingest_pb2 import StepDoneRequest
from collector.proto.v1.ingest_pb2_grpc import IngestStub
from collector.store import backup
from collector.store.files import atomic_file
from tests.daemons import COMMAND, Daemon, environment, importing_first, wait_until
from tests.proxy import Proxy
from tests.recordings import batch, send, steps
from tests.released import unpack_released
from tests.soak import soak


def executions(daemon, run="r", **selector):
    with QueryClient(daemon.address) as query:
        return query.top(run, selector=Selector(**selector)).rows[0].count


def refusal(cli, data_dir, *flags):
    ports = ("--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")
    done = cli("serve", "--data-dir", data_dir, *ports, *flags, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    return done.stderr


def flip(path, place=0.5):
    data = bytearray(path.read_bytes())
    data[int(len(data) * place)] ^= 0x55
    path.write_bytes(data)


def test_short_soak(tmp_path):
    released = tmp_path if unpack_released(tmp_path) else None
    events, _ = soak(tmp_path / "data", kills=8, seed=7, released=released)
    assert events > 0


def test_sigkill_in_the_middle_of_ingest_keeps_each_acknowledged_event_once(daemon):
    batches, acknowledged = [batch(steps([n]), number=n) for n in range(3000)], 0
    with grpc.insecure_channel(daemon.address) as channel, pytest.raises(grpc.RpcError):
        for _ in IngestStub(channel).Stream(iter(batches)):
            acknowledged += 1
            if acknowledged == 200:
                daemon.kill()
    daemon.start()
    assert acknowledged <= executions(daemon) < len(batches)
    with grpc.insecure_channel(daemon.address) as channel:
        acks = list(IngestStub(channel).Stream(iter(batches)))
    assert all(ack.duplicate for ack in acks[:acknowledged])
    assert executions(daemon) == executions(daemon, first_step=0) == len(batches)


def test_half_open_connection_is_given_up_and_nothing_is_lost(shared_daemon, run):
    with Proxy(shared_daemon.address) as proxy, Client(proxy.address, run=run) as client:
        client.report_step(0, 0, 1, recording=steps([0]))
        assert client.flush(120)
        proxy.orphan()
        client.report_step(1, 0, 1, recording=steps([1]))
        assert client.flush(120)
    assert executions(shared_daemon, run) == 2


def test_client_that_never_reads_its_acks_stalls_only_itself(daemon):
    done = threading.Event()

    def flood():
        yield from (batch(steps([n]), "deaf", number=n) for n in range(2000))
        done.wait(120)

    no_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(daemon.address, no_window) as channel:
        call = IngestStub(channel).Stream(flood())
        wait_until(lambda: daemon.metric("opcollector_ingested_events_total") > 60)
        send(daemon, steps(range(5)))
        assert executions(daemon) == 5
        assert executions(daemon, "deaf") < 2000
        daemon.stop()
        done.set()
        call.cancel()


def test_full_disk_refuses_data_answers_queries_and_resumes_by_itself(daemon):
    """A limit on file size makes every write fail as a full disk does, and needs no privileges."""
    send(daemon, steps([0]))
    process = psutil.Process(daemon.process.pid)
    process.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    with grpc.insecure_channel(daemon.address) as channel, Client(daemon.address, run="r", worker="w") as client:

        def health():
            return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status

        client.report_step(1, 0, 1, recording=steps([1]))
        with pytest.raises(grpc.RpcError) as refused:
            IngestStub(channel).StepDone(StepDoneRequest(run="r", worker="w"))
        assert refused.value.code() == grpc.StatusCode.UNAVAILABLE
        wait_until(lambda: health() == health_pb2.HealthCheckResponse.NOT_SERVING)
        with pytest.raises(OSError, match="503"):
            daemon.get("/readyz")
        assert executions(daemon) == 1
        assert "history and events are missing" in daemon.cli("top", "r", "--steps", "0:").stderr

        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert client.flush(120)
        wait_until(lambda: health() == health_pb2.HealthCheckResponse.SERVING)
    daemon.kill()
    assert executions(daemon.start()) == executions(daemon, first_step=0) == 2


def test_little_free_space_makes_the_daemon_not_ready(start_daemon):
    daemon = start_daemon("--min-free-bytes", "1EiB")
    with pytest.raises(grpc.RpcError, match="min_free_bytes"):
        send(daemon, steps([0]))
    assert daemon.json("runs") == []


@pytest.fixture(scope="module")
def crashed_original(tmp_path_factory):
    """Two checkpoints, of 10 and 20 steps, and 10 more steps only in the journal."""
    with Daemon(tmp_path_factory.mktemp("crashed")) as daemon:
        for first in (0, 10, 20):
            if first:
                daemon.stop()
                daemon.start()
            for step in range(first, first + 10):
                send(daemon, steps([step]))
    return daemon.data_dir


@pytest.fixture
def crashed(crashed_original, tmp_path):
    return shutil.copytree(crashed_original, tmp_path / "data")


def test_damaged_newest_checkpoint_costs_nothing_and_is_kept(crashed, start_daemon):
    newest = max(crashed.glob("checkpoints/*"))
    flip(newest)
    evidence = newest.read_bytes()
    daemon = start_daemon(data_dir=crashed)
    assert executions(daemon) == executions(daemon, first_step=0) == 30
    daemon.stop()
    assert newest.with_suffix(".damaged").read_bytes() == evidence


def test_with_both_checkpoints_damaged_the_daemon_refuses_to_start(crashed, cli):
    paths = sorted(crashed.glob("checkpoints/*"))
    for path in paths:
        flip(path)
    assert f"{paths[-1]} is damaged" in refusal(cli, crashed)
    assert sorted(crashed.glob("checkpoints/*")) == paths


def newest_segment(folder):
    return max(folder.glob("*.segment"))


def cut_short(path, by=1):
    path.write_bytes(path.read_bytes()[:-by])


@pytest.mark.parametrize("damage", [flip, cut_short, Path.unlink])
def test_damaged_journal_is_refused_and_the_way_out_works(crashed, cli, start_daemon, tmp_path, damage):
    damage(newest_segment(crashed / "journal"))

    def content():
        return {path: path.read_bytes() for path in crashed.glob("journal/*")}

    evidence = content()
    assert "journal is damaged" in refusal(cli, crashed)
    assert content() == evidence
    (crashed / "journal").rename(tmp_path / "evidence")
    assert "journal is missing" in refusal(cli, crashed)
    (crashed / "journal").mkdir()
    daemon = start_daemon(data_dir=crashed)
    send(daemon, steps([99]))
    assert (executions(daemon), executions(daemon, first_step=99)) == (21, 1)


def test_half_an_entry_that_was_never_acknowledged_is_passed_over(crashed, start_daemon):
    segment = newest_segment(crashed / "journal")
    segment.write_bytes(segment.read_bytes() + segment.read_bytes()[:30])
    daemon = start_daemon(data_dir=crashed)
    send(daemon, steps([30]))
    daemon.kill()
    assert executions(daemon.start()) == 31


def test_after_a_kill_the_history_needs_no_file_beside_it(daemon):
    for step in range(3):
        send(daemon, steps([step]))
        daemon.stop()
        daemon.start()
    send(daemon, steps([3]))
    assert executions(daemon, first_step=0) == 4
    daemon.kill()
    for companion in daemon.data_dir.glob("history.db-*"):
        companion.unlink()
    assert executions(daemon.start(), first_step=0) == 4


def test_history_that_ends_before_the_checkpoint_is_named_in_every_answer(daemon, tmp_path):
    history = daemon.data_dir / "history.db"
    for step in range(2):
        send(daemon, steps([step]))
        daemon.stop()
        if step == 0:
            shutil.copy(history, tmp_path / "old.db")
        else:
            shutil.copy(tmp_path / "old.db", history)
        daemon.start()
    assert daemon.events("the history ends before the checkpoint, and may lack steps")
    send(daemon, steps([2]))
    daemon.stop()
    assert "a part of history.db was lost" in daemon.start().cli("steps", "r").stderr


def test_the_journal_shrinks_when_a_burst_is_over(start_daemon):
    daemon = start_daemon("--checkpoint-interval", 0.2)
    many_ops = {Op(f"op{number}"): 1000 for number in range(2000)}
    send(daemon, steps(range(300), many_ops))
    assert daemon.metric("opcollector_ingested_bytes_total") > 2 * 2**20
    wait_until(lambda: daemon.metric("opcollector_journal_size_bytes") < 2**20)
    daemon.kill()
    assert executions(daemon.start()) == 300


NO_ROOM = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
"""


def test_a_daemon_starts_on_a_full_disk_and_answers_queries(crashed, tmp_path):
    """Its log goes to a pipe, since it can write no file."""
    (tmp_path / "sitecustomize.py").write_text(NO_ROOM)
    places = ("--data-dir", crashed, "--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")
    command = [*COMMAND, "serve", *places, "--max-series", "77"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment(importing_first(tmp_path))) as process:
        try:
            serving = next(json.loads(line) for line in process.stderr if b'"serving"' in line)
            daemon = SimpleNamespace(address=serving["grpc"])
            assert executions(daemon) == 30
            assert executions(daemon, first_step=0, last_step=19) == 20
            with pytest.raises(grpc.RpcError, match="cannot"):
                send(daemon, steps([30]))

            psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            next(line for line in process.stderr if b"taking data again" in line)
            send(daemon, steps([30]))
            assert executions(daemon, first_step=0) == 31
        finally:
            process.kill()


def test_damaged_history_is_refused_and_moving_it_keeps_the_totals(crashed, cli, start_daemon):
    for path in crashed.glob("history.db*"):
        path.write_bytes(b"x" * 20_000)
    assert "history.db is damaged" in refusal(cli, crashed)
    for path in crashed.glob("history.db*"):
        path.unlink()
    daemon = start_daemon(data_dir=crashed)
    assert executions(daemon) == 30
    assert "there are records of 10, within steps 20 to 29" in daemon.cli("top", "r", "--steps", "0:").stderr


def test_second_daemon_and_newer_format_are_refused_in_one_line(shared_daemon, cli, tmp_path):
    assert "another daemon is using" in refusal(cli, shared_daemon.data_dir)
    assert "already in use" in refusal(cli, tmp_path, "--listen", shared_daemon.address)
    assert "already in use" in refusal(cli, tmp_path, "--http-listen", shared_daemon.http.removeprefix("http://"))
    (tmp_path / "FORMAT").write_text("999\n")
    assert "format 999, newer" in refusal(cli, tmp_path)


def test_backup_of_a_running_daemon_restores_totals_history_snapshots_and_sequences(
    daemon, start_daemon, cli, tmp_path
):
    send(daemon, steps(range(5)), stream_id=4)
    snapshots = daemon.json("snapshot", "take", "r")
    daemon.cli("backup", "-o", tmp_path / "b.zip")
    send(daemon, steps([5]))
    cli("restore", tmp_path / "b.zip", "--data-dir", tmp_path / "new")
    restored = start_daemon(data_dir=tmp_path / "new")
    send(restored, steps(range(5)), stream_id=4)
    assert (executions(restored), executions(restored, first_step=3)) == (5, 2)
    assert restored.json("snapshot", "list", "r") == snapshots

    assert "is not empty" in cli("restore", tmp_path / "b.zip", "--data-dir", tmp_path / "new", check=False).stderr
    flip(tmp_path / "b.zip", 0.1)
    assert "damaged" in cli("restore", tmp_path / "b.zip", "--data-dir", tmp_path / "other", check=False).stderr
    assert not (tmp_path / "other").exists()


def test_no_daemon_starts_on_half_a_restore(daemon, cli, tmp_path, monkeypatch):
    send(daemon, steps([0]))
    daemon.cli("backup", "-o", tmp_path / "b.zip")

    def interrupted(path):
        if path.suffix == ".checkpoint":
            raise KeyboardInterrupt
        return atomic_file(path)

    monkeypatch.setattr(backup, "atomic_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        backup.restore(tmp_path / "b.zip", tmp_path / "new")
    assert "was interrupted; empty it" in refusal(cli, tmp_path / "new")


def test_batch_that_was_counted_is_not_refused_when_resent_under_lower_limits(daemon):
    send(daemon, steps([0]), stream_id=1)
    daemon.kill()
    daemon.flags = ["--max-name-length", "2"]
    send(daemon.start(), steps([0]), stream_id=1)
    assert executions(daemon) == 1


def test_damage_within_the_history_fails_only_the_queries_that_need_it(crashed, start_daemon):
    with closing(sqlite3.connect(crashed / "history.db")) as db, db:
        db.execute("UPDATE steps SET data = zeroblob(100)")
    daemon = start_daemon(data_dir=crashed)
    send(daemon, Recording("w", cores=[CoreSpec("cpu:0")]))
    wait_until(lambda: daemon.events("cannot adjust the sampling rate"))
    assert "history.db is damaged" in daemon.cli("top", "r", "--steps", "0:", check=False).stderr
    assert executions(daemon) == 30
