"""The most memory that each device had in use: from traced allocations, from what ops report, and from vitals."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from collector.analysis.device_time.spans import by_worker
from collector.model.errors import InputError
from collector.model.history.steps import StepRows
from collector.model.profile import Profile, WorkerEvents
from collector.model.recording import is_accelerator
from collector.model.selection import matching
from collector.model.text import natural_order
from collector.model.tracing.events import EventBatch, MemoryPeak
from collector.model.watching.lines import line_of
from collector.proto.v1.device_time_pb2 import AliveMemory, MemoryRequest, MemoryResponse, MemoryRow

MAX_ROWS = 50_000
_MAX_ALIVE = 50
_HOST = "host"
_ANY_DEVICE = "device"


@dataclass(frozen=True, slots=True)
class _Reading:
    """One device in one step, or in a window of old steps. What is unknown is None."""

    worker: str
    device: str
    source: str
    step: int | None
    peak_bytes: int
    time_ns: int | None = None
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    limit_bytes: int | None = None
    alive_bytes: Mapping[int, int] | None = None


class MemoryPeaks:
    """Takes events a few workers at a time. The profile must have its steps."""

    def __init__(self, profile: Profile, request: MemoryRequest) -> None:
        if request.by not in MemoryRequest.By.values():
            raise InputError(f"cannot group by {request.by}")
        self._profile = profile
        self._request = request
        self._by_step = request.by == MemoryRequest.BY_STEP
        self._readings = list(self._from_vitals())

    def add(self, events: Iterable[WorkerEvents]) -> None:
        for worker, own in by_worker(events):
            batches = [one.batch for one in own]
            traced = [_traced(worker, batch, peak) for batch in batches for peak in batch.memory_peaks]
            self._readings += traced or [_reported(worker, one) for one in batches if "bytes_in_use" in one.packed]

    def response(self) -> MemoryResponse:
        groups = defaultdict(list)
        for reading in self._selected():
            groups[reading.worker, reading.device, reading.step if self._by_step else None].append(reading)
        readings = sorted(map(_highest, groups.values()), key=self._place)

        response = MemoryResponse(coverage=self._profile.coverage())
        notes = response.coverage.notes
        if len(readings) > MAX_ROWS:
            notes.append(f"these are the last {MAX_ROWS:,} of {len(readings):,} rows; select steps or workers")
        response.rows.extend(map(self._row, readings[-MAX_ROWS:]))
        if not readings:
            notes.append("no memory was measured here; record a PyTorch trace with profile_memory=True")
        if any(reading.source != "vitals" for reading in readings):
            notes.extend(self._notes_on_events())
        return response

    def _selected(self) -> list[_Reading]:
        """Vitals belong to no core, so the selector's devices are applied here."""
        known = {reading.device for reading in self._readings} | {core.device for core in self._profile.cores()}
        devices = matching(known, self._request.selector.devices, "device")
        return [reading for reading in self._readings if reading.device in devices]

    def _place(self, reading: _Reading) -> tuple[object, ...]:
        step = reading.step if self._by_step and reading.step is not None else -1
        is_host = reading.device != _ANY_DEVICE and not is_accelerator(reading.device)
        return step, natural_order(reading.worker), is_host, natural_order(reading.device)

    def _notes_on_events(self) -> list[str]:
        seen = {reading.step for reading in self._readings if reading.source != "vitals"} - {None}
        profiled = self._profile.coverage().profiled_steps
        if len(seen) >= profiled:
            return []
        return [f"peaks from events cover only {len(seen):,} of the {profiled:,} profiled steps"]

    def _from_vitals(self) -> Iterator[_Reading]:
        steps, names = self._profile.steps, self._profile.worker_names()
        keys, firsts, counts = np.unique(steps["worker"], return_index=True, return_counts=True)
        for key, first, count in zip(keys.tolist(), firsts.tolist(), counts.tolist(), strict=True):
            worker, own = names[key], steps[first : first + count]
            own = own[np.argsort(own["step"], kind="stable")]
            devices = [device for device in self._profile.workers[worker].totals if is_accelerator(device)]
            device = devices[0] if len(devices) == 1 else _ANY_DEVICE
            yield from self._of_steps(_Reading(worker, device, "vitals", None, 0), own, _DEVICE_VITALS)
            yield from self._of_steps(_Reading(worker, _HOST, "vitals", None, 0), own, _HOST_VITALS)

    def _of_steps(self, blank: _Reading, steps: StepRows, vitals: Mapping[str, str]) -> Iterator[_Reading]:
        """One for each step, or just for the first with the highest peak."""
        columns = {field: steps.vital(name) for field, name in vitals.items()}
        peaks = columns["peak_bytes"] = np.fmax(columns["peak_bytes"], columns["allocated_bytes"])
        rows = np.flatnonzero(~np.isnan(peaks))
        if not self._by_step and len(rows):
            rows = rows[[peaks[rows].argmax()]]
            columns["limit_bytes"] = np.full(len(steps), np.fmax.reduce(columns["limit_bytes"]))
        for row in rows[-MAX_ROWS:].tolist():
            known = {field: int(values[row]) for field, values in columns.items() if not math.isnan(values[row])}
            time_ns = int(steps["finish_ns"][row]) or None
            yield replace(blank, step=int(steps["last_step"][row]), time_ns=time_ns, **known)  # type: ignore[arg-type]

    def _row(self, reading: _Reading) -> MemoryRow:
        row = MemoryRow(
            worker=reading.worker,
            device=reading.device,
            source=reading.source,
            peak_bytes=reading.peak_bytes,
            step=reading.step,
            time_ns=reading.time_ns,
            allocated_bytes=reading.allocated_bytes,
            reserved_bytes=reading.reserved_bytes,
            limit_bytes=reading.limit_bytes,
        )
        if reading.alive_bytes is not None:
            row.older_bytes = max(reading.peak_bytes - sum(reading.alive_bytes.values()), 0)
            if not self._by_step:
                row.alive.extend(self._alive(reading.alive_bytes))
        return row

    def _alive(self, by_op: Mapping[int, int]) -> list[AliveMemory]:
        """By line and module, each with the op type that allocated the most. With neither, by op type."""
        places: defaultdict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
        for op_id, size in sorted(by_op.items()):
            op = self._profile.ops.get(op_id)
            if op is None:
                places["", "", ""]["(outside every op)"] += size
            else:
                line = line_of(op.stack)
                places[line, "/".join(op.scope), "" if line else op.type_or_name][op.type_or_name] += size

        ranked = sorted(places.items(), key=lambda entry: (-entry[1].total(), entry[0]))
        alive = [
            AliveMemory(line=line, module=module, op=types.most_common(1)[0][0], size_bytes=types.total())
            for (line, module, _), types in ranked[:_MAX_ALIVE]
        ]
        if others := ranked[_MAX_ALIVE:]:
            size = sum(types.total() for _, types in others)
            alive.append(AliveMemory(op=f"({len(others):,} other places)", size_bytes=size))
        return alive


# The vital behind each field of a reading.
_DEVICE_VITALS = {
    "peak_bytes": "device_peak_bytes",
    "allocated_bytes": "device_allocated_bytes",
    "reserved_bytes": "device_reserved_bytes",
    "limit_bytes": "device_limit_bytes",
}
_HOST_VITALS = {"peak_bytes": "rss_bytes", "allocated_bytes": "rss_bytes", "limit_bytes": "memory_limit_bytes"}


def _traced(worker: str, batch: EventBatch, peak: MemoryPeak) -> _Reading:
    return _Reading(
        worker,
        peak.device,
        "trace",
        step=batch.step.number if batch.step else None,
        peak_bytes=peak.allocated_bytes,
        time_ns=peak.time_ns,
        reserved_bytes=peak.reserved_bytes or None,
        alive_bytes=peak.alive_bytes,
    )


def _reported(worker: str, batch: EventBatch) -> _Reading:
    """TensorFlow says with each op what its allocator has handed out."""
    in_use = batch.column("bytes_in_use")
    row = in_use.argmax()
    end_ns = int(batch.column("start_ns")[row] + batch.column("duration_ns")[row])
    step = batch.step.number if batch.step else None
    return _Reading(worker, batch.device, "ops", step, peak_bytes=int(in_use[row]), time_ns=end_ns)


def _highest(readings: list[_Reading]) -> _Reading:
    """Of equal peaks, one that tells what was alive, and then the first. Only vitals know the limit."""

    def rank(reading: _Reading) -> tuple[int, bool, int]:
        return reading.peak_bytes, reading.alive_bytes is not None, -(reading.time_ns or 0)

    limit = max(reading.limit_bytes or 0 for reading in readings)
    return replace(max(readings, key=rank), limit_bytes=limit or None)
