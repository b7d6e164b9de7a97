"""The line at which slow steps spend their extra time, from stack samples."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from collector.analysis.diagnosis.causes.contrast import Contrast, Side
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import Mask
from collector.model.history.sample_rows import SampleRows
from collector.model.history.steps import worker_key
from collector.model.lines import is_framework, own_frame
from collector.model.ops import Frame
from collector.model.stacks import SampleSource

_LEAST_PART = 0.25  # of the excess, which a function must have to be named


@dataclass(frozen=True, slots=True)
class Place:
    """`in_framework` says that most of the time is inside the calls that the line makes into a framework."""

    line: str = ""
    in_framework: bool = False


def slow_place(job: Job, contrast: Contrast, excess_ns: float, source: SampleSource = SampleSource.STEPS) -> Place:
    slow = _sampled_ns(job, contrast.slow, source)
    usual = _sampled_ns(job, contrast.usual, source, outside=None if contrast.is_between_workers else contrast.slow)
    if not slow or not usual:
        return Place()
    for stack, time_ns in usual.items():
        slow[stack] = slow.get(stack, 0) - time_ns
    return _heaviest(job, slow, _LEAST_PART * excess_ns)


def busiest_place(job: Job, side: Side, least_ns: float, source: SampleSource = SampleSource.STEPS) -> Place:
    """Where there is nothing to compare with: the line with the most time."""
    return _heaviest(job, _sampled_ns(job, side, source), least_ns)


def _heaviest(job: Job, time_by_stack: dict[int, float], least_ns: float) -> Place:
    """The function comes first, since a loop spreads its time over several lines."""
    by_function: dict[tuple[str, str], dict[Frame, float]] = defaultdict(lambda: defaultdict(float))
    in_framework_ns: dict[Frame, float] = defaultdict(float)
    for stack, time_ns in time_by_stack.items():
        frames = job.profile.stack(stack)
        if frame := own_frame(frames):
            by_function[frame.file, frame.function][frame] += time_ns
            in_framework_ns[frame] += time_ns * is_framework(frames[-1].file)

    lines = max(by_function.values(), key=lambda lines: sum(lines.values()), default=None)
    if not lines or sum(lines.values()) < least_ns:
        return Place()
    frame = max(lines, key=lines.__getitem__)
    return Place(str(frame), in_framework=2 * in_framework_ns[frame] > lines[frame])


def _sampled_ns(job: Job, side: Side, source: SampleSource, outside: Side | None = None) -> dict[int, float]:
    """By stack, its time in one of a side's steps. With `outside`, no window counts that has a step of that side."""
    history = job.profile.stack_history
    keys = np.array([worker_key(name) for name in side.names], np.uint64)
    rows = history.take(np.isin(history.worker, keys) & (history.source == source))
    if outside:
        rows = rows.take(_steps_within(rows, outside) == 0)

    # Windows that lie mostly within the side's steps tell best. Without any, those that touch them must do.
    steps = _steps_within(rows, side)
    mostly: Mask = 2 * steps > rows.last_step - rows.first_step
    rows = rows.take(mostly if mostly.any() else steps > 0)
    total_ns = float(rows.weight_ns.sum(dtype=np.float64))
    if not total_ns:
        return {}

    stacks, stack = np.unique(rows.stack, return_inverse=True)
    times_ns = np.bincount(stack, rows.weight_ns) * _mean_step_ns(job, side, rows) / total_ns
    return dict(zip(stacks.tolist(), times_ns.tolist(), strict=True))


def _steps_within(rows: SampleRows, side: Side) -> NDArray[np.int64]:
    """For each row, about how many of its steps are the side's."""
    table = side.table
    firsts, lasts = table.first_step[side.columns], table.last_step[side.columns]
    before = np.r_[0, np.cumsum(lasts - firsts + 1)]
    steps = before[np.searchsorted(firsts, rows.last_step, "right")] - before[np.searchsorted(lasts, rows.first_step)]
    within: NDArray[np.int64] = np.clip(steps, 0, rows.last_step - rows.first_step + 1)
    return within


def _mean_step_ns(job: Job, side: Side, rows: SampleRows) -> float:
    """Of the steps that the rows were sampled in. The weights alone would do, if no step went unsampled."""
    table = job.table
    windows = np.zeros(len(table) + 1, np.int64)  # by column, the rows that begin there less those that are over
    np.add.at(windows, np.searchsorted(table.last_step, rows.first_step), 1)
    np.add.at(windows, np.searchsorted(table.first_step, rows.last_step, "right"), -1)
    step_ns = table.step_ns[np.ix_(side.workers, np.flatnonzero(np.cumsum(windows)[:-1] > 0))]
    step_ns = step_ns[~np.isnan(step_ns)]
    return float(step_ns.mean()) if len(step_ns) else side.mean(side.table.step_ns)
