"""Which workers are slower than their peers, judged from the step history alone."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from collector.analysis.diagnosis.shifts import Values, normal_scores, onset, z_needed
from collector.analysis.diagnosis.step_times import StepTimes
from collector.model.profile import Profile

MIN_WORKERS = 3  # of two, either could be the odd one
MIN_STEPS = 8
MIN_SCORE = 0.05

_WINDOWS = (MIN_STEPS, 12, 24, 48)  # short ones find a new fault soon, long ones find a faint one
_TAILS = 1.5  # discounts a score that takes the noise for normal, which it is not
_MAX_LAG = 6
_HISTORY = 512  # steps in which to look for the first slow one


@dataclass(frozen=True, slots=True)
class Slowness:
    """From which step a worker has been slow, in how many of the compared steps, and by how much in two respects."""

    since_step: int
    steps: int
    input_ns: float
    ops_ns: float


@dataclass(frozen=True, slots=True)
class PeerScore:
    excess_ns: float
    score: float
    slowness: Slowness | None = None


@dataclass(frozen=True, slots=True)
class PeerScores:
    """`steps` are the numbers of the steps that were compared, and `profiled` says whether those have ops."""

    workers: dict[str, PeerScore] = field(default_factory=dict)
    judged: bool = False
    profiled: bool = False
    steps: tuple[int, ...] = ()
    notes: tuple[str, ...] = ()


def score_workers(profile: Profile) -> PeerScores:
    """Compares each worker's own time, the step less its collectives, with the median of the others in that step."""
    times = StepTimes.of(profile.steps)
    synchronous, profiled = bool(times.collective_ns.any()), times.single & times.has_events
    plain = times.single & ~times.profiled
    enough = profiled.sum() >= min(MIN_STEPS * len(profile.workers), plain.sum())
    times = times.take(profiled if synchronous or enough else plain)
    keys, cells = _lay_out(times, synchronous)
    if not cells.size:
        return PeerScores(notes=(_too_few(len(profile.workers), 0),))

    def table(values: Values) -> Values:
        return np.where(cells >= 0, values[cells], np.nan)

    own, step_ns = table(times.duration_ns - times.collective_ns), _medians(table(times.duration_ns), axis=0)
    step_ns = np.maximum(step_ns, 1)
    excess = own - _median_of_others(own)
    windows = _slow_windows((own - _medians(own, axis=0)) / step_ns, excess / step_ns)
    notes = [] if synchronous else ["no collectives were recorded, so whole step times are compared"]
    steps_each = np.sort((cells[:, -_WINDOWS[-1] :] >= 0).sum(axis=1))
    steps = int(steps_each[-min(MIN_WORKERS, len(keys))])
    judged = len(keys) >= MIN_WORKERS and steps >= MIN_STEPS
    if not judged:
        notes, windows = [_too_few(len(keys), steps)], np.zeros_like(windows)
    elif unjudged := len(profile.workers) - int((steps_each >= MIN_STEPS).sum()):
        notes.append(f"{unjudged} of {len(profile.workers)} workers have too few recent steps to be judged")

    if windows.any() and (usual := windows == 0).sum() > 1:
        excess[usual] = own[usual] - _median_of_others(own[usual])  # or a straggler makes a few peers look fast
    names, recent = profile.worker_names(), slice(-_WINDOWS[-1], None)
    typical = zip(_medians(excess[:, recent], axis=1), _medians((excess / step_ns)[:, recent], axis=1), strict=True)
    workers = {names[key]: _score(*figures) for key, figures in zip(keys.tolist(), typical, strict=True)}
    if windows.any():
        input_ns, ops_ns = (part - _median_of_others(part) for part in (table(times.input_ns), table(times.ops_ns)))
        for row in np.flatnonzero(windows).tolist():
            columns = _slow_columns(excess[row], windows[row])
            figures = np.array([excess[row], excess[row] / step_ns, input_ns[row], ops_ns[row]])[:, columns[recent]]
            excess_ns, score, *parts = np.median(figures, axis=1).tolist()
            slowness = Slowness(int(times.step[cells[row, columns[0]]]), len(columns), *parts)
            workers[names[int(keys[row])]] = _score(excess_ns, score, slowness)
    compared = cells[:, recent]
    numbers = tuple(np.unique(times.step[compared[compared >= 0]]).tolist())
    return PeerScores(workers, judged, bool(times.has_events.any()), numbers, tuple(notes))


def _too_few(workers: int, steps: int) -> str:
    if workers < MIN_WORKERS:
        return f"too few workers to tell a straggler: it takes {MIN_WORKERS}, not {workers}; diff compares two"
    return f"too few steps to tell a straggler: it takes {MIN_STEPS} profiled steps that workers share, not {steps}"


def _score(excess_ns: float, score: float, slowness: Slowness | None = None) -> PeerScore:
    return PeerScore(float(np.nan_to_num(excess_ns)), float(np.clip(np.nan_to_num(score), -1, 1)), slowness)


def _lay_out(times: StepTimes, synchronous: bool) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
    """The workers, and a table of them by the latest steps that holds indexes into `times`, or -1.

    Workers that wait for each other are lined up by step number. Others count at their own pace, so their latest steps
    are lined up. A column with one worker compares nothing, and is left out.
    """
    keys, row, sizes = np.unique(times.worker, return_inverse=True, return_counts=True)
    position = times.step if synchronous else np.arange(len(times)) - np.cumsum(sizes)[row]
    positions, workers = np.unique(position, return_counts=True)
    positions = positions[workers > 1][-_HISTORY:]
    used = np.flatnonzero(np.isin(position, positions))
    cells = np.full((len(keys), len(positions)), -1, np.intp)
    cells[row[used], np.searchsorted(positions, position[used])] = used
    return keys, cells


def _slow_windows(residuals: Values, shares: Values) -> NDArray[np.int64]:
    """For each worker, the number of latest steps over which it is most clearly slow; 0 if there is none.

    If workers were alike, any of them could have had any of a step's ranks. That gives the mean and the variance of a
    worker's sum of scores, whatever the shape of the noise. Noise that comes in bursts widens the variance.
    """
    residuals = residuals[:, -_WINDOWS[-1] :]
    scores, known = normal_scores(residuals), ~np.isnan(residuals)
    centred = _centred(scores)
    variances = known * (centred**2).sum(axis=0) / known.sum(axis=0)
    still_slow = _medians(shares[:, -MIN_STEPS:], axis=1) >= MIN_SCORE / 2
    sizes = sorted({min(size, scores.shape[1]) for size in _WINDOWS})
    best = np.full(len(scores), z_needed(len(scores) * len(sizes) ** 0.5))  # the windows overlap
    windows = np.zeros(len(scores), np.int64)
    for size in sizes:
        z = centred[:, -size:].sum(axis=1) / np.sqrt(variances[:, -size:].sum(axis=1) + 1e-12)
        share = _medians(shares[:, -size:], axis=1)
        suspect = (z > best) & (share >= MIN_SCORE) & still_slow & (known[:, -size:].sum(axis=1) >= MIN_STEPS)
        if not suspect.any():
            continue
        others = ~suspect & known.any(axis=1)
        # Ranks cannot say how far apart workers are, so against bursts the size of the excess may speak too.
        noise = float(np.std(_centred(residuals[others, -size:]))) + 1e-12
        by_size = share / noise * np.sqrt(known[:, -size:].sum(axis=1)) / _TAILS
        z = np.minimum(z, np.maximum(z, by_size) / _burstiness(_centred(scores[others]), size))
        better = suspect & (z > best)
        best[better], windows[better] = z[better], size
    return windows


def _centred(table: Values) -> Values:
    """Less each column's mean, with 0 for NaN."""
    centred: Values = table - np.nansum(table, axis=0) / np.maximum((~np.isnan(table)).sum(axis=0), 1)
    return np.nan_to_num(centred)


def _burstiness(scores: Values, size: int) -> float:
    """How much more a sum over `size` steps varies than it would if steps were independent."""
    lags = range(1, min(size, scores.shape[1] // 4, _MAX_LAG) + 1)
    carried = sum((1 - lag / size) * float((scores[:, lag:] * scores[:, :-lag]).sum()) for lag in lags)
    return math.sqrt(max(1 + 2 * carried / (float((scores**2).sum()) + 1e-12), 1))


def _slow_columns(excess: Values, window: int) -> NDArray[np.intp]:
    """The columns, from the first slow one on, in which a worker has a step."""
    first = len(excess) - window
    for _ in range(2):  # the window may reach back before the fault, and then understates it
        first = onset(excess, 0, max(float(np.nanmedian(excess[first:])), 1))
        first = min(first, int(np.flatnonzero(~np.isnan(excess))[-1]))
    return first + np.flatnonzero(~np.isnan(excess[first:]))


def _medians(table: Values, axis: int) -> Values:
    """Like `np.nanmedian`, but quiet about a line of nothing but NaN."""
    ordered, last = np.sort(table, axis=axis), (~np.isnan(table)).sum(axis=axis, keepdims=True) - 1
    low, high = (np.take_along_axis(ordered, place, axis) for place in (last // 2, (last + 1) // 2))
    medians: Values = ((low + high) / 2).squeeze(axis)
    return medians


def _median_of_others(table: Values) -> Values:
    """For each cell, the median of the rest of its column."""
    ordered, others = np.sort(table, axis=0), (~np.isnan(table)).sum(axis=0, keepdims=True) - 1
    medians = np.zeros(table.shape)
    for place in ((others - 1) // 2, others // 2):
        # Taking out a value at or below the middle moves the next one up into its place.
        middle, above = np.take_along_axis(ordered, place, 0), np.take_along_axis(ordered, place + 1, 0)
        medians += np.where(table <= middle, above, middle) / 2
    return medians
