"""How long the steps would have taken with other own times: the what-if analysis behind a finding's share."""

import numpy as np

from collector.analysis.diagnosis.steps.arrays import Values, highest, low_medians, means, median
from collector.analysis.diagnosis.steps.table import StepTable


def saved_ns(table: StepTable, own_ns: Values, fixed_ns: Values, *, may_be_hidden: bool = True) -> Values:
    """By column, how much shorter a step is if the workers' own times are `fixed_ns` and not `own_ns`.

    In a pipeline, a delay may be hidden in time in which the worker would have waited for another stage anyway.
    """
    overlap = _overlap(table)
    needed_ns = _critical_ns(table, own_ns, overlap)
    if table.peers.in_pipeline and may_be_hidden:
        needed_ns = np.minimum(needed_ns, table.run_ns)
    saved: Values = np.maximum(needed_ns - _critical_ns(table, fixed_ns, overlap), 0)
    return saved


def critical_ns(table: StepTable, own_ns: Values) -> Values:
    """By column, the own time that a step has to wait for. Transfers come on top, whatever the own times are."""
    return _critical_ns(table, own_ns, _overlap(table))


def slow_worker_wait_ns(table: StepTable) -> Values:
    """By column, how much shorter a step is if no worker is slower than the median of its peers."""
    return saved_ns(table, table.own_ns, np.minimum(table.own_ns, typical_ns(table, table.own_ns)))


def typical_ns(table: StepTable, own_ns: Values) -> Values:
    """For each worker and column, the time of its median peer. Of two, that is the quicker."""
    return table.among_peers(own_ns, lambda rows: low_medians(rows, axis=0))


def share_of(table: StepTable, lost_ns: Values, columns: slice = slice(None)) -> float:
    """The part of the wall time of some columns that a loss takes, which is given for a step of each column."""
    lost_ns, run_ns, steps = lost_ns[columns], table.run_ns[columns], table.steps[columns]
    known = ~np.isnan(lost_ns + run_ns)
    wall_ns = float(run_ns[known] @ steps[known])
    if not wall_ns:
        return 0.0
    return min(max(float(lost_ns[known] @ steps[known]) / wall_ns, 0.0), 1.0)


def _critical_ns(table: StepTable, own_ns: Values, overlap: float) -> Values:
    if not table.has_waits:
        return means(own_ns, axis=0)
    if not table.peers.in_pipeline:
        return highest(own_ns, axis=0)
    longest, others = _stages_ns(table, own_ns)
    return longest + (1 - overlap) * others


def _overlap(table: StepTable) -> float:
    """The part of the other stages' work that runs beside the longest stage's: (m - 1) / m with m microbatches.

    Where the workers do not tell m, the recorded steps do, but then the transfers pass for work that is not overlapped.
    """
    if not table.peers.in_pipeline:
        return 1.0
    microbatches = median(table.vital("microbatches"))
    if microbatches >= 1:
        return 1 - 1 / microbatches
    longest, others = _stages_ns(table, table.own_ns)
    exposed = median((table.run_ns - longest) / np.maximum(others, 1))
    return 1 - float(np.clip(np.nan_to_num(exposed), 0, 1))


def _stages_ns(table: StepTable, own_ns: Values) -> tuple[Values, Values]:
    """By column, the longest stage and the sum of the others. A stage is as slow as its slowest worker."""
    stages = np.array([highest(own_ns[members], axis=0) for members in table.peers.sets])
    longest = stages.max(axis=0)
    return longest, stages.sum(axis=0) - longest
