"""Says when steps vary so much that having no finding does not mean that all is well."""

from collections.abc import Sequence

import numpy as np

from collector.analysis.diagnosis.findings import Finding, FindingKind, NotJudged, Verdict
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import median, spread

_LATEST_STEPS = 48
_LEAST_STEPS = 24
_NOISY = 0.07  # of the step


def note_noise(job: Job, earlier: Sequence[Finding]) -> Verdict:
    """An open fault makes steps vary by itself, and then the answer is no all-clear anyway."""
    if any(finding.is_open and finding.kind is not FindingKind.BOTTLENECK for finding in earlier):
        return Verdict()
    pace = job.pace
    steps_ns = pace.step_ns[pace.table.steps == 1][-_LATEST_STEPS:]
    if len(steps_ns) < _LEAST_STEPS:
        return Verdict()

    # Differences leave jumps and trends out. Each holds the noise of two steps.
    noise = spread(np.diff(steps_ns)) / 2**0.5 / max(median(steps_ns), 1)
    if not noise >= _NOISY:
        return Verdict()
    kinds = [FindingKind.REGRESSION, FindingKind.DRIFT]
    if len(pace.table.workers) > 1:
        kinds = [FindingKind.STRAGGLER, FindingKind.IMBALANCE, *kinds]
    reason = f"the step time varies by {noise:.0%} from step to step, and such noise can hide a small fault"
    return Verdict(not_judged=[NotJudged(kind, reason) for kind in kinds])
