"""The steps that took much longer than those around them, each with its cause and the workers at fault."""

from dataclasses import dataclass, replace

import numpy as np

from collector.analysis.diagnosis.causes.explain import MEASURED_CAUSES
from collector.analysis.diagnosis.findings import Cause
from collector.analysis.diagnosis.steps.arrays import Mask, Places, Values, highest, medians, running_medians, spread
from collector.analysis.diagnosis.steps.table import StepTable

PLANNED = (Cause.CHECKPOINT, Cause.EVALUATION, Cause.COMPILE)

_AROUND = 31  # steps whose median is the usual time
_LONGER_BY = 0.25  # of the usual time
_SPREADS = 5
_LEAST_NS = 5_000_000  # Python lets another thread hold the GIL for this long, so less is no stall
_WARM_UP_STEPS = 5  # of each process
_MOST = 0.5
_CROWDED = 0.25  # of the loss, spent waiting for a CPU
_MAX_LONG_STEPS = 2000
_BASELINE_COLUMNS = 8  # before a long step, which tell what is usual for each worker


@dataclass(frozen=True, slots=True)
class LongStep:
    """`cause` is None where no vital shows it. `workers` is empty if most are at fault, and `slowest` is one of them.

    For a window of old steps, `lost_ns` is the sum of its planned work.
    """

    column: int
    lost_ns: float
    usual_ns: float
    cause: Cause | None
    workers: tuple[int, ...]
    slowest: int


def find_long_steps(table: StepTable, is_alike: Mask) -> list[LongStep]:
    """In step order. Long steps that follow each other for one unplanned reason are one.

    In the columns that are not alike, only planned work counts.
    """
    if len(table) <= _WARM_UP_STEPS:
        return []
    planned_ns = highest(table.planned_ns, axis=0)
    unplanned_ns = table.run_ns - planned_ns
    usual_ns = running_medians(unplanned_ns, _AROUND)
    index = table.laid_out(table.rows["index"])
    is_warm = ~((index >= 0) & (index < _WARM_UP_STEPS)).any(axis=0)

    found = []
    for cause in PLANNED:
        times_ns = np.nan_to_num(table.phase_ns(MEASURED_CAUSES[cause])) * table.steps
        lost_ns = times_ns.max(axis=0)
        is_long = lost_ns > _LONGER_BY * usual_ns
        if cause is not Cause.CHECKPOINT:  # a job compiles at its start, and may try its evaluation out
            is_long &= is_warm
        is_long[0] &= cause is not Cause.COMPILE  # the first window has the warm-up in it
        for column in _latest(is_long).tolist():
            found.append(_blamed(column, lost_ns[column], usual_ns[column], cause, times_ns[:, column]))

    lost_ns = unplanned_ns - usual_ns
    least_ns = np.maximum(_LONGER_BY * usual_ns, max(_SPREADS * spread(lost_ns), _LEAST_NS))
    is_long = is_alike & is_warm & (table.steps == 1) & (lost_ns > least_ns) & (planned_ns < lost_ns)
    found += _joined(_unplanned(table, _latest(is_long), lost_ns, usual_ns), len(table))
    return sorted(found, key=lambda one: one.column)


def _latest(is_long: Mask) -> Places:
    return np.flatnonzero(is_long)[-_MAX_LONG_STEPS:]


def _unplanned(table: StepTable, columns: Places, lost_ns: Values, usual_ns: Values) -> list[LongStep]:
    before = np.maximum(columns[:, None] - np.arange(1, _BASELINE_COLUMNS + 1), 0)

    def excess_of(matrix: Values) -> Values:
        """By worker and long step."""
        excess: Values = np.nan_to_num(matrix[:, columns] - medians(matrix[:, before], axis=2))
        return excess

    own_ns = excess_of(table.work_ns)
    measured_ns = {cause: excess_of(table.phase_ns(MEASURED_CAUSES[cause])) for cause in (Cause.GC, Cause.INPUT)}
    runqueue_ns = excess_of(table.runqueue_ns)

    found = []
    for place, column in enumerate(columns.tolist()):
        most_ns = _MOST * lost_ns[column]
        cause = next((cause for cause, times_ns in measured_ns.items() if times_ns[:, place].max() >= most_ns), None)
        if cause:
            times_ns = measured_ns[cause][:, place]
        elif (own_ns - runqueue_ns)[:, place].max() >= most_ns:
            times_ns = (own_ns - runqueue_ns)[:, place]
        elif runqueue_ns[:, place].max() >= _CROWDED * lost_ns[column]:
            cause, times_ns = Cause.CONTENTION, runqueue_ns[:, place]
        elif not np.isnan(table.own_ns[:, column]).any():
            cause, times_ns = Cause.LINK, np.ones(len(table.workers))
        else:
            times_ns = np.ones(len(table.workers))  # who waited in this step is not known
        found.append(_blamed(column, lost_ns[column], usual_ns[column], cause, times_ns))
    return found


def _blamed(column: int, lost_ns: float, usual_ns: float, cause: Cause | None, times_ns: Values) -> LongStep:
    """`times_ns` is what each worker added to the step."""
    at_fault = np.flatnonzero(times_ns >= _MOST * times_ns.max())
    workers = tuple(at_fault.tolist()) if 2 * len(at_fault) <= len(times_ns) else ()
    return LongStep(column, float(lost_ns), float(usual_ns), cause, workers, int(times_ns.argmax()))


def _joined(long_steps: list[LongStep], columns: int) -> list[LongStep]:
    """Long steps that go on to the end are left out, since they may be the start of a regression."""
    joined: list[LongStep] = []
    last_column = -2
    for one in long_steps:
        if one.column == last_column + 1 and one.cause is joined[-1].cause:
            longest = max(joined[-1], one, key=lambda one: one.lost_ns)
            joined[-1] = replace(longest, lost_ns=joined[-1].lost_ns + one.lost_ns)
        else:
            joined.append(one)
        last_column = one.column
    return joined[:-1] if last_column == columns - 1 else joined
