"""Reads the events of the Chrome trace JSON that `torch.profiler` exports."""

from collections import Counter, defaultdict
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
from collector.formats.kineto.trace import DEVICE_ROLES, LOST, ROLES, Role, Trace
from collector.model.errors import InputError
from collector.model.ops import Kind
from collector.model.worker_info import ProcessGroup

_RUNTIME_CALL = Role.RUNTIME_CALL  # looked up once, not for each event
_LAUNCH_ARROWS = frozenset({"ac2g", "async_cpu_to_gpu", "async_gpu"})  # correlation ids say the same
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
        for event in events:
            reader.read(event)
    header = source.header()
    return reader.finish(header), header.rank()


class EventReader:
    """Adds Kineto's events to `trace` and all others to `others`, and remembers what many of them share."""

    def __init__(self) -> None:
        self.trace = Trace()
        self.others = OtherEvents()
        self.groups: dict[str, ProcessGroup] = {}  # those that collectives name
        self._sends_ahead: Counter[str] = Counter()  # by group: its sends and receives, less its other collectives
        self._threads: dict[tuple[object, object], str] = {}
        self._first_pid: dict[str, str] = {}
        self._inputs: dict[tuple[bytes, bytes, bytes], Inputs] = {}
        self._frames: dict[str, str] = {}
        self._begun: defaultdict[tuple[object, object], list[_Begun]] = defaultdict(list)  # by process and thread

    def read(self, event: KinetoEvent) -> None:
        phase = event.ph
        try:
            if phase == "X" and event.cat in ROLES:
                self._add(event, event.dur)
            elif event.cat in _LAUNCH_ARROWS and phase != "X":
                return
            elif phase == "B":
                self._begin(event)
            elif phase == "E":
                self._end(event)
            elif event.name == "[memory]" and event.args and phase in ("i", "I"):
                self._add_memory(event, event.args)
            else:
                self.others.add(event)
        except BAD_NUMBER:
            raise InputError(
                f"has an event, {event.name!r:.80} (ts {event.ts!r:.40}), with an id or a size that is malformed or "
                "out of range; export the trace again"
            ) from None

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
            self._add(event, LOST)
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

    def _add(self, event: KinetoEvent, duration_us: Any) -> None:
        try:
            start_ns, duration_ns = nanoseconds(event.ts), nanoseconds(duration_us)
        except BAD_NUMBER:
            start_ns = duration_ns = 0
        if start_ns == 0 and duration_ns == 0:
            duration_ns = LOST

        category, name, args = event.cat or "", event.name or "(unnamed)", event.args or _NO_ARGS
        if args.group_name is not None and str(args.group_name) not in self.groups:
            group = process_group(args.group_name, args.group_description, args.group_ranks)
            self.groups[group.name] = group
        if args.group_name is not None:
            self._sends_ahead[str(args.group_name)] += 1 if args.collective in ("send", "recv") else -1

        if args.collective:
            call = stated_call(args.collective, args.elements, args.dtype, args.group_size, args.group_name)
            self.trace.collective_calls[len(self.trace)] = call

        role = ROLES[category]
        if role in DEVICE_ROLES:
            self._add_device_op(event, start_ns, duration_ns)
            return
        thread = self._thread(event)
        if category == "python_function":
            frame = self._frames.get(name) or self._frames.setdefault(name, restore_backslashes(name))
            self.trace.add(category, frame, thread, start_ns, duration_ns)
        elif role is _RUNTIME_CALL:
            self.trace.add(category, name, thread, start_ns, duration_ns, correlation=integer(args.correlation))
        else:
            self.trace.add(
                category,
                name,
                thread,
                start_ns,
                duration_ns,
                sequence=integer(args.sequence, -1),
                backward=integer(args.forward_thread) > 0,
                inputs=self._shared(args),
            )

    def _add_device_op(self, event: KinetoEvent, start_ns: int, duration_ns: int) -> None:
        category, name, args = event.cat or "", event.name or "(unnamed)", event.args or _NO_ARGS
        stream = str(event.tid if args.stream is None else args.stream).removeprefix("stream ")
        device = integer(event.pid if args.device is None else args.device)
        if device < 0:
            raise ValueError(device)

        row = len(self.trace)
        if category == "mtia_ccp_events":
            self.trace.device_types[device] = "mtia"
            for prefix, kind in _MTIA_KINDS.items():
                if name.startswith(prefix):
                    self.trace.stated_kinds[row] = kind
        if args.collective and ROLES[category] is Role.KERNEL:
            self.trace.stated_kinds[row] = Kind.COLLECTIVE

        correlation, nbytes = integer(args.correlation), max(integer(args.copied), 0)
        self.trace.add(category, name, stream, start_ns, duration_ns, device, correlation, nbytes=nbytes)

    def _add_memory(self, event: KinetoEvent, args: _Args) -> None:
        try:
            time_ns = nanoseconds(event.ts)
        except BAD_NUMBER:
            return
        gpu = integer(args.memory_device, -1)
        allocated, in_use = integer(args.allocated), integer(args.in_use, -1)
        address, reserved = integer(args.address), integer(args.reserved)
        thread = self._thread(event)
        self.trace.add_memory(thread, time_ns, allocated, in_use, gpu if gpu >= 0 else None, address, reserved)

    def _thread(self, event: KinetoEvent) -> str:
        """A thread's name is its id, after its process's id if another process has used the same."""
        thread = self._threads.get((event.pid, event.tid))
        if thread is None:
            pid, tid = (str(part).removesuffix(".0") for part in (event.pid, event.tid))
            thread = tid if self._first_pid.setdefault(tid, pid) == pid else f"{pid}/{tid}"
            self._threads[event.pid, event.tid] = thread
        return thread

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
