"""The reader of Chrome trace JSON. What the events are decides whose trace it is: Kineto's, Ascend's, or another."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from collector.formats.bad_times import left_out_warnings, lost_warnings
from collector.formats.chrome.foreign import HEAD_BYTES, refuse_foreign
from collector.formats.chrome.other_events import Id
from collector.formats.chrome.pieces import TraceText
from collector.formats.content import Content
from collector.formats.file_types import TraceFile
from collector.formats.flight_recorder.dumps import is_dump, read_dump
from collector.formats.kineto import ascend
from collector.formats.kineto.attribution import attribute
from collector.formats.kineto.header import Header
from collector.formats.kineto.parsing import EventReader, KinetoEvent, OnlyKinetoEvent
from collector.formats.kineto.trace import HOST, Role, Trace
from collector.formats.parts import Capture, Origin, Part, worker_name

# Tools that merge the traces of several ranks put a label before each process id, as in `[TP01-DP00] 4711`.
_LABELLED = re.compile(r"(?:\[([^\]]+)\]|(rank\W?[0-9]+))[\W_]+(.*)", re.IGNORECASE)
_ONE_RANK = re.compile(r"(?:TP|rank\W?)([0-9]{1,7})", re.IGNORECASE)
_HOST_CATEGORIES = frozenset({"cpu_op", "cuda_runtime", "Operator", "Runtime"})


class _Section:
    """The events of one rank in a merged trace, or all the events of any other."""

    def __init__(self) -> None:
        self.reader = EventReader()
        self.host_pids: set[Id] = set()

    def read(self, events: Sequence[KinetoEvent]) -> None:
        self.host_pids |= {event.pid for event in events if event.cat in _HOST_CATEGORIES}
        self.reader.read(events)

    def pid(self) -> int:
        """0 unless exactly one process ran operators."""
        pid = str(next(iter(self.host_pids))) if len(self.host_pids) == 1 else ""
        return int(pid) if re.fullmatch(r"[0-9]{1,9}", pid) else 0


def read_chrome_trace(file: TraceFile, content: Content) -> list[Part]:
    head = content.peek(HEAD_BYTES)
    if is_dump(head):
        return read_dump(file, content)
    refuse_foreign(head)
    event_type = OnlyKinetoEvent if b'"schemaVersion"' in head else KinetoEvent
    source = TraceText(content.text(), event_type, Header)
    sections: defaultdict[str, _Section] = defaultdict(_Section)
    for events in source.events():
        for label, own in _by_label(events).items():
            sections[label].read(own)
    header = source.header()

    rank = header.rank()
    whole = Origin(worker_name(file.stem) if rank is None else f"rank-{rank}", content.digest())
    parts = []
    for label, section in sections.items():
        origin = Origin(_worker_of(label), whole.identity + label.encode()) if label else whole
        others = section.reader.others
        if len(section.reader.trace) or ascend.is_ascend(others):
            parts.append(_kineto_part(file, section, header, origin, label))
        else:
            section.reader.finish(header)
            if others.slices or others.lost or others.unread:
                # Imported here, since it brings the readers of TensorFlow and XLA with it.
                from collector.formats.chrome.plain import read_plain_trace

                parts += read_plain_trace(others, header.base_ns(), origin)
    return parts


def _by_label(events: list[KinetoEvent]) -> dict[str, list[KinetoEvent]]:
    """Takes the labels off the process ids. The events without one are under the empty label."""
    pids = {event.pid for event in events}
    labelled = {pid: match for pid in pids if isinstance(pid, str) and (match := _LABELLED.fullmatch(pid))}
    if not labelled:
        return {"": events}
    groups = defaultdict(list)
    for event in events:
        label = ""
        if isinstance(event.pid, str) and (match := labelled.get(event.pid)):
            label, event.pid = match[1] or match[2], match[3]
        groups[label].append(event)
    return groups


def _worker_of(label: str) -> str:
    rank = _ONE_RANK.fullmatch(label)
    return f"rank-{int(rank[1])}" if rank else worker_name(label)


def _kineto_part(file: TraceFile, section: _Section, header: Header, origin: Origin, label: str) -> Part:
    reader, others, worker = section.reader, section.reader.others, origin.worker
    info = header.worker_info(reader.groups.values(), reader.pipelines())
    if label:  # the header is that of the first rank only
        rank = _ONE_RANK.fullmatch(label)
        info = replace(info, host="", rank=int(rank[1]) if rank else None, groups=tuple(reader.groups.values()))

    if ascend.is_ascend(others):
        left_out = ascend.add_ascend_events(reader.trace, others)
        trace = reader.finish(header)
        if info.rank is None and (named := ascend.worker_of(file.path)):
            worker, info = worker_name(named[0]), replace(info, rank=named[1])
    else:
        trace = reader.finish(header)
        left_out = others.categories(others.slices)

    warnings = [
        *lost_warnings(trace.count_untimed() + others.lost),
        *trace.warnings,
        *left_out_warnings(left_out + others.unread),
    ]
    several_processes = len(section.host_pids) > 1
    if several_processes and _has_clashing_launches(trace):
        warnings.append(
            "holds several processes, which count as one worker, and their kernels may go to the wrong operators; "
            "give the traces that it was merged from"
        )
    is_marker = (np.asarray(trace.role) == Role.STEP) & (np.asarray(trace.duration_ns) >= 0)
    capture = Capture(
        marked=bool(is_marker.any()),
        merged=bool(label) or several_processes,
        pid=section.pid(),
        fingerprints=_fingerprints(trace, header.base_ns()),
    )
    return Part(replace(attribute(trace), worker=worker, info=info), origin.identity, warnings, capture)


def _has_clashing_launches(trace: Trace) -> bool:
    links = np.asarray(trace.link)
    correlations = links[(np.asarray(trace.role) == Role.RUNTIME_CALL) & (links >= 0)]
    return len(np.unique(correlations)) < len(correlations)


def _fingerprints(trace: Trace, base_ns: int) -> NDArray[np.uint64]:
    """A hash of the start and duration of each host event, ascending. A merge may drop the base time."""
    durations = np.asarray(trace.duration_ns)
    on_host = (np.asarray(trace.device) == HOST) & (durations >= 0)
    starts = np.asarray(trace.start_ns)[on_host] - base_ns
    odd = np.uint64(0x9E3779B97F4A7C15)
    return np.sort((starts.astype(np.uint64) * odd + durations[on_host].astype(np.uint64)) * odd)
