"""Reads the events of the Chrome trace JSON that `torch.profiler` exports."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TextIO, cast

import msgspec

from collector.formats.chrome.events import BAD_NUMBER, Args, Event, integer, nanoseconds
from collector.formats.chrome.other_events import OtherEvents
from collector.formats.chrome.pieces import TraceText
from collector.formats.chrome.repairs import restore_backslashes
from collector.formats.kineto.collective_calls import stated_call
from collector.formats.kineto.header import Header, process_group
from collector.formats.kineto.tensors import Inputs
from collector.formats.kineto.times import mend_times
from collector.formats.kineto.trace import DEVICE_ROLES, HOST, LOST, ROLES, Role, Row, Trace, role_of
from collector.model.errors import InputError
from collector.model.tracing.ops import Kind
from collector.model.watching.worker_info import ProcessGroup

# Looked up once, not for each event.
_RUNTIME_CALL, _FRAME, _MEMORY = Role.RUNTIME_CALL, Role.FRAME, Role.MEMORY
_LAUNCH_ARROWS = frozenset({"ac2g", "async_cpu_to_gpu", "async_gpu"})  # correlation ids say the same
_MTIA = "mtia_ccp_events"
_ABSENT = msgspec.Raw(b"[]")
# An MTIA reports all its work in one category. The start of a name tells what is not a kernel.
_MTIA_KINDS = {"dma_": Kind.COPY, "event_": Kind.RUNTIME}


class _Args(Args, gc=False, frozen=True):
    device: Any = None
    stream: Any = None
    correlation: Any = None
    copied: Any = msgspec.field(name="bytes", default=None)
    sequence: Any = msgspec.field(name="Sequence number", default=None)
    forward_thread: Any = msgspec.field(name="Fwd thread id", default=None)
    dims: msgspec.Raw = msgspec.field(name="Input Dims", default=_ABSENT)
    old_dims: msgspec.Raw = msgspec.field(name="Input dims", default=_ABSENT)
    types: msgspec.Raw = msgspec.field(name="Input type", default=_ABSENT)
    values: msgspec.Raw = msgspec.field(name="Concrete Inputs", default=_ABSENT)
    allocated: Any = msgspec.field(name="Bytes", default=None)
    in_use: Any = msgspec.field(name="Total Allocated", default=None)
    memory_device: Any = msgspec.field(name="Device Id", default=None)
    address: Any = msgspec.field(name="Addr", default=None)
    reserved: Any = msgspec.field(name="Total Reserved", default=None)
    collective: Any = msgspec.field(name="Collective name", default=None)
    elements: Any = msgspec.field(name="In msg nelems", default=None)
    dtype: Any = None
    group_size: Any = msgspec.field(name="Group size", default=None)
    group_name: Any = msgspec.field(name="Process Group Name", default=None)
    group_description: Any = msgspec.field(name="Process Group Description", default=None)
    group_ranks: Any = msgspec.field(name="Process Group Ranks", default=None)


_NO_ARGS = _Args()


class KinetoEvent(Event, gc=False):
    args: _Args | None = None


def _only_kineto_args() -> type[KinetoEvent]:
    """Decoding takes time for each field that `args` may have. Here those of other tools are constants instead."""
    constants = dict.fromkeys(set(Args.__struct_fields__) - {"name", "labels", "task_type"})
    fields = [
        (one.name, one.type, msgspec.field(name=one.encode_name, default=one.default))
        for one in msgspec.structs.fields(_Args)
        if one.name not in constants
    ]
    args = msgspec.defstruct("OnlyKinetoArgs", fields, namespace=constants, gc=False, frozen=True)
    event = msgspec.defstruct("OnlyKinetoEvent", [("args", args | None, None)], bases=(Event,), gc=False)
    return cast(type[KinetoEvent], event)


OnlyKinetoEvent = _only_kineto_args()
"""For a trace that Kineto is known to have written."""


class _Begun(NamedTuple):
    """An event whose end is still to come. It has a row in the trace if it is of one of Kineto's categories."""

    event: KinetoEvent
    row: int | None


def parse_trace(text: TextIO) -> tuple[Trace, int | None]:
    """Return the events of a trace that one process wrote, and its rank where it states one.

    Raises InputError with a message that continues a sentence whose subject is the file.
    """
    source = TraceText(text, OnlyKinetoEvent, Header)
    reader = EventReader()
    for events in source.events():
        reader.read(events)
    header = source.header()
    return reader.finish(header), header.rank()


class EventReader:
    """Adds Kineto's events to `trace` and all others to `others`, and remembers what many of them share."""

    def __init__(self) -> None:
        self.trace = Trace()
        self.others = OtherEvents()
        self.groups: dict[str, ProcessGroup] = {}  # those that collectives name
        self._sends_ahead: Counter[str] = Counter()  # by group: its sends and receives, less its other collectives
        self._first_pid: dict[str, str] = {}
        self._inputs: dict[tuple[bytes, bytes, bytes], Inputs] = {}
        self._no_name = self.trace.name_number("")
        self._named: dict[tuple[str | None, str | None], tuple[Role, int]] = {}
        self._places: dict[tuple[object, ...], tuple[int, int]] = {}
        self._begun: defaultdict[tuple[object, object], list[_Begun]] = defaultdict(list)  # by process and thread

    def read(self, events: Sequence[KinetoEvent]) -> None:
        complete, allocations = [], []
        for event in events:
            phase = event.ph
            if phase == "X" and event.cat in ROLES:
                complete.append(event)
            elif event.cat in _LAUNCH_ARROWS and phase != "X":
                continue
            elif phase == "B":
                self._begin(event)
            elif phase == "E":
                self._end(event)
            elif event.name == "[memory]" and event.args and phase in ("i", "I"):
                allocations.append(event)
            else:
                self.others.add(event)
        self._add(complete, self._row)
        self._add(allocations, self._memory_row)

    def finish(self, header: Header) -> Trace:
        """The trace, once all events have been read."""
        for unended in self._begun.values():
            for begun in unended:
                if begun.row is None:
                    self.others.add_pair(begun.event, None)
        self.trace.gpu_names = header.device_models()
        mend_times(self.trace, header.base_ns())
        return self.trace

    def _begin(self, event: KinetoEvent) -> None:
        row = None
        if event.cat in ROLES:
            row = len(self.trace)
            self._add([msgspec.structs.replace(event, dur=LOST)], self._row)
        self._begun[event.pid, event.tid].append(_Begun(event, row))

    def _end(self, event: KinetoEvent) -> None:
        unended = self._begun[event.pid, event.tid]
        if not unended:
            self.others.lost += 1
            return
        begun = unended.pop()
        if begun.row is None:
            self.others.add_pair(begun.event, event)
            return
        try:
            self.trace.duration_ns[begun.row] = nanoseconds(event.ts) - nanoseconds(begun.event.ts)
        except BAD_NUMBER:
            self.trace.duration_ns[begun.row] = LOST

    def pipelines(self) -> set[str]:
        """The names of the groups whose members mostly send to each other."""
        return {name for name, ahead in self._sends_ahead.items() if ahead > 0}

    def _add(self, events: Sequence[KinetoEvent], row_of: Callable[[KinetoEvent, int], Row]) -> None:
        """Most of the time of reading a trace is spent here. What many events share is worked out once."""
        first_row = len(self.trace)
        rows: list[Row] = []
        for event in events:
            try:
                rows.append(row_of(event, first_row + len(rows)))
            except BAD_NUMBER:
                raise _malformed(event) from None
        try:
            self.trace.extend(rows)
        except OverflowError:
            culprit = next(event for event, row in zip(events, rows, strict=True) if not Trace.can_hold(row))
            raise _malformed(culprit) from None

    def _row(self, event: KinetoEvent, row: int) -> Row:
        args = event.args or _NO_ARGS
        role, name = self._named.get((event.cat, event.name)) or self._name(event)
        if args.collective or args.group_name is not None:
            self._note_collective(args, role, row)
        try:
            start_ns, duration_ns = nanoseconds(event.ts), nanoseconds(event.dur)
        except BAD_NUMBER:
            start_ns = duration_ns = 0
        if start_ns == 0 and duration_ns == 0:
            duration_ns = LOST

        if role in DEVICE_ROLES:
            key = event.pid, event.tid, args.device, args.stream
            stream, device = self._places.get(key) or self._places.setdefault(key, self._stream_of(event, args))
            if event.cat == _MTIA:
                self._note_mtia(event, device, row)
            correlation, nbytes = integer(args.correlation) or -1, max(integer(args.copied), 0)
            return role, name, stream, device, start_ns, duration_ns, correlation, False, nbytes, None

        thread, _ = self._places.get((event.pid, event.tid)) or self._thread_of(event)
        if role is _RUNTIME_CALL:
            return role, name, thread, HOST, start_ns, duration_ns, integer(args.correlation) or -1, False, 0, None
        if role is _FRAME:
            return role, name, thread, HOST, start_ns, duration_ns, -1, False, 0, None
        sequence = -1 if args.sequence is None else integer(args.sequence)
        is_backward = args.forward_thread is not None and integer(args.forward_thread) > 0
        return role, name, thread, HOST, start_ns, duration_ns, sequence, is_backward, 0, self._shared(args)

    def _name(self, event: KinetoEvent) -> tuple[Role, int]:
        """The role, and the number of the name."""
        category, name = event.cat or "", event.name or "(unnamed)"
        if ROLES[category] is Role.FRAME:
            name = restore_backslashes(name)
        named = self._named[event.cat, event.name] = role_of(category, name), self.trace.name_number(name)
        return named

    def _stream_of(self, event: KinetoEvent, args: _Args) -> tuple[int, int]:
        """The number of the lane, and the device."""
        stream = str(event.tid if args.stream is None else args.stream).removeprefix("stream ")
        device = integer(event.pid if args.device is None else args.device)
        if device < 0:
            raise ValueError(device)
        return self.trace.thread_number(stream), device

    def _thread_of(self, event: KinetoEvent) -> tuple[int, int]:
        """A thread's name is its id, after its process's id if another process has used the same."""
        pid, tid = (str(part).removesuffix(".0") for part in (event.pid, event.tid))
        name = tid if self._first_pid.setdefault(tid, pid) == pid else f"{pid}/{tid}"
        place = self._places[event.pid, event.tid] = self.trace.thread_number(name), HOST
        return place

    def _note_collective(self, args: _Args, role: Role, row: int) -> None:
        if args.group_name is not None:
            if str(args.group_name) not in self.groups:
                group = process_group(args.group_name, args.group_description, args.group_ranks)
                self.groups[group.name] = group
            self._sends_ahead[str(args.group_name)] += 1 if args.collective in ("send", "recv") else -1
        if args.collective:
            call = stated_call(args.collective, args.elements, args.dtype, args.group_size, args.group_name)
            self.trace.collective_calls[row] = call
            if role is Role.KERNEL:
                self.trace.stated_kinds[row] = Kind.COLLECTIVE

    def _note_mtia(self, event: KinetoEvent, device: int, row: int) -> None:
        self.trace.device_types[device] = "mtia"
        for prefix, kind in _MTIA_KINDS.items():
            if (event.name or "").startswith(prefix):
                self.trace.stated_kinds.setdefault(row, kind)

    def _memory_row(self, event: KinetoEvent, row: int) -> Row:
        args = event.args or _NO_ARGS
        try:
            time_ns, duration_ns = nanoseconds(event.ts), 0
        except BAD_NUMBER:
            time_ns, duration_ns = 0, LOST
        thread, _ = self._places.get((event.pid, event.tid)) or self._thread_of(event)
        device = max(integer(args.memory_device, HOST), HOST)
        self.trace.allocations.add(integer(args.address), integer(args.reserved))
        in_use, change = integer(args.in_use, -1), integer(args.allocated)
        return _MEMORY, self._no_name, thread, device, time_ns, duration_ns, in_use, False, change, None

    def _shared(self, args: _Args) -> Inputs | None:
        dims = args.old_dims if args.dims is _ABSENT else args.dims
        if dims is _ABSENT:
            return None
        key = (bytes(dims), bytes(args.types), bytes(args.values))
        inputs = self._inputs.get(key)
        if inputs is None:
            parts = (msgspec.json.decode(part) for part in key)
            inputs = self._inputs[key] = Inputs(*(part if isinstance(part, list) else () for part in parts))
        return inputs


def _malformed(event: KinetoEvent) -> InputError:
    return InputError(
        f"has an event, {event.name!r:.80} (ts {event.ts!r:.40}), with an id or a size that is malformed or "
        "out of range; export the trace again"
    )
