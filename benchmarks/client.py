"""What the client costs the job's own thread: `record_one_op`, and a step that is not profiled. About a minute."""

import statistics
import tempfile
import threading
import time

from collector import Client, NodeExecStats
from tests.daemons import Daemon

CALLS, ROUNDS = 20_000, 15


class LockedList:
    """The least that any thread-safe recorder does. It keeps the caller's stats object, where the client copies it."""

    def __init__(self) -> None:
        self._lock, self._entries = threading.Lock(), []

    def record_one_op(self, device, stats, is_copy, label, op_type, details) -> None:
        with self._lock:
            self._entries.append((device, stats, is_copy, label, op_type, details))


def record_ops(recorder, nodes) -> None:
    for stats in nodes:
        recorder.record_one_op("cpu:0", stats, False, "label", "MatMul", "details")


def adapter_steps(client, numbers) -> None:
    for number in numbers:
        start_ns = time.time_ns()
        if not client.should_profile(number):
            client.report_step(number, start_ns, time.time_ns())


def context_steps(client, numbers) -> None:
    for number in numbers:
        with client.step(number, sampled=True):
            pass


def measure(work, *arguments, then=lambda: True) -> tuple[float, float]:
    """Microseconds of CPU a call: of this thread, and of the whole process until `then` has returned."""
    thread_ns, process_ns = time.thread_time_ns(), time.process_time_ns()
    work(*arguments)
    thread_ns = time.thread_time_ns() - thread_ns
    if not then():
        raise RuntimeError("the daemon did not acknowledge everything")
    return thread_ns / CALLS / 1000, (time.process_time_ns() - process_ns) / CALLS / 1000


def medians(rounds) -> list[float]:
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def main() -> None:
    nodes = [
        NodeExecStats(node_name=f"tower/layer_{n % 500}/MatMul", all_start_micros=10**15 + n, op_end_rel_micros=n % 97)
        for n in range(CALLS)
    ]
    with tempfile.TemporaryDirectory() as folder, Daemon(folder) as daemon:
        with Client(daemon.address, run="ops") as client:
            rounds = [
                (measure(record_ops, LockedList(), nodes)[0], *measure(record_ops, client, nodes, then=client.flush))
                for _ in range(ROUNDS)
            ]
        peer, ours, in_all = medians(rounds)
        ratios = sorted(ours / peer for peer, ours, _ in rounds)
        print(f"record_one_op: {ours:.2f} us on the caller's thread; a list append under a lock: {peer:.2f} us")
        print(f"  {statistics.median(ratios):.1f} times ({ratios[0]:.1f} to {ratios[-1]:.1f}); target: at most 3")
        print(f"  {in_all:.1f} us with the client's own threads, through to the ack")

        for name, work in (("should_profile and report_step", adapter_steps), ("client.step()", context_steps)):
            with Client(daemon.address, run=work.__name__, profile_every=10**9) as client:
                numbers = [range(start, start + CALLS) for start in range(0, 3 * CALLS, CALLS)]
                ours, in_all = medians([measure(work, client, some, then=client.flush) for some in numbers])
            print(f"a step that is not profiled, by {name}: {ours:.1f} us on the caller's thread; target: at most 20")
            print(f"  {in_all:.1f} us with the client's own threads, through to the ack")
