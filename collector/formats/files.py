"""Reads trace files of every kind into recordings, for `send` and for `--from`."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from pathlib import Path
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from collector.fold.builder import ProfileBuilder
from collector.formats.chrome.pieces import NotATraceError, TraceText
from collector.formats.content import Content, open_content, size_limit
from collector.formats.discovery import TraceFile, find_files
from collector.formats.kineto.attribution import attribute
from collector.formats.kineto.header import Header
from collector.formats.kineto.parsing import EventReader, KinetoEvent
from collector.formats.tfprof.run_metadata import graph_ops, parse_graph, read_run_metadata
from collector.formats.tfprof.snapshot import read_snapshot
from collector.formats.xla.xplane import read_xspace
from collector.model.errors import InputError
from collector.model.events import EventBatch, StepId
from collector.model.profile import Profile
from collector.model.recording import Recording
from collector.proto.v1.op_metrics_pb2 import OpMetricsDb
from collector.proto.v1.step_stats_pb2 import RunMetadata
from collector.proto.v1.tfprof_pb2 import OpLogProto
from collector.wire.limits import MAX_LABEL_LENGTH, Limits
from collector.wire.validation import check_label, check_recording

M = TypeVar("M", bound=Message)


@dataclass(frozen=True, slots=True)
class Part:
    """What a file holds for one stream. Parts with the same worker and `identity` hold the same data."""

    recording: Recording
    identity: bytes

    def stream(self, run: str = "") -> int:
        """A stream id that is the same whenever this is sent to the run, and never 0."""
        named = repr((run, self.recording.worker)).encode() + self.identity
        return int.from_bytes(blake2b(named, digest_size=8).digest(), "little") or 1


class FileReader:
    """Finds the files under some paths, and reads them one at a time.

    `worker` replaces the name of every file's worker. `note` is given each warning as one line, and `progress` a few
    words on how far the reading is.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        *,
        file_type: str | None = None,
        worker: str | None = None,
        note: Callable[[str], None],
        progress: Callable[[str], None] = lambda _: None,
    ) -> None:
        if worker is not None:
            check_label("worker", worker)
        self._paths, self._worker, self._note, self._progress = paths, worker, note, progress
        self._max_bytes = size_limit()
        self._files = find_files(paths, file_type, note)

    def read(self) -> Iterator[tuple[Path, list[Part]]]:
        """Each file with those of its parts that no earlier file had. All parts have passed validation.

        Raises InputError, naming the file.
        """
        seen: set[int] = set()
        for position, file in enumerate(self._files, 1):
            try:
                parts = self._parts(file, f"reading {file.path.name} ({position} of {len(self._files)})")
            except InputError as error:
                if file.named or not isinstance(error, NotATraceError):
                    raise type(error)(f"{file.path}: {error}") from None
                self._note(f"skipped {file.path}: it is not a trace, or has no ops")
                continue
            new = {part.stream(): part for part in parts if part.stream() not in seen}
            seen.update(new)
            if new:
                yield file.path, list(new.values())
            else:
                self._note(f"skipped {file.path}: an earlier file had the same data")
        if not seen:
            paths = ", ".join(map(str, self._paths))
            raise InputError(f"{paths}: no trace found; a file with an unusual name needs --type")

    def _parts(self, file: TraceFile, doing: str) -> list[Part]:
        with open_content(file.path, self._max_bytes, lambda share: self._progress(f"{doing}: {share:.0%}")) as content:
            parts = [self._pytorch(file, content)] if file.type == "pytorch" else _READERS[file.type](file, content)
        if not any(part.recording.ops or part.recording.op_metrics for part in parts):
            raise NotATraceError(f"has no ops; is it of type {file.type}, and did anything run while it was recorded?")
        for part in parts:
            check_label("worker", part.recording.worker)
            check_recording(part.recording, Limits())
        if self._worker is None:
            return parts
        # Workers that now share a name still have different data.
        return [
            Part(replace(part.recording, worker=self._worker), part.identity + _own_worker(file, part))
            for part in parts
        ]

    def _pytorch(self, file: TraceFile, content: Content) -> Part:
        source, reader = TraceText(content.text(), KinetoEvent, Header), EventReader()
        for events in source.events():
            for event in events:
                reader.read(event)
        header = source.header()
        trace, rank = reader.finish(header), header.rank()
        for warning in trace.warnings:
            self._note(f"{file.path}: {warning}")
        if lost := trace.count_untimed():
            self._note(f"{file.path}: skipped {lost} event{'s' * (lost > 1)} whose timing the profiler lost")
        worker = _label(file.stem) if rank is None else f"rank-{rank}"
        info = header.worker_info(reader.groups.values())
        return Part(replace(attribute(trace), worker=worker, info=info), content.digest())


def read_profile(
    paths: Sequence[Path],
    *,
    file_type: str | None = None,
    note: Callable[[str], None],
    progress: Callable[[str], None] = lambda _: None,
) -> Profile:
    """The profile that a daemon would have if the files were sent to an empty run."""
    builder = ProfileBuilder()
    for _, parts in FileReader(paths, file_type=file_type, note=note, progress=progress).read():
        for part in parts:
            builder.add(part.recording, part.stream())
    return builder.profile()


def _xplane(file: TraceFile, content: Content) -> list[Part]:
    return [Part(replace(read_xspace(content.readall()), worker=_label(file.stem)), content.digest())]


def _op_metrics(file: TraceFile, content: Content) -> list[Part]:
    """A database names no core, so the file's name does."""
    db, name = _parse(OpMetricsDb, content), _label(file.stem)
    return [Part(Recording(name, op_metrics=[(name, db)] if db.metrics_db else []), content.digest() + name.encode())]


def _run_metadata(file: TraceFile, content: Content) -> list[Part]:
    step = int(["0", *re.findall(r"[0-9]+", file.stem)][-1])
    recording = read_run_metadata(_parse(RunMetadata, content), worker=_folder_name(file), step=step)
    return [Part(recording, content.digest() + str(step).encode())]


def _graph(file: TraceFile, content: Content) -> list[Part]:
    graph = parse_graph(content.readall(), text=file.stem.lower().endswith("txt"))
    return [Part(Recording(_folder_name(file), graph_ops(graph, None)), content.digest())]


def _op_log(file: TraceFile, content: Content) -> list[Part]:
    return [Part(Recording(_folder_name(file), graph_ops(None, _parse(OpLogProto, content))), content.digest())]


def _snapshot(file: TraceFile, content: Content) -> list[Part]:
    """Snapshots of one run overlap, so each step is a part, which is known by its number and the time it began."""
    recordings = read_snapshot(content.readall(), worker=_label(file.stem))
    parts = [Part(replace(recording, events=(), steps=()), content.digest()) for recording in recordings]
    alike: Counter[tuple[object, ...]] = Counter()  # two streams of one worker may agree in number and time
    for recording in recordings:
        for key, piece in _split_by_step(recording):
            alike[recording.worker, key] += 1
            parts.append(Part(piece, repr((key, alike[recording.worker, key])).encode()))
    return parts


def _split_by_step(recording: Recording) -> Iterator[tuple[object, Recording]]:
    records = {step.id: step for step in recording.steps}
    by_step: defaultdict[StepId, list[EventBatch]] = defaultdict(list)
    for events in recording.events:
        if events.step is None:
            yield (events.device, events.base_ns, len(events)), Recording(recording.worker, events=[events])
        else:
            by_step[events.step].append(events)
    for step, batches in by_step.items():
        piece = Recording(recording.worker, events=batches, steps=[records[step]] if step in records else [])
        yield (step.number, min(events.base_ns for events in batches)), piece


_READERS: dict[str, Callable[[TraceFile, Content], list[Part]]] = {
    "xplane": _xplane,
    "profile": _snapshot,
    "op-metrics": _op_metrics,
    "run-metadata": _run_metadata,
    "graph": _graph,
    "op-log": _op_log,
}


def _own_worker(file: TraceFile, part: Part) -> bytes:
    """Only a snapshot's parts need it: those of other files are known by a hash of all their content."""
    return part.recording.worker.encode() if file.type == "profile" else b""


def _parse(message_type: type[M], content: Content) -> M:
    try:
        return message_type.FromString(content.readall())
    except DecodeError:
        raise InputError(f"is no {message_type.__name__}, or is cut short; copy it again, or give its --type") from None


def _folder_name(file: TraceFile) -> str:
    return _label(Path(os.path.abspath(file.path)).parent.name or file.stem)


def _label(name: str) -> str:
    """A file's name may hold bytes that are no text."""
    return name.encode(errors="replace").decode()[:MAX_LABEL_LENGTH]
