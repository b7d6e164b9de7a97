"""Memory figures of ops and peaks of devices, from the allocations of a trace recorded with `profile_memory`."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from collector.formats.kineto.trace import Role, Trace
from collector.model.tracing.events import MemoryPeak
from collector.model.tracing.intervals import Rows, Times

_MAX_ALIVE = 2000  # ops listed at a peak; the smallest of more count as no op's
_NO_OP = 0


class MemoryUse:
    """An allocation counts for the innermost op that made it. `holder` has that op's row, for each row of the trace.

    The arrays have an entry for each allocation and release, in order of time.
    """

    def __init__(self, trace: Trace, holder: NDArray[np.int32]) -> None:
        rows = np.flatnonzero(np.asarray(trace.role) == Role.MEMORY)
        order = np.argsort(np.asarray(trace.start_ns)[rows], kind="stable")
        order = order[np.asarray(trace.duration_ns)[rows[order]] >= 0]
        rows = rows[order]

        self._trace = trace
        self.time_ns: Times = np.asarray(trace.start_ns)[rows]
        self._device = np.asarray(trace.device)[rows]
        self._change = np.asarray(trace.nbytes)[rows]
        self._in_use = np.asarray(trace.link)[rows]
        self._address = np.asarray(trace.allocations.address)[order]
        self._reserved = np.asarray(trace.allocations.reserved_bytes)[order]
        self._holder_of_row = holder
        self._holder = holder[rows]
        self._samples = {device: self._samples_of(device) for device in np.unique(self._device).tolist()}
        self._ops, self._figures = self._figures_by_op()

    def columns(self, rows: Rows, device: int, moment_ns: Times) -> dict[str, NDArray[np.int64]]:
        """The memory columns of some events of one device, with what its allocator held at a moment of each."""
        columns = {}
        if len(self._ops):
            found = np.minimum(np.searchsorted(self._ops, rows.astype(self._ops.dtype)), len(self._ops) - 1)
            allocates = self._ops[found] == rows
            columns = {name: np.where(allocates, figures[found], 0) for name, figures in self._figures.items()}
        if device in self._samples:
            times_ns, in_use = self._samples[device]
            columns["bytes_in_use"] = in_use[np.searchsorted(times_ns, moment_ns, side="right")]
        return columns

    def peaks(self, step: Rows, op_of_row: NDArray[np.uint64]) -> Iterator[tuple[int, MemoryPeak]]:
        """Each step's peak on each device. `step` has the step of each of `time_ns`."""
        op_ids = np.where(self._holder >= 0, op_of_row[self._outermost_operators()], np.uint64(_NO_OP))
        for device in self._samples:
            yield from self._peaks_of(device, step, op_ids)

    def _peaks_of(self, device: int, step: Rows, op_ids: NDArray[np.uint64]) -> Iterator[tuple[int, MemoryPeak]]:
        own = np.flatnonzero(self._device == device)
        change, step = self._change[own], step[own]
        # Just before a release more was in use, and no allocation of its step may show that.
        level = self._level(own) - np.minimum(change, 0)
        by_step_and_level = np.lexsort((-level, step))
        _, firsts = np.unique(step[by_step_and_level], return_index=True)

        released = _next_at_same_address(self._address[own])
        can_be_followed = (change > 0) & (self._address[own] != 0)
        alive, done = np.zeros(0, np.intp), 0
        for at in np.sort(by_step_and_level[firsts]).tolist():
            done_before, done = done, at + 1 if change[at] > 0 else at  # how many of the changes have happened
            alive = np.concatenate((alive, done_before + np.flatnonzero(can_be_followed[done_before:done])))
            alive = alive[released[alive] >= done]
            peak = MemoryPeak(
                device=self._trace.device_name(device),
                time_ns=int(self.time_ns[own[at]]),
                allocated_bytes=max(int(level[at]), 0),
                reserved_bytes=int(self._reserved[own[at]]),
                alive_bytes=_sum_by_op(op_ids[own[alive]], change[alive]),
            )
            yield int(step[at]), peak

    def _outermost_operators(self) -> NDArray[np.int32]:
        """The op that the user called, such as `aten::conv2d`. The innermost is nearly always `aten::empty`."""
        role, ops = np.asarray(self._trace.role), self._holder.copy()
        climbing = np.flatnonzero(ops >= 0)
        while len(climbing):
            around = self._holder_of_row[ops[climbing]]
            is_operator = (around >= 0) & (role[around] == Role.OPERATOR)
            climbing = climbing[is_operator]
            ops[climbing] = around[is_operator]
        return ops

    def _level(self, own: Rows) -> NDArray[np.int64]:
        """The bytes in use after each change. Old traces do not state them, so there they count from the start."""
        in_use: NDArray[np.int64] = self._in_use[own]
        return in_use if (in_use >= 0).any() else np.cumsum(self._change[own])

    def _samples_of(self, device: int) -> tuple[Times, NDArray[np.int64]]:
        """The times of a device's changes, and the bytes in use before the first and after each."""
        sampled = (self._device == device) & (self._in_use >= 0)
        return self.time_ns[sampled], np.r_[0, self._in_use[sampled]]

    def _figures_by_op(self) -> tuple[NDArray[np.int32], dict[str, NDArray[np.int64]]]:
        """The rows of the ops that allocate or release, and their columns."""
        in_ops = np.flatnonzero(self._holder >= 0)
        in_ops = in_ops[np.argsort(self._holder[in_ops], kind="stable")]
        ops, firsts, counts = np.unique(self._holder[in_ops], return_index=True, return_counts=True)
        if not len(ops):
            return ops, {}
        change = self._change[in_ops]
        running_sum = np.cumsum(change)
        sum_before_op = (running_sum - change)[firsts]
        held = running_sum - np.repeat(sum_before_op, counts)
        return ops, {
            "requested_bytes": np.add.reduceat(np.maximum(change, 0), firsts),
            "peak_bytes": np.maximum(np.maximum.reduceat(held, firsts), 0),
            "residual_bytes": np.maximum(held[firsts + counts - 1], 0),
        }


def _next_at_same_address(addresses: NDArray[np.uint64]) -> Rows:
    """For an allocation that is its release. Where there is none, it is the position past the last."""
    order = np.argsort(addresses, kind="stable")
    is_same = addresses[order[1:]] == addresses[order[:-1]]
    following = np.full(len(addresses), len(addresses), np.intp)
    following[order[:-1][is_same]] = order[1:][is_same]
    return following


def _sum_by_op(op_ids: NDArray[np.uint64], sizes: NDArray[np.int64]) -> dict[int, int]:
    distinct, op = np.unique(op_ids, return_inverse=True)
    sums = np.zeros(len(distinct), np.int64)
    np.add.at(sums, op, sizes)
    by_size = np.argsort(-sums, kind="stable")
    listed, others = by_size[:_MAX_ALIVE], by_size[_MAX_ALIVE:]
    alive: dict[int, int] = dict(zip(distinct[listed].tolist(), sums[listed].tolist(), strict=True))
    if len(others):
        alive[_NO_OP] = alive.get(_NO_OP, 0) + int(sums[others].sum())
    return alive
