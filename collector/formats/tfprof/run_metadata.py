"""TensorFlow's `RunMetadata` as a recording of one step."""

import re
from collections.abc import Sequence
from functools import lru_cache

from collector.formats.tfprof.graph import graph_ops, parse_graph
from collector.model.errors import InputError
from collector.model.events import StepId
from collector.model.ops import Op
from collector.model.recording import Recording, Step
from collector.proto.v1.step_stats_pb2 import RunMetadata
from collector.wire.node_stats import node_event, node_events, node_op

__all__ = ["graph_ops", "parse_graph", "read_run_metadata"]

_EXECUTOR = re.compile(r"[/:](cpu|gpu):\d+$")


def read_run_metadata(run_metadata: RunMetadata, *, worker: str, step: int) -> Recording:
    """The step's index is its number, so that recordings of one step group together. It spans its events."""
    if step < 0:
        raise InputError(f"the step number {step} is negative")
    step_id = StepId(step, step)
    traced = [(stats.device.lower(), stats.node_stats) for stats in run_metadata.step_stats.dev_stats]
    repeats = _repeating(tuple(device for device, node_stats in traced if node_stats))
    ops: dict[int, Op] = {}
    batches = []
    for device, node_stats in traced:
        if not node_stats or device in repeats:
            continue
        copies = device.endswith("/memcpy")
        events = []
        for stats in node_stats[:]:
            label = stats.timeline_label
            op = _op(stats.node_name, label, copies)
            if op.type or op.id not in ops:
                ops[op.id] = op
            events.append(node_event(op.id, stats, label))
        batches.append(node_events(device, step_id, events))
    if not batches:
        raise InputError("the RunMetadata has no step stats; run the step with trace_level=FULL_TRACE")

    start_ns = min(batch.base_ns for batch in batches)
    finish_ns = max(int((batch.column("start_ns") + batch.column("duration_ns")).max()) for batch in batches)
    return Recording(worker, list(ops.values()), (), batches, [Step(step_id, start_ns, finish_ns, profiled=True)])


@lru_cache(maxsize=16384)
def _op(node_name: str, label: str, is_copy: bool) -> Op:
    """On a GPU's streams an op is named `node:Type`, and a copy `node:MEMCPYHtoD`, which is not that node's time."""
    name, _, suffix = node_name.partition(":")
    if is_copy or suffix.startswith("MEMCPY"):
        return node_op(suffix or name, suffix or name, True)
    labelled_type = label.partition(" = ")[2].partition("(")[0]
    return node_op(name, next((text for text in (labelled_type, suffix) if text.isidentifier()), ""))


@lru_cache(maxsize=64)
def _repeating(devices: Sequence[str]) -> frozenset[str]:
    """The devices whose events another one has too: single streams beside `stream:all`, and the host's tracer."""
    merged = {device.removesuffix("all") for device in devices if device.endswith("stream:all")}
    repeats = {device for device in devices if device.rstrip("0123456789") in merged}
    if any(map(_EXECUTOR.search, devices)):
        repeats.update(device for device in devices if device.endswith("/host:cpu"))
    return frozenset(repeats)
