"""Sorts a trace's events into the steps that its markers draw, and into a batch for each step and core."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from collector.model.recording import Step
from collector.model.tracing.events import StepId


def marked_steps(markers: Iterable[tuple[int, int, int]]) -> list[Step]:
    """Steps in order of time, from the start, end and number of each marker."""
    return [
        Step(StepId(ordinal, number), start_ns, finish_ns, profiled=True)
        for ordinal, (start_ns, finish_ns, number) in enumerate(sorted(markers))
    ]


def step_at(steps: Sequence[Step], times_ns: NDArray[np.int64]) -> NDArray[np.intp]:
    """For each time, the index of the last step to begin by then, or -1 if that has ended or there is none."""
    starts = np.array([step.start_ns for step in steps], np.int64)
    finishes = np.array([*(step.finish_ns for step in steps), 0], np.int64)
    index = np.searchsorted(starts, times_ns, side="right") - 1
    return np.where(times_ns < finishes[index], index, -1)


def by_step_and_core(
    steps: Sequence[Step], step: NDArray[np.intp], core: NDArray[np.integer], start_ns: NDArray[np.int64]
) -> Iterator[tuple[StepId | None, int, NDArray[np.intp]]]:
    """Each step and core that has events, with the positions of those events in order of time."""
    order = np.lexsort((start_ns, core, step))
    if not len(order):
        return
    step_changes = np.diff(step[order]) != 0
    core_changes = np.diff(core[order]) != 0
    for members in np.split(order, np.flatnonzero(step_changes | core_changes) + 1):
        first = members[0]
        index = int(step[first])
        step_id = steps[index].id if index >= 0 else None
        yield step_id, int(core[first]), members
