"""Puts a trace's times on one clock, and takes out those that cannot be true."""

import numpy as np
from numpy.typing import NDArray

from collector.formats.bad_times import (
    LATEST_NS,
    clock_shift,
    cut_overruns,
    find_early,
    find_strays,
    other_clock_warning,
    overrun_warnings,
)
from collector.formats.kineto.trace import DEVICE_ROLES, HOST, LOST, Role, Trace
from collector.wire.limits import MAX_DURATION_NS

Rows = NDArray[np.intp]


def mend_times(trace: Trace, base_ns: int) -> None:
    """Adds `base_ns` to every start. An impossible event loses its timing, and other changes go into the warnings."""
    times = _Times(trace)
    times.lose(np.flatnonzero(times.duration_ns > MAX_DURATION_NS))
    times.lose_strays(times.host_rows())
    for device in times.devices():
        times.lose_strays(times.device_rows(device))
        times.align_with_host(device)
        times.lose_early(device)
        if device not in trace.device_types:  # the lanes of other devices are not queues
            times.cut_overruns(device)
    times.add_base(base_ns)


class _Times:
    """The arrays are views of the trace's columns."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.start_ns = np.asarray(trace.start_ns)
        self.duration_ns = np.asarray(trace.duration_ns)
        self._role = np.asarray(trace.role)
        self._device = np.asarray(trace.device)
        self._link = np.asarray(trace.link)
        self._on_device = np.isin(self._role, list(DEVICE_ROLES))

    def devices(self) -> list[int]:
        return [device for device in np.unique(self._device[self._on_device]).tolist() if device != HOST]

    def host_rows(self) -> Rows:
        return np.flatnonzero(~self._on_device & (self.duration_ns >= 0))

    def device_rows(self, device: int) -> Rows:
        return np.flatnonzero(self._on_device & (self._device == device) & (self.duration_ns >= 0))

    def lose(self, rows: Rows) -> None:
        self.duration_ns[rows] = LOST

    def lose_strays(self, rows: Rows) -> None:
        self.lose(rows[find_strays(self.start_ns[rows], self.duration_ns[rows])])

    def align_with_host(self, device: int) -> None:
        rows, host = self.device_rows(device), self.host_rows()
        if not len(rows) or not len(host):
            return
        host_end_ns = int((self.start_ns[host] + self.duration_ns[host]).max())
        shift_ns = clock_shift(self.start_ns[rows], int(self.start_ns[host].min()), host_end_ns)
        if not shift_ns:
            return
        launched, launches = self._launches(rows)
        if len(launched):
            shift_ns = int((self.start_ns[launches] - self.start_ns[launched]).max())  # none starts before its launch
        self.start_ns[rows] += shift_ns
        self._trace.warnings.append(other_clock_warning(self._trace.device_name(device)))

    def lose_early(self, device: int) -> None:
        launched, launches = self._launches(self.device_rows(device))
        self.lose(launched[find_early(self.start_ns[launched], self.start_ns[launches])])

    def cut_overruns(self, device: int) -> None:
        rows = self.device_rows(device)
        rows = rows[(self._role[rows] == Role.KERNEL) & (self._link[rows] >= 0)]
        rows = rows[np.argsort(self.start_ns[rows], kind="stable")]
        streams = np.asarray(self._trace.thread)[rows]
        cut: list[int] = []
        for stream in np.unique(streams):
            own = rows[streams == stream]
            durations = cut_overruns(self.start_ns[own], self.duration_ns[own], self._link[own])
            cut += own[durations != self.duration_ns[own]].tolist()
            self.duration_ns[own] = durations
        if cut:
            names = list(self._trace.names)
            self._trace.warnings += overrun_warnings([names[self._trace.name[row]] for row in cut])

    def add_base(self, base_ns: int) -> None:
        self.start_ns += base_ns
        self.lose(np.flatnonzero((self.start_ns < 0) | (self.start_ns >= LATEST_NS)))

    def _launches(self, rows: Rows) -> tuple[Rows, Rows]:
        """Those of some device ops whose launch is in the trace, and the launch of each."""
        calls = np.flatnonzero((self._role == Role.RUNTIME_CALL) & (self._link >= 0) & (self.duration_ns >= 0))
        if not len(calls):
            return calls, calls
        calls = calls[np.argsort(self._link[calls], kind="stable")]
        nearest = np.minimum(np.searchsorted(self._link[calls], self._link[rows]), len(calls) - 1)
        found = self._link[calls[nearest]] == self._link[rows]
        return rows[found], calls[nearest[found]]
