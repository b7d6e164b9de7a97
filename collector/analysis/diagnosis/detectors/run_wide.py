"""What a regression and a drift have in common: whose time rose, and why."""

from dataclasses import dataclass

import numpy as np

from collector.analysis.diagnosis.causes.contrast import Contrast, Side
from collector.analysis.diagnosis.causes.explain import Explanation, explain
from collector.analysis.diagnosis.changes.spans import Span
from collector.analysis.diagnosis.findings import Cause
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import Places, Values, median

_CROWDED_PART = 0.15  # of a rise. The threads that do a worker's transfers wait for a CPU too, and nobody measures that
_MOST = 0.5


@dataclass(frozen=True, slots=True)
class Rise:
    """The run's steps are slower in the columns `after` of `Job.pace` than in those `before`."""

    before: Span
    after: Span

    def levels(self, series: Values) -> tuple[float, float]:
        """Medians before and after."""
        return median(series[self.before.columns]), median(series[self.after.columns])

    def of(self, series: Values) -> float:
        before, after = self.levels(series)
        return after - before


def is_crowding(job: Job, rise: Rise) -> bool:
    """Whether the rise comes from other processes that take the CPUs."""
    pace = job.pace
    rise_ns = rise.of(pace.balanced_ns)
    return rise.of(pace.runqueue_ns) >= _CROWDED_PART * rise_ns and rise.of(pace.work_ns) < _MOST * rise_ns


def slowed_workers(job: Job, rise: Rise) -> Places:
    """Those of the one stage whose work rose, or else all."""
    table = job.pace.table
    rises_ns = np.array([rise.of(table.work_ns[members].T) for members in table.peers.sets])
    slowed = np.flatnonzero(rises_ns >= _MOST * rise.of(job.pace.balanced_ns) / 2)
    if len(slowed) == 1:
        return table.peers.sets[int(slowed[0])]
    return np.arange(len(table.workers))


def explain_rise(job: Job, rise: Rise, workers: Places, slow: Span) -> Explanation:
    """`slow` are the columns that explain it. They may go on beyond those that give its level."""
    pace, table = job.pace, job.pace.table
    contrast = Contrast(Side.of(table, workers, slow), Side.of(table, workers, rise.before))
    rise_ns = max(rise.of(pace.balanced_ns), 1)
    if is_crowding(job, rise):
        return explain(job, contrast, rise_ns, Cause.CONTENTION)
    # The last worker to arrive waits for nobody. If its collectives take longer, the transfer does.
    if table.has_waits and rise.of(pace.transfer_ns) >= _MOST * rise_ns > rise.of(pace.work_ns):
        return explain(job, contrast, rise_ns, Cause.LINK)
    # More work on the CPU makes the workers of a crowded machine wait longer for one, which is not the cause.
    return explain(job, contrast, max(rise.of(pace.work_ns), _MOST * rise_ns))
