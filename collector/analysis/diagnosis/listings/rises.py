"""All that became slower at some step and still is: op types, and the step time, whoever is at fault."""

from collections.abc import Sequence

from collector.analysis.diagnosis.changes.jumps import MIN_SIDE, STEP_RATIOS
from collector.analysis.diagnosis.detectors.op_rises import MIN_PROFILED, OpRise, find_op_rises, op_windows
from collector.analysis.diagnosis.detectors.regression import began_together, change, op_sentence, why_too_short
from collector.analysis.diagnosis.findings import Finding, FindingKind, Verdict
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import median
from collector.proto.v1.diagnosis_pb2 import Regression, RegressionsResponse

STEP = "step"

_OF_THE_RUN = (FindingKind.REGRESSION, FindingKind.DRIFT)
_OF_WORKERS = (FindingKind.STRAGGLER, FindingKind.STAGE, FindingKind.IMBALANCE)
_LEVEL_COLUMNS = 64


def list_rises(job: Job, verdict: Verdict) -> RegressionsResponse:
    op_rises = find_op_rises(job)
    rows = [_of_op(rise) for rise in op_rises]
    for finding in verdict.findings:
        row = _of_step(job, finding) if finding.is_open else None
        if row and not _ops_explain(job, op_rises, finding, row.after_ns - row.before_ns):
            rows.append(row)
    rows.sort(key=lambda row: (row.before_ns - row.after_ns, row.name))

    notes = [one.reason for one in verdict.not_judged if one.kind is FindingKind.REGRESSION]
    lacking = why_too_short(job)
    if not lacking:
        notes += _notes_on_ops(job)
    coverage = job.profile.noting(*notes).coverage()
    return RegressionsResponse(regressions=rows, judged=not lacking, coverage=coverage)


def _of_op(rise: OpRise) -> Regression:
    return Regression(
        name=rise.name,
        since_step=rise.since_step,
        before_ns=round(rise.before_ns),
        after_ns=round(rise.after_ns),
        kind=rise.kind.label,
        line=rise.line,
        sentence=op_sentence(rise),
    )


def _of_step(job: Job, finding: Finding) -> Regression | None:
    """The rise in the step time that came with a finding, if there was one."""
    is_of_one_op = not finding.evidence.vital
    if finding.since_step is None or is_of_one_op or finding.kind not in (*_OF_THE_RUN, *_OF_WORKERS):
        return None
    start = job.pace.table.columns_of(finding.since_step, None).start
    before_ns = median(job.pace.step_ns[: max(start, 1)][-_LEVEL_COLUMNS:])
    if not before_ns >= 0:
        return None

    if finding.kind in _OF_THE_RUN:
        after_ns, sentence = before_ns + finding.evidence.excess_ns, finding.sentence
    else:
        after_ns = median(job.pace.step_ns[start : start + _LEVEL_COLUMNS])
        if start < MIN_SIDE or not after_ns >= min(STEP_RATIOS.values()) * before_ns:
            return None
        since = f"since step {finding.since_step:,}"
        sentence = f"A step has taken {change(before_ns, after_ns, since)}. {finding.sentence}"
    return Regression(
        name=STEP,
        since_step=finding.since_step,
        before_ns=round(before_ns),
        after_ns=round(after_ns),
        line=finding.line,
        sentence=sentence,
    )


def _ops_explain(job: Job, op_rises: Sequence[OpRise], finding: Finding, step_rise_ns: int) -> bool:
    """Whether ops that rose at about the same step account for half of the step's rise."""
    mean_rise_ns = sum(rise.after_ns - rise.before_ns for rise in op_rises if began_together(finding, rise))
    # An op's figure is a mean over all workers, but a step is as slow as its slowest worker.
    part_of_workers = len(finding.workers) / len(job.table.workers) or 1
    return 2 * mean_rise_ns / part_of_workers >= step_rise_ns


def _notes_on_ops(job: Job) -> list[str]:
    windows = op_windows(job)
    if len(windows) < MIN_PROFILED:
        return [f"only the step time is judged: ops take {MIN_PROFILED} profiled steps, not {len(windows)}"]
    if not job.profile.op_history:
        return [f"ops of selected workers or devices are judged on retained steps, from {windows[0].first_step}"]
    return []
