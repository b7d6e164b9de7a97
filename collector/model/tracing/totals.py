"""Sums per op, and the one merge that combines batches, cores, windows and shards."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collector.model.tracing.events import SUMMED, EventBatch

Column = NDArray[Any]

NO_MINIMUM = 2**63 - 1
_TOTAL_OF = {name: name for name in (*SUMMED, "self_ns", "self_ps")} | {"duration_ps": "total_ps"}
"""The column of totals that each optional column of events adds up to."""
_REMAINDERS = (("total_ns", "total_ps"), ("self_ns", "self_ps"))


@dataclass(frozen=True, slots=True, eq=False)
class Totals:
    """Named columns with one value for each of `op_ids`, which ascend. Never changed in place, so shared freely.

    Usual columns are `count`, `total_ns`, `self_ns`, `steps` (in how many the op ran) and `min_ps`; `total_ps` and
    `self_ps` hold picoseconds beyond the nanoseconds. `min_ps` merges by minimum, and every other column, whatever its
    name, by sum. No value is negative. A column is float64 or int64, and turns into Python integers (dtype object)
    when a sum outgrows that, so that none wraps. `scalars` are sums that belong to no op.
    """

    op_ids: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    columns: Mapping[str, Column] = field(default_factory=dict)
    scalars: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def of_events(cls, events: EventBatch) -> "Totals":
        columns = _sums_of_events(events, events.packed["op"].astype(np.intp), len(events.op_ids))
        if "min_ps" not in columns:
            columns["min_ps"] = columns["total_ns"] * 1000
        return cls(events.op_ids, columns)

    @classmethod
    def of_rows(
        cls, op_ids: NDArray[np.uint64], columns: Mapping[str, Column], scalars: Mapping[str, int] | None = None
    ) -> "Totals":
        """Totals from rows in any order; rows of the same op are combined."""
        ids, row = np.unique(op_ids, return_inverse=True)
        combined = {}
        for name, values in columns.items():
            combine = _minimum_by if name == "min_ps" else sum_by
            combined[name] = combine(row, values, len(ids))
        return cls(ids, _carry(combined), scalars or {})

    def __len__(self) -> int:
        return len(self.op_ids)

    def __getitem__(self, name: str) -> Column:
        """A column; an absent one reads as zeros, or for `min_ps` as `NO_MINIMUM`."""
        return self.columns[name] if name in self.columns else _neutral(name, len(self), np.int64)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Totals)
            and same_ids(self.op_ids, other.op_ids)
            and self.scalars == other.scalars
            and all(np.array_equal(self[name], other[name]) for name in {*self.columns, *other.columns})
        )

    def sum(self, name: str) -> int:
        """The exact sum of a column of integers over all ops."""
        values = self[name]
        return int(values.sum() if _fits(values) else values.astype(object).sum())

    def take(self, rows: NDArray[Any]) -> "Totals":
        """The ops at a mask, or at ascending indexes."""
        return Totals(self.op_ids[rows], {name: values[rows] for name, values in self.columns.items()}, self.scalars)

    def merge(self, other: "Totals") -> "Totals":
        """Associative and commutative; exactly so for integers."""
        ids = union(self.op_ids, other.op_ids)
        mine, theirs = self._spread(ids), other._spread(ids)
        columns = dict(mine)
        sums: dict[tuple[int, int], Column] = {}  # columns are often one array, as self time and total time
        for name, values in theirs.items():
            if name not in mine:
                columns[name] = values
            elif name == "min_ps":
                columns[name] = np.minimum(mine[name], values)
            else:
                pair = id(mine[name]), id(values)
                if pair not in sums:
                    sums[pair] = _add(mine[name], values)
                columns[name] = sums[pair]
        scalars = self.scalars
        if other.scalars:
            scalars = {key: scalars.get(key, 0) + other.scalars.get(key, 0) for key in {*scalars, *other.scalars}}
        return Totals(ids, _carry(columns), scalars)

    def _spread(self, ids: NDArray[np.uint64]) -> dict[str, Column]:
        """The columns, laid out for a superset of the ops."""
        if len(ids) == len(self):
            return dict(self.columns)
        rows = np.searchsorted(ids, self.op_ids)
        spread = {}
        for name, values in self.columns.items():
            spread[name] = _neutral(name, len(ids), values.dtype)
            spread[name][rows] = values
        return spread


@dataclass(frozen=True, slots=True, eq=False)
class TotalsRows:
    """The totals of several steps that ran the same ops. Each of `columns` has a row for each step."""

    op_ids: NDArray[np.uint64]
    columns: Mapping[str, Column]

    @classmethod
    def of_events(cls, events: EventBatch, cells: NDArray[np.intp], rows: int) -> "TotalsRows":
        """`cells` has each event's place in the table, counted row by row."""
        flat = _sums_of_events(events, cells, rows * len(events.op_ids))
        return cls(events.op_ids, _each_array_once(flat, lambda _, values: values.reshape(rows, -1)))

    def without_steps(self, ops_by_row: Mapping[int, NDArray[np.bool_]]) -> "TotalsRows":
        """Those ops count no step in those rows."""
        if not ops_by_row:
            return self
        steps = self.columns["steps"].copy()
        for row, ops in ops_by_row.items():
            steps[row, ops] = 0
        return TotalsRows(self.op_ids, {**self.columns, "steps": steps})

    def summed(self, rows: Sequence[int] | None = None) -> Totals:
        """Over all rows, or over some that ascend."""
        rows = range(len(self.columns["count"])) if rows is None else rows
        are_neighbours = rows[-1] - rows[0] + 1 == len(rows)
        chosen = slice(rows[0], rows[-1] + 1) if are_neighbours else np.array(rows)

        def sum_rows(name: str, values: Column) -> Any:
            if len(rows) == 1:
                return values[rows[0]]
            if name == "min_ps":
                return values[chosen].min(axis=0)
            return _sum_of_rows(values[chosen])

        columns = _each_array_once(self.columns, sum_rows)
        if "min_ps" not in columns:
            columns["min_ps"] = sum_rows("min_ps", self.columns["total_ns"]) * 1000
        return Totals(self.op_ids, _carry(columns))

    def sum_of_each_row(self, name: str, ops: NDArray[np.bool_]) -> NDArray[np.float64]:
        """Over the ops at a mask."""
        values = self.columns[name] if ops.all() else self.columns[name][:, ops]
        sums: NDArray[np.float64] = values.sum(axis=1, dtype=np.float64)
        return sums


def merge_totals(parts: Iterable[Totals]) -> Totals:
    # In pairs, so that many parts with different ops cost n log n and not n squared.
    merged: list[Totals] = []
    for count, part in enumerate(parts, 1):
        merged.append(part)
        while count % 2 == 0:  # the last two hold equally many parts
            merged.append(merged.pop().merge(merged.pop()))
            count //= 2
    return reduce(Totals.merge, merged) if merged else Totals()


def sum_by(group: NDArray[Any], values: Column, size: int) -> Column:
    """Sums values that are not negative into `size` groups, without wrapping."""
    if not _fits(values):
        values = values.astype(object)
    sums = np.zeros(size, values.dtype)
    np.add.at(sums, group, values)
    if sums.dtype == object and sums.max(initial=0) < 2**63:
        return sums.astype(np.int64)
    return sums


def largest(values: Column) -> int:
    """On short arrays this takes a third of the time of `max`."""
    return int(values[values.argmax()]) if len(values) else 0


def same_ids(left: NDArray[np.uint64], right: NDArray[np.uint64]) -> bool:
    return left is right or np.array_equal(left, right)


def contains(ids: NDArray[np.uint64], wanted: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """For each wanted id, whether it is among the ascending `ids`."""
    if not len(ids):
        return np.zeros(len(wanted), bool)
    found: NDArray[np.bool_] = ids.take(np.searchsorted(ids, wanted), mode="clip") == wanted
    return found


def union(left: NDArray[np.uint64], right: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Of two ascending arrays. Where one holds the other it is returned itself, so that it stays shared."""
    if len(left) <= len(right):
        left, right = right, left
    if not len(right) or same_ids(left, right):
        return left
    new = right[~contains(left, right)]
    return np.insert(left, np.searchsorted(left, new), new) if len(new) else left


def _sums_of_events(events: EventBatch, cells: NDArray[np.intp], size: int) -> dict[str, Column]:
    """Sums each event into one of `size` cells. Every cell gets at least one.

    `min_ps` is left out where it is the same as `total_ns`.
    """
    each_ran_once = len(cells) == size
    durations = events.column("duration_ns")
    total_ns = sum_by(cells, durations, size)
    columns = {
        "count": _constant(1, size) if each_ran_once else np.bincount(cells, minlength=size),
        "total_ns": total_ns,
        "self_ns": total_ns,
        "steps": _constant(int(events.step is not None), size),
    }
    for name, values in events.packed.items():
        if name in _TOTAL_OF:
            columns[_TOTAL_OF[name]] = sum_by(cells, values.astype(np.int64), size)

    if "duration_ps" in events.packed:
        columns["min_ps"] = _minimum_by(cells, durations * 1000 + events.column("duration_ps"), size)
    elif not each_ran_once:
        columns["min_ps"] = _minimum_by(cells, durations, size) * 1000
    return _carry(columns)


def _each_array_once(columns: Mapping[str, Column], convert: Callable[[str, Column], Column]) -> dict[str, Column]:
    """Columns are often one array, as self time and total time, and then stay one."""
    converted: dict[int, Column] = {}
    for name, values in columns.items():
        if id(values) not in converted:
            converted[id(values)] = convert(name, values)
    return {name: converted[id(values)] for name, values in columns.items()}


def _sum_of_rows(values: Column) -> Column:
    is_constant = values.strides == (0, 0)
    if is_constant:
        return _constant(int(values[0, 0]) * len(values), values.shape[1])
    if values.dtype == np.int64 and int(values.max()) * len(values) >= 2**63:
        values = values.astype(object)
    sums: Column = values.sum(axis=0)
    return sums


def _fits(values: Column) -> bool:
    """Whether no sum of these values can wrap."""
    return values.dtype != np.int64 or largest(values) * len(values) < 2**63


def _add(left: Column, right: Column) -> Column:
    total: Column = left + right
    has_wrapped = total.dtype == np.int64 and len(total) and total[total.argmin()] < 0
    if has_wrapped:
        total = left.astype(object) + right.astype(object)
    return total


def _minimum_by(group: NDArray[Any], values: Column, size: int) -> Column:
    minimums = np.full(size, NO_MINIMUM, np.int64)
    np.minimum.at(minimums, group, values)
    return minimums


@lru_cache(maxsize=64)
def _constant(value: int, size: int) -> Column:
    """It takes no memory."""
    return np.broadcast_to(np.int64(value), size)


def _neutral(name: str, size: int, dtype: Any) -> Column:
    return np.full(size, NO_MINIMUM if name == "min_ps" else 0, dtype)


def _carry(columns: dict[str, Column]) -> dict[str, Column]:
    """Moves whole nanoseconds out of the columns of picoseconds."""
    for nanoseconds, picoseconds in _REMAINDERS:
        if picoseconds in columns:
            columns[nanoseconds] = _add(columns[nanoseconds], columns[picoseconds] // 1000)
            columns[picoseconds] = columns[picoseconds] % 1000
    return columns
