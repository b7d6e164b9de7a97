"""Puts each cost where the time is, so that rates mean something and nothing counts twice."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from collector.formats.kineto.costs.cost import Cost
from collector.formats.kineto.costs.formulas import does_the_work
from collector.formats.kineto.nesting import Nesting
from collector.formats.kineto.trace import Role, Trace
from collector.model.tracing.intervals import Rows

_SHORTEST_REPEAT = 32  # kernels; a shorter sequence may well recur with other shapes
_MAX_SEARCHES = 64
_TYPE_IN_NAME = re.compile(r"OpaqueType<([1248])u?>|(BFloat16|Half)|\b(double|long)\b|\b(float|int)\b")


class EventCosts:
    """`flops` and `nbytes` have an entry for each row of the trace."""

    def __init__(self, trace: Trace, nesting: Nesting) -> None:
        self.flops = np.zeros(len(trace), np.int64)
        self.nbytes = np.array(trace.nbytes)
        self._trace = trace
        self._nesting = nesting
        self._names = list(trace.names)

    def hand_out(self, rows: Rows, is_compute: NDArray[np.bool_]) -> None:
        """An op's cost goes to its kernels, in proportion to their durations.

        With none it goes to the op itself, or to the backend inside it that has the most self time, such as
        `aten::mkldnn_convolution`. `rows` are all timed ops, and `is_compute` is for each row of the trace.
        """
        role, name = np.asarray(self._trace.role), np.asarray(self._trace.name)
        is_backend = np.array([does_the_work(one) for one in self._names])
        kernels = self._by_costed_op(rows[(role[rows] == Role.KERNEL) & is_compute[rows]])
        transfers = self._by_costed_op(rows[role[rows] == Role.TRANSFER])
        backends = self._by_costed_op(rows[(role[rows] == Role.OPERATOR) & is_backend[name[rows]]])

        for op, cost in self._nesting.costs.items():
            if op in kernels:
                self._share(cost, kernels[op])
            elif op not in self._nesting.wrappers and op not in transfers:  # a transfer states its own bytes
                self._share(cost, [max([op, *backends[op]], key=self._nesting.self_ns.__getitem__)])

    def repeat_for_unlaunched(self, kernels: Rows, is_launched: NDArray[np.bool_]) -> None:
        """A busy device still runs the kernels of earlier steps when a trace begins, and their launches are missing.

        Where a long sequence of them recurs name by name on the same stream, they take the costs of that repeat.
        `kernels` are those of one stream, in order of time.
        """
        launched, unlaunched = kernels[is_launched], kernels[~is_launched]
        if len(unlaunched) < _SHORTEST_REPEAT or not self.nbytes[launched].any():
            return
        known, sought = self._as_text(launched), self._as_text(unlaunched)
        end = len(sought)
        for _ in range(_MAX_SEARCHES):
            length = _longest_ending_in(known, sought[:end])
            if length >= _SHORTEST_REPEAT:
                first = known.index(sought[end - length : end])
                targets, sources = unlaunched[end - length : end], launched[first : first + length]
                self.flops[targets], self.nbytes[targets] = self.flops[sources], self.nbytes[sources]
            end -= max(length, 1)
            if end < _SHORTEST_REPEAT:
                break

    def _as_text(self, rows: Rows) -> str:
        """A character for each name, so that sequences can be searched like words."""
        return "".join(map(chr, (np.asarray(self._trace.name)[rows] % 0x110000).tolist()))

    def _by_costed_op(self, rows: Rows) -> dict[int, list[int]]:
        costed = np.asarray(self._nesting.costed)[rows]
        members = defaultdict(list)
        for row, op in zip(rows[costed >= 0].tolist(), costed[costed >= 0].tolist(), strict=True):
            members[op].append(row)
        return members

    def _share(self, cost: Cost, rows: Sequence[int]) -> None:
        flops, nbytes = cost.flops, cost.nbytes
        if cost.listed_elements:
            nbytes += cost.listed_elements * _item_bytes_by_name(self._names[self._trace.name[rows[0]]])

        weights = [self._nesting.self_ns[row] + 1 for row in rows]  # never 0
        weight_left = sum(weights)
        for row, weight in zip(rows, weights, strict=True):
            own_flops, own_bytes = flops * weight // weight_left, nbytes * weight // weight_left
            self.flops[row], self.nbytes[row] = own_flops, own_bytes
            flops -= own_flops
            nbytes -= own_bytes
            weight_left -= weight


def _longest_ending_in(known: str, sought: str) -> int:
    """The length of the longest ending of `sought` that occurs in `known`."""
    found, too_long = 0, len(sought) + 1
    while too_long - found > 1:
        length = (found + too_long) // 2
        if sought[-length:] in known:
            found = length
        else:
            too_long = length
    return found


@lru_cache(maxsize=1024)
def _item_bytes_by_name(kernel: str) -> int:
    """By the first element type among a kernel's template arguments; 0 if there is none."""
    found = _TYPE_IN_NAME.search(kernel)
    if not found:
        return 0
    stated, two_bytes, eight_bytes, _ = found.groups()
    if stated:
        return int(stated)
    return 2 if two_bytes else 8 if eight_bytes else 4
