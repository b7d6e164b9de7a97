"""Reading PyTorch traces: whole processes against HolisticTraceAnalysis, a trace of 1 GB, and bytes on the wire."""

import compileall
import gzip
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from collector.formats.files import FileReader
from collector.wire.batches import cut
from tests.daemons import COMMAND, ROOT, TRACES

PYTORCH = TRACES / "pytorch"
LARGE = PYTORCH / "v100_large.json.gz"

KERNEL_BREAKDOWN = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_dir=sys.argv[1]).get_gpu_kernel_breakdown(visualize=False)[1].head())
"""
# A child's peak memory starts at its parent's, so a small process in between does the measuring.
MEASURE = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
output = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True).stdout
print(json.dumps([time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024, output]))
"""


class Process(NamedTuple):
    seconds: float
    peak_mib: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_mib:.0f} MiB"


def measure(*command: object) -> Process:
    printed = subprocess.check_output([sys.executable, "-c", MEASURE, *map(str, command)])
    return Process(*json.loads(printed))


def top(path: Path) -> Process:
    return measure(*COMMAND, "top", "--from", path, "--format", "json")


def write_repeated(path: Path, copies: int) -> None:
    """The large trace's events again and again, each copy 1,000 s later and with ids and steps of its own."""
    head, _, rest = gzip.decompress(LARGE.read_bytes()).partition(b'"traceEvents": [')
    events, _, tail = rest.rpartition(b"]")
    with path.open("wb") as out:
        out.write(head + b'"traceEvents": [')
        for copy in range(copies):
            shifted = events.replace(b'"ts": 1669783', b'"ts": %d' % (1669783 + copy))
            for key in (b'"correlation": ', b'"Sequence number": ', b"ProfilerStep#"):
                shifted = shifted.replace(key, key + b"%d" % (10 + copy))
            out.write((b"," if copy else b"") + shifted)
        out.write(b"]" + tail)


def against_hta(folder: Path) -> None:
    shutil.copy(LARGE, folder)
    compileall.compile_dir(ROOT / "collector", quiet=1)  # as pip has done for the peer
    pairs = [(top(folder), measure(ROOT / ".envs/hta/bin/python", "-c", KERNEL_BREAKDOWN, folder)) for _ in range(3)]
    ours, theirs = (sorted(runs)[1] for runs in zip(*pairs, strict=True))
    print(f"from {LARGE.name} to its top ops, median of 3: opcollector {ours}; HolisticTraceAnalysis {theirs}")
    print(f"  {theirs.seconds / ours.seconds:.1f} times as fast (target: 4)")
    print(f"  {ours.peak_mib / theirs.peak_mib:.2f} of the memory (target: below 1)")


def tenfold(folder: Path) -> None:
    path, runs = folder / "repeated.json", []
    for copies in (2, 20):
        write_repeated(path, copies)
        runs.append(top(path))
        print(f"a trace of {path.stat().st_size / 1e6:.0f} MB: {runs[-1]}")
    small, large = runs
    counts = [json.loads(run.output)[0]["count"] for run in runs]
    assert counts[1] == 10 * counts[0], counts
    print(f"  {large.peak_mib * 2**20 / 1e9:.2f} GB of memory for the larger (target: at most 1 GB)")
    print(
        f"  ten times the size takes {large.seconds / small.seconds:.1f} times the time and "
        f"{large.peak_mib / small.peak_mib:.1f} times the memory (target: at most 12)"
    )


def wire_bytes() -> None:
    print("bytes for each op event, definitions included (target: a tenth of the JSON)")
    for path in (LARGE, PYTORCH / "a100_nccl.json.gz", PYTORCH / "mi300_resnet.json.gz"):
        [(_, [part])] = FileReader([path], note=print).read()
        events = sum(map(len, part.recording.events))
        batches = list(cut(part.recording, "run", part.stream()))
        sent = sum(batch.ByteSize() for batch in batches)
        definitions = sum(op.ByteSize() for batch in batches for op in batch.ops)
        text = len(gzip.decompress(path.read_bytes()))
        print(
            f"  {path.name}: {sent / events:.1f} on the wire ({definitions / events:.1f} for definitions, which do not "
            f"grow with the steps), {text / events:.0f} as JSON: {sent / text:.3f}"
        )


def main() -> None:
    if not LARGE.exists():
        print(f"skipped: {LARGE} is absent")
        return
    for measurement in (against_hta, tenfold):
        with tempfile.TemporaryDirectory() as folder:
            measurement(Path(folder))
    wire_bytes()
