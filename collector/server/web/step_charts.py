"""The data of the charts over steps, thinned to what a screen can show. Unknown values are None."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from collector.analysis.diagnosis.shifts import Values
from collector.analysis.diagnosis.step_times import StepTimes
from collector.model.units import safe
from collector.proto.v1.query_pb2 import Coverage

_POINTS = 500
_COLUMNS = 120


def step_time(times: StepTimes) -> list[dict[str, Any]]:
    """The median, lowest and highest time over workers. Profiling slows a step, so those steps are a series apart."""
    series = []
    for profiled in sorted(set(times.profiled.tolist())):
        alike = times.take(times.profiled == profiled)
        numbers, median = alike.over_workers(alike.duration_ns, 0.5)
        starts = _starts(len(numbers), _POINTS)
        low, high = (alike.over_workers(alike.duration_ns, quantile)[1] for quantile in (0, 1))
        series.append(
            {
                "profiled": profiled,
                **_spans(numbers, starts),
                "ns": [round(float(np.median(part))) for part in np.split(median, starts[1:])],
                "low_ns": np.minimum.reduceat(low, starts).round().tolist(),
                "high_ns": np.maximum.reduceat(high, starts).round().tolist(),
            }
        )
    return series


def heat_map(times: StepTimes, own_time: bool, rows: Mapping[int, str]) -> dict[str, Any] | None:
    """How much longer each worker took than the median worker of the same step, as a share of that step.

    `rows` has the names of the workers to show, by key and in order; all workers count towards the median. With
    `own_time`, only profiled steps count, less their collectives, in which fast workers wait for slow ones.
    """
    if own_time:
        times = times.take(times.has_events)
    if not len(times) or not rows:
        return None
    values = times.duration_ns - times.collective_ns if own_time else times.duration_ns
    numbers, median = times.over_workers(values, 0.5)
    place = np.searchsorted(numbers, times.step)
    share = (values - median[place]) / np.maximum(times.over_workers(times.duration_ns, 0.5)[1], 1)[place]

    keys = np.array(list(rows), np.uint64)
    shown, by_key = np.isin(times.worker, keys), np.argsort(keys)
    row = by_key[np.searchsorted(keys[by_key], times.worker[shown])]
    starts = _starts(len(numbers), _COLUMNS)
    cell = row * len(starts) + np.searchsorted(starts, place[shown], side="right") - 1
    shares = _means(cell, share[shown], len(keys) * len(starts)).reshape(len(keys), -1)
    return {
        "workers": [safe(name) for name in rows.values()],
        **_spans(numbers, starts),
        "percent": np.where(np.isnan(shares), np.array(None), (100 * shares).round(1)).tolist(),
    }


def op_history(windows: Sequence[tuple[int, int, int, int]]) -> dict[str, Any]:
    """From (first step, last step, self time, steps of single workers), in step order, to the mean time in a step."""
    starts = _starts(len(windows), _POINTS).tolist()
    parts = [windows[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False)]
    return {
        "first": [part[0][0] for part in parts],
        "last": [max(window[1] for window in part) for part in parts],
        "ns": [sum(window[2] for window in part) / max(sum(window[3] for window in part), 1) for part in parts],
    }


def covering(firsts: ArrayLike, lasts: ArrayLike) -> Coverage:
    """The range that a chart of these windows of steps spans."""
    if not np.size(firsts):
        return Coverage()
    first, last = int(np.min(firsts)), int(np.max(lasts))
    return Coverage(first_step=first, last_step=last, steps=last - first + 1)


def _starts(size: int, most: int) -> NDArray[np.intp]:
    """Where each of at most `most` groups of neighbours starts. Widths are powers of two, so they seldom change."""
    return np.arange(0, size, 1 << (max(size - 1, 0) // most).bit_length())


def _spans(numbers: NDArray[np.int64], starts: NDArray[np.intp]) -> dict[str, list[int]]:
    return {"first": numbers[starts].tolist(), "last": np.maximum.reduceat(numbers, starts).tolist()}


def _means(group: NDArray[np.intp], values: Values, size: int) -> Values:
    counts = np.bincount(group, minlength=size)
    means: Values = np.divide(np.bincount(group, values, size), counts, out=np.full(size, np.nan), where=counts > 0)
    return means
