"""How much all three layers, at default settings, slow a PyTorch job with steps of 50 ms. Takes about three minutes.

The measuring half is `pytorch_loop.py`, which runs in torch's environment.
"""

import json
import statistics
import subprocess
import tempfile

import numpy as np

from collector import QueryClient
from tests.daemons import ROOT, Daemon, environment


def measure(name: str, daemon: Daemon) -> dict:
    command = [ROOT / ".envs/torch/bin/python", ROOT / "benchmarks/pytorch_loop.py", name, daemon.address]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, env=environment(), check=True).stdout)


def slowdown(pairs: list[dict], clock: str) -> str:
    """Of the sums, so that the rare profiled steps count in full. The interval resamples whole pairs of processes."""
    times = np.array([(pair["followed"][clock], pair["alone"][clock]) for pair in pairs])
    resampled = times[np.random.default_rng(0).integers(len(times), size=(2000, len(times)))].sum(axis=1)
    low, high = np.percentile(resampled[:, 0] / resampled[:, 1] - 1, [2.5, 97.5])
    followed, alone = times.sum(axis=0)
    return f"{followed / alone - 1:+.2%} (95% interval {low:+.2%} to {high:+.2%})"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Daemon(folder, "--snapshot-interval", 0) as daemon:
        result = measure("whole_default", daemon)
        with QueryClient(daemon.address) as queries:
            settings = queries.settings("default")
            rows = queries.steps("default").rows
    pairs = result["pairs"]
    timed = [row for row in rows if row.step % result["steps"] >= result["warm_up_steps"]]
    step_ms = statistics.median(pair["alone"]["thread"] for pair in pairs) * 1000
    print(f"a transformer's step of {step_ms:.0f} ms of CPU, in {len(pairs)} pairs of processes, alone and followed")
    print(
        f"budget {settings.overhead_budget:.1%}: 1 step in {1 / settings.rates[-1].rate:.0f} is profiled, "
        f"here {sum(row.profiled for row in timed)} of {len(timed)}"
    )
    print(f"wall time            {slowdown(pairs, 'wall')}  target: 0.5%, with the upper end under 1%")
    print(f"CPU of the process   {slowdown(pairs, 'process')}")

    # These need no second process, and so have far less noise.
    background = statistics.mean(1 - pair["followed"]["thread"] / pair["followed"]["process"] for pair in pairs)
    print(f"  the client's own threads have {background:.2%} of the followed process's CPU time")
    added_us = sorted((pair["followed"]["thread"] - pair["alone"]["thread"]) * 1e6 for pair in result["tiny_pairs"])
    print(
        f"vitals on the training thread: {statistics.median(added_us):.0f} µs a step "
        f"({added_us[0]:.0f} to {added_us[-1]:.0f}), with caches gone cold  target: 100 µs"
    )
