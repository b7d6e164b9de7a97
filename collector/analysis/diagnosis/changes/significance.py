"""Whether a difference between steps is more than their noise."""

import math
from statistics import NormalDist

import numpy as np

from collector.analysis.diagnosis.steps.arrays import Values

FALSE_ALARMS = 0.002
"""The chance, for each family of tests in one answer, that independent noise raises a finding."""

_TRIM = 0.2
_MAX_CORRELATION = 0.8


def z_needed(tests: float) -> float:
    """The score that the best of so many tests must reach."""
    return -NormalDist().inv_cdf(FALSE_ALARMS / max(tests, 1))


def t_needed(z: float, freedom: float) -> float:
    """About the value of Student's t that is as unlikely as a normal score."""
    return z * (1 + (z**2 + 1) / (4 * freedom))


def z_of_rise(earlier: Values, later: Values) -> float:
    """A t test on trimmed means, as a normal score, discounted for noise that carries over from step to step."""
    means, kept, deviations = [], [], []
    for side in (earlier, later):
        cut = int(len(side) * _TRIM)
        middle = np.sort(side)[cut : len(side) - cut]
        winsorized = np.clip(side, middle[0], middle[-1])
        means.append(middle.mean())
        kept.append(len(middle))
        deviations.append(winsorized - winsorized.mean())

    rise = means[1] - means[0]
    residuals = np.concatenate(deviations)
    squares = float(residuals @ residuals)
    if rise <= 0:
        return 0.0
    if not squares:
        return math.inf
    freedom = sum(kept) - 2
    variance = squares / freedom * (1 / kept[0] + 1 / kept[1]) * burstiness(residuals)
    return math.sqrt((freedom - 0.5) * math.log1p(rise**2 / variance / freedom))


def burstiness(residuals: Values) -> float:
    """How many times larger the variance of a mean is than it would be if steps were independent."""
    squares = float(residuals @ residuals)
    if not squares:
        return 1.0
    correlation = float(residuals[1:] @ residuals[:-1]) / squares
    correlation = min(max(correlation, 0), _MAX_CORRELATION)
    return (1 + correlation) / (1 - correlation)
