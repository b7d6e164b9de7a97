"""Decides which events of an XSpace are ops, and which op each is."""

import re
from collections.abc import Mapping
from typing import Any

from collector.formats.xla.hlo import Origin, Program
from collector.formats.xla.hlo_costs import Cost
from collector.formats.xla.planes import Stats, whole_number
from collector.model.tracing.collectives import is_collective_kernel, is_collective_type
from collector.model.tracing.ops import Frame, Kind, Op
from collector.wire.node_stats import kind_of, node_op

EAGER_SCOPE = ("eager",)

_TF_OP = re.compile(r"([A-Za-z0-9._][\w./>-]*):([A-Z_]\w*)")  # name:Type
_COPY = re.compile(r"mem(cpy|set)|__amd_rocclr_(copy|fill)|copy([-_](start|done))?$|(send|recv)([-_]done)?$", re.I)
_COMMAND_BUFFER = re.compile(r"command_buffer([._][0-9]+)*")
_KERNEL_COUNTER = re.compile(r"(_[0-9]+)+$")
_SOURCE = re.compile(r"^(.+?):([0-9]{1,9})(?::-?[0-9]+)?$", re.MULTILINE)  # file, line and column
_IDENTIFYING = ("hlo_op", "hlo_module", "program_id", "tf_op", "eager_op")


class OpFinder:
    """`programs` has the serialized programs by id. Each is parsed when its first op is met."""

    def __init__(self, programs: Mapping[int, bytes]) -> None:
        self._serialized = dict(programs)
        self._programs: dict[int, Program] = {}
        self._known: dict[tuple[Any, ...], Op | None] = {}
        self._costs: dict[int, Cost] = {}

    def host_op(self, name: str, stats: Stats) -> Op | None:
        """None for an annotation, or an event of the framework's own bookkeeping."""
        is_launch = "correlation_id" in stats
        key = ("host", name, is_launch, *map(stats.get, _IDENTIFYING))
        if key not in self._known:
            name = name or "(unnamed)"
            if is_launch:
                self._known[key] = Op(name, name, kind=Kind.RUNTIME)
            elif stats.get("hlo_op"):
                self._known[key] = self._xla_op(str(stats["hlo_op"]), "", stats)
            else:
                self._known[key] = _tensorflow_op(name, stats)
        return self._known[key]

    def kernel_op(self, kernel: str, stats: Stats) -> Op:
        key = ("kernel", kernel, *map(stats.get, _IDENTIFYING))
        op = self._known.get(key)
        if op is None:
            op = self._known[key] = self._kernel_op(kernel or "(unnamed)", stats)
        return op

    def tpu_op(self, text: str, stats: Stats) -> Op:
        """`text` is the instruction's name, or all of it: `%fusion.3 = f32[8] fusion(...)`."""
        key = ("tpu", text, stats.get("program_id"))
        op = self._known.get(key)
        if op is None:
            name = text.partition(" = ")[0].removeprefix("%") or "(unnamed)"
            op = self._known[key] = self._xla_op(name, "", stats)
        return op

    def cost(self, op: Op) -> Cost:
        if op.id not in self._costs:
            program = self._program(op.module_id)
            self._costs[op.id] = program.cost(op.name) if program else Cost()
        return self._costs[op.id]

    def _kernel_op(self, kernel: str, stats: Stats) -> Op:
        instruction = str(stats.get("hlo_op", "")).rpartition("::")[2]  # the innermost, as in `while.1::fusion.2`
        if _COMMAND_BUFFER.fullmatch(instruction):
            return self._op_in_command_buffer(kernel, stats)
        if instruction:
            return self._xla_op(instruction, kernel, stats)
        return _tensorflow_op(str(stats.get("tf_op", "")), stats) or Op(kernel, kernel, kind=_kind(kernel))

    def _op_in_command_buffer(self, kernel: str, stats: Stats) -> Op:
        """All the kernels of a command buffer carry its name, so only their own tells them apart."""
        program = self._program(_program_id(stats))
        instruction = program.instruction_of(kernel.removesuffix(".kd")) if program else None
        if instruction:
            return self._xla_op(instruction, kernel, stats)
        op_type = _KERNEL_COUNTER.sub("", kernel) or kernel
        return Op(kernel, op_type, _module_scope(stats), module_id=_program_id(stats), kind=_kind(kernel))

    def _xla_op(self, name: str, kernel: str, stats: Stats) -> Op:
        """Named as XProf names it. The type is the name without XLA's counter: `fusion.12` is a `fusion`."""
        program_id = _program_id(stats)
        program = self._program(program_id)
        origin = program.origin(name) if program else Origin("", ())
        op_name = origin.op_name or str(stats.get("name") or stats.get("tf_op") or "").partition(":")[0]
        # A parameter's name, with no slash, is no scope.
        scope = tuple(filter(None, op_name.split("/"))) if "/" in op_name else _module_scope(stats)

        op_type = name.partition(".")[0] or name
        category = str(stats.get("hlo_category", "")) or (program.opcode(name) if program else "")
        kind = _kind(kernel, op_type, category)
        return Op(name, op_type, scope, origin.stack or _stated_stack(stats), program_id, kind=kind)

    def _program(self, program_id: int) -> Program | None:
        if program_id in self._serialized:
            self._programs[program_id] = Program(self._serialized.pop(program_id))
        return self._programs.get(program_id)


def _tensorflow_op(label: str, stats: Stats) -> Op | None:
    if node := _TF_OP.fullmatch(label):
        return node_op(node[1], node[2])
    eager = str(stats.get("eager_op", ""))
    if eager and not whole_number(stats.get("is_func")):
        return Op(eager, eager, EAGER_SCOPE, kind=kind_of(eager))
    return None


def _program_id(stats: Stats) -> int:
    return (whole_number(stats.get("program_id")) or 0) % 2**64


def _module_scope(stats: Stats) -> tuple[str, ...]:
    return (str(stats.get("hlo_module") or "xla"),)


def _stated_stack(stats: Stats) -> tuple[Frame, ...]:
    """A TPU's events have a line for each frame, outermost first, with no functions."""
    text = str(stats.get("source_stack") or stats.get("source") or "")
    return tuple(Frame(file, int(line), "") for file, line in _SOURCE.findall(text))


def _kind(kernel: str, *types: str) -> Kind:
    if any(map(is_collective_type, types)) or is_collective_kernel(kernel):
        return Kind.COLLECTIVE
    if any(_COPY.match(name) for name in (kernel, *types)):
        return Kind.COPY
    return Kind.INPUT if any(name.startswith("infeed") for name in types) else Kind.COMPUTE
