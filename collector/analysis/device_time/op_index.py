"""A profile's ops by number, so that what is known of them can be looked up for whole columns of events."""

import re
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from collector.model.profile import Profile
from collector.model.tracing.events import EventBatch
from collector.model.tracing.intervals import Rows
from collector.model.tracing.ops import Kind, Op
from collector.model.tracing.totals import contains, same_ids
from collector.model.watching.lines import line_of

_UNDEFINED = Op("undefined", "undefined")
# Runtime calls that return only once the device has done what was queued.
_BLOCKING_CALL = re.compile(r"Synchronize|^(cuda|hip|cu)(Memcpy(?!.*Async)|Free$)|^ur(EventWait|QueueFinish)$")
_READS_A_RESULT = ("aten::_local_scalar_dense", "aten::item")


class OpIndex:
    """The arrays have an entry for each of `ops`, whose last stands for all that have no definition yet."""

    def __init__(self, profile: Profile) -> None:
        ids = sorted(profile.ops)
        self.ops = [*(profile.ops[op_id] for op_id in ids), _UNDEFINED]
        self.kind: NDArray[np.int8] = np.array([op.kind for op in self.ops], np.int8)
        self._ids = np.array(ids, np.uint64)
        self._last: tuple[NDArray[np.uint64], Rows] = self._ids, np.arange(len(ids))
        self._lines: dict[int, str] = {}

    @cached_property
    def is_python(self) -> NDArray[np.bool_]:
        """A user's name for a region is no op: while it is the innermost, plain Python runs."""
        return np.array([op.annotation and op.kind is Kind.COMPUTE for op in self.ops])

    @cached_property
    def synchronizes(self) -> NDArray[np.bool_]:
        return np.array([op.kind is Kind.RUNTIME and _blocks(op) for op in self.ops])

    def of_ids(self, op_ids: NDArray[np.uint64]) -> Rows:
        if not same_ids(op_ids, self._last[0]):  # most steps run the same ops
            numbers = np.where(contains(self._ids, op_ids), np.searchsorted(self._ids, op_ids), len(self._ids))
            self._last = op_ids, numbers
        return self._last[1]

    def of_events(self, batch: EventBatch) -> Rows:
        return self.of_ids(batch.op_ids).take(batch.packed["op"])

    def kinds_of_events(self, batch: EventBatch) -> NDArray[np.int8]:
        kinds = self.kind[self.of_ids(batch.op_ids)]
        is_uniform = kinds.min() == kinds.max()
        return np.full(len(batch), kinds[0]) if is_uniform else kinds.take(batch.packed["op"])

    def line(self, number: int) -> str:
        if number not in self._lines:
            self._lines[number] = line_of(self.ops[number].stack)
        return self._lines[number]


def _blocks(call: Op) -> bool:
    reads_a_result = bool(call.scope) and call.scope[-1] in _READS_A_RESULT
    return reads_a_result or _BLOCKING_CALL.search(call.name) is not None
