"""Series that keep rising."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from collector.analysis.diagnosis.steps.arrays import Mask, Values, medians

BLOCKS = 8
"""A trend is judged on the medians of this many blocks of steps."""

_MAX_STARTS = 128
_MAX_POINTS = 512
_FALLING_BLOCKS = 1
_LARGEST_PART = 0.4  # of the whole rise, between two blocks; more is a jump


class Ramp(NamedTuple):
    """A series is flat until the place `start`, and then rises by `slope` for each unit of position."""

    start: int
    slope: float
    squared_error: float


def fit_ramp(series: Values, positions: Values | None = None) -> Ramp:
    """By least squares. Without positions, the points are evenly spaced."""
    if positions is None:
        positions = np.arange(len(series), dtype=np.float64)
    known = np.flatnonzero(~np.isnan(series))
    stride = max(len(known) // _MAX_POINTS, 1)
    known = known[::stride]
    starts = known[: -1 : max(len(known) // _MAX_STARTS, 1)]

    ramps = np.maximum(positions[known] - positions[starts, None], 0)
    ramps -= ramps.mean(axis=1, keepdims=True)
    centred = series[known] - series[known].mean()
    products = (ramps * centred).sum(axis=1)
    slopes = np.maximum(products, 0) / np.maximum((ramps**2).sum(axis=1), 1e-12)
    best = int(np.argmax(slopes * products))
    squared_error = stride * float(centred @ centred - slopes[best] * products[best])
    return Ramp(int(starts[best]), float(slopes[best]), squared_error)


def block_sizes(points: int, least: int) -> Iterator[int]:
    """From `least`, each half as large again, up to the one whose blocks take all points."""
    size = least
    while size < points // BLOCKS:
        yield size
        size += (size + 1) // 2
    if points // BLOCKS >= least:
        yield points // BLOCKS


def block_medians(table: Values, size: int) -> Values:
    """Along the last axis. The last block ends with the last point, and the first few points may be left over."""
    blocks = table.shape[-1] // size
    latest = table[..., table.shape[-1] - blocks * size :]
    return medians(latest.reshape(*table.shape[:-1], blocks, size), axis=-1)


def rises_steadily(blocks: Values) -> Mask:
    """For each row of block medians: nearly all are above the one before, and no one leap makes the rise."""
    gains = np.diff(blocks, axis=-1)
    rise = blocks[..., -1] - blocks[..., 0]
    mostly_up = np.count_nonzero(~(gains > 0), axis=-1) <= _FALLING_BLOCKS
    steady: Mask = mostly_up & (np.abs(gains).max(axis=-1) <= _LARGEST_PART * rise)
    return steady
