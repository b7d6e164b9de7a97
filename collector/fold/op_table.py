"""The ops of one run: their definitions, the cap on their number, and look-ups that need no loop over ops."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from collector.model.events import EventBatch
from collector.model.ops import OTHER, Op
from collector.model.totals import contains, same_ids, union

UNDEFINED = -1


@dataclass(slots=True)
class OpTable:
    """`ids` ascend and include ops that have events but no definition yet; `kinds` and `series` run parallel.

    Arrays and `ops` are replaced, never changed, so that profiles and checkpoints can share them.
    """

    ops: dict[int, Op] = field(default_factory=dict)
    ids: NDArray[np.uint64] = field(default_factory=lambda: np.empty(0, np.uint64))
    kinds: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    series: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))

    def define(self, ops: Iterable[Op], cap: int, series_of: Callable[[str], int]) -> bool:
        """Merges definitions in, and says whether anything changed. Ops that find no room are left out."""
        changed: dict[int, Op] = {}
        for op in ops:
            known = changed.get(op.id) or self.ops.get(op.id)
            merged = known.merge(op) if known else op
            if merged is not known and merged != known:
                changed[op.id] = merged
        if not changed:
            return False
        ids = np.fromiter(changed, np.uint64, len(changed))
        self._admit(ids, cap)
        ids = ids[contains(self.ids, ids)]
        admitted = [changed[op_id] for op_id in ids.tolist()]
        rows = np.searchsorted(self.ids, ids)
        self.kinds, self.series = self.kinds.copy(), self.series.copy()
        self.kinds[rows] = [op.kind for op in admitted]
        self.series[rows] = [series_of(op.type) for op in admitted]
        self.ops = self.ops | {op.id: op for op in admitted}
        return bool(admitted)

    def within_cap(self, events: EventBatch, cap: int) -> EventBatch:
        """Admits the batch's ops while there is room; events of the rest become events of `OTHER`."""
        if self._admit(events.op_ids, cap):
            return events
        op_ids, row = np.unique(self.or_other(events.op_ids), return_inverse=True)
        return replace(events, op_ids=op_ids, packed={**events.packed, "op": row[events.packed["op"]].astype("<u4")})

    def or_other(self, ids: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """Replaces the ids that found no room. `OTHER` itself always does."""
        self.define([OTHER], len(self.ids) + 1, lambda _: 0)
        return np.where(contains(self.ids, ids), ids, np.uint64(OTHER.id))

    def look_up(self, ids: NDArray[np.uint64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The kind and the metric series of admitted ops; both are `UNDEFINED` while the definition is missing."""
        if same_ids(ids, self.ids):
            return self.kinds, self.series
        rows = np.searchsorted(self.ids, ids)
        return self.kinds[rows], self.series[rows]

    def _admit(self, ids: NDArray[np.uint64], cap: int) -> bool:
        """Says whether all found room."""
        if same_ids(ids, self.ids):
            self.ids = ids  # most likely the very array of the next batch too, which is then known at a glance
            return True
        new = ids[~contains(self.ids, ids)]
        room = max(cap - len(self.ids), 0)
        if len(new) and room:
            added = np.sort(new[:room])
            rows = np.searchsorted(self.ids, added)
            self.ids = union(self.ids, added)
            self.kinds, self.series = np.insert(self.kinds, rows, UNDEFINED), np.insert(self.series, rows, UNDEFINED)
        return len(new) <= room
