"""What watching every step costs a worker: time, memory and traffic. It takes about four minutes."""

import hashlib
import statistics
import subprocess
import sys
import tempfile
import time

from collector import Client
from tests.client.workers import heard_from
from tests.daemons import Daemon, environment

LEVEL_STEPS = 1_000_000
BLOCK = bytes(2**18)

# Runs in a process of its own, so that the other side's memory is not counted.
_MILLION_STEPS = f"""
import psutil
from collector import Client
with Client(run="memory", disable="ops") as client:
    for number in range(1, {LEVEL_STEPS} + 1):
        with client.step(), client.phase("forward"):
            client.count("tokens", 8)
        if number % 5000 == 0:
            assert client.flush(300)  # a real job's steps leave the client time to send
        if number in ({LEVEL_STEPS // 10}, {LEVEL_STEPS}):
            print(psutil.Process().memory_info().rss)
"""


def work(seconds: float) -> None:
    """Computes in C, as a framework does, and so leaves the caches cold."""
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        hashlib.md5(BLOCK)


def step_cost_ns(client: Client, seconds: float) -> int:
    """The CPU time of entering a step and of leaving it."""
    before_ns = time.thread_time_ns()
    with client.step():
        spent_ns = time.thread_time_ns() - before_ns
        work(seconds)
        client.meter.measuring = True  # however short the step is
        before_ns = time.thread_time_ns()
    return spent_ns + time.thread_time_ns() - before_ns


def report_vitals(address: str) -> None:
    with Client(address, run="on") as on, Client(address, run="off", disable="vitals,stacks,pulses") as off:
        for name, seconds, steps in (("in a tight loop", 0, 5000), ("after 10 ms of work", 0.01, 500)):
            pairs = [(step_cost_ns(on, seconds), step_cost_ns(off, seconds)) for _ in range(steps)]
            whole_us, bare_us = (statistics.median(costs) / 1000 for costs in zip(*pairs, strict=True))
            print(f"client.step() {name}: {whole_us:.0f} us on its thread, of which vitals", end=" ")
            print(f"{whole_us - bare_us:.0f} us; target for vitals: 100")


def report_threads(address: str) -> None:
    """After a job's first 100 steps and 10 seconds, in which it is sampled more often."""
    with Client(address, run="threads") as client:
        for steps in (250, 400):
            began = time.perf_counter()
            others_before = time.process_time() - time.thread_time()
            for _ in range(steps):
                step_cost_ns(client, 0.05)
        share = (time.process_time() - time.thread_time() - others_before) / (time.perf_counter() - began)
    print(f"the client's other threads, on 50 ms steps: {share:.2%} of a core")


def report_memory(address: str) -> None:
    variables = environment({"OPCOLLECTOR_SERVER": address})
    printed = subprocess.check_output([sys.executable, "-c", _MILLION_STEPS], env=variables, text=True)
    early, late = (int(line) / 2**20 for line in printed.split())
    print(f"a worker's memory after {LEVEL_STEPS // 10:,} and {LEVEL_STEPS:,} steps:", end=" ")
    print(f"{early:.1f} and {late:.1f} MiB = {late / early - 1:+.1%}; target: level")


def descend(depth: int, seconds: float) -> None:
    if depth:
        descend(depth - 1, seconds)
    else:
        time.sleep(seconds)


def report_traffic() -> None:
    """Stacks of 20 to 60 frames, seven phases and a count, from the start, so with every definition."""
    phases = ("input", "forward", "backward", "wait", "optimizer", "checkpoint", "evaluation")
    with heard_from() as (address, batches):
        began = time.perf_counter()
        with Client(address, run="traffic") as client:
            for number in range(200):
                with client.step():
                    client.count("tokens", 4096)
                    for place, phase in enumerate(phases):
                        with client.phase(phase):
                            descend(20 + (number + place) % 40, 0.1 / len(phases))
        seconds = time.perf_counter() - began
    rate = sum(batch.ByteSize() for batch in batches) / seconds
    print(f"traffic at {200 / seconds:.0f} steps a second: {rate / 1000:.1f} kB a second; target: under 5")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Daemon(folder) as daemon:
        report_vitals(daemon.address)
        report_threads(daemon.address)
        report_memory(daemon.address)
    report_traffic()
