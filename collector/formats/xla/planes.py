"""An XSpace as plain values: a plane for each device, a line for each thread or stream, and events with stats."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from collector.proto.v1.xplane_pb2 import XPlane, XSpace, XStat

Stats = Mapping[str, Any]

_PROGRAM_ID = re.compile(r"\(([0-9]{1,20})\)$")
_DERIVED_LINES = range(0xDEADBEEF, 0xDEADBEEF + 4096)  # ids of the rows in which XProf repeats a GPU's kernels


class Event(NamedTuple):
    """Times are since the epoch where the file says when it began."""

    name: str
    stats: Stats
    start_ps: int
    duration_ps: int


class Line(NamedTuple):
    name: str
    events: Iterable[Event]  # may be walked only once


class Plane(NamedTuple):
    name: str
    stats: Stats
    lines: Sequence[Line]


@dataclass(frozen=True, slots=True)
class Space:
    """`programs` has a serialized `HloProto` by program id, and `problems` are the profiler's own words."""

    planes: Sequence[Plane]
    programs: Mapping[int, bytes] = field(default_factory=dict)
    problems: Sequence[str] = ()


def space_of(space: XSpace) -> Space:
    began_ns = 0
    programs = {}
    for plane in space.planes:
        if plane.name == "Task Environment":
            began_ns = whole_number(_StatReader(plane).read(plane.stats).get("profile_start_time")) or 0
        elif plane.name == "/host:metadata":
            programs = _programs(plane)
    return Space([_plane(plane, began_ns) for plane in space.planes], programs, [*space.errors, *space.warnings])


def is_derived(line_id: object) -> bool:
    return isinstance(line_id, int) and line_id in _DERIVED_LINES


def whole_number(value: object) -> int | None:
    """A stat as an integer, which old writers and Chrome traces give as text."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,20}", value):
        return int(value)
    return value if isinstance(value, int) else None


def amount(stats: Stats, name: str) -> int:
    """A stat that counts something. It is 0 where it is absent or cannot be true."""
    number = whole_number(stats.get(name)) or 0
    return number if 0 < number < 2**62 else 0


class _StatReader:
    """Resolves the names and the shared strings of one plane's stats."""

    def __init__(self, plane: XPlane) -> None:
        self._names = {key: metadata.name for key, metadata in plane.stat_metadata.items()}

    def read(self, stats: Iterable[XStat]) -> dict[str, Any]:
        values = {}
        for stat in stats:
            if kind := stat.WhichOneof("value"):
                value = self._names.get(stat.ref_value, "") if kind == "ref_value" else getattr(stat, kind)
                values[self._names.get(stat.metadata_id, "")] = value
        return values


def _programs(plane: XPlane) -> dict[int, bytes]:
    reader = _StatReader(plane)
    programs = {}
    for metadata in plane.event_metadata.values():
        data = reader.read(metadata.stats).get("Hlo Proto")
        program_id = _PROGRAM_ID.search(metadata.name)
        if isinstance(data, bytes) and program_id:
            programs[int(program_id[1]) % 2**64] = data
    return programs


def _plane(plane: XPlane, began_ns: int) -> Plane:
    reader = _StatReader(plane)
    described = plane.event_metadata.items() if plane.lines else ()
    shared = {key: (metadata.name, reader.read(metadata.stats)) for key, metadata in described}

    def events(index: int) -> Iterable[Event]:
        line = plane.lines[index]
        line_ns = line.timestamp_ns
        if line_ns < began_ns // 2:  # newer profilers count from the start of the session, older ones from the epoch
            line_ns += began_ns
        for event in line.events:
            name, stats = shared.get(event.metadata_id, ("", {}))
            stats = stats | reader.read(event.stats)
            if event.HasField("num_occurrences"):
                stats["num_occurrences"] = event.num_occurrences
            yield Event(name, stats, line_ns * 1000 + event.offset_ps, event.duration_ps)

    lines = [Line(line.name, events(index)) for index, line in enumerate(plane.lines) if not is_derived(line.id)]
    return Plane(plane.name, reader.read(plane.stats), lines)
