"""Writes small PyTorch traces, and sums up what was read from them."""

import io
import json
from collections import defaultdict

from collector.formats.files import read_profile
from collector.formats.kineto.attribution import attribute
from collector.formats.kineto.parsing import parse_trace


def event(cat, name, ts, dur, tid=1, pid=100, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def op(name, ts, dur, tid=1, **args):
    return event("cpu_op", name, ts, dur, tid, **args)


def step(number, ts, dur):
    return event("user_annotation", f"ProfilerStep#{number}", ts, dur)


def trace_text(events, indent=None, **header):
    return json.dumps({"schemaVersion": 1, "traceEvents": events, **header}, indent=indent)


def small_trace(rank=None, slow=0):
    """Two steps, in each of which `aten::linear` takes 50 us, 30 + `slow` of them in `aten::addmm`."""
    events = []
    for number, start in ((1, 1000), (2, 2000)):
        events += [
            step(number, start, 900),
            op("aten::linear", start + 10, 50),
            op("aten::addmm", start + 15, 30 + slow),
        ]
    return trace_text(events, indent=2, **({} if rank is None else {"distributedInfo": {"rank": rank}}))


def recording_of(text):
    return attribute(parse_trace(io.StringIO(text))[0])


def rows(recording):
    """A dict for each event, with its op, device, step number and columns."""
    ops = {one.id: one for one in recording.ops}
    names = ("start_ns", "duration_ns", "self_ns", "flow", "flops", "bytes_accessed", "bytes_in_use")
    names += ("requested_bytes", "peak_bytes", "residual_bytes", "duration_ps", "self_ps")
    found = []
    for batch in recording.events:
        columns = {name: batch.column(name).tolist() for name in names} | {"lane": batch.words("lane")}
        for index, op_id in enumerate(batch.op_id.tolist()):
            place = {"op": ops[op_id], "device": batch.device, "step": batch.step and batch.step.number}
            found.append(place | {name: values[index] for name, values in columns.items()})
    return sorted(found, key=lambda row: row["start_ns"])


def by_name(recording):
    """For traces in which no name occurs twice."""
    found = {row["op"].name: row for row in rows(recording)}
    assert len(found) == sum(map(len, recording.events))
    return found


def read(*paths, **options):
    """The profile of some files, and the notes."""
    notes = []
    return read_profile(paths, note=notes.append, **options), notes


def by_type(profile, columns=("count", "total_ns", "self_ns")):
    totals = profile.totals()
    sums = defaultdict(lambda: dict.fromkeys(columns, 0))
    for name in columns:
        for op_id, value in zip(totals.op_ids.tolist(), totals[name].tolist(), strict=True):
            sums[profile.op(op_id).type][name] += value
    return dict(sums)


def kernel(name, ts, dur, correlation, pid=0, **args):
    return event("kernel", name, ts, dur, tid=7, pid=pid, device=0, stream=7, correlation=correlation, **args)


def launch(ts, correlation, pid=100):
    return event("cuda_runtime", "cudaLaunchKernel", ts, 2, pid=pid, correlation=correlation)


def save(path, events, **header):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(trace_text(events, **header))
    return path


def kinds(profile):
    """Each op's kind, by its name."""
    return {op.name: op.kind.label for op in profile.ops.values()}
