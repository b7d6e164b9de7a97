"""Views of 2,000 steps of the convnet, against tfprof's on the same steps; and ingest beside a slow view."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
CONVNET = ROOT.parent / "shared/traces/tensorflow/convnet"
FEW_STEPS, STEPS = 20, 2000
DEEP_NODES = 100_000
METHODS = {"op": "profile_operations", "scope": "profile_name_scope", "graph": "profile_graph", "code": "profile_code"}


def best_seconds(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def inputs() -> tuple[bytes, bytes, list[bytes]]:
    runs = [path.read_bytes() for path in sorted(CONVNET.glob("run_meta_*.pb"))]
    return (CONVNET / "graph.pb").read_bytes(), (CONVNET / "op_log.pb").read_bytes(), runs


def time_tfprof() -> dict[str, float]:
    """Runs in TensorFlow's environment. The best of two leaves out the first call's building of the view."""
    import tensorflow  # noqa: F401
    from tensorflow.python.util import _pywrap_tfprof as tfprof

    from collector import Options

    graph, op_log, runs = inputs()
    tfprof.NewProfiler(graph, op_log)
    for step in range(STEPS):
        tfprof.AddStep(step, b"", runs[step % len(runs)], b"")
    options = Options().to_proto().SerializeToString()
    seconds = {view: best_seconds(lambda view=view: tfprof.Profile(view.encode(), options), 2) for view in METHODS}
    return seconds | {"serialize": best_seconds(tfprof.SerializeToString, 1)}


def ingest_beside_a_slow_view() -> None:
    from collector import QueryClient
    from collector.client.transport.connection import open_channel
    from collector.proto.v1.ingest_pb2 import AddGraphRequest, StepDoneRequest
    from collector.proto.v1.ingest_pb2_grpc import IngestStub
    from collector.proto.v1.views_pb2 import ViewRequest
    from tests.daemons import Daemon

    nodes = [{"name": f"n{index}", "op": "Add", "input": [f"n{index + 1}"]} for index in range(DEEP_NODES)]
    step = StepDoneRequest(run="other", worker="w", start_time=1, finish_time=2)
    with (
        tempfile.TemporaryDirectory() as folder,
        Daemon(folder, "--snapshot-interval", 0) as daemon,
        open_channel(daemon.address) as channel,
        QueryClient(daemon.address) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        ingest = IngestStub(channel)
        ingest.AddGraph(AddGraphRequest(run="deep", worker="w", graph={"node": nodes}))
        idle = [best_seconds(lambda: ingest.StepDone(step), 1) for _ in range(50)]
        request = ViewRequest(run="deep", view=ViewRequest.VIEW_GRAPH, options={"max_depth": 2**40, "step": -1})
        slow, waits = pool.submit(best_seconds, lambda: client.view(request), 1), []
        while not slow.done():
            waits.append(best_seconds(lambda: ingest.StepDone(step), 1))
    print(
        f"during a {slow.result():.1f} s view of {DEEP_NODES:,} nodes: {len(waits)} acks, "
        f"median {median(waits) * 1e3:.0f} ms (idle {median(idle) * 1e3:.0f} ms); "
        f"the longest took {max(waits) / slow.result():.2f} of the view's time (a stall is 1)"
    )


def main() -> None:
    from collector import Profiler

    ingest_beside_a_slow_view()
    if not CONVNET.is_dir():
        print(f"skipped: {CONVNET} is absent")
        return
    python = ROOT / ".envs/tensorflow/bin/python"
    printed = subprocess.run([python, "-m", "benchmarks.views"], cwd=ROOT, capture_output=True, text=True, check=True)
    theirs = json.loads(printed.stdout.splitlines()[-1])

    graph, op_log, runs = inputs()
    few, many = Profiler(graph, op_log), Profiler(graph, op_log)
    for profiler, steps in ((few, FEW_STEPS), (many, STEPS)):
        for step in range(steps):
            profiler.add_step(step, runs[step % len(runs)])
    for view, method in METHODS.items():
        early, late = (best_seconds(getattr(profiler, method), 10) for profiler in (few, many))
        print(
            f"{view} view: {late * 1e3:.1f} ms, tfprof {theirs[view] * 1e3:.0f} ms: {theirs[view] / late:.0f} times as "
            f"fast (target 20); {late / early:.2f} times its cost at {FEW_STEPS} steps (target 1)"
        )
    ours = best_seconds(many.serialize_to_string, 1)
    print(
        f"serialize: {ours:.1f} s, tfprof {theirs['serialize']:.1f} s: {theirs['serialize'] / ours:.1f} times as fast"
    )


if __name__ == "__main__":
    json.dump(time_tfprof(), sys.stdout)
