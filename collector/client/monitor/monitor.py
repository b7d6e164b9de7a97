"""`Monitor`: the thread that watches a worker while it runs. Adapters reach it as `client.monitor`."""

import os
import socket
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from collector.client.meter import host
from collector.client.meter.late import LateSteps
from collector.client.meter.meter import Meter
from collector.client.notices import warn_once
from collector.client.transport.entries import Status
from collector.client.transport.uplink import Uplink
from collector.model.pulses import GroupProgress
from collector.model.worker_info import WorkerInfo

T = TypeVar("T")

_TICK_SECONDS = 1.0
_PACKAGES = ("torch", "jax", "tensorflow", "keras")


class Monitor:
    """Its thread calls what adapters have added. A function that raises costs one warning, and is not called again."""

    def __init__(self, meter: Meter, late: LateSteps, uplink: Uplink) -> None:
        self._meter = meter
        self._gauges: list[Callable[[], Mapping[str, int]]] = []
        self._describers: list[Callable[[WorkerInfo], WorkerInfo]] = []
        self._progress: list[Callable[[], Sequence[GroupProgress]]] = []
        self._warnings: dict[str, None] = {}
        self.start_over(late, uplink)

    def start_over(self, late: LateSteps, uplink: Uplink) -> None:
        self._late, self._uplink = late, uplink
        self._stopped = threading.Event()
        self._sent_info: WorkerInfo | None = None
        self.started = False

    def add_gauge(self, read: Callable[[], Mapping[str, int]]) -> None:
        """`read` is called about once a second. Its latest vitals go into each step that is measured in full."""
        self._gauges.append(read)

    def add_describer(self, describe: Callable[[WorkerInfo], WorkerInfo]) -> None:
        """`describe` is called every few seconds and at the end, and returns its argument with what it knows added."""
        self._describers.append(describe)

    def add_progress(self, read: Callable[[], Sequence[GroupProgress]]) -> None:
        """`read` is called for each pulse."""
        self._progress.append(read)

    def warn(self, sentence: str) -> None:
        """Tells the daemon's users what cannot be measured here, and why."""
        self._warnings[sentence] = None

    def start(self) -> None:
        self.started = True
        self._read_gauges()
        threading.Thread(target=self._run, name="opcollector-monitor", daemon=True).start()

    def report(self) -> None:
        """Hands over all that it holds, for a flush."""
        self._late.release(keep=0)
        if self._meter.last_end is not None:
            self._send_info()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            self._late.release()
            self._read_gauges()
            if self._meter.last_end is not None:
                self._send_info()

    def _read_gauges(self) -> None:
        gauges = {}
        if limit := host.memory_limit_bytes():
            gauges["memory_limit_bytes"] = limit
        for read in list(self._gauges):
            gauges.update(self._call(self._gauges, read) or {})
        self._meter.gauges = gauges

    def _send_info(self) -> None:
        versions = {
            name: str(getattr(sys.modules[name], "__version__", "")) for name in _PACKAGES if name in sys.modules
        }
        info = WorkerInfo(socket.gethostname(), os.getpid(), versions=versions)
        for describe in list(self._describers):
            info = self._call(self._describers, describe, info) or info
        info = replace(info, warnings=(*info.warnings, *self._warnings))
        if info != self._sent_info:
            self._sent_info = info
            self._uplink.add(Status(info=info))

    def _call(self, among: list[Callable[..., T]], function: Callable[..., T], *arguments: object) -> T | None:
        try:
            return function(*arguments)
        except Exception as error:
            among.remove(function)
            warn_once("monitor", f"a reading is left out from now on: {error}")
            return None
