"""The mean time of a step with the gap before it, and how much of that figure is noise."""

from typing import NamedTuple

import numpy as np

from collector.analysis.diagnosis.steps.arrays import Values, median
from collector.analysis.diagnosis.steps.table import StepTable

BLOCKS = 5

_T_95 = 2.132  # Student's t, one-sided at 95%, with one degree of freedom fewer than there are blocks
_STALL_RATIO = 1.5


class MeanStep(NamedTuple):
    """`error_ns` is the standard error, or None with fewer steps than blocks."""

    mean_ns: float
    error_ns: float | None


def mean_step(table: StepTable) -> MeanStep:
    """The table has at least one column.

    Neighbouring steps are alike, so the error comes from the means of a few long blocks. One long step may be the
    machine's doing, and counts as noise. Long steps that recur are the job's, and do not.
    """
    step_ns, steps = table.run_ns, table.steps
    mean_ns = float(step_ns @ steps / steps.sum())
    if steps.sum() < BLOCKS:
        return MeanStep(mean_ns, None)

    usual_ns = median(step_ns)
    is_long = step_ns > _STALL_RATIO * usual_ns
    if np.count_nonzero(np.diff(is_long.astype(int), prepend=0) == 1) > 1:
        step_ns = np.where(is_long, usual_ns, step_ns)
    block_ns = _block_means(step_ns, steps.astype(np.float64))
    return MeanStep(mean_ns, float(block_ns.std(ddof=1) / np.sqrt(BLOCKS)))


def noise_ns(before: MeanStep, after: MeanStep) -> float | None:
    """Noise alone makes the mean rise by more than this in about one comparison of twenty."""
    if before.error_ns is None or after.error_ns is None:
        return None
    return _T_95 * float(np.hypot(before.error_ns, after.error_ns))


def _block_means(step_ns: Values, steps: Values) -> Values:
    steps_so_far = np.r_[0, np.cumsum(steps)]
    time_so_far_ns = np.r_[0, np.cumsum(step_ns * steps)]
    edges = np.linspace(0, steps_so_far[-1], BLOCKS + 1)
    means_ns: Values = np.diff(np.interp(edges, steps_so_far, time_so_far_ns)) / np.diff(edges)
    return means_ns
