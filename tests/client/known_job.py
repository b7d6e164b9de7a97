"""Sleeps, computes, collects garbage and allocates in known places, and prints how long each really took."""

import gc
import hashlib
import json
import sys
import time
from collections import Counter

from collector import Client

STEPS, STALLED_STEP, ALLOCATING_STEP = 60, 40, 20
BLOCK = bytes(4 * 2**20)


def sleep():
    time.sleep(0.012)


def spin():
    # Shorter than Python's switch interval, so a sampler that simply waits for the GIL never sees it.
    deadline = time.perf_counter() + 0.004
    while time.perf_counter() < deadline:
        pass


def hash_in_c():
    hashlib.md5(BLOCK).digest()


def stall():
    time.sleep(1.0)


def main():
    client = Client(run=sys.argv[1], worker="w")
    gc.disable()
    kept, steps = [], []
    for number in range(STEPS):
        truth = Counter()

        def timed(function, truth=truth):
            began = time.perf_counter_ns()
            function()
            truth[function.__name__] += time.perf_counter_ns() - began

        cpu_before = time.thread_time_ns()
        with client.phase("input"):
            timed(sleep)
        with client.step(), client.phase("forward"):
            timed(hash_in_c)
            for _ in range(3):
                timed(spin)
                with client.phase("wait"):
                    time.sleep(0.0005)
            if number % 10 == 5:
                timed(gc.collect)
            if number == ALLOCATING_STEP:
                kept.append(b"x" * 64 * 2**20)
            if number == STALLED_STEP:
                timed(stall)
        steps.append({**truth, "cpu": time.thread_time_ns() - cpu_before})
    print(json.dumps(steps))


if __name__ == "__main__":
    main()
