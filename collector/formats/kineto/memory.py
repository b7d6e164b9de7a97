"""The memory figures of ops, from the allocations and releases of a trace recorded with `profile_memory`."""

import numpy as np
from numpy.typing import NDArray

from collector.formats.kineto.trace import Role, Trace


class MemoryUse:
    """An allocation counts for the innermost op that made it. `holder` has that op's row, for each row of the trace."""

    def __init__(self, trace: Trace, holder: NDArray[np.int32]) -> None:
        start, device, in_use = np.asarray(trace.start_ns), np.asarray(trace.device), np.asarray(trace.link)
        rows = np.flatnonzero((np.asarray(trace.role) == Role.MEMORY) & (np.asarray(trace.duration_ns) >= 0))
        rows = rows[np.argsort(start[rows], kind="stable")]
        sampled = rows[in_use[rows] >= 0]
        self._samples = {}
        for gpu in np.unique(device[sampled]).tolist():
            own = sampled[device[sampled] == gpu]
            self._samples[gpu] = start[own], np.r_[0, in_use[own]]

        rows = rows[holder[rows] >= 0]
        rows = rows[np.argsort(holder[rows], kind="stable")]
        self._ops, firsts, counts = np.unique(holder[rows], return_index=True, return_counts=True)
        self._figures = {}
        if len(rows):
            change = np.asarray(trace.nbytes)[rows]
            held = np.cumsum(change)
            held -= np.repeat((held - change)[firsts], counts)
            self._figures = {
                "requested_bytes": np.add.reduceat(np.maximum(change, 0), firsts),
                "peak_bytes": np.maximum(np.maximum.reduceat(held, firsts), 0),
                "residual_bytes": np.maximum(held[firsts + counts - 1], 0),
            }

    def columns(self, rows: NDArray[np.intp], gpu: int, moment_ns: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:
        """The memory columns of some events of one device, with what its allocator held at a moment of each."""
        found = np.minimum(np.searchsorted(self._ops, rows.astype(self._ops.dtype)), len(self._ops) - 1)
        columns = {name: np.where(self._ops[found] == rows, of[found], 0) for name, of in self._figures.items()}
        if gpu in self._samples:
            times_ns, in_use = self._samples[gpu]
            columns["bytes_in_use"] = in_use[np.searchsorted(times_ns, moment_ns, side="right")]
        return columns
