"""Nothing has changed, but much of each step goes to something avoidable."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from collector.analysis.diagnosis.causes.contrast import Side
from collector.analysis.diagnosis.causes.stacks import busiest_place
from collector.analysis.diagnosis.causes.wording import ADVICE
from collector.analysis.diagnosis.changes.spells import MIN_STEPS
from collector.analysis.diagnosis.findings import Cause, Evidence, Finding, FindingKind, NotJudged, Verdict
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import Values, low_medians, lowest, means, median
from collector.analysis.diagnosis.steps.table import StepTable
from collector.model.units import duration

_RECENT_COLUMNS = 200
_MIN_SHARES = {
    Cause.INPUT: 0.1,
    Cause.GC: 0.1,
    Cause.LINK: 0.2,
    Cause.PYTHON: 0.25,
    Cause.COMPILE: 0.02,
}
_MIN_RECOMPILES = 3
_WARM_UP_STEPS = 10

_GOES_TO = {
    Cause.INPUT: "waiting for data",
    Cause.GC: "garbage collection",
    Cause.LINK: "collectives that no computing runs beside",
    Cause.PYTHON: "plain Python, outside any op",
    Cause.COMPILE: "compiling code again",
}
_ADVICE = ADVICE | {
    Cause.LINK: "Overlap the collectives with the backward pass, send less, or accumulate gradients over more batches.",
    Cause.GC: "Call gc.freeze() after set-up, raise gc.set_threshold(), or create fewer Python objects in a step.",
}


@dataclass(frozen=True, slots=True)
class _Cost:
    """The time that something takes of a step, or NaN if that is unknown."""

    cause: Cause
    time_ns: float
    vital: str = ""
    line: str = ""
    op: str = ""


def find_bottlenecks(job: Job, earlier: Sequence[Finding]) -> Verdict:
    table = job.own_times.take(slice(-_RECENT_COLUMNS, None))
    steps = int(table.steps.sum())
    if steps < MIN_STEPS:
        reason = f"too few steps to tell where they go: it takes {MIN_STEPS}, not {steps}"
        return Verdict(not_judged=[NotJudged(FindingKind.BOTTLENECK, reason)])

    step_ns = median(table.run_ns)
    named = {finding.cause for finding in earlier if finding.is_open and finding.share and not finding.workers}
    costs = list(_costs(job, table))
    if all(np.isnan(cost.time_ns) for cost in costs):
        return Verdict(not_judged=[NotJudged(FindingKind.BOTTLENECK, "the steps have neither phases nor ops")])
    costly = [cost for cost in costs if cost.time_ns >= _MIN_SHARES[cost.cause] * step_ns > 0]
    return Verdict([_finding(cost, step_ns) for cost in costly if cost.cause not in named])


def _costs(job: Job, table: StepTable) -> Iterator[_Cost]:
    def of_most_workers(matrix: Values) -> float:
        return median(low_medians(matrix, axis=0))

    yield _Cost(Cause.INPUT, of_most_workers(table.phase_ns("input")), "input_ns")
    yield _Cost(Cause.GC, of_most_workers(table.vital("gc_ns")), "gc_ns")
    if table.has_waits and not table.peers.in_pipeline:  # there a stage waits for the others' work too
        yield _Cost(Cause.LINK, median(lowest(table.wait_ns, axis=0)), "wait_ns")


def _finding(cost: _Cost, step_ns: float) -> Finding:
    where = f", at {cost.line}" if cost.line else ""
    within = f" in {cost.op}" if cost.op else ""
    return Finding(
        kind=FindingKind.BOTTLENECK,
        cause=cost.cause,
        sentence=f"{duration(cost.time_ns)} of a step's {duration(step_ns)} go to {_GOES_TO[cost.cause]}{within}{where}.",
        advice=_ADVICE[cost.cause],
        share=min(cost.time_ns / step_ns, 1),
        op=cost.op,
        line=cost.line,
        evidence=Evidence(cost.vital, cost.time_ns, excess_ns=round(cost.time_ns)),
    )
