"""Where a series is at a high level. Each point votes for high or low, so no outlier weighs more than one step."""

from typing import NamedTuple

import numpy as np

from collector.analysis.diagnosis.steps.arrays import Values
from collector.analysis.diagnosis.steps.table import StepTable

_POINTS_PER_WINDOW = 6
_VOTES_TO_END = 6  # low points at the end of a series
_VOTES_TO_PART = 24  # low points between two spans
_FAINT = 0.1  # of a rise: less than this in a window's mean is noise


class Span(NamedTuple):
    """Places in a series, without `stop`. One that lasts still stops at the series' length."""

    start: int
    stop: int

    @property
    def columns(self) -> slice:
        return slice(self.start, self.stop)

    @property
    def size(self) -> int:
        return self.stop - self.start


def points_of(table: StepTable) -> Values:
    """What each column is worth as evidence. A window's mean is worth a few steps, however many it holds."""
    return np.minimum(table.steps, _POINTS_PER_WINDOW).astype(np.float64)


def votes_of(series: Values, low: float, high: float) -> Values:
    """From -1 at `low` or below to 1 at `high` or above, and 0 for what is unknown."""
    votes: Values = np.nan_to_num(np.clip(2 * (series - low) / (high - low) - 1, -1, 1))
    return votes


def leads_of(votes: Values) -> Values:
    """Along the last axis, the highest sum of a stretch of votes that ends at each place."""
    sums = np.cumsum(votes, axis=-1)
    leads: Values = sums - np.minimum(np.minimum.accumulate(sums, axis=-1), 0)
    return leads


def onset(votes: Values) -> int:
    """The place from which the votes are best described as high, having been low before."""
    return len(votes) - 1 - int(np.argmax(np.cumsum(votes[::-1])))


def stop_of(votes: Values, start: int) -> int:
    """Where a span that begins at `start` is over."""
    sums = np.cumsum(votes[start:])
    lost = np.maximum.accumulate(sums) - sums
    parted = np.flatnonzero(lost > _VOTES_TO_PART)
    if len(parted):
        return start + int(np.argmax(sums[: parted[0]])) + 1
    if lost[-1] >= _VOTES_TO_END:
        return start + int(np.argmax(sums)) + 1
    return len(votes)


def high_spans(votes: Values, least_votes: float) -> list[Span]:
    """The stretches in which high votes lead by at least so many."""
    spans: list[Span] = []
    first = 0
    while first < len(votes):
        reached = np.flatnonzero(leads_of(votes[first:]) >= least_votes)
        if not len(reached):
            break
        last = first + int(reached[0])
        start = first + onset(votes[first : last + 1])
        first = stop_of(votes, last)
        spans.append(Span(start, first))
    return spans


def since_step(table: StepTable, series: Values, span: Span, low: float, high: float) -> int:
    """The first step of a span. In a window of old steps, its mean tells how many of them were high."""
    first = int(table.first_step[span.start])
    for column in (span.start, span.start - 1):
        if column < 0 or table.steps[column] == 1:
            break
        part = (series[column] - low) / (high - low)
        if not part > _FAINT:
            break
        if part < 1 - _FAINT:
            width = table.last_step[column] - table.first_step[column] + 1
            return int(table.last_step[column]) + 1 - round(float(part * width))
        first = int(table.first_step[column])
    return first


def until_step(table: StepTable, span: Span) -> int | None:
    return None if span.stop == len(table) else int(table.last_step[span.stop - 1])
