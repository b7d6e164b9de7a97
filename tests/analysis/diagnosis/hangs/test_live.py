"""Real processes that block, stop and die, and a real daemon. The jobs share their time of waiting."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from collector import QueryClient
from tests.daemons import COMMAND, Daemon, environment, wait_until

# Two ranks that meet after each step, through a pair of sockets. Rank 1 blocks on a lock while a file exists.
WORKER = """\
import os, socket, sys, threading, time
from collector import Client

server, run, rank, peer, brake = sys.argv[1:]
peer = socket.socket(fileno=int(peer))
lock = threading.Lock()

def release_later():
    while os.path.exists(brake):
        time.sleep(0.05)
    lock.release()

def load():
    if rank == "1" and os.path.exists(brake):
        lock.acquire()
        threading.Thread(target=release_later, daemon=True).start()
        with lock:
            pass

with Client(server, run=run, worker=f"rank-{rank}") as client:
    for _ in range(3000):
        with client.step():
            load()
            time.sleep(0.1)
            with client.phase("wait"):
                peer.send(b"x")
                peer.recv(1)
"""
LOCKED_LINE = WORKER.splitlines().index("        with lock:") + 1
RUNS = ("locked", "stopped", "killed")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The daemon, its client, each run's rank 1, the brake, and a `diagnose --watch` that began before the job."""
    folder = tmp_path_factory.mktemp("hangs")
    (folder / "train.py").write_text(WORKER)
    with ExitStack() as stack:
        daemon = stack.enter_context(Daemon(folder / "data"))
        query = stack.enter_context(QueryClient(daemon.address))

        def spawn(*command, **options):
            process = stack.enter_context(subprocess.Popen([*map(str, command)], env=environment(), **options))
            stack.callback(process.kill)
            return process

        flags = ["--watch", "--fail-on", "hang,died", "--format", "json", "--server", daemon.address]
        watcher = spawn(*COMMAND, "diagnose", "killed", *flags, stdout=subprocess.PIPE, text=True)
        victims = {}
        for run in RUNS:
            for rank, end in enumerate(map(stack.enter_context, socket.socketpair())):
                arguments = [daemon.address, run, rank, end.fileno(), folder / f"{run}.brake"]
                victims[run] = spawn(sys.executable, folder / "train.py", *arguments, pass_fds=[end.fileno()])

        wait_until(lambda: sum(one.workers == 2 and one.steps > 5 for one in query.list_runs().runs) == len(RUNS))
        (folder / "locked.brake").touch()
        victims["stopped"].send_signal(signal.SIGSTOP)
        victims["killed"].kill()
        yield daemon, query, victims, folder / "locked.brake", watcher


def stops(query, run):
    return [one for one in query.diagnose(run).findings if one.kind in ("hang", "died")]


def state(query, run):
    return next(one.state for one in query.list_runs().runs if one.name == run)


def test_a_killed_rank_ends_a_watch_with_status_3(jobs):
    daemon, *_, watcher = jobs
    changes = [json.loads(line) for line in watcher.communicate(timeout=120)[0].splitlines()]
    assert watcher.returncode == 3
    (died,) = [one for one in changes if one["kind"] in ("hang", "died")]
    assert (died["event"], died["kind"], died["workers"], len(died["hosts"])) == ("opened", "died", ["rank-1"], 1)
    assert daemon.cli("diagnose", "killed", "--fail-on", "leak").returncode == 0


def test_a_stopped_rank_is_named(jobs):
    _, query, *_ = jobs
    (hang,) = wait_until(lambda: stops(query, "stopped"))
    assert (hang.kind, hang.cause, hang.workers) == ("hang", "stopped", ["rank-1"])
    rows = [(row.worker, row.condition, row.at_fault, row.waits_for) for row in query.waits("stopped").workers]
    assert rows == [("rank-1", "silent", True, []), ("rank-0", "overdue", False, ["rank-1"])]


def test_a_blocked_rank_is_named_and_its_hang_is_told_once_and_outlasts_the_daemon(jobs):
    daemon, query, _, brake, _ = jobs

    def lines(event):
        return [one for one in daemon.events(event) if (one["run"], one["kind"]) == ("locked", "hang")]

    (hang,) = wait_until(lambda: stops(query, "locked"))
    assert hang.workers == ["rank-1"]
    assert hang.line.endswith(f"train.py:{LOCKED_LINE}:load")
    wait_until(lambda: state(query, "locked") == "hung")
    wait_until(lambda: daemon.metric("opcollector_open_findings", run="locked", kind="hang") == 1)

    brake.unlink()
    wait_until(lambda: lines("finding ended"))
    assert (len(lines("finding opened")), len(lines("finding ended"))) == (1, 1)
    assert state(query, "locked") == "live"
    assert daemon.metric("opcollector_open_findings", run="locked", kind="hang") == 0

    daemon.kill()
    daemon.start()
    ended = [one for one in daemon.json("diagnose", "locked") if one["kind"] == "hang"]
    assert [(one["since_step"], one["until_step"], one["line"]) for one in ended] == [
        (hang.since_step, hang.since_step, hang.line)
    ]
    parts = {part["name"]: part["time_ns"] for part in daemon.json("goodput", "locked")}
    assert parts["hang"] >= hang.evidence.excess_ns * 0.8
    wait_until(lambda: daemon.metric("opcollector_goodput_ratio", run="locked"))
    assert not lines("finding opened")
