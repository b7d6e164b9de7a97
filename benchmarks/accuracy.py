"""How well `diagnose` finds faults in ordinary jobs that run under `exec` with no flag. It takes about an hour.

`python -m benchmarks.accuracy FOLDER` keeps the recordings in that folder, so that a changed detector can be scored
without running the jobs again. Thresholds are fixed on the jobs of `--seed 1`. The default seed is for reporting only.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks.faults.cases import faulty_cases, healthy_cases
from benchmarks.faults.recording import Recorded, recorded
from benchmarks.faults.scaling import scaled
from benchmarks.faults.scoring import Score, false_alarm, is_named, score
from collector.analysis.diagnosis.diagnose import diagnose
from collector.analysis.diagnosis.job import Job

REPORTING_SEED = 2
ROUNDS, HEALTHY_RUNS = 5, 20
SIMULATED_PER_REAL = 10
SIMULATED_RANKS = (8, 16, 32, 64) * 5 + (128, 256, 1000)
SIMULATED_ASKED_EVERY = 100
ALARM_SECONDS = 15

CHECKS = {
    "found": ("right kind and worker within 50 steps, nobody else accused", "95%"),
    "cause": ("of those: right cause", "90%"),
    "function": ("of those: right function", "90%"),
    "first_step": ("of those: first step within 5", "90%"),
    "share": ("of those: share within a fifth", "90%"),
    "quick": ("a jump of 25% told within 8 steps", "all"),
}


def rate(results: Iterable[bool | None]) -> str:
    known = [result for result in results if result is not None]
    return f"{np.mean(known):.0%} ({sum(known)}/{len(known)})" if known else "-"


def rates(scores: Sequence[Score]) -> list[str]:
    return [rate(getattr(one, check) for one in scores) for check in CHECKS]


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def simulated(recordings: Sequence[Recorded], count: int, rng: np.random.Generator) -> Iterable[Recorded]:
    for recording, ranks in islice(zip(cycle(recordings), cycle(SIMULATED_RANKS)), count):
        yield scaled(recording, ranks, rng)


def report_faults(real: Sequence[Score], simulations: Sequence[Score]) -> None:
    columns = zip(CHECKS.values(), rates(real), rates(simulations), strict=True)
    print_table(["measure", "target", "real", "simulated"], ([*check, *figures] for check, *figures in columns))

    by_fault = defaultdict(list)
    for one in real:
        by_fault[f"{one.case.fault} ({one.case.where})"].append(one)
    print_table(["real fault", *CHECKS], ([fault, *rates(scores)] for fault, scores in by_fault.items()))


def report_stops(recordings: Sequence[Recorded]) -> None:
    rows = []
    for fault in dict.fromkeys(one.case.fault for one in recordings):
        own = [one for one in recordings if one.case.fault == fault]
        in_time = [is_named(one) and one.alarm.seconds <= ALARM_SECONDS for one in own]
        slowest = max(one.alarm.seconds if one.alarm else np.inf for one in own)
        rows.append([fault, rate(in_time), f"{slowest:.1f} s"])
    print_table(["job stopped by", f"named within {ALARM_SECONDS} s", "slowest"], rows)


def report_false_alarms(real: Sequence[Recorded], simulations: Iterable[Recorded]) -> None:
    alarms = {one.case: false_alarm(one) for one in real}
    simulated_alarms = [bool(false_alarm(one, SIMULATED_ASKED_EVERY)) for one in simulations]
    print_table(
        ["healthy runs", "with a finding (target 1%)"],
        [
            ["real, asked after every step", rate(bool(alarm) for case, alarm in alarms.items() if not case.crowded)],
            ["the same, beside busy neighbours", rate(bool(alarm) for case, alarm in alarms.items() if case.crowded)],
            [f"simulated, asked every {SIMULATED_ASKED_EVERY} steps", rate(simulated_alarms)],
        ],
    )
    for case, alarm in alarms.items():
        if alarm:
            print(f"{case.name}, after step {alarm[0]}: {alarm[1].kind.value}: {alarm[1].sentence}")


def report_speed(recording: Recorded, rng: np.random.Generator) -> None:
    profile = scaled(recording, 1000, rng).profile
    start = time.perf_counter()
    diagnose(Job(profile))
    seconds = time.perf_counter() - start
    print(f"\nThe detectors took {seconds:.2f} s for 1,000 workers and {recording.case.steps} steps (target 1 s).")


def run(folder: Path, seed: int, rounds: int) -> None:
    rng = np.random.default_rng(seed)
    faulty = [recorded(case, folder) for case in faulty_cases(seed, rounds)]
    healthy = [recorded(case, folder) for case in healthy_cases(seed, HEALTHY_RUNS)]
    slowed = [one for one in faulty if not one.case.stops_the_run]

    real = [score(one) for one in slowed]
    simulations = [score(one) for one in simulated(slowed, SIMULATED_PER_REAL * len(faulty), rng)]
    for name, scores in (("real", real), ("simulated", simulations)):
        print(f"Of {len(scores)} {name} slowed runs, {sum(not one.counts for one in scores)} lost less than 10%.")

    report_faults([one for one in real if one.counts], [one for one in simulations if one.counts])
    report_stops([one for one in faulty if one.case.stops_the_run])
    report_false_alarms(healthy, simulated(healthy, SIMULATED_PER_REAL * len(healthy), rng))
    report_speed(slowed[0], rng)


def main(arguments: Sequence[str] = ()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--seed", type=int, default=REPORTING_SEED)
    parser.add_argument("--rounds", type=int, default=ROUNDS, help="how often each fault is injected")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        run(folder, options.seed, options.rounds)


if __name__ == "__main__":
    main(sys.argv[1:])
