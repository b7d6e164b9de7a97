"""Says where a hypervisor took much CPU time away during a fault. That can slow any part of a step."""

from dataclasses import replace

import numpy as np

from collector.analysis.diagnosis.findings import Finding, FindingKind
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import median

_VITAL = "cpu_stolen_percent"
_LEAST_PERCENT = 10
_SLOW_STEPS = (
    FindingKind.STRAGGLER,
    FindingKind.STAGE,
    FindingKind.IMBALANCE,
    FindingKind.REGRESSION,
    FindingKind.DRIFT,
)


def with_stolen_time(job: Job, finding: Finding) -> Finding:
    table = job.table
    if finding.kind not in _SLOW_STEPS or _VITAL not in table.rows.vitals:
        return finding

    percents = table.vital(_VITAL)
    if finding.workers:
        percents = percents[np.isin(table.workers, finding.workers)]
    columns = table.columns_of(finding.since_step, finding.until_step)
    during = median(percents[:, columns])
    if not during >= _LEAST_PERCENT:
        return finding

    sentence = f"Meanwhile a hypervisor took {during:.0f}% of the CPU time away"
    before = median(percents[:, : columns.start])
    if not np.isnan(before):
        sentence += f", against {before:.0f}% before"
    return replace(finding, sentence=f"{finding.sentence} {sentence}.")
