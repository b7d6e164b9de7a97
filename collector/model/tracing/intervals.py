"""Arithmetic on intervals of time, given as an array of starts and an array of ends."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Times = NDArray[np.int64]
Rows = NDArray[np.intp]

NONE = -1
"""In place of a row."""

_EARLIEST, _LATEST = -(2**63), 2**63 - 1


def union(starts: Times, ends: Times) -> tuple[Times, Times]:
    """The fewest intervals that cover the same moments, in order."""
    if not len(starts):
        return starts, ends
    # Which end belongs to which start does not matter: a gap is where as many intervals have ended as have begun.
    starts, ends = _ascending(starts), _ascending(ends)
    gap_follows = starts[1:] > ends[:-1]
    return starts[np.concatenate(([True], gap_follows))], ends[np.concatenate((gap_follows, [True]))]


def covered_ns(starts: Times, ends: Times) -> int:
    """The length of the union."""
    if not len(starts):
        return 0
    starts, ends = _ascending(starts), _ascending(ends)
    gaps_ns = np.maximum(starts[1:] - ends[:-1], 0).sum()
    return int(ends[-1] - starts[0] - gaps_ns)


def uncovered(starts: Times, ends: Times, cover_starts: Times, cover_ends: Times) -> tuple[Times, Times]:
    """The moments of some intervals that none of the covering ones has, as intervals in order."""
    starts, ends = union(starts, ends)
    cover_starts, cover_ends = union(cover_starts, cover_ends)
    # What is left lies between the covering intervals and the stretches outside all of the first.
    closed_starts = np.concatenate(([_EARLIEST], ends, cover_starts))
    closed_ends = np.concatenate((starts, [_LATEST], cover_ends))
    closed_starts, closed_ends = union(closed_starts, closed_ends)
    return closed_ends[:-1], closed_starts[1:]


def _ascending(times: Times) -> Times:
    """Events mostly come in order, which is far quicker to check than to establish."""
    return np.sort(times) if (times[1:] < times[:-1]).any() else times


class Pieces(NamedTuple):
    """Parts of some intervals. `interval` is the one that each was cut from, and `row` is the event that ran in it."""

    interval: Rows
    row: Rows
    start_ns: Times
    end_ns: Times

    @property
    def length_ns(self) -> Times:
        return self.end_ns - self.start_ns


class Innermost:
    """Which of one thread's nested events is the innermost at each moment. `rows` are what the events are known by."""

    def __init__(self, rows: Rows, starts: Times, ends: Times) -> None:
        order = np.lexsort((-ends, starts))
        order = order[ends[order] > starts[order]]
        rows, starts, ends = rows[order], starts[order], ends[order]

        edges = np.sort(np.concatenate((starts, ends)))
        edges = edges[np.diff(edges, prepend=edges[:1] - 1) > 0]  # `np.unique` takes ten times as long
        # The innermost event is the last to have begun, or else the nearest around that one that has not ended.
        event = np.searchsorted(starts, edges, side="right") - 1
        earlier = _last_that_ends_later(ends)
        ended = np.flatnonzero(ends[event] <= edges) if len(rows) else event
        while len(ended):
            event[ended] = earlier[event[ended]]
            ended = ended[(event[ended] != NONE) & (ends[event[ended]] <= edges[ended])]

        self._edges = np.concatenate(([_EARLIEST], edges, [_LATEST]))
        self._rows = np.concatenate(([NONE], np.append(rows, NONE)[event]))

    def at(self, times: Times) -> Rows:
        return self._rows[np.searchsorted(self._edges, times, side="right") - 1]

    def cut(self, starts: Times, ends: Times) -> Pieces:
        """Cuts intervals wherever the innermost event changes."""
        first = np.searchsorted(self._edges, starts, side="right") - 1
        counts = np.where(ends > starts, np.searchsorted(self._edges, ends) - first, 0)
        interval = np.repeat(np.arange(len(starts)), counts)
        place = np.arange(len(interval)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        piece_starts = np.maximum(self._edges[place], starts[interval])
        piece_ends = np.minimum(self._edges[place + 1], ends[interval])
        return Pieces(interval, self._rows[place], piece_starts, piece_ends)


def _last_that_ends_later(ends: Times) -> Rows:
    """For each event, the last one before it that ends later than it does. Where events nest, that is around it."""
    found = np.arange(len(ends)) - 1
    searching = np.arange(1, len(ends))
    while len(searching):
        searching = searching[(found[searching] != NONE) & (ends[found[searching]] <= ends[searching])]
        found[searching] = found[found[searching]]  # all between those two end no later
    return found


def sums_by(keys: Rows, lengths_ns: Times) -> dict[int, int]:
    distinct, place = np.unique(keys, return_inverse=True)
    sums = np.zeros(len(distinct), np.int64)
    np.add.at(sums, place, lengths_ns)
    return dict(zip(distinct.tolist(), sums.tolist(), strict=True))
