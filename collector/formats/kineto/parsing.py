"""Reads the Chrome trace JSON that `torch.profiler` exports."""

from collections import defaultdict
from decimal import Decimal
from typing import Any, TextIO

import msgspec
import numpy as np

from collector.formats.chrome.pieces import TraceText
from collector.formats.chrome.repairs import restore_backslashes
from collector.formats.kineto.trace import DEVICE_ROLES, ROLES, Inputs, Role, Trace
from collector.model.errors import InputError

_MAX_US = Decimal(2**62 // 1000)  # so that a start plus a duration fits 64 bits
_LOST = -1
_RUNTIME_CALL = Role.RUNTIME_CALL  # looked up once, not for each event
_ABSENT = msgspec.Raw(b"[]")


# Fields are `Any` where exporters disagree: a number may come as an integer, with a fraction, or in quotes.
class _Args(msgspec.Struct, gc=False, frozen=True):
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


_NO_ARGS = _Args()


class _Event(msgspec.Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | None = None
    pid: int | float | str | None = None
    tid: int | float | str | None = None
    ts: Any = None
    dur: Any = None
    args: _Args | None = None


class _Gpu(msgspec.Struct):
    id: Any = None
    name: str | None = None


class _Job(msgspec.Struct):
    rank: Any = None


class _Header(msgspec.Struct, rename="camel"):
    base_time_nanoseconds: Any = None
    distributed_info: _Job | None = None
    device_properties: list[_Gpu] | None = None


def parse_trace(text: TextIO) -> tuple[Trace, int | None]:
    """Return a trace's events, and its rank where it states one.

    Raises InputError with a message that continues a sentence whose subject is the file.
    """
    source = TraceText(text, _Event, _Header)
    reader = _EventReader()
    for events in source.events():
        for event in events:
            try:
                reader.read(event)
            except (ValueError, TypeError, ArithmeticError, RecursionError):
                raise InputError(
                    f"has an event, {event.name!r:.80} (ts {event.ts!r:.40}, dur {event.dur!r:.40}), with a number "
                    "that is missing, malformed or out of range; export the trace again"
                ) from None
    header = source.header()
    trace = reader.trace
    try:
        _shift(trace, _integer(header.base_time_nanoseconds))
        trace.gpu_names = {_integer(gpu.id): gpu.name for gpu in header.device_properties or () if gpu.name}
        rank = _integer(header.distributed_info and header.distributed_info.rank, -1)
    except (ValueError, TypeError, ArithmeticError):
        raise InputError("has a base time, rank or device id that is not a whole number in range") from None
    return trace, rank if rank >= 0 else None


class _EventReader:
    """Adds events to a trace, and remembers what many of them share."""

    def __init__(self) -> None:
        self.trace = Trace()
        self._threads: dict[tuple[object, object], str] = {}
        self._first_pid: dict[str, str] = {}
        self._inputs: dict[tuple[bytes, bytes, bytes], Inputs] = {}
        self._frames: dict[str, str] = {}
        self._open: defaultdict[str, list[int | None]] = defaultdict(list)  # rows of unended events, by thread

    def read(self, event: _Event) -> None:
        phase = event.ph
        if phase == "X":
            if event.cat in ROLES:
                self._add(event, _nanoseconds(event.dur))
        elif phase == "i" or phase == "I":
            if event.name == "[memory]" and event.args:
                self._add_memory(event, event.args)
        elif phase == "B":
            self._open[self._thread(event)].append(len(self.trace) if event.cat in ROLES else None)
            if event.cat in ROLES:
                self._add(event, _LOST)
        elif phase == "E":
            rows = self._open[self._thread(event)]
            if rows and (row := rows.pop()) is not None:
                self.trace.duration_ns[row] = _nanoseconds(event.ts) - self.trace.start_ns[row]

    def _add(self, event: _Event, duration_ns: int) -> None:
        category, name, args = event.cat or "", event.name or "(unnamed)", event.args or _NO_ARGS
        start_ns = _nanoseconds(event.ts)
        if start_ns == 0 and duration_ns == 0:
            duration_ns = _LOST
        role = ROLES[category]
        if role in DEVICE_ROLES:
            stream = str(event.tid if args.stream is None else args.stream).removeprefix("stream ")
            gpu = _integer(event.pid if args.device is None else args.device)
            if gpu < 0:
                raise ValueError(gpu)
            correlation, nbytes = _integer(args.correlation), max(_integer(args.copied), 0)
            self.trace.add(category, name, stream, start_ns, duration_ns, gpu, correlation, nbytes=nbytes)
            return
        thread = self._thread(event)
        if category == "python_function":
            frame = self._frames.get(name) or self._frames.setdefault(name, restore_backslashes(name))
            self.trace.add(category, frame, thread, start_ns, duration_ns)
        elif role is _RUNTIME_CALL:
            self.trace.add(category, name, thread, start_ns, duration_ns, 0, _integer(args.correlation))
        else:
            sequence, backward = _integer(args.sequence, -1), _integer(args.forward_thread) > 0
            self.trace.add(category, name, thread, start_ns, duration_ns, 0, 0, sequence, backward, self._shared(args))

    def _add_memory(self, event: _Event, args: _Args) -> None:
        gpu = _integer(args.memory_device, -1)
        allocated, in_use = _integer(args.allocated), _integer(args.in_use, -1)
        self.trace.add_memory(self._thread(event), _nanoseconds(event.ts), allocated, in_use, gpu if gpu >= 0 else None)

    def _thread(self, event: _Event) -> str:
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


def _nanoseconds(microseconds: Any) -> int:
    if type(microseconds) is int:
        nanoseconds = microseconds * 1000
    elif type(microseconds) is not str:
        raise TypeError(microseconds)
    elif microseconds[-4:-3] == "." and microseconds[-3:].isdigit():
        nanoseconds = int(microseconds.replace(".", "", 1))
    else:
        # Clamped first, since an exponent can make a short text a huge number.
        nanoseconds = round(max(-2 * _MAX_US, min(Decimal(microseconds), 2 * _MAX_US)) * 1000)
    if not -(2**62) < nanoseconds < 2**62:
        raise OverflowError(microseconds)
    return nanoseconds


def _integer(value: Any, absent: int = 0) -> int:
    if type(value) is int:
        return value
    return absent if value is None else int(str(value).removesuffix(".0"))


def _shift(trace: Trace, base_ns: int) -> None:
    starts = np.frombuffer(trace.start_ns, np.int64)
    if base_ns < 0 or base_ns + int(starts.max(initial=0)) >= 2**62:
        raise OverflowError(base_ns)
    starts += base_ns
