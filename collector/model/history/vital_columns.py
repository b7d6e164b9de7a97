"""One vital as a column of the step history."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from collector.model.watching.vitals import Summary

_LARGEST_SUM = 2.0**62


@dataclass(frozen=True, slots=True, eq=False)
class VitalColumn:
    """`steps` says from how many steps each value is. Where that is 0 the vital is unknown, and the value is 0.

    The column keeps its own summary, so it is read rightly by a version that does not know the vital.
    """

    summary: Summary
    values: NDArray[np.int64]
    steps: NDArray[np.int32]

    @classmethod
    def of(cls, summary: Summary, values: ArrayLike) -> "VitalColumn":
        """Each value is from one step."""
        array = np.asarray(values, np.int64)
        return cls(summary, array, np.ones(len(array), np.int32))

    @classmethod
    def unknown(cls, summary: Summary, size: int) -> "VitalColumn":
        return cls(summary, np.zeros(size, np.int64), np.zeros(size, np.int32))

    def take(self, rows: slice | NDArray[Any]) -> "VitalColumn":
        return VitalColumn(self.summary, self.values[rows], self.steps[rows])

    def where(self, rows: NDArray[np.bool_], other: "VitalColumn") -> "VitalColumn":
        """This column in the given rows, and the other in the rest."""
        values = np.where(rows, self.values, other.values)
        return VitalColumn(self.summary, values, np.where(rows, self.steps, other.steps))

    def per_step(self) -> NDArray[np.float64]:
        """NaN where the vital is unknown."""
        divisor = self.steps if self.summary is Summary.SUM else 1
        per_step = np.full(len(self.values), np.nan)
        np.divide(self.values, divisor, out=per_step, where=self.steps > 0)
        return per_step

    def reduce(self, starts: NDArray[np.intp]) -> "VitalColumn":
        """Sums up each group of neighbouring rows, which are in step order. `starts` are the groups' first rows."""
        steps = np.add.reduceat(self.steps, starts).astype(np.int32)
        if self.summary is Summary.MAX:
            return VitalColumn(self.summary, np.maximum.reduceat(self.values, starts), steps)
        if self.summary is Summary.LAST:
            known_rows = np.where(self.steps > 0, np.arange(len(self.steps)), 0)
            last_known = np.maximum.reduceat(known_rows, starts)
            return VitalColumn(self.summary, np.where(steps > 0, self.values[last_known], 0), steps)

        sums = np.add.reduceat(self.values, starts)
        # A sum that outgrows 64 bits goes on as its mean, as if only one step had been measured.
        rough_sums = np.add.reduceat(self.values, starts, dtype=np.float64)
        too_large = rough_sums > _LARGEST_SUM
        sums[too_large] = np.minimum(rough_sums[too_large] / steps[too_large], _LARGEST_SUM)
        steps[too_large] = 1
        return VitalColumn(self.summary, sums, steps)


def join_vitals(parts: Sequence[tuple[int, Mapping[str, VitalColumn]]]) -> dict[str, VitalColumn]:
    """Concatenates the vitals of several tables, each given with its number of rows."""
    size = sum(rows for rows, _ in parts)
    joined: dict[str, VitalColumn] = {}
    first = 0
    for rows, vitals in parts:
        for name, column in vitals.items():
            if name not in joined:
                joined[name] = VitalColumn.unknown(column.summary, size)
            joined[name].values[first : first + rows] = column.values
            joined[name].steps[first : first + rows] = column.steps
        first += rows
    return joined
