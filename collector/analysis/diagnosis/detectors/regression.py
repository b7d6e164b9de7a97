"""The run became slower at one step. Each lasting jump is a finding, and so is the rise of a single op."""

from collections.abc import Sequence

import numpy as np

from collector.analysis.diagnosis.causes.wording import ADVICE, finding_of, names_of, period, took
from collector.analysis.diagnosis.changes.jumps import MIN_SIDE, STEP_RATIOS, Jump, find_jumps
from collector.analysis.diagnosis.changes.spans import Span, points_of, since_step, until_step
from collector.analysis.diagnosis.detectors.op_rises import MIN_PROFILED, OpRise, find_op_rises, op_windows
from collector.analysis.diagnosis.detectors.run_wide import Rise, explain_rise, is_crowding, slowed_workers
from collector.analysis.diagnosis.findings import Cause, Evidence, Finding, FindingKind, NotJudged, Verdict
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import Values, median
from collector.analysis.diagnosis.steps.replay import share_of
from collector.model.tracing.ops import Kind
from collector.model.units import duration

MIN_STEPS = MIN_SIDE + min(STEP_RATIOS)

_TESTS = 10  # the step collects every burst of noise, so it gets a tenth of the chance of a false alarm
_SAME_STEP = 8
_LEAST_EFFECT = 0.05  # by which a rise in work must lengthen the step
_CROWDING_RATIO = 1.5
_CROWDING_STEPS = 100
_PATIENCE_STEPS = 48  # after which a jump that came with uneven workers is reported, if nobody has named them
_MAX_FINDINGS = 12
_STOPS = (FindingKind.HANG, FindingKind.DIED)
_CAUSE_OF_KIND = {Kind.INPUT: Cause.INPUT, Kind.COLLECTIVE: Cause.LINK}


def find_regressions(job: Job, earlier: Sequence[Finding]) -> Verdict:
    if lacking := why_too_short(job):
        return Verdict(not_judged=[NotJudged(FindingKind.REGRESSION, lacking)])

    jumps = _run_jumps(job)
    own_faults = [jump for jump in jumps if not _belongs_to_workers(job, jump, earlier)]
    findings = [_of_jump(job, jump, jumps) for jump in own_faults[-_MAX_FINDINGS:]]
    for rise in find_op_rises(job):
        if not any(_covers(finding, rise) for finding in (*earlier, *findings)):
            findings.append(_of_op(job, rise))
    return Verdict(findings)


def why_too_short(job: Job) -> str:
    """What is lacking to tell any regression, or "" if nothing is."""
    steps = int(job.pace.table.steps.sum())
    if steps < MIN_STEPS and len(op_windows(job)) < MIN_PROFILED:
        return f"too few steps to tell a regression: it takes {MIN_STEPS}, not {steps}"
    return ""


def _run_jumps(job: Job) -> list[Jump]:
    """Those of the workers' own work, and then those that only the whole step shows, as with a slower network."""
    pace = job.pace
    jumps = [
        jump
        for jump in jumps_of(job, pace.work_ns)
        if jump.rise(pace.balanced_ns) >= _LEAST_EFFECT * jump.levels(pace.balanced_ns)[0]
    ]
    for jump in jumps_of(job, pace.balanced_ns):
        if not any(_is_same(jump, other) for other in jumps):
            jumps.append(jump)
    return sorted((jump for jump in jumps if not _is_passing_load(job, jump)), key=lambda jump: jump.span)


def jumps_of(job: Job, series: Values) -> list[Jump]:
    return find_jumps(series, points_of(job.pace.table), STEP_RATIOS, _TESTS)


def _rise_of(jump: Jump) -> Rise:
    return Rise(jump.before, jump.after)


def _is_same(jump: Jump, other: Jump) -> bool:
    return abs(jump.span.start - other.span.start) <= _SAME_STEP


def _is_passing_load(job: Job, jump: Jump) -> bool:
    """The load of a shared machine comes and goes, so it counts only if it is heavy and stays."""
    if not is_crowding(job, _rise_of(jump)):
        return False
    before_ns, after_ns = _rise_of(jump).levels(job.pace.balanced_ns)
    return after_ns < _CROWDING_RATIO * before_ns or job.pace.table.steps[jump.span.columns].sum() < _CROWDING_STEPS


def _belongs_to_workers(job: Job, jump: Jump, earlier: Sequence[Finding]) -> bool:
    """Whether it came with a fault of some workers, which has been named or is about to be."""
    pace, table = job.pace, job.pace.table
    for finding in earlier:
        if finding.since_step is not None and finding.kind not in _STOPS:
            # Where workers are compared only in profiled steps, the fault began after the one before.
            compared = job.own_times.last_step[job.own_times.last_step < finding.since_step]
            began = table.columns_of(int(compared[-1]) if len(compared) else None, finding.since_step)
            if began.start - _SAME_STEP <= jump.span.start <= began.stop + _SAME_STEP:
                return True

    rise = _rise_of(jump)
    running_ns = table.work_ns - table.runqueue_ns
    uneven_ns = np.fmax.reduce(running_ns - table.among_peers(running_ns, np.fmin.reduce), axis=0)
    is_uneven = table.has_waits and rise.of(uneven_ns) >= rise.of(pace.balanced_ns) / 2
    return is_uneven and table.steps[jump.span.columns].sum() < _PATIENCE_STEPS


def _of_jump(job: Job, jump: Jump, jumps: Sequence[Jump]) -> Finding:
    pace, table, rise = job.pace, job.pace.table, _rise_of(jump)
    before_ns, after_ns = rise.levels(pace.balanced_ns)
    workers = slowed_workers(job, rise)
    later_starts = [other.span.start for other in jumps if other.span.start > jump.span.start]
    until_next_jump = Span(jump.span.start, min([jump.span.stop, *later_starts]))
    why = explain_rise(job, rise, workers, until_next_jump, pace.balanced_ns)

    since = since_step(table, pace.balanced_ns, jump.span, before_ns, max(after_ns, before_ns + 1))
    until = until_step(table, jump.span)
    seen = f"A step {took(1, until)} {change(before_ns, after_ns, period(since, until))}"
    names = [table.workers[worker] for worker in workers.tolist()] if len(workers) < len(table.workers) else []
    if names:
        seen += f", because of {names_of(names)}"
    kind = FindingKind.STRAGGLER if len(names) == 1 else FindingKind.REGRESSION
    share = share_of(table, np.full(len(table), after_ns - before_ns), jump.span.columns)
    return finding_of(kind, seen, why, workers=names, share=share, since_step=since, until_step=until)


def change(before_ns: float, after_ns: float, when: str) -> str:
    """Such as "60.0 ms since step 709, up from 34.0 ms (+76%)"."""
    percent = f" (+{after_ns / before_ns - 1:.0%})" if 0 < after_ns < 10 * before_ns else ""
    return f"{duration(after_ns)} {when}, up from {duration(before_ns)}{percent}"


def op_sentence(rise: OpRise) -> str:
    where = f" at {rise.line}" if rise.line else ""
    when = f"a step since step {rise.since_step:,}"
    return f"{rise.name}{where} has taken {change(rise.before_ns, rise.after_ns, when)}."


def began_together(finding: Finding, rise: OpRise) -> bool:
    if finding.since_step is None:
        return False
    return rise.last_usual_step - _SAME_STEP <= finding.since_step <= rise.since_step + _SAME_STEP


def _covers(finding: Finding, rise: OpRise) -> bool:
    """Whether an op's rise is a part of a fault that has been found already."""
    return finding.is_open and finding.kind not in _STOPS and (began_together(finding, rise) or finding.op == rise.name)


def _of_op(job: Job, rise: OpRise) -> Finding:
    table = job.pace.table
    cause = _CAUSE_OF_KIND.get(rise.kind, Cause.OP)
    rise_ns = rise.after_ns - rise.before_ns
    step_ns = median(table.run_ns[table.columns_of(rise.since_step, None)])
    return Finding(
        kind=FindingKind.REGRESSION,
        cause=cause,
        sentence=op_sentence(rise),
        advice=ADVICE[cause],
        share=min(rise_ns / step_ns, 1) if step_ns > 0 else 0,
        since_step=rise.since_step,
        op=rise.name,
        line=rise.line,
        evidence=Evidence("", rise.after_ns, rise.before_ns, round(rise_ns), round(rise_ns)),
    )
