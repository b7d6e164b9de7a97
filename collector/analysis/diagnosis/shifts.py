"""Robust tests for a shift in level: of one series against its peers, and of a series against its own past."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

FALSE_ALARMS = 0.002
"""The chance, for each family of tests in one answer, that independent noise raises a finding."""

MIN_SIDE = 5
"""A rise needs this many points before it and after it."""

_AMPLE_SIDE = 12
_DOUBT = 2.5
_MIN_LOOKBACK = 48
_MAX_SPLITS = 12
_TRIM = 0.2
_MAX_CORRELATION = 0.8  # beyond this a steady drift would never count

_Z = np.linspace(-6, 6, 1201)
_BELOW_Z = np.array([NormalDist().cdf(z) for z in _Z])


class Rise(NamedTuple):
    """The series is at one level from `start`, and at a higher one from `split` to its end."""

    start: int
    split: int

    def levels(self, series: Values) -> tuple[float, float]:
        """Medians before and after. Another series of the same steps may be given."""
        return _median(series[self.start : self.split]), _median(series[self.split :])


def z_needed(tests: float) -> float:
    """The score that the best of so many tests must reach."""
    return -NormalDist().inv_cdf(FALSE_ALARMS / max(tests, 1))


def normal_scores(values: Values) -> Values:
    """Replaces values by what their ranks would be worth in a normal sample, so that no outlier weighs much.

    Ties share a rank, and NaN stays NaN.
    """
    known = ~np.isnan(values)
    _, group, sizes = np.unique(values[known], return_inverse=True, return_counts=True)
    scores = np.full(values.shape, np.nan)
    scores[known] = np.interp((np.cumsum(sizes) - sizes / 2) / sizes.sum(), _BELOW_Z, _Z)[group]
    return scores


def onset(series: Values, low: float, high: float) -> int:
    """The index from which the series is best described as `high`, having been `low` before."""
    votes = np.nan_to_num(np.clip(series, low, high) - (low + high) / 2)
    return len(series) - 1 - int(np.argmax(np.cumsum(votes[::-1])))


def find_rise(series: Values, *, min_ratio: float, tests: int, min_after: int = MIN_SIDE) -> Rise | None:
    """The latest rise by `min_ratio` or more that has lasted. `tests` is how many series are being searched.

    The series is split where its level changes most, in either direction, and the search goes on in the later part.
    So neither a slow warm-up nor an earlier change hides a rise.
    """
    if len(series) < MIN_SIDE + min_after or not series.any():
        return None
    # Noise grows with the level, and on a log scale it does not. The offset keeps an op that was absent finite.
    series, min_rise = np.log(series + _median(series[series > 0]) / 100), math.log(min_ratio)
    if _median(series[-min_after:]) - series.min() < min_rise / 2:
        return None
    scores, found, searched = normal_scores(series), None, 0
    lookback = max(_MIN_LOOKBACK, len(series) // 4)
    needed = z_needed(tests * len(series) ** 0.5)  # neighbouring splits are far from independent
    for _ in range(_MAX_SPLITS):
        if len(series) - searched <= min_after:
            break
        searched += _best_split(scores[searched:], min_after)
        start = max(searched - lookback, found.split if found else 0)
        before, after = Rise(start, searched).levels(series)
        if after - before < min_rise:
            continue
        if searched - start >= 2 * MIN_SIDE:  # an earlier rise within the time before would pass for noise
            middle = start + _best_split(scores[start:searched], MIN_SIDE)
            if middle - start >= MIN_SIDE and _z(series[start:middle], series[middle:searched]) > needed:
                start, before = middle, _median(series[middle:searched])
        rise = Rise(start, start + onset(series[start:], before, max(before, after)))
        earlier, later = series[start : rise.split], series[rise.split :]
        if len(earlier) < MIN_SIDE or len(later) < min_after:
            continue
        before, after = rise.levels(series)
        stayed = _median(later[-max(min_after, len(later) // 8) :]) > (before + after) / 2
        clear = _z(earlier, later) > needed + _doubt(earlier, later)
        if after - before >= min_rise and stayed and clear and _is_new(earlier, later):
            found, searched = rise, max(searched, rise.split)
    return found


def _median(values: Values) -> float:
    """Many times quicker than numpy's on the short arrays here."""
    ordered = np.sort(values)
    return float(ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2


def _best_split(scores: Values, min_after: int) -> int:
    sizes = np.arange(1, len(scores) - min_after + 1)
    sums = np.cumsum(scores - scores.mean())[: len(sizes)]
    return int(sizes[np.argmax(np.abs(sums) / np.sqrt(sizes * (len(scores) - sizes)))])


def _doubt(earlier: Values, later: Values) -> float:
    """What a short side adds to the score needed. It could be one burst of noise, unless a wide gap parts the two."""
    if later.min() - earlier.max() > max(np.ptp(earlier), np.ptp(later)):
        return 0
    return _DOUBT * max(1 - min(len(earlier), len(later)) / _AMPLE_SIDE, 0)


def _is_new(earlier: Values, later: Values) -> bool:
    """Whether the series has never been that slow for that long. Its first stretch is excused, as warm-up."""
    stretches = len(earlier) // len(later) - 1
    if stretches < 1:
        return True
    medians = np.median(earlier[-stretches * len(later) :].reshape(stretches, -1), axis=1)
    return bool(medians.max() < np.median(later))


def _z(earlier: Values, later: Values) -> float:
    """A t test on trimmed means, as a normal score, discounted for noise that carries over from step to step."""
    means, kept, deviations = [], [], []
    for side in (earlier, later):
        cut = int(len(side) * _TRIM)
        middle = np.sort(side)[cut : len(side) - cut]
        winsorized = np.clip(side, middle[0], middle[-1])
        means.append(middle.mean())
        kept.append(len(middle))
        deviations.append(winsorized - winsorized.mean())
    residuals, freedom = np.concatenate(deviations), sum(kept) - 2
    squares = float(residuals @ residuals)
    if means[1] <= means[0]:
        return 0.0
    if not squares:
        return math.inf
    correlation = min(max(float(residuals[1:] @ residuals[:-1]) / squares, 0), _MAX_CORRELATION)
    variance = squares / freedom * (1 / kept[0] + 1 / kept[1]) * (1 + correlation) / (1 - correlation)
    return math.sqrt((freedom - 0.5) * math.log1p((means[1] - means[0]) ** 2 / variance / freedom))
