"""Spells in which a worker, or a stage, takes longer than those it is compared with."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from collector.analysis.diagnosis.changes.significance import burstiness, t_needed, z_needed
from collector.analysis.diagnosis.changes.spans import Span, high_spans, leads_of, points_of, since_step, votes_of
from collector.analysis.diagnosis.changes.trends import fit_ramp
from collector.analysis.diagnosis.steps.arrays import Mask, Values, median, medians, running_medians, spread
from collector.analysis.diagnosis.steps.table import StepTable

MIN_STEPS = 8

_SEARCHED = (1, 3, 9)  # multiples of the least excess, so that a small lasting one hides no large new one
_LEAST_VOTES = 4
_LARGE_EXCESS = 0.17
_FEWEST_STEPS = 6
_ERROR_OF_MEDIAN = 1.25  # against that of a mean
_NOISE_ROWS = 32
_LEAST_NOISE_COLUMNS = 16
_NOISE_COLUMNS = 256
_CROWDED = 0.12  # of a step, spent waiting for a CPU
_MOST_RAISED = 2
_BETTER_FIT = 0.7
_MAX_SPELLS = 8  # of one row


@dataclass(frozen=True, slots=True)
class Bar:
    """What a spell must reach: an excess as a part of the step, for a number of steps.

    A large excess needs only `large_steps`. A short run, such as a trace, needs few too if the spell fills most of it.
    """

    excess: float
    steps: int
    large_steps: int = _FEWEST_STEPS

    def on(self, table: StepTable) -> "Bar":
        """On a crowded machine a worker is at a disadvantage for long spells, in ways that no vital shows."""
        return replace(self, excess=self.excess * min(max(table.crowding / _CROWDED, 1), _MOST_RAISED))


@dataclass(frozen=True, slots=True)
class Spell:
    """`excess` is the row's median in the span."""

    row: int
    span: Span
    excess: float


def find_spells(table: StepTable, excess: Values, bar: Bar) -> list[Spell]:
    """`excess` has a row for each that is compared and the table's columns, as parts of the step."""
    bar = bar.on(table)
    points = points_of(table)
    leads = leads_of(votes_of(excess, 0, bar.excess) * points).max(axis=1, initial=0)
    needed = z_needed(excess.size / 4)
    noise_rows = excess[:: max(len(excess) // _NOISE_ROWS, 1)]

    @cache
    def noise_in(span: Span) -> float:
        rows = noise_rows[:, span.columns][:, -_NOISE_COLUMNS:]
        return float(np.nan_to_num(spread(rows - medians(rows, axis=1)[:, None])))

    spells = []
    is_suspect = leads >= _LEAST_VOTES
    if is_suspect.sum() > _NOISE_ROWS:
        is_suspect &= _stands_out(excess, points, needed * noise_in(Span(0, len(table))))
    for row in np.flatnonzero(is_suspect).tolist():
        search = _Search(table, excess[row], points, noise_in, len(noise_rows), bar, needed)
        spells += [Spell(row, span, median(excess[row, span.columns])) for span in search.spans()]
    return spells


def _stands_out(excess: Values, points: Values, least: float) -> Mask:
    """A quick test of all rows at once: whether some stretch stands nearly as far out of the noise as a spell must."""
    sums = np.cumsum(np.pad(np.nan_to_num(excess) * points, ((0, 0), (1, 0))), axis=1)
    counts = np.cumsum(np.r_[0, points])
    stands_out = np.zeros(len(excess), bool)
    for size in {min(2**power, excess.shape[1]) for power in range(2, excess.shape[1].bit_length() + 1)}:
        scores = (sums[:, size:] - sums[:, :-size]) / np.sqrt(counts[size:] - counts[:-size])
        stands_out |= scores.max(axis=1) > least
    return stands_out


def first_slow_step(table: StepTable, excess_ns: Values, span: Span, level_ns: float) -> int:
    """An excess that has crept up began well before the span in which it is high."""
    around = Span(max(span.start - 2 * span.size, 0), span.stop)
    if span.start > 0 and (table.steps[around.columns] == 1).all():
        smooth = running_medians(excess_ns[around.columns], 5)
        sides = np.split(smooth, [span.start - around.start])
        ramp = fit_ramp(smooth)
        error_of_jump = sum(np.nansum((side - median(side)) ** 2) for side in sides)
        began = around.start + ramp.start
        if began <= span.start and ramp.squared_error < _BETTER_FIT * error_of_jump:
            return int(table.first_step[began])
    return since_step(table, excess_ns, span, 0, max(level_ns, 1))


@dataclass(frozen=True, slots=True, eq=False)
class _Search:
    table: StepTable
    excess: Values
    points: Values
    noise_in: Callable[[Span], float]
    noise_rows: int
    bar: Bar
    z_needed: float

    def spans(self) -> list[Span]:
        """Takes the heaviest span, and then searches what is left on both sides of it."""
        found: list[Span] = []
        left = [Span(0, len(self.excess))]
        while left and len(found) < _MAX_SPELLS:
            part = left.pop()
            if part.size < 2:
                continue
            passing = [span for span in set(self._candidates(part)) if self._passes(span)]
            if passing:
                heaviest = max(sorted(passing), key=self._weight)
                found.append(heaviest)
                left += [Span(part.start, heaviest.start), Span(heaviest.stop, part.stop)]
        return self._joined(sorted(found))

    def _candidates(self, part: Span) -> Iterator[Span]:
        """A first guess at a span gives its level, and the level gives its edges."""
        guesses: set[Span] = set()
        for times in _SEARCHED:
            spans = self._above(part, times * self.bar.excess)
            if not spans:
                break
            guesses.update(spans)
        for guess in guesses:
            level = median(self.excess[guess.columns])
            if level >= self.bar.excess and self.points[guess.columns].sum() >= _FEWEST_STEPS:
                spans = self._above(part, level)
                yield from (span for span in spans if span.start < guess.stop and guess.start < span.stop)

    def _above(self, part: Span, level: float) -> list[Span]:
        votes = votes_of(self.excess[part.columns], 0, level) * self.points[part.columns]
        return [Span(part.start + start, part.start + stop) for start, stop in high_spans(votes, _LEAST_VOTES)]

    def _weight(self, span: Span) -> float:
        return median(self.excess[span.columns]) ** 2 * float(self.table.steps[span.columns].sum())

    def _passes(self, span: Span) -> bool:
        excess = self.excess[span.columns]
        known = ~np.isnan(excess)
        level = median(excess)
        points = float(self.points[span.columns][known].sum())
        if not level >= self.bar.excess or points < self._steps_needed(span, level):
            return False
        if self._ends_with_the_windows(span):
            return False

        noise = max(spread(excess), self.noise_in(span))
        if span.size < _LEAST_NOISE_COLUMNS:  # a short span may be calm by chance
            noise = max(noise, self.noise_in(Span(max(span.start - _LEAST_NOISE_COLUMNS, 0), span.start)))
        residuals = np.clip(excess[known] - level, -2 * noise, 2 * noise)
        error = _ERROR_OF_MEDIAN * noise * math.sqrt(burstiness(residuals) / points)
        freedom = points * max(self.noise_rows - 1, 1) / 2  # a spread by medians wastes half of its data
        return level > t_needed(self.z_needed, freedom) * error

    def _steps_needed(self, span: Span, level: float) -> int:
        if span.stop < len(self.excess):
            return max(self.bar.steps, 2 * MIN_STEPS)
        is_most_of_the_run = 2 * span.size >= len(self.excess)
        is_all_there_is = is_most_of_the_run and (self.table.profiled.all() or level >= 2 * self.bar.excess)
        if level >= _LARGE_EXCESS:
            return self.bar.large_steps
        return max(self.bar.large_steps, MIN_STEPS) if is_all_there_is else self.bar.steps

    def _ends_with_the_windows(self, span: Span) -> bool:
        """A worker's rare long steps raise the mean of each window, and no median of single steps."""
        steps = self.table.steps
        return bool(span.stop < len(steps) and steps[span.stop - 1] > 1 and steps[span.stop :].max() == 1)

    def _joined(self, spans: list[Span]) -> list[Span]:
        """Spans that touch are one spell. Where the excess leaps up, the spell begins there."""
        joined: list[Span] = []
        for span in spans:
            if not joined or span.start - joined[-1].stop > MIN_STEPS:
                joined.append(span)
                continue
            before = median(self.excess[joined[-1].columns][-MIN_STEPS:])
            after = median(self.excess[span.columns][:MIN_STEPS])
            joined[-1] = span if after > 2 * before else Span(joined[-1].start, span.stop)
        return joined
