"""Reads an XSpace, the trace of JAX, TensorFlow 2 and XLA."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from collector.formats.step_markers import by_step_and_core, marked_steps, step_at
from collector.formats.xla.xplane_ops import EAGER_SCOPE, OpFinder, StatReader, Stats, whole_number
from collector.model.errors import InputError
from collector.model.events import EventBatch
from collector.model.ops import Op
from collector.model.recording import CoreSpec, Recording
from collector.proto.v1.xplane_pb2 import XLine, XPlane, XSpace

_GPU_PLANE = re.compile(r"/device:GPU:([0-9]{1,5})(?![0-9])")
_DERIVED_LINES = range(0xDEADBEEF, 0xDEADBEEF + 4096)  # ids of the rows in which XProf repeats the kernels
_LATEST_NS = 2**62


@dataclass(slots=True)
class _Event:
    op: Op
    device: str
    lane: str
    start_ps: int
    duration_ps: int
    self_ps: int
    correlation: int
    kernel: str


def read_xspace(data: bytes, *, one_step: bool = False) -> Recording:
    """The ops of a serialized XSpace, in a recording with no worker's name.

    Steps are drawn by events with a `step_num`. With none of those, or with `one_step`, all is one step, numbered 0.
    Raises InputError with a message that continues a sentence whose subject is the file.
    """
    try:
        reader = _Reader(XSpace.FromString(data))
    except DecodeError:
        raise InputError("is not an XSpace, or is cut short; copy it again, or give its --type") from None
    events = reader.events
    if not events:
        return Recording()
    starts = np.array([event.start_ps // 1000 for event in events], np.int64)
    launches = {event.correlation: event.start_ps for event in events if event.correlation and not event.kernel}
    if reader.markers and not one_step:
        steps = marked_steps(reader.markers)
        issued = [launches.get(event.correlation, event.start_ps) // 1000 for event in events]
        step = step_at(steps, np.array(issued, np.int64))
    else:
        finish_ns = max(event.start_ps + event.duration_ps + 999 for event in events) // 1000
        steps, step = marked_steps([(int(starts.min()), finish_ns, 0)]), np.zeros(len(events), np.intp)
    devices, core = np.unique([event.device for event in events], return_inverse=True)
    batches = []
    for step_id, device, members in by_step_and_core(steps, step, core, starts):
        some = [events[member] for member in members.tolist()]
        duration_ns, duration_ps = np.divmod([event.duration_ps for event in some], 1000)
        self_ns, self_ps = np.divmod([event.self_ps for event in some], 1000)
        columns: dict[str, Any] = {
            "duration_ps": duration_ps,
            "self_ns": self_ns,
            "self_ps": self_ps,
            "lane": [event.lane for event in some],
            "details": [event.kernel for event in some],
            "flow": [event.correlation if event.correlation in launches else 0 for event in some],
        }
        op_ids = [event.op.id for event in some]
        batches.append(EventBatch.of(str(devices[device]), step_id, op_ids, starts[members], duration_ns, **columns))
    ops = {event.op.id: event.op for event in events}
    return Recording(ops=list(ops.values()), cores=reader.cores, events=batches, steps=steps)


class _Reader:
    def __init__(self, space: XSpace) -> None:
        self.events: list[_Event] = []
        self.cores: list[CoreSpec] = []
        self.markers: list[tuple[int, int, int]] = []
        self._finder = OpFinder(space)
        self._began_ns = 0
        for plane in space.planes:
            if plane.name == "Task Environment":
                self._began_ns = whole_number(StatReader(plane).read(plane.stats).get("profile_start_time")) or 0
        for plane in space.planes:
            if gpu := _GPU_PLANE.match(plane.name):
                self._read_gpu(plane, f"gpu:{int(gpu[1])}")
            elif plane.name.startswith("/host:CPU"):
                self._read_host(plane)
            elif plane.name.startswith("/device:TPU") and plane.lines:
                raise InputError("is a trace of a TPU, which cannot be read; hand in XProf's OpMetricsDb of it instead")

    def _read_gpu(self, plane: XPlane, device: str) -> None:
        self.cores.append(_core(device, StatReader(plane).read(plane.stats)))
        for line, name, stats, start_ps, duration_ps in self._timed_events(plane):
            if line.id not in _DERIVED_LINES and (op := self._finder.op_of(name, stats, on_device=True)):
                kernel = name or op.name
                self.events.append(
                    _Event(op, device, line.name, start_ps, duration_ps, duration_ps, _correlation(stats), kernel)
                )

    def _read_host(self, plane: XPlane) -> None:
        threads: dict[int, list[_Event]] = {}
        for line, name, stats, start_ps, duration_ps in self._timed_events(plane):
            number = whole_number(stats.get("step_num"))
            if number is not None and number >= 0:
                self.markers.append((start_ps // 1000, (start_ps + duration_ps) // 1000, number))
            elif op := self._finder.op_of(name, stats, on_device=False):
                device = f"cpu:{max(whole_number(stats.get('device_ordinal')) or 0, 0)}"
                event = _Event(op, device, line.name, start_ps, duration_ps, duration_ps, _correlation(stats), "")
                threads.setdefault(line.id, []).append(event)
        for events in threads.values():
            self.events += _nested(events)

    def _timed_events(self, plane: XPlane) -> Iterator[tuple[XLine, str, Stats, int, int]]:
        """Each event's line, name, stats, start and duration. Times are picoseconds, since the epoch where known."""
        reader = StatReader(plane)
        shared = {key: (metadata.name, reader.read(metadata.stats)) for key, metadata in plane.event_metadata.items()}
        for line in plane.lines:
            # Newer profilers count from the start of the session, older ones from the epoch.
            line_ns = line.timestamp_ns + (self._began_ns if line.timestamp_ns < self._began_ns // 2 else 0)
            for event in line.events:
                name, stats = shared.get(event.metadata_id, ("", {}))
                if event.duration_ps < 0 or event.HasField("num_occurrences") or name.startswith("$"):  # a Python call
                    continue
                start_ps = line_ns * 1000 + event.offset_ps
                if not 0 <= start_ps < _LATEST_NS * 1000:
                    raise InputError(f"has an event, {name[:80]!r}, whose time is out of range; record it again")
                yield line, name, stats | reader.read(event.stats), start_ps, event.duration_ps


def _nested(events: list[_Event]) -> Iterator[_Event]:
    """A thread's events. Once all have been taken, their self times leave out the events inside them."""
    running: list[tuple[int, _Event]] = []
    for event in sorted(events, key=lambda event: (event.start_ps, -event.duration_ps)):
        end_ps = event.start_ps + event.duration_ps
        while running and running[-1][0] <= event.start_ps:
            running.pop()
        if running:
            parent_end_ps, parent = running[-1]
            if parent.op.scope == EAGER_SCOPE and parent.op.type == event.op.type:
                continue  # the same execution, reported again by the executor
            parent.self_ps -= min(end_ps, parent_end_ps) - event.start_ps
        running.append((end_ps, event))
        yield event


def _correlation(stats: Stats) -> int:
    return (whole_number(stats.get("correlation_id")) or 0) % 2**62


def _core(device: str, stats: Stats) -> CoreSpec:
    clock_khz, bandwidth = (max(whole_number(stats.get(name)) or 0, 0) for name in ("clock_rate", "memory_bandwidth"))
    model = str(stats.get("gpu_device_name", ""))
    return CoreSpec(device, model, clock_ghz=clock_khz / 1e6, peak_bytes_per_second=float(bandwidth))
