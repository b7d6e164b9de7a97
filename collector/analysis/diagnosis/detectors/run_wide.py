"""What a regression and a drift have in common: whose time rose, and why."""

from dataclasses import dataclass, replace

import numpy as np

from collector.analysis.diagnosis.causes.contrast import Contrast, Side
from collector.analysis.diagnosis.causes.explain import Explanation, explain
from collector.analysis.diagnosis.changes.spans import Span
from collector.analysis.diagnosis.findings import Cause
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import Places, Values, means, median

_CROWDED_PART = 0.15  # of a rise. The threads that do a worker's transfers wait for a CPU too, and nobody measures that
_SHARED_CORE = 1.7  # the same work takes up to this much more CPU time where others share the core and its caches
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
    queued_before_ns, queued_ns = rise.levels(pace.runqueue_ns)
    is_busier = queued_ns - queued_before_ns >= _CROWDED_PART * rise_ns
    if not is_busier and not pace.table.is_overloaded:
        return False

    more_work_ns = rise.of(pace.work_ns)
    cpu_before_ns, cpu_ns = rise.levels(means(pace.table.vital("cpu_ns"), axis=0))
    if cpu_ns > _SHARED_CORE * cpu_before_ns:
        return False
    if queued_ns > _MOST * cpu_ns:
        more_work_ns -= max(cpu_ns - cpu_before_ns, 0)
    return more_work_ns < _MOST * rise_ns


def slowed_workers(job: Job, rise: Rise) -> Places:
    """Those of the one stage whose work rose, or else all."""
    table = job.pace.table
    rises_ns = np.array([rise.of(table.work_ns[members].T) for members in table.peers.sets])
    slowed = np.flatnonzero(rises_ns >= _MOST * rise.of(job.pace.balanced_ns) / 2)
    if len(slowed) == 1:
        return table.peers.sets[int(slowed[0])]
    return np.arange(len(table.workers))


def explain_rise(job: Job, rise: Rise, workers: Places, slow: Span, step_ns: Values) -> Explanation:
    """`step_ns` is the series that rose. The columns `slow` explain it, and may go on beyond `rise.after`."""
    pace, table = job.pace, job.pace.table
    contrast = Contrast(Side.of(table, workers, slow), Side.of(table, workers, rise.before))
    before_ns, after_ns = rise.levels(step_ns)
    rise_ns = max(after_ns - before_ns, 1)

    if is_crowding(job, rise):
        why = explain(job, contrast, rise_ns, Cause.CONTENTION)
    elif table.has_waits and rise.of(pace.transfer_ns) >= _MOST * rise_ns > rise.of(pace.work_ns):
        # The last worker to arrive waits for nobody, so if its wait grew, the transfer did. It takes others to tell.
        why = explain(job, contrast, rise_ns, Cause.LINK if len(table.workers) > 1 else Cause.UNKNOWN)
    else:
        why = explain(job, contrast, min(max(_MOST * rise_ns, rise.of(pace.work_ns)), rise_ns))

    evidence = replace(why.evidence, excess_ns=round(rise_ns))
    if evidence.vital == "own_ns":  # no vital shows the cause
        evidence = replace(evidence, vital="step_ns", value=after_ns, usual=before_ns)
    return replace(why, evidence=evidence)
