"""Op types that became slower at some profiled step, and still are. The step time need not show it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from collector.analysis.diagnosis.causes.op_types import OpTypes
from collector.analysis.diagnosis.changes.jumps import MIN_SIDE, Jump, find_jumps, logarithms
from collector.analysis.diagnosis.changes.spans import Span, onset, votes_of
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import Values, lowest, median
from collector.model.history.op_windows import OpWindow
from collector.model.profile import WorkerEvents
from collector.model.tracing.ops import Kind
from collector.model.tracing.totals import Totals, merge_totals

MIN_PROFILED = 2 * MIN_SIDE

_AGAINST_OTHERS = {5: 1.25, 8: 1.1, 12: 1.08, 24: 1.08}  # least ratios, by the number of steps since
_ALONE = dict.fromkeys(_AGAINST_OTHERS, 1.25)
_LARGE_RATIO = 1.6
_MIN_SHARE = 0.004  # of the step, which an op's rise must reach
_PACE_TYPES = range(5, 21)  # how many of the heaviest types tell the machine's pace
_LINE_WINDOWS = 8
_ARRIVAL_NS = 2 * 10**9  # within which all workers' events of a step come in


@dataclass(frozen=True, slots=True)
class OpRise:
    """Times are the op type's self time in one step of the mean worker. Both steps are profiled ones."""

    name: str
    kind: Kind
    line: str
    last_usual_step: int
    since_step: int
    before_ns: float
    after_ns: float


def op_windows(job: Job) -> list[OpWindow]:
    """The op history, which is over all workers; for a selection of them, the same made from retained events."""
    profile = job.profile
    windows = [window for window in profile.op_history or _windows_of(profile.events) if window.worker_steps]
    if len(job.table):  # later steps are unfinished, or undone by a restart
        windows = [window for window in windows if window.first_step <= job.table.last_step.max()]
    return _arrived(windows)


def find_op_rises(job: Job) -> list[OpRise]:
    """The latest rise of each op type, the largest first."""
    windows = op_windows(job)
    if len(windows) < MIN_PROFILED:
        return []
    types = OpTypes(job.profile)
    means = np.array([types.by_type(types.of_totals(one.totals)) / one.worker_steps for one in windows]).T
    best = np.array([types.by_type(types.at_best(one.totals)) / one.worker_steps for one in windows]).T

    step_ns = median(job.table.run_ns[job.table.profiled])
    least_ns = _MIN_SHARE * (step_ns if step_ns > 0 else median(means.sum(axis=0)))
    heavy = np.flatnonzero(np.median(means[:, -MIN_SIDE:], axis=1) > least_ns).tolist()
    computing = types.kinds == Kind.COMPUTE
    best_pace, mean_pace = _pace(best[computing]), _pace(means[computing])

    rises = []
    for op_type in heavy:
        name, kind = types.names[op_type], Kind(types.kinds[op_type])
        if kind == Kind.RUNTIME and "synchronize" in name.lower():
            continue  # it waits for the kernel that is to blame
        series = _Series(means[op_type], best[op_type], means[op_type] / mean_pace, best[op_type] / best_pace)
        jump = series.latest_jump(least_ns, tests=len(heavy))
        if not jump:
            continue

        before_ns, after_ns = jump.levels(series.mean)
        if after_ns - before_ns < least_ns:
            before_ns, after_ns = jump.levels(series.best)  # noise hides it in the mean
        earlier, later = windows[jump.before.columns], windows[jump.span.columns]
        if kind == Kind.COLLECTIVE and _transfer_rise_ns(job, earlier, later) < (after_ns - before_ns) / 2:
            continue
        line = types.line(op_type, _by_op(types, later) - _by_op(types, earlier))
        rises.append(OpRise(name, kind, line, earlier[-1].last_step, later[0].first_step, before_ns, after_ns))
    return sorted(rises, key=lambda rise: (rise.before_ns - rise.after_ns, rise.name))


@dataclass(frozen=True, slots=True, eq=False)
class _Series:
    """One op type's time by profiled step: as it was, and had all its executions been as quick as the quickest.

    Noise only ever adds time, so the quickest executions show a rise on all workers soonest. A rise in some executions
    shows only in the mean, and a rise of most ops at once only where the machine's pace is left in.
    """

    mean: Values
    best: Values
    mean_at_pace: Values
    best_at_pace: Values

    def latest_jump(self, least_ns: float, tests: int) -> Jump | None:
        searches = (
            (self.best_at_pace, _AGAINST_OTHERS, self.best),
            (self.mean_at_pace, _AGAINST_OTHERS, self.mean),
            (self.mean, _ALONE, self.mean),
        )
        for series, ratios, times_ns in searches:
            jumps = find_jumps(series, np.ones(len(series)), ratios, tests * len(searches))
            if jumps and jumps[-1].span.stop == len(series) and jumps[-1].rise(times_ns) >= least_ns:
                return jumps[-1]
        jump = self._large_jump()
        return jump if jump and jump.rise(self.mean) >= least_ns else None

    def _large_jump(self) -> Jump | None:
        """Few noisy steps pass no test of their spread. A rise still counts if it is large however it is measured."""
        size = len(self.best)
        if not self.best.any() or size > 4 * MIN_PROFILED:
            return None
        logs = logarithms(self.best)
        low, high = median(logs[:MIN_SIDE]), median(logs[-MIN_SIDE:])
        if high <= low:
            return None
        votes = votes_of(logs, low, high)
        split = onset(votes)
        if min(split, size - split) < MIN_SIDE:
            return None

        jump = Jump(Span(0, split), Span(split, size), Span(split, size))
        ratios = [np.divide(*jump.levels(series + 1)[::-1]) for series in (self.best, self.best_at_pace, self.mean)]
        out_of_place = np.count_nonzero(votes[:split] > 0) + np.count_nonzero(votes[split:] < 0)
        return jump if min(ratios) >= _LARGE_RATIO and out_of_place <= size // MIN_PROFILED else None


def _arrived(windows: list[OpWindow]) -> list[OpWindow]:
    """Without the newest steps while they lack some workers, of whom the slow one may be one."""
    newest_ns = max((window.arrival_ns for window in windows), default=0)
    settled = next((one for one in reversed(windows) if one.arrival_ns < newest_ns - _ARRIVAL_NS), None)
    while settled and windows[-1] is not settled and windows[-1].worker_steps * settled.steps < settled.worker_steps:
        windows.pop()
    return windows


def _windows_of(events: Sequence[WorkerEvents]) -> list[OpWindow]:
    steps = defaultdict(list)
    for one in events:
        if one.batch.step:
            steps[one.batch.step.number].append(one)

    windows = []
    for number, parts in sorted(steps.items()):
        worker_steps = len({(one.worker, one.stream) for one in parts})
        totals = merge_totals(Totals.of_events(one.batch) for one in parts)
        windows.append(OpWindow(number, number, worker_steps, 0, totals))
    return windows


def _pace(table: Values) -> Values:
    """For each step, how slow the heaviest types were as a whole: the noise that all ops of a machine share."""
    usual = np.median(table, axis=1)
    heaviest = [row for row in np.argsort(-usual)[: _PACE_TYPES[-1]].tolist() if usual[row] > 0]
    if len(heaviest) not in _PACE_TYPES:
        return np.ones(table.shape[1])
    pace = np.median(table[heaviest] / usual[heaviest, None], axis=0)
    return np.where(pace > 0, pace, 1.0)


def _by_op(types: OpTypes, windows: Sequence[OpWindow]) -> Values:
    by_window = [types.of_totals(window.totals) / window.worker_steps for window in windows[-_LINE_WINDOWS:]]
    mean: Values = np.mean(by_window, axis=0)
    return mean


def _transfer_rise_ns(job: Job, earlier: Sequence[OpWindow], later: Sequence[OpWindow]) -> float:
    """The last worker to arrive waits for nobody, so only its time says whether the transfer got slower."""
    table = job.table
    if len(table.workers) < 2:
        return 0
    least_ns = lowest(table.wait_ns, axis=0)
    before_ns = median(least_ns[table.columns_of(earlier[0].first_step, earlier[-1].last_step)])
    after_ns = median(least_ns[table.columns_of(later[0].first_step, None)])
    return float(np.nan_to_num(after_ns - before_ns))
