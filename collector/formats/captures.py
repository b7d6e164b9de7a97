"""Places the captures of a folder among each other: which are repeats, whose they are, and which step each is."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from collector.formats.file_types import TraceFile
from collector.formats.parts import Capture, Part
from collector.model.tracing.events import StepId
from collector.wire.limits import MAX_LABEL_LENGTH

_SAMPLE = 64  # of a capture's fingerprints; a merged trace that has these has the capture


@dataclass(slots=True, eq=False)
class Placement:
    """The little that is kept of a capture while the other files are read, and what `arrange` decides for it."""

    file: TraceFile
    capture: Capture
    worker: str
    host: str
    events: int
    start_ns: int
    end_ns: int
    step_number: int = 0
    skipped: bool = False

    @classmethod
    def of(cls, file: TraceFile, part: Part, capture: Capture) -> "Placement":
        recording, info = part.recording, part.recording.info
        if not capture.merged:
            capture = replace(capture, fingerprints=capture.fingerprints[:_SAMPLE].copy())
        return cls(
            file,
            capture,
            recording.worker,
            host=info.host if info else "",
            events=sum(map(len, recording.events)),
            start_ns=min((step.start_ns for step in recording.steps), default=0),
            end_ns=max((step.finish_ns for step in recording.steps), default=0),
        )

    def apply(self, part: Part) -> Part:
        recording = part.recording
        if self.step_number:
            step = StepId(0, self.step_number)
            recording = replace(
                recording,
                events=[replace(events, step=step) for events in recording.events],
                steps=[replace(record, id=step) for record in recording.steps],
            )
        if self.worker == recording.worker:
            return replace(part, recording=recording)
        return replace(part, recording=replace(recording, worker=self.worker), stated_worker=recording.worker)


def arrange(placements: Sequence[Placement], original_folders: set[Path], note: Callable[[str], None]) -> None:
    """Sets each one's `skipped`, `worker` and `step_number`. `original_folders` hold a profiler's own files."""
    _skip_conversions(placements, original_folders, note)
    _skip_merged(placements, note)
    for same_name in _by_worker(placements):
        _separate_processes(same_name, note)
    for own in _by_worker(placements):
        unmarked = sorted((one for one in own if not one.capture.marked), key=lambda one: one.start_ns)
        for number, one in enumerate(unmarked):
            one.step_number = number


def _by_worker(placements: Iterable[Placement]) -> list[list[Placement]]:
    groups = defaultdict(list)
    for one in placements:
        if not one.skipped:
            groups[one.worker].append(one)
    return list(groups.values())


def _skip_conversions(
    placements: Sequence[Placement], original_folders: set[Path], note: Callable[[str], None]
) -> None:
    skipped: dict[Path, None] = {}
    for one in placements:
        if one.capture.converted and not one.file.named and one.file.path.parent in original_folders:
            one.skipped = True
            skipped[one.file.path] = None
    for path in skipped:
        note(f"skipped {path}: it is a timeline, and may repeat the traces beside it; name it to have it read")


def _skip_merged(placements: Sequence[Placement], note: Callable[[str], None]) -> None:
    """The original files know more than what was merged from them, so they count if they are all there."""
    merged_ones = [one for one in placements if one.capture.merged and not one.skipped]
    originals = [one for one in placements if not one.capture.merged and len(one.capture.fingerprints)]
    notes: dict[str, None] = {}
    for merged in merged_ones:
        inside = [one for one in originals if not one.skipped and _holds(merged, one)]
        if inside and sum(one.events for one in inside) >= merged.events:
            merged.skipped = True
            notes[f"skipped what {merged.file.path} repeats of the traces that it was merged from"] = None
            continue
        for one in inside:
            one.skipped = True
            notes[f"skipped {one.file.path}, which is a part of {merged.file.path.name}"] = None
    for line in notes:
        note(line)


def _holds(merged: Placement, other: Placement) -> bool:
    known, sample = merged.capture.fingerprints, other.capture.fingerprints
    if not len(known):
        return False
    nearest = np.minimum(np.searchsorted(known, sample), len(known) - 1)
    return bool((known[nearest] == sample).all())


def _separate_processes(same_name: Sequence[Placement], note: Callable[[str], None]) -> None:
    """Processes that ran at the same time are different workers. One that ran after another is its restart."""
    worker = same_name[0].worker
    taken = {worker}
    name_free_ns = 0  # when the last process that has the plain name ended
    for process in _processes(same_name):
        first = process[0]
        if first.start_ns >= name_free_ns:
            name_free_ns = process[-1].end_ns
            continue
        name = _free_name(worker, first.capture.pid, taken)
        taken.add(name)
        for one in process:
            one.worker = name
        note(f"{first.file.path}: another process was {worker} at the same time, so this one is the worker {name}")


def _processes(placements: Sequence[Placement]) -> list[list[Placement]]:
    """The captures of each process in order of time. Containers may share a process id, but one process is never
    in two captures at once."""
    by_id: defaultdict[tuple[str, int], list[list[Placement]]] = defaultdict(list)
    processes = []
    for one in sorted(placements, key=lambda one: one.start_ns):
        candidates = by_id[one.host, one.capture.pid]
        process = next((captures for captures in candidates if captures[-1].end_ns <= one.start_ns), None)
        if process is None:
            process = []
            candidates.append(process)
            processes.append(process)
        process.append(one)
    return processes


def _free_name(worker: str, pid: int, taken: set[str]) -> str:
    base = worker[: MAX_LABEL_LENGTH - 40] + (f"-pid{pid}" if pid else "")
    name, count = base, 1
    while name in taken:
        count += 1
        name = f"{base}-copy{count}"
    return name
