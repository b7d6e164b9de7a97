"""The steps at which a series of times rose to a higher level, and stayed there for a while."""

import math
from dataclasses import dataclass, replace

import numpy as np

from collector.analysis.diagnosis.changes.significance import z_needed, z_of_rise
from collector.analysis.diagnosis.changes.spans import Span, onset, stop_of, votes_of
from collector.analysis.diagnosis.changes.trends import fit_ramp
from collector.analysis.diagnosis.steps.arrays import Values, median, medians, running_medians, spread

MIN_SIDE = 5
"""A jump needs this many points before it, and one more after it."""

STEP_RATIOS = {6: 1.17, 12: 1.13, 24: 1.07, 48: 1.05}
"""By the number of points after a jump, the least ratio that counts. A large jump is found soon, a small one later."""

_BEFORE = 64  # points that give the level before a jump
_HISTORY = 256  # points in which the series must not have been as slow
_WARM_UP = 10
_MIN_ENDED = 24  # points; a shorter time at a high level was a stall, or noise
_MAX_CANDIDATES = 64


@dataclass(frozen=True, slots=True)
class Jump:
    """`before` and `after` are the points that give the jump's two levels, and `span` is how long it lasts."""

    before: Span
    after: Span
    span: Span

    def levels(self, series: Values) -> tuple[float, float]:
        """Medians before and after. Any series of the same steps may be given."""
        return median(series[self.before.columns]), median(series[self.after.columns])

    def rise(self, series: Values) -> float:
        before, after = self.levels(series)
        return after - before


def find_jumps(series: Values, points: Values, ratios: dict[int, float], tests: float = 1) -> list[Jump]:
    """`points` says for how many points each value counts, and `tests` how many series are being searched."""
    places = np.repeat(np.arange(len(series)), points.astype(np.intp))
    places = places[~np.isnan(series[places])]
    if len(places) < MIN_SIDE + min(ratios) or not (series[places] > 0).any():
        return []

    def in_series(span: Span) -> Span:
        stop = len(series) if span.stop == len(places) else int(places[span.stop - 1]) + 1
        return Span(int(places[span.start]), stop)

    jumps = _find(logarithms(series[places]), ratios, z_needed(tests * len(places) ** 0.5))
    return [Jump(in_series(jump.before), in_series(jump.after), in_series(jump.span)) for jump in jumps]


def logarithms(series: Values) -> Values:
    """Noise grows with the level, and on a log scale it does not. The offset keeps a time of 0 finite."""
    logs: Values = np.log(np.maximum(series, median(series[series > 0]) / 100))
    return logs


def _find(logs: Values, ratios: dict[int, float], needed: float) -> list[Jump]:
    jumps: list[Jump] = []
    for place, size in _candidates(logs, ratios):
        edges = [edge for jump in jumps for edge in jump.span if edge <= place + size // 2]
        jump = _examine(logs, max(edges, default=0), place, size, math.log(ratios[size]), needed)
        if jump and all(abs(jump.span.start - other.span.start) >= MIN_SIDE for other in jumps):
            jumps.append(jump)

    jumps.sort(key=lambda jump: jump.span.start)
    edges = [edge for jump in jumps for edge in jump.span]
    return [replace(jump, after=_until_next(jump.after, edges)) for jump in jumps]


def _until_next(span: Span, edges: list[int]) -> Span:
    return Span(span.start, min([span.stop, *(edge for edge in edges if edge > span.start)]))


def _candidates(logs: Values, ratios: dict[int, float]) -> list[tuple[int, int]]:
    """Places at which the next few points are higher than those before, each with that number of points."""
    sums = np.r_[0, np.cumsum(running_medians(logs, 3))]
    found: list[tuple[float, int, int]] = []
    for size, ratio in ratios.items():
        places = np.arange(MIN_SIDE, len(logs) - size + 1)
        firsts = np.maximum(places - size, 0)
        rises = (sums[places + size] - sums[places]) / size - (sums[places] - sums[firsts]) / (places - firsts)
        is_high = np.r_[False, rises >= 0.8 * math.log(ratio), False]
        for start, stop in np.flatnonzero(is_high[1:] != is_high[:-1]).reshape(-1, 2).tolist():
            peak = start + int(rises[start:stop].argmax())
            is_latest = stop == len(places)
            found.append((math.inf if is_latest else rises[peak] * size**0.5, int(places[peak]), size))
    return sorted((place, size) for _, place, size in sorted(found)[-_MAX_CANDIDATES:])


def _examine(logs: Values, first: int, place: int, size: int, least: float, needed: float) -> Jump | None:
    """The jump near a place, if it holds. The series has had no other jump since `first`."""
    start = max(first, place - _BEFORE)
    if place - start < MIN_SIDE:
        return None
    low, high = median(logs[start:place]), median(logs[place : place + size])
    if high - low < least:
        return None
    votes = votes_of(logs, low, high)
    place = start + onset(votes[start : place + size])
    span = Span(place, stop_of(votes, place))
    has_ended = span.stop < len(logs)
    if place - start < MIN_SIDE or span.size < (max(size, _MIN_ENDED) if has_ended else size):
        return None

    earlier, later = logs[start:place], logs[place : place + size]
    low, high = median(earlier), median(later)
    after = Span(place, min(span.stop, place + _BEFORE))
    holds = (
        min(high, median(logs[after.columns])) - low >= least
        and z_of_rise(earlier, later) > needed
        and _is_new(logs, first, place, size, (low + high) / 2)
        and _is_sudden(earlier, logs[after.columns], high - low)
    )
    return Jump(Span(start, place), after, span) if holds else None


def _is_new(logs: Values, first: int, place: int, size: int, middle: float) -> bool:
    """Whether the series has not been half as much slower for as long. Its warm-up is excused."""
    history = logs[max(first, place - _HISTORY, min(_WARM_UP, place // 2)) : place]
    if len(history) < size:
        return True
    stretches = np.lib.stride_tricks.sliding_window_view(history, size)
    return bool(medians(stretches, axis=1).max() < middle)


def _is_sudden(earlier: Values, later: Values, rise: float) -> bool:
    """Whether it is a jump, as opposed to a part of a steady climb."""
    at_once = median(later[:MIN_SIDE]) - median(earlier[-MIN_SIDE:])
    if at_once >= max(0.7 * rise, 3 * spread(np.diff(earlier))):
        return True
    smooth = running_medians(np.r_[earlier, later], 5)
    sides = np.split(smooth, [len(earlier)])
    return bool(sum(side.var() * len(side) for side in sides) < fit_ramp(smooth).squared_error)
