"""Gathers the rows of the step history from many batches, and makes arrays of them all at once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.model.history.steps import NOT_STARTED, StepRows, merge_steps, worker_key
from collector.model.watching.vitals import Summary
from collector.wire.limits import MAX_DURATION_NS

_MOST_WAITING_ROWS = 4096  # as Python's objects they take many times the room


class Origin(NamedTuple):
    """Whose data it is, and when it reached the daemon."""

    worker: str
    stream: int
    arrival_ns: int


class NewRows(NamedTuple):
    """Parts of one worker's steps: their records, or their events on one device.

    `columns` are some of those of `StepRows`, but `cleanup_ns` is still the time at which cleaning up ended. `values`
    has a row for each vital. `version` is that of the run's op table.
    """

    origin: Origin
    version: int
    columns: Mapping[str, Sequence[int]]
    values: NDArray[Any]


class StepBuffer:
    def __init__(self) -> None:
        self.summaries: Mapping[str, Summary] = {}  # of the run's vitals
        self._tables: list[StepRows] = []
        self._waiting: dict[tuple[str, ...], list[NewRows]] = defaultdict(list)  # by the names of their vitals
        self._waiting_rows = 0

    def add(self, rows: NewRows, vitals: tuple[str, ...]) -> None:
        self._waiting[vitals].append(rows)
        self._waiting_rows += len(rows.columns["index"])
        if self._waiting_rows >= _MOST_WAITING_ROWS:
            self._make_tables()

    def tables(self) -> list[StepRows]:
        """Not merged: a step may have a row in several."""
        self._make_tables()
        return self._tables

    def merged(self) -> StepRows:
        return merge_steps(self.tables())

    def _make_tables(self) -> None:
        self._tables += [self._table_of(parts, vitals) for vitals, parts in self._waiting.items()]
        self._waiting.clear()
        self._waiting_rows = 0

    def _table_of(self, parts: Sequence[NewRows], vitals: Sequence[str]) -> StepRows:
        sizes = np.array([len(part.columns["index"]) for part in parts])

        def for_each_row(values: Sequence[int], dtype: type = np.int64) -> NDArray[Any]:
            return np.repeat(np.array(values, dtype), sizes)

        def joined(name: str, default: int = 0) -> NDArray[np.int64]:
            column = for_each_row([default] * len(parts))
            has_it = np.repeat([name in part.columns for part in parts], sizes)
            column[has_it] = np.fromiter(chain.from_iterable(part.columns.get(name, ()) for part in parts), np.int64)
            return column

        columns = {name: joined(name) for name in {name for part in parts for name in part.columns} - {"start_ns"}}
        columns["start_ns"] = joined("start_ns", NOT_STARTED)
        columns["finished"] = for_each_row(["start_ns" in part.columns for part in parts])
        columns["worker"] = for_each_row([worker_key(part.origin.worker) for part in parts], np.uint64)
        columns["stream"] = for_each_row([part.origin.stream for part in parts], np.uint64)
        columns["arrival_ns"] = for_each_row([part.origin.arrival_ns for part in parts])
        columns["first_version"] = columns["last_version"] = for_each_row([part.version for part in parts])
        columns["last_step"] = columns["step"]
        if "cleanup_ns" in columns:
            columns["cleanup_ns"] = (columns["cleanup_ns"] - columns["finish_ns"]).clip(0, MAX_DURATION_NS)

        if not vitals:
            return StepRows.of(columns)
        values = np.concatenate([part.values for part in parts], axis=1, dtype=np.int64, casting="unsafe")
        return StepRows.of(columns, dict(zip(vitals, values, strict=True)), self.summaries)
