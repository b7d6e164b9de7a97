"""The training loops of the `pytorch_*` benchmarks, for torch's environment.

`python pytorch_loop.py MEASUREMENT SERVER` prints that measurement's figures as JSON.
"""

import itertools
import json
import multiprocessing
import os
import statistics
import sys
import time
from contextlib import contextmanager, nullcontext

import torch
from torch import nn
from torch.utils.data import DataLoader

from collector import Client

WARM_UP_STEPS = 10  # they include a worker's first profiled steps, which no budget limits
PAIRS, PAIR_STEPS = 20, 100
ROUNDS, ROUND_STEPS = 12, 3


class Loop:
    """A transformer of two layers. A step has about 2,000 ops, whatever the batch's size."""

    def __init__(self, batch_size: int, python_turns: int = 0) -> None:
        self.model = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 2)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.batches = _batches(torch.randn(batch_size, 32, 128))
        self.python_turns = python_turns
        self.python_s = 0.0

    def step(self) -> None:
        tokens = next(self.batches)
        start_s = time.thread_time()
        plain_python(self.python_turns)
        self.python_s += time.thread_time() - start_s
        self.optimizer.zero_grad()
        nn.functional.mse_loss(self.model(tokens), tokens.roll(1, dims=1)).backward()
        self.optimizer.step()


class TinyLoop(Loop):
    """Has every phase and nearly no work. It sleeps, so that each step is long enough to be measured in full."""

    def __init__(self) -> None:
        self.model = nn.Sequential(*(nn.Identity() for _ in range(20)), nn.Linear(1, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.0)
        self.batches = _batches(torch.ones(1))

    def step(self) -> None:
        time.sleep(0.01)
        self.model(next(self.batches)).backward()
        self.optimizer.step()


def _batches(batch):
    return itertools.chain.from_iterable(itertools.repeat(DataLoader([batch] * 1000, batch_size=None)))


def plain_python(turns: int) -> None:
    def double(number):
        return 2 * number

    for turn in range(turns):
        double(turn)


def cpu_s(work, *arguments) -> float:
    """The least of several runs."""
    times_s = []
    for _ in range(5):
        start_s = time.thread_time()
        work(*arguments)
        times_s.append(time.thread_time() - start_s)
    return min(times_s)


def batch_size_for(step_s: float) -> int:
    small_s, large_s = (cpu_s(Loop(size).step) for size in (8, 32))
    return max(round(8 + 24 * (step_s - small_s) / (large_s - small_s)), 1)


@contextmanager
def followed(server: str, run: str, first_step: int = 0, profile_every: int = 0):
    from collector import TorchAdapter

    with Client(server, run=run, profile_every=profile_every) as client, TorchAdapter(client, first_step=first_step):
        yield client


def timed(loop: Loop, steps: int, client: Client | None, each_step=nullcontext) -> dict[str, float]:
    """Seconds a step. The process's CPU time includes reading and sending all that the steps recorded."""
    clocks = {"wall": time.perf_counter, "process": time.process_time, "thread": time.thread_time}
    before = {name: clock() for name, clock in clocks.items()}
    loop.python_s = 0.0
    for _ in range(steps):
        with each_step():
            loop.step()
    after = {name: clock() for name, clock in clocks.items()}
    if client is not None and not client.flush():
        raise RuntimeError("the daemon did not acknowledge everything")
    after["process"] = time.process_time()
    return {name: (after[name] - before[name]) / steps for name in clocks} | {"python": loop.python_s / steps}


def pair(turn: int, make_loop, steps: int, following) -> dict[str, dict[str, float]]:
    """Runs a loop in two new processes at the same time, one alone and one followed, so that both meet the same noise.

    Each has one core for all its threads, and the cores are swapped from turn to turn.
    """
    context = multiprocessing.get_context("fork")
    results, barrier = context.Queue(), context.Barrier(2)
    cores = sorted(os.sched_getaffinity(0))

    def arm(name: str, place: int) -> None:
        os.sched_setaffinity(0, {cores[(turn + place) % 2 % len(cores)]})
        loop = make_loop()
        with following() if name == "followed" else nullcontext() as client:
            timed(loop, WARM_UP_STEPS, client)
            barrier.wait(120)
            results.put((name, timed(loop, steps, client)))

    processes = [context.Process(target=arm, args=(name, place)) for place, name in enumerate(("alone", "followed"))]
    for process in processes:
        process.start()
    times = dict(results.get(timeout=300) for _ in processes)
    for process in processes:
        process.join()
    return times


def whole_default(server: str) -> dict:
    batch_size, steps = batch_size_for(0.05), WARM_UP_STEPS + PAIR_STEPS
    pairs = [
        pair(turn, lambda: Loop(batch_size), PAIR_STEPS, lambda turn=turn: followed(server, "default", turn * steps))
        for turn in range(PAIRS)
    ]
    tiny_pairs = [pair(turn, TinyLoop, 150, lambda: followed(server, "tiny", profile_every=2**31)) for turn in range(6)]
    return {"pairs": pairs, "tiny_pairs": tiny_pairs, "warm_up_steps": WARM_UP_STEPS, "steps": steps}


def profiled_step(server: str) -> dict:
    """Plain and profiled steps take turns in one process. Gives each clock's medians."""
    from collector import TorchAdapter

    python_turns = round(0.02 / cpu_s(plain_python, 100_000) * 100_000)
    sizes = {"short": 8, "long": batch_size_for(0.05)}
    results = {}
    with Client(server, run="profiled", profile_every=1) as client:
        for (name, size), turns in itertools.product(sizes.items(), (0, python_turns)):
            loop, rounds = Loop(size, turns), {"plain": [], "profiled": [], "torch": []}
            timed(loop, 3, None)
            for _ in range(ROUNDS):
                rounds["plain"].append(timed(loop, ROUND_STEPS, None))
                with TorchAdapter(client) as adapter:
                    with adapter.step():  # ends the step that a new adapter has begun
                        pass
                    client.flush()
                    rounds["profiled"].append(timed(loop, ROUND_STEPS, client, adapter.step))
                rounds["torch"].append(timed(loop, 1, None, lambda: torch.profiler.profile(record_shapes=True)))
            results[f"{name}, with Python" if turns else name] = {arm: _medians(times) for arm, times in rounds.items()}
    return results


def _medians(times: list[dict[str, float]]) -> dict[str, float]:
    return {clock: statistics.median(one[clock] for one in times) for clock in times[0]}


if __name__ == "__main__":
    import torch._dynamo  # every optimizer imports it; here it is imported once, before the forks

    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
