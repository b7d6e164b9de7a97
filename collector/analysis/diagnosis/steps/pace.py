"""The run's step time as a series, taken apart so that one worker's fault does not pass for the whole run's."""

from dataclasses import dataclass

import numpy as np

from collector.analysis.diagnosis.steps.arrays import Values, highest, means, median
from collector.analysis.diagnosis.steps.replay import critical_ns, typical_ns
from collector.analysis.diagnosis.steps.table import StepTable


@dataclass(frozen=True, slots=True, eq=False)
class Pace:
    """Series by the table's columns. None of them holds planned work."""

    table: StepTable
    step_ns: Values
    """As it was."""
    balanced_ns: Values
    """Had no worker been slower than its median peer."""
    work_ns: Values
    """As `balanced_ns`, had transfers and the wait for a CPU been as usual: steady on a crowded machine too."""
    transfer_ns: Values
    """What is left of a step after the slowest worker's own time."""
    runqueue_ns: Values
    """The mean worker's wait for a CPU."""

    @classmethod
    def of(cls, table: StepTable) -> "Pace":
        step_ns = table.run_ns - highest(table.planned_ns, axis=0)
        transfer_ns = step_ns - critical_ns(table, table.work_ns)
        # The replay of a pipeline can overstate a step, as where the other stages hide a worker's delay.
        balanced_ns = np.maximum(transfer_ns, 0) + critical_ns(table, typical_ns(table, table.work_ns))
        balanced_ns = np.minimum(balanced_ns, step_ns)
        running_ns = critical_ns(table, typical_ns(table, table.work_ns - table.runqueue_ns))
        work_ns = running_ns + median(balanced_ns - running_ns)
        if 2 * np.isnan(balanced_ns).sum() > len(table):  # most steps have no wait to go by
            balanced_ns = work_ns = step_ns
        return cls(table, step_ns, balanced_ns, work_ns, transfer_ns, means(table.runqueue_ns, axis=0))
