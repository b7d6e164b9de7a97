"""Says when the step times show that having no finding does not mean that all is well."""

from collections.abc import Sequence

import numpy as np

from collector.analysis.diagnosis.detectors.regression import jumps_of
from collector.analysis.diagnosis.detectors.run_wide import Rise, is_crowding
from collector.analysis.diagnosis.findings import Finding, FindingKind, NotJudged, Verdict
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import median, spread

_LATEST_STEPS = 48
_LEAST_STEPS = 24
_NOISY = 0.07  # of the step
_LEAST_RISE = 0.1


def note_doubts(job: Job, earlier: Sequence[Finding]) -> Verdict:
    """An open fault makes steps vary and rise by itself, and then the answer is no all-clear anyway."""
    if any(finding.is_open and finding.kind is not FindingKind.BOTTLENECK for finding in earlier):
        return Verdict()
    return Verdict(not_judged=[*_unexplained_rise(job), *_noise(job)])


def _unexplained_rise(job: Job) -> list[NotJudged]:
    """The latest jump of the step time that still lasts."""
    pace = job.pace
    for jump in reversed(jumps_of(job, pace.step_ns)):
        before_ns, after_ns = jump.levels(pace.step_ns)
        rise = after_ns / max(before_ns, 1) - 1
        if jump.span.stop < len(pace.table) or not rise >= _LEAST_RISE:
            continue
        reason = f"steps have been {rise:.0%} longer since step {pace.table.first_step[jump.span.start]:,}"
        if is_crowding(job, Rise(jump.before, jump.after)):
            reason += ", which looks like load from other processes"
        else:
            reason += ", and no fault explains that yet"
        return [NotJudged(FindingKind.REGRESSION, reason)]
    return []


def _noise(job: Job) -> list[NotJudged]:
    pace = job.pace
    steps_ns = pace.step_ns[pace.table.steps == 1][-_LATEST_STEPS:]
    if len(steps_ns) < _LEAST_STEPS:
        return []

    # Differences leave jumps and trends out. Each holds the noise of two steps.
    noise = spread(np.diff(steps_ns)) / 2**0.5 / max(median(steps_ns), 1)
    if not noise >= _NOISY:
        return []
    kinds = [FindingKind.REGRESSION, FindingKind.DRIFT]
    if len(pace.table.workers) > 1:
        kinds = [FindingKind.STRAGGLER, FindingKind.IMBALANCE, *kinds]
    reason = f"the step time varies by {noise:.0%} from step to step, and such noise can hide a small fault"
    return [NotJudged(kind, reason) for kind in kinds]
