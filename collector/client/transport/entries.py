"""What the caller's thread hands over. It is kept raw, since converting it there would slow the job."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from collector.client.transport.rescue_file import Ticket
from collector.model.recording import Recording, Step
from collector.model.tracing.events import StepId
from collector.model.tracing.ops import Frame, Kind, Op
from collector.model.watching.pulses import Pulse
from collector.model.watching.stacks import StackNode, StackSamples
from collector.model.watching.worker_info import WorkerInfo

NodeEntry = tuple[StepId, str, bytes, bool, str, str, str]
"""The step and the arguments of `record_one_op`, with the stats serialized. A plain tuple is the quickest to make."""


StepEntry = tuple[int, int, int, int, int, str, bool, int, dict[str, int]]
"""A step's index, number, start and finish, its status code and message, whether it was profiled and at what cost, and
its vitals. Making a `Step` of that would take the caller as long as measuring does."""


def step_of(entry: StepEntry) -> Step:
    index, number, start_ns, finish_ns, code, message, profiled, overhead_ns, vitals = entry
    return Step(StepId(index, number), start_ns, finish_ns, 0, 0, code, message, profiled, overhead_ns, vitals)


class SavedCode(NamedTuple):
    """Stands for a code object of a process that has ended."""

    co_filename: str
    co_name: str
    co_firstlineno: int


RawStack = tuple[tuple[CodeType | SavedCode, int], ...]
"""Code and line of each frame, innermost first."""


class TimedOp(NamedTuple):
    """One pass through `Client.op`."""

    step: StepId | None
    device: str
    name: str
    op_type: str
    kind: str
    stack: RawStack
    start_ns: int
    duration_ns: int
    self_ns: int
    flops: int
    bytes_accessed: int
    lane: str


class Deferred(NamedTuple):
    """A recording that is yet to be made. All its events go into `step`; `record`, if given, replaces its steps.

    `held_bytes` is the memory that `make` holds on to, or 0 if that is unknown.
    """

    make: Callable[[], Recording]
    step: StepId | None = None
    record: Step | None = None
    held_bytes: int = 0


class Status(NamedTuple):
    """What the monitor has to say. The fields are those of `Recording`."""

    stack_nodes: Sequence[StackNode] = ()
    stack_samples: Sequence[StackSamples] = ()
    pulse: Pulse | None = None
    info: WorkerInfo | None = None


Entry = NodeEntry | TimedOp | Deferred | Step | Status


class Saved:
    """An entry, and where the rescue file has its copy, if it has one."""

    __slots__ = ("entry", "ticket")

    def __init__(self, entry: Entry | StepEntry, ticket: Ticket | None) -> None:
        self.entry = entry
        self.ticket = ticket


def timed_op(name: str, op_type: str, kind: str, stack: RawStack) -> Op:
    """Slashes divide the name into scopes."""
    # Code objects make a bad key: they are slow to hash, and those of different files may be equal.
    return _timed_op(name, op_type, kind, plain_frames(stack))


def plain_frames(stack: RawStack) -> tuple[tuple[str, int, str, int], ...]:
    """The fields of each `Frame`, outermost first."""
    frames = [(code.co_filename, line or 0, code.co_name, code.co_firstlineno) for code, line in reversed(stack)]
    return tuple(frames)


@lru_cache(maxsize=16384)
def _timed_op(name: str, op_type: str, kind: str, frames: tuple[tuple[str, int, str, int], ...]) -> Op:
    segments = [segment for segment in name.split("/") if segment]
    *scope, last = segments or [name]
    return Op(last, op_type or last, tuple(scope), tuple(map(Frame._make, frames)), kind=Kind[kind.upper()])
