"""Puts vitals, stack samples and ops together into the cause, the line and the op of a finding."""

import math
from dataclasses import dataclass, replace

from collector.analysis.diagnosis.causes.contrast import Contrast
from collector.analysis.diagnosis.causes.ops import OpTimes, SlowOp, op_times
from collector.analysis.diagnosis.causes.stacks import Place, slow_place
from collector.analysis.diagnosis.findings import Cause, Evidence
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import Values
from collector.analysis.diagnosis.steps.table import StepTable
from collector.model.tracing.ops import Kind
from collector.model.watching.stacks import SampleSource

MEASURED_CAUSES = {
    Cause.CHECKPOINT: "checkpoint",
    Cause.EVALUATION: "evaluation",
    Cause.COMPILE: "compile",
    Cause.GC: "gc",
    Cause.INPUT: "input",
    Cause.CONTENTION: "runqueue",
}
"""The causes whose time is a vital, with its name less `_ns`. They may overlap, so the first that fits counts."""

_MOST = 0.5  # of the excess, which a cause must explain
_SOME = 0.25
_LOWER_CLOCK = 0.95
_PEERS_SHOWN = 5


@dataclass(frozen=True, slots=True)
class Explanation:
    cause: Cause
    evidence: Evidence
    line: str = ""
    op: str = ""


def explain(job: Job, contrast: Contrast, excess_ns: float, cause: Cause | None = None) -> Explanation:
    """Why one side's steps take `excess_ns` longer. A detector that knows the cause already may give it."""
    cause = cause or measured_cause(contrast, excess_ns)
    if cause in (Cause.CONTENTION, Cause.THROTTLED, Cause.LINK):
        # These slow down whatever runs, so no line is to blame.
        op = _op_of_kind(job, contrast, Kind.COLLECTIVE) if cause is Cause.LINK else SlowOp()
        return _explanation(contrast, cause, excess_ns, "", op)

    place = slow_place(job, contrast, excess_ns)
    if cause is Cause.INPUT:
        in_loader = slow_place(job, contrast, excess_ns, SampleSource.LOADER)
        op = _op_of_kind(job, contrast, Kind.INPUT)
        return _explanation(contrast, cause, excess_ns, in_loader.line or place.line or op.line, op)
    if cause:
        return _explanation(contrast, cause, excess_ns, place.line, SlowOp())

    if place.saves:
        return _explanation(contrast, Cause.CHECKPOINT, excess_ns, place.line, SlowOp())

    ops = op_times(job, contrast)
    cause = _op_or_python(contrast, excess_ns, place, ops)
    op = _slow_op(ops, excess_ns) if ops and cause is Cause.OP else SlowOp()
    # A device runs an op long after the host has left its line.
    lines = (op.line, place.line) if ops and ops.on_device else (place.line, op.line)
    return _explanation(contrast, cause, excess_ns, lines[0] or lines[1], op)


def measured_cause(contrast: Contrast, excess_ns: float) -> Cause | None:
    table = contrast.table
    for cause, name in MEASURED_CAUSES.items():
        time_ns = contrast.excess(table.phase_ns(name))
        if cause is Cause.CONTENTION:
            time_ns -= _queued_for_more_work_ns(contrast)
        if time_ns >= _MOST * excess_ns:
            return cause
    clock = table.vital("device_clock_mhz")
    is_clocked_down = contrast.slow.mean(clock) < _LOWER_CLOCK * contrast.usual.mean(clock)
    if is_clocked_down and contrast.slow.mean(table.vital("device_throttled")) > _MOST:
        return Cause.THROTTLED
    return None


def _queued_for_more_work_ns(contrast: Contrast) -> float:
    """On a crowded machine, more work on the CPU brings more waiting for one. That is the work's fault."""
    table = contrast.table
    slow_ns, usual_ns = contrast.slow.mean(table.vital("cpu_ns")), contrast.usual.mean(table.vital("cpu_ns"))
    if not slow_ns > usual_ns:
        return 0
    return contrast.slow.mean(table.runqueue_ns) * (1 - usual_ns / slow_ns)


def _op_or_python(contrast: Contrast, excess_ns: float, place: Place, ops: OpTimes | None) -> Cause:
    table = contrast.table
    most_ns = _MOST * excess_ns
    if ops and ops.is_excess:
        # Peers may wait inside an annotation, which then hides the slow op in the sum over all ops.
        return Cause.OP if max(ops.work_ns, ops.heaviest_work().excess_ns) >= most_ns else Cause.PYTHON
    if ops and ops.work_ns < most_ns:
        return Cause.PYTHON
    if ops and contrast.slow.mean(table.own_ns) - ops.work_ns < most_ns:
        return Cause.OP

    on_device_ns = sum(contrast.excess(table.vital(f"device_{name}_ns")) for name in ("forward", "backward"))
    if on_device_ns >= most_ns or place.in_framework:
        return Cause.OP
    return _by_use_of_cpu(contrast, excess_ns, place, ops)


def _by_use_of_cpu(contrast: Contrast, excess_ns: float, place: Place, ops: OpTimes | None) -> Cause:
    """An op uses the CPU and releases the GIL. Plain Python holds the GIL, or else waits for something."""
    cpu_ns, python_ns = contrast.table.vital("cpu_ns"), contrast.table.vital("python_ns")
    more_cpu_ns = contrast.excess(cpu_ns)
    if more_cpu_ns + _queued_for_more_work_ns(contrast) < _SOME * excess_ns:
        return Cause.PYTHON if place.line else Cause.UNKNOWN
    if math.isnan(more_cpu_ns):
        is_as_large = ops and _is_about(ops.heaviest_work().excess_ns, excess_ns)
        return Cause.OP if is_as_large else Cause.UNKNOWN
    if ops and contrast.slow.mean(cpu_ns) - ops.work_ns < _SOME * more_cpu_ns:
        return Cause.OP

    more_python_ns = contrast.slow.sampled_mean(python_ns) - contrast.usual.sampled_mean(python_ns)
    if math.isnan(more_python_ns) or not place.line:
        return Cause.UNKNOWN
    return Cause.PYTHON if more_python_ns >= _MOST * place.excess_ns else Cause.OP


def _is_about(time_ns: float, excess_ns: float) -> bool:
    return _MOST * excess_ns <= time_ns <= excess_ns / _MOST


def _slow_op(ops: OpTimes, excess_ns: float) -> SlowOp:
    """With no usual step to compare with, the heaviest op is named if most of its time must be new."""
    op = ops.heaviest_work()
    if ops.is_excess:
        return op
    is_new = _is_about(op.excess_ns, excess_ns) or ops.work_ns - op.excess_ns < _MOST * excess_ns
    return replace(op, excess_ns=min(op.excess_ns, excess_ns)) if is_new else SlowOp()


def _op_of_kind(job: Job, contrast: Contrast, kind: Kind) -> SlowOp:
    ops = op_times(job, contrast)
    if not ops:
        return SlowOp()
    op = ops.heaviest(kind)
    return op if ops.is_excess else replace(op, excess_ns=0)


def _explanation(contrast: Contrast, cause: Cause, excess_ns: float, line: str, op: SlowOp) -> Explanation:
    vital, matrix = _telling_vital(contrast.table, cause)
    if cause is Cause.CHECKPOINT and not contrast.excess(matrix) > 0:  # only the stacks show it
        vital, matrix = "own_ns", contrast.table.own_ns
    value, usual = contrast.slow.mean(matrix), contrast.usual.mean(matrix)
    evidence = Evidence(
        vital=vital,
        value=0 if math.isnan(value) else value,
        usual=0 if math.isnan(usual) else usual,
        excess_ns=round(excess_ns),
        op_excess_ns=round(op.excess_ns),
        peers=tuple(contrast.usual.names[:_PEERS_SHOWN]) if contrast.is_between_workers else (),
    )
    return Explanation(cause, evidence, line, op.name)


def _telling_vital(table: StepTable, cause: Cause) -> tuple[str, Values]:
    if cause in MEASURED_CAUSES:
        return f"{MEASURED_CAUSES[cause]}_ns", table.phase_ns(MEASURED_CAUSES[cause])
    if cause is Cause.THROTTLED:
        return "device_clock_mhz", table.vital("device_clock_mhz")
    if cause is Cause.LINK:
        return "wait_ns", table.wait_ns
    return "own_ns", table.own_ns
