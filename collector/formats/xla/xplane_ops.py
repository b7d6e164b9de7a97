"""Decides which events of an XSpace are ops, and which op each is."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from collector.formats.xla.hlo import Origin, Program
from collector.model.ops import Kind, Op
from collector.proto.v1.xplane_pb2 import XPlane, XSpace, XStat
from collector.wire.node_stats import kind_of, node_op

Stats = Mapping[str, Any]

_TF_OP = re.compile(r"([A-Za-z0-9._][\w./>-]*):([A-Z_]\w*)")  # name:Type
_PROGRAM_ID = re.compile(r"\((\d{1,20})\)$")
_COLLECTIVE = re.compile(
    r"(?i)(void )?(nccl|rccl)|collective|(ragged)?all(reduce|gather|toall)|reducescatter|p(sum|max|min|permute)"
)
_COPY = re.compile(r"(?i)mem(cpy|set)|__amd_rocclr_(copy|fill)|copy(start|done)?$|(send|recv)(done)?$")
_INPUT = re.compile(r"infeed")
_IDENTIFYING = ("hlo_op", "program_id", "tf_op", "eager_op")

EAGER_SCOPE = ("eager",)


class StatReader:
    """Resolves the names and the shared strings of one plane's stats."""

    def __init__(self, plane: XPlane) -> None:
        self._names = {key: metadata.name for key, metadata in plane.stat_metadata.items()}

    def read(self, stats: Iterable[XStat]) -> dict[str, Any]:
        values = {}
        for stat in stats:
            if field := stat.WhichOneof("value"):
                value = self._names.get(stat.ref_value, "") if field == "ref_value" else getattr(stat, field)
                values[self._names.get(stat.metadata_id, "")] = value
        return values


def whole_number(value: object) -> int | None:
    """A stat as an integer, which old writers give as text."""
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,20}", value):
        return int(value)
    return value if isinstance(value, int) else None


class OpFinder:
    def __init__(self, space: XSpace) -> None:
        self._known: dict[tuple[Any, ...], Op | None] = {}
        self._serialized: dict[int, bytes] = {}
        self._programs: dict[int, Program] = {}
        for plane in space.planes:
            if plane.name == "/host:metadata":
                reader = StatReader(plane)
                for metadata in plane.event_metadata.values():
                    data, program_id = reader.read(metadata.stats).get("Hlo Proto"), _PROGRAM_ID.search(metadata.name)
                    if isinstance(data, bytes) and program_id:
                        self._serialized[int(program_id[1]) % 2**64] = data

    def op_of(self, name: str, stats: Stats, on_device: bool) -> Op | None:
        """None for an event of the framework's own bookkeeping."""
        is_launch = not on_device and "correlation_id" in stats
        key = (name, on_device, is_launch, *map(stats.get, _IDENTIFYING))
        if key not in self._known:
            self._known[key] = self._find(name or "(unnamed)", stats, on_device, is_launch)
        return self._known[key]

    def _find(self, name: str, stats: Stats, on_device: bool, is_launch: bool) -> Op | None:
        if is_launch:
            return Op(name, name, kind=Kind.RUNTIME)
        if stats.get("hlo_op"):
            return self._xla_op(name, stats)
        if node := _TF_OP.fullmatch(str(stats.get("tf_op", "")) if on_device else name):
            return node_op(node[1], node[2])
        if (eager := str(stats.get("eager_op", ""))) and not whole_number(stats.get("is_func")):
            return Op(eager, eager, EAGER_SCOPE, kind=kind_of(eager))
        return Op(name, name, kind=_kind(name)) if on_device else None

    def _xla_op(self, kernel: str, stats: Stats) -> Op:
        """Named as XProf names it. The type is the name without XLA's counter: `fusion.12` is a `fusion`."""
        name, program_id = str(stats["hlo_op"]), (whole_number(stats.get("program_id")) or 0) % 2**64
        if program_id in self._serialized:
            self._programs[program_id] = Program(self._serialized.pop(program_id))
        program = self._programs.get(program_id)
        op_name, stack = program.origin(name) if program else Origin(str(stats.get("name", "")), ())
        # A parameter's name, with no slash, is no scope.
        scope = tuple(filter(None, op_name.split("/"))) if "/" in op_name else (str(stats.get("hlo_module", "xla")),)
        op_type = name.partition(".")[0] or name
        return Op(name, op_type, scope, stack, program_id, kind=_kind(op_type) or _kind(kernel))


def _kind(name: str) -> Kind:
    letters = name if name.startswith("__") else name.replace("-", "").replace("_", "")
    for pattern, kind in ((_COLLECTIVE, Kind.COLLECTIVE), (_COPY, Kind.COPY), (_INPUT, Kind.INPUT)):
        if pattern.match(letters):
            return kind
    return Kind.COMPUTE
