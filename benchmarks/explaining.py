"""Idle reasons, the critical path and collectives against HolisticTraceAnalysis. It takes about three minutes.

Each figure is that of a whole process, from the trace file to the answer.
"""

import compileall
import shutil
import tempfile

from benchmarks.trace_reading import LARGE, measure
from tests.daemons import COMMAND, ROOT

ASK_HTA = (ROOT / ".envs/hta/bin/python", ROOT / "tests/analysis/device_time/ask_hta.py")
# Its critical path is that of one step, and ours that of all five.
COUNTERPARTS = {"breakdown": "idle", "critical-path": "critical_path", "collectives": "collectives"}


def main() -> None:
    if not LARGE.exists():
        print(f"skipped: {LARGE} is absent")
        return
    compileall.compile_dir(ROOT / "collector", quiet=1)  # as pip has done for the peer
    print(f"{LARGE.name}, median of 3 in turns (target: 4 times as fast)")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(LARGE, folder)
        for command, question in COUNTERPARTS.items():
            pairs = []
            for _ in range(3):
                pairs.append((measure(*COMMAND, command, "--from", folder), measure(*ASK_HTA, folder, question)))
            ours, theirs = (sorted(runs)[1] for runs in zip(*pairs, strict=True))
            print(f"  {command}: {ours}; HolisticTraceAnalysis {theirs}")
            print(f"    {theirs.seconds / ours.seconds:.1f} times as fast")
