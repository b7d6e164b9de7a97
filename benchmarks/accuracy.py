"""How often the diagnosis cries wolf, and how often it has found a fault 12 profiled steps after it began.

`python -m benchmarks.accuracy N` simulates N times as many runs.
"""

import sys
from functools import partial

import numpy as np

from tests.analysis.diagnosis.asking import regressions_of, stragglers_of
from tests.analysis.diagnosis.noise import Noise, crowded, self_times
from tests.analysis.diagnosis.simulation import simulate
from tests.daemons import TRACES

RUNS = {4: 10, 32: 10, 1000: 2}  # for each cell, by the number of workers
HEALTHY_TIMES = 3
NOISES = (0.02, 0.05, 0.10, 0.30)
FAULTS = (0.10, 0.15, 0.30)


def names_of_stragglers(profile) -> list[str]:
    return [row.worker for row in stragglers_of(profile).workers if row.straggler]


def cries_wolf(make, steps: int) -> bool:
    profile, _ = make(steps=steps)
    return bool(names_of_stragglers(profile) or regressions_of(profile).regressions)


def finds_worker(make, fault: float) -> bool:
    profile, _ = make(slow_worker=fault)
    return names_of_stragglers(profile) == ["w0"]


def finds_op(make, fault: float) -> bool:
    profile, op = make(slow_op=fault)
    return op in [found.name for found in regressions_of(profile).regressions]


def row(recorded: Noise, workers: int, noise: float, runs: int) -> list[str]:
    rng = np.random.default_rng([workers, round(100 * noise)])
    make = partial(simulate, rng, recorded, workers, noise)
    alarms = np.mean([cries_wolf(make, steps) for steps in rng.integers(12, 61, HEALTHY_TIMES * runs).tolist()])
    cells = [f"{workers:,}", f"{noise:.0%}", marked(f"{alarms:.1%}", alarms > 0.01)]
    for finds in (finds_worker, finds_op):
        for fault in FAULTS:
            found = np.mean([finds(make, fault) for _ in range(runs)])
            cells.append(marked(f"{found:.0%}", found < 0.95))
    return cells


def marked(text: str, fails: bool) -> str:
    return f"**{text}**" if fails else text


def main(times: int = 1) -> None:
    print("Targets: at any noise, at most 1% of healthy runs raise a finding; at a noise of up to 10%, at least 95% of")
    print("the faults of +15% are found. A cell in ** is above 1% or below 95%.")
    print(f"Runs for a cell, with {HEALTHY_TIMES} times as many healthy:", {w: times * n for w, n in RUNS.items()})
    sources = {"a crowded machine": crowded()}
    if TRACES.is_dir():  # a fault in the input leaves the compute ops alone
        sources["a quiet machine"] = Noise.of(self_times(TRACES / "ddp/healthy", TRACES / "ddp/slow_input"))
    heads = ["workers", "noise", "false alarms", *(f"{what} +{f:.0%}" for what in ("worker", "op") for f in FAULTS)]
    for name, recorded in sources.items():
        print(f"\nNoise of {name}:\n\n| {' | '.join(heads)} |\n{'|--:' * len(heads)}|")
        for workers, runs in RUNS.items():
            for noise in NOISES:
                cells = row(recorded, workers, noise, times * runs)
                print(f"| {' | '.join(map(str.rjust, cells, map(len, heads)))} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
