"""What a profiled PyTorch step costs with its reading, in plain steps, by CPU time. Takes about a minute.

The measuring half is `pytorch_loop.py`, which runs in torch's environment.
"""

import tempfile

from benchmarks.pytorch_overhead import measure
from tests.daemons import Daemon


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Daemon(folder, "--snapshot-interval", 0) as daemon:
        results = measure("profiled_step", daemon)
    print("a step of about 2,000 ops; 'with Python' adds 20 ms of plain Python  target: 2.5 plain steps in all")
    print(f"{'step':20} {'plain':>8} {'in all':>8} {'training thread':>16} {'its Python':>11} {'torch, unread':>14}")
    for name, arms in results.items():
        plain, profiled = arms["plain"], arms["profiled"]
        plain_s = plain["thread"]
        python = f"{profiled['python'] / plain['python']:.2f}x" if name.endswith("Python") else ""
        print(
            f"{name:20} {plain_s * 1000:5.0f} ms {profiled['process'] / plain_s:7.1f}x "
            f"{profiled['thread'] / plain_s:15.1f}x {python:>11} {arms['torch']['thread'] / plain_s:13.1f}x"
        )
