"""Vitals and stack samples against what a job has timed itself, so that the machine's load does not matter."""

import gzip
import inspect
import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from collector.proto.v1.pprof_pb2 import PprofProfile
from tests.client import known_job
from tests.client.known_job import ALLOCATING_STEP, STALLED_STEP
from tests.daemons import environment


@pytest.fixture(scope="module")
def job(shared_daemon):
    run = f"known-job-{time.time_ns()}"
    began_ns = time.time_ns()
    variables = environment({"OPCOLLECTOR_SERVER": shared_daemon.address})
    printed = subprocess.check_output([sys.executable, known_job.__file__, run], env=variables)
    return SimpleNamespace(
        run=run, began_ns=began_ns, truth=json.loads(printed), steps=shared_daemon.json("steps", run)
    )


def typical_ratio(job, measured, true):
    """The median, since a busy machine may stop the job between its own clock and ours."""
    pairs = zip(job.steps[1:], job.truth[1:], strict=True)
    return statistics.median(step[measured] / true(truth) for step, truth in pairs if true(truth))


@pytest.mark.parametrize(
    ("vital", "true"),
    [
        ("input_ns", lambda truth: truth["sleep"]),
        ("between_ns", lambda truth: truth["sleep"]),
        ("forward_ns", lambda truth: truth["hash_in_c"] + truth["spin"]),
        ("gc_ns", lambda truth: truth.get("collect")),
        ("cpu_ns", lambda truth: truth["cpu"]),
    ],
)
def test_times_agree_within_a_tenth(job, vital, true):
    assert typical_ratio(job, vital, true) == pytest.approx(1, abs=0.1)


def test_phases_never_overlap_and_the_rest_is_zero(job):
    for step, truth in zip(job.steps[1:], job.truth[1:], strict=True):
        assert 1_500_000 <= step["wait_ns"] <= step["duration_ns"] - step["forward_ns"]
        assert step["input_ns"] <= step["between_ns"]
        assert (step["gc_ns"] > 0) == ("collect" in truth)
        assert step["runqueue_ns"] < step["duration_ns"] + step["between_ns"]


def test_memory_rises_in_the_step_that_allocates(job):
    before, after = job.steps[ALLOCATING_STEP - 1 : ALLOCATING_STEP + 1]
    assert after["rss_bytes"] - before["rss_bytes"] == pytest.approx(64 * 2**20, rel=0.1)
    assert after["rss_bytes"] < after["memory_limit_bytes"]


def test_only_the_first_step_has_the_start_up(job):
    first, *others = job.steps
    assert 0 < first["startup_ns"] <= first["start_ns"] - job.began_ns + 20_000_000
    assert not any("startup_ns" in step for step in others)


def test_run_queue_delay_is_the_time_without_a_cpu(shared_daemon, run):
    script = f"""
import os, subprocess, sys, time
from collector import Client
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
rival = subprocess.Popen([sys.executable, "-c", "import time\\nwhile time.process_time() < 2: pass"])
with Client("{shared_daemon.address}", run="{run}", disable="stacks") as client:
    for _ in range(5):
        with client.step():
            deadline = time.thread_time() + 0.03
            while time.thread_time() < deadline:
                pass
rival.kill()
"""
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)
    steps = shared_daemon.json("steps", run)
    covered = [(step["cpu_ns"] + step["runqueue_ns"]) / (step["duration_ns"] + step["between_ns"]) for step in steps]
    assert statistics.median(covered) == pytest.approx(1, abs=0.1)
    assert statistics.median(step["runqueue_ns"] / step["cpu_ns"] for step in steps) > 0.3


def test_python_c_and_sleep_each_get_their_weight(job, shared_daemon):
    sampled_ns, true_ns = Counter(), Counter()
    for row in shared_daemon.json("stacks", job.run, "--limit", 0):
        sampled_ns[row["line"].rpartition(":")[2]] += row["time_ns"]
    for truth in job.truth:
        true_ns.update(truth)
    wall_ns = sum(step["duration_ns"] + step["between_ns"] for step in job.steps)
    assert sampled_ns.total() == pytest.approx(wall_ns, rel=0.1)
    # The sampler needs a CPU too. Where that is scarce, it comes late, and leans to the lines that leave one free.
    wanted_ns = sum(step["runqueue_ns"] + step["cpu_ns"] for step in job.steps)
    tolerance = 0.1 + sum(step["runqueue_ns"] for step in job.steps) / wanted_ns / 2
    for function in ("sleep", "spin", "hash_in_c", "stall"):
        assert sampled_ns[function] / wall_ns == pytest.approx(true_ns[function] / wall_ns, abs=tolerance), function


def test_python_time_is_the_time_that_holds_the_gil(shared_daemon, run):
    script = f"""
import hashlib, time
from collector import Client
data = bytes(2**24)
with Client("{shared_daemon.address}", run="{run}") as client:
    for step in range(40):
        with client.step():
            deadline = time.monotonic() + 0.04
            while time.monotonic() < deadline:
                if step >= 20:
                    hashlib.sha256(data)  # which releases the GIL
"""
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)
    steps = shared_daemon.json("steps", run)
    in_python, in_c = (
        sum(step.get("python_ns", 0) for step in part) / sum(step["duration_ns"] for step in part)
        for part in (steps[2:20], steps[22:])
    )
    assert in_c < 0.3 < in_python


def test_a_stall_keeps_its_own_line(job, shared_daemon):
    rows = shared_daemon.json("stacks", job.run, "--steps", STALLED_STEP)
    line = inspect.getsourcelines(known_job.stall)[1] + 1
    assert rows[0]["line"] == f"{known_job.__file__}:{line}:stall"
    assert rows[0]["time_ns"] == pytest.approx(job.truth[STALLED_STEP]["stall"], rel=0.15)
    assert ":stall" not in shared_daemon.cli("stacks", job.run, "--steps", f":{STALLED_STEP - 1}").stdout


def test_the_export_has_the_same_time(job, shared_daemon, tmp_path):
    shared_daemon.cli("export", "stacks", job.run, "-o", tmp_path / "stacks.pb.gz")
    profile = PprofProfile.FromString(gzip.decompress((tmp_path / "stacks.pb.gz").read_bytes()))
    rows = shared_daemon.json("stacks", job.run, "--limit", 0)
    assert sum(sample.value[0] for sample in profile.sample) == sum(row["time_ns"] for row in rows)
    assert {"wall", "spin", "steps", "w"} <= set(profile.string_table)


def test_a_job_learns_how_much_cpu_time_its_machine_is_denied(job):
    percents = [step["cpu_stolen_percent"] for step in job.steps if "cpu_stolen_percent" in step]
    assert percents and all(0 <= percent <= 100 for percent in percents)
