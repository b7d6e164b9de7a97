"""Op types, and the step time, that became slower at some step and stayed so."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from collector.analysis.diagnosis.op_types import OpTypes
from collector.analysis.diagnosis.shifts import MIN_SIDE, Rise, Values, find_rise
from collector.analysis.diagnosis.step_times import StepTimes
from collector.model.history.op_windows import OpWindow
from collector.model.ops import Kind
from collector.model.profile import Profile, WorkerEvents
from collector.model.totals import Totals, merge_totals
from collector.model.units import duration
from collector.proto.v1.diagnosis_pb2 import Regression, RegressionsResponse

STEP = "step"

_STEP_RATIO = 1.05
_STEP_TESTS = 10  # the step collects every burst of noise, so it gets a tenth of the chance of a false alarm
_OP_RATIO = 1.08  # against the other ops
_OP_RATIO_ALONE = 1.25  # whatever the other ops do
_MIN_SHARE = 0.004  # of the step, which an op's rise must reach
_PACE_TYPES = range(5, 21)  # how many of the heaviest types tell the machine's pace
_LINE_WINDOWS = 8
_ARRIVAL_NS = 2 * 10**9  # within which all workers' events of a step come in


def find_regressions(profile: Profile) -> RegressionsResponse:
    times = StepTimes.of(profile.steps)
    windows = _windows(profile, times)
    ops = _op_regressions(profile, windows, times) if len(windows) >= 2 * MIN_SIDE else []
    step = step_regression(times)
    found, notes = list(ops), []
    if step and not _explain(ops, step, windows, times):
        earlier = sum(window.first_step < step.since_step for window in windows)
        if min(earlier, len(windows) - earlier) >= MIN_SIDE:
            step.sentence = f"{step.sentence.removesuffix('.')}, and no op explains it."
        elif len(windows) >= 2 * MIN_SIDE:
            notes.append(f"naming the op behind a slower step takes {MIN_SIDE} profiled steps before it and after it")
        found.append(step)
    found.sort(key=lambda one: (one.before_ns - one.after_ns, one.name))
    steps = len(np.unique(_comparable(times).step))
    judged = max(steps, len(windows)) >= 2 * MIN_SIDE
    if not judged:
        notes.append(f"too few steps to tell a regression: it takes {2 * MIN_SIDE}, not {max(steps, len(windows))}")
    elif len(windows) < 2 * MIN_SIDE:
        notes.append(f"only the step time is judged: ops take {2 * MIN_SIDE} profiled steps, not {len(windows)}")
    elif not profile.op_history:
        notes.append(f"ops of selected workers or devices are judged on retained steps, from {windows[0].first_step}")
    return RegressionsResponse(regressions=found, judged=judged, coverage=profile.noting(*notes).coverage())


def step_regression(times: StepTimes) -> Regression | None:
    """The latest lasting rise in the median worker's step time, whether or not an op explains it."""
    times = _comparable(times)
    numbers, series = times.over_workers(times.duration_ns, 0.5)
    # Where there are many steps, a handful of slow ones is a hiccup.
    min_after = min(max(len(series) // 20, MIN_SIDE), 50)
    rise = find_rise(series, min_ratio=_STEP_RATIO, tests=_STEP_TESTS, min_after=min_after)
    return rise and _finding(STEP, int(numbers[rise.split]), *rise.levels(series))


def _comparable(times: StepTimes) -> StepTimes:
    """Profiling slows a step, so this keeps the profiled steps or the others, whichever there are more of lately."""
    recent = times.profiled[times.step >= np.unique(times.step)[-200:].min(initial=2**63 - 1)]
    return times.take(times.profiled == (2 * recent.sum() >= len(recent)))


def _windows(profile: Profile, times: StepTimes) -> list[OpWindow]:
    """The op history, which is over all workers; for a selection of them, the same made from retained events."""
    windows: Sequence[OpWindow] = profile.op_history or _windows_of(profile.events)
    last_step = times.step.max() if len(times) else 2**63 - 1  # later ones are unfinished, or undone by a restart
    return _arrived([window for window in windows if window.worker_steps and window.first_step <= last_step])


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
    return [
        OpWindow(
            number,
            number,
            len({(one.worker, one.stream) for one in parts}),
            0,
            merge_totals(Totals.of_events(one.batch) for one in parts),
        )
        for number, parts in sorted(steps.items())
    ]


def _op_regressions(profile: Profile, windows: Sequence[OpWindow], times: StepTimes) -> list[Regression]:
    types, profiled = OpTypes(profile), times.take(times.has_events)

    def by_op(some: Sequence[OpWindow]) -> Values:
        mean: Values = np.mean([types.of_totals(window.totals) / window.worker_steps for window in some], axis=0)
        return mean

    means, best = (
        np.array([types.by_type(measure(window.totals)) / window.worker_steps for window in windows]).T
        for measure in (types.of_totals, types.at_best)
    )
    min_rise_ns = _MIN_SHARE * np.median(profiled.duration_ns if len(profiled) else means.sum(axis=0))
    heavy = np.flatnonzero(np.median(means[:, -MIN_SIDE:], axis=1) > min_rise_ns).tolist()
    computing = types.kinds == Kind.COMPUTE
    # Noise only ever adds time, so the quickest executions show a rise on all workers soonest. A rise in some
    # executions only shows in the mean, and a rise of most ops at once only without the pace.
    searches = (
        (best, _pace(best[computing]), _OP_RATIO),
        (means, _pace(means[computing]), _OP_RATIO),
        (means, 1, _OP_RATIO_ALONE),
    )
    found = []
    for op_type in heavy:
        name, kind = types.names[op_type], Kind(types.kinds[op_type])
        for table, pace, ratio in searches:
            rise = find_rise(table[op_type] / pace, min_ratio=ratio, tests=len(heavy) * len(searches))
            if rise and np.diff(rise.levels(table[op_type]))[0] >= min_rise_ns:
                break
        else:
            continue
        earlier, later = windows[rise.start : rise.split], windows[rise.split :]
        before, after = rise.levels(means[op_type])
        if after - before < min_rise_ns:
            before, after = rise.levels(table[op_type])  # noise hides it in the mean
        if kind == Kind.RUNTIME and "synchronize" in name.lower():
            continue  # it waits for the kernel that is to blame
        if kind == Kind.COLLECTIVE:
            # The last worker to arrive waits for nobody, so only its time says whether the transfer got slower.
            transfer = _change(profiled, profiled.collective_ns, 0, earlier[0].first_step, later[0].first_step)
            if len(profile.workers) < 2 or transfer < (after - before) / 2:
                continue
        line = types.line(op_type, by_op(later[-_LINE_WINDOWS:]) - by_op(earlier[-_LINE_WINDOWS:]))
        found.append(_finding(name, later[0].first_step, before, after, kind.label, line))
    return found


def _pace(table: Values) -> Values:
    """For each step, how slow the heaviest types were as a whole: the noise that all ops of a machine share."""
    usual = np.median(table, axis=1)
    heaviest = [row for row in np.argsort(-usual)[: _PACE_TYPES[-1]].tolist() if usual[row] > 0]
    if len(heaviest) not in _PACE_TYPES:
        return np.ones(table.shape[1])
    pace = np.median(table[heaviest] / usual[heaviest, None], axis=0)
    return np.where(pace > 0, pace, 1.0)


def _explain(ops: Sequence[Regression], step: Regression, windows: Sequence[OpWindow], times: StepTimes) -> bool:
    """Whether ops that rose at about the same step account for half of the step's rise."""
    numbers = [window.first_step for window in windows]
    place = np.searchsorted(numbers, step.since_step)
    near = [one for one in ops if abs(np.searchsorted(numbers, one.since_step) - place) < MIN_SIDE]
    if not near:
        return False
    # An op's figure is a mean over workers, but a synchronous step is as slow as its slowest worker.
    profiled = times.take(times.has_events)
    start = numbers[max(int(place) - 4 * MIN_SIDE, 0)]
    slowest = _change(profiled, profiled.ops_ns + profiled.input_ns, 1, start, step.since_step)
    return 2 * max(sum(one.after_ns - one.before_ns for one in near), slowest) >= step.after_ns - step.before_ns


def _change(times: StepTimes, values: Values, quantile: float, first_step: int, since_step: int) -> float:
    """How much higher the worker at a quantile is from `since_step` on than it was from `first_step` to there."""
    numbers, series = times.over_workers(values, quantile)
    rise = Rise(*np.searchsorted(numbers, [first_step, since_step]).tolist())
    if not rise.start < rise.split < len(series):
        return 0
    before, after = rise.levels(series)
    return after - before


def _finding(name: str, since_step: int, before: float, after: float, kind: str = "", line: str = "") -> Regression:
    before_ns, after_ns = round(before), round(after)
    what = f"{name}{f' at {line}' if line else ''} has taken" if kind else "A step has taken"
    change = f" (+{after / before - 1:.0%})" if after < 10 * before else ""
    sentence = (
        f"{what} {duration(after_ns)}{' a step' if kind else ''} since step {since_step}, "
        f"up from {duration(before_ns)}{change}."
    )
    return Regression(
        name=name,
        since_step=since_step,
        before_ns=before_ns,
        after_ns=after_ns,
        kind=kind,
        line=line,
        sentence=sentence,
    )
