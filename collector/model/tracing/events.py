"""Events, the executions of ops, as columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from collector.model.errors import InputError

SUMMED = ("micros", "flops", "bytes_accessed", "requested_bytes", "peak_bytes", "residual_bytes", "output_bytes")
"""The optional columns that add up to a column of the same name in `Totals`."""

WORD_COLUMNS = ("lane", "label", "details", "shapes", "collective", "python_line")
"""The optional columns that hold an index into `lanes` or `texts`."""


class StepId(NamedTuple):
    """`ordinal` is the step index, unique within a stream; `number` is the label that people see."""

    ordinal: int
    number: int


@dataclass(frozen=True, slots=True)
class MemoryPeak:
    """See `MemoryPeak` in batch.proto."""

    device: str
    time_ns: int
    allocated_bytes: int
    reserved_bytes: int = 0
    alive_bytes: Mapping[int, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class EventBatch:
    """Events of one core in one step, or outside every step. See `EventColumns` in batch.proto for the columns.

    `packed` holds them as they travel, in the narrowest unsigned type; read them through `column`.
    """

    device: str
    step: StepId | None
    op_ids: NDArray[np.uint64]
    base_ns: int
    packed: Mapping[str, NDArray[Any]]
    lanes: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()
    memory_peaks: tuple[MemoryPeak, ...] = ()

    @classmethod
    def of(
        cls,
        device: str,
        step: StepId | None,
        op_id: ArrayLike,
        start_ns: ArrayLike,
        duration_ns: ArrayLike,
        *,
        lane: Sequence[str] = (),
        label: Sequence[str] = (),
        details: Sequence[str] = (),
        shapes: Sequence[str] = (),
        collective: Sequence[str] = (),
        python_line: Sequence[str] = (),
        **optional: ArrayLike,
    ) -> "EventBatch":
        """Packs one value for each event, of at least one event. Optional columns that say nothing are left out."""
        op_ids, op = np.unique(np.asarray(op_id, np.uint64), return_inverse=True)
        starts, durations = _integers("start_ns", start_ns), _integers("duration_ns", duration_ns)
        base_ns = int(starts.min())
        if base_ns < 0:
            raise InputError(f"an event on {device} starts at a negative time")
        columns = {"op": op.astype(np.int64, copy=False), "start_ns": starts - base_ns, "duration_ns": durations}
        for name, given in optional.items():
            values = _integers(name, given)
            if np.count_nonzero(values != durations if name == "self_ns" else values):
                columns[name] = values
        lanes: dict[str, int] = {}
        texts: dict[str, int] = {}
        for name, words in zip(WORD_COLUMNS, (lane, label, details, shapes, collective, python_line), strict=True):
            table = lanes if name == "lane" else texts
            if any(words):
                for word in dict.fromkeys(words):
                    table.setdefault(word, len(table))
                columns[name] = np.fromiter(map(table.__getitem__, words), np.int64, len(words))
        packed = {name: _narrow(name, values) for name, values in columns.items()}
        return cls(device, step, op_ids, base_ns, packed, tuple(lanes), tuple(texts))

    def with_times(
        self, start_ns: ArrayLike, duration_ns: ArrayLike, *, lane: Sequence[str], **optional: ArrayLike
    ) -> "EventBatch":
        """Another run of the same events. The columns given replace these, and all others are shared."""
        starts = _integers("start_ns", start_ns)
        base_ns = int(starts.min())
        if base_ns < 0:
            raise InputError(f"an event on {self.device} starts at a negative time")
        columns = {"start_ns": starts - base_ns, "duration_ns": _integers("duration_ns", duration_ns)}
        for name, given in optional.items():
            values = _integers(name, given)
            if np.count_nonzero(values):
                columns[name] = values
        lanes = {word: place for place, word in enumerate(dict.fromkeys(lane))} if any(lane) else {}
        if lanes:
            columns["lane"] = np.array([lanes[word] for word in lane], np.int64)

        packed = {name: values for name, values in self.packed.items() if name != "lane" and name not in optional}
        packed |= {name: _narrow(name, values) for name, values in columns.items()}
        return replace(self, base_ns=base_ns, packed=packed, lanes=tuple(lanes))

    def __len__(self) -> int:
        return len(self.packed["op"])

    @property
    def op_id(self) -> NDArray[np.uint64]:
        """The op of each event."""
        return self.op_ids.take(self.packed["op"].astype(np.intp))

    @property
    def nbytes(self) -> int:
        """About the size on the wire, and never less."""
        words = (self.device, *self.lanes, *self.texts)
        text = len("".join(words).encode()) + 5 * len(words)
        peaks = sum(48 + 4 * len(peak.device) + 24 * len(peak.alive_bytes) for peak in self.memory_peaks)
        return 64 + self.op_ids.nbytes + sum(values.nbytes + 16 for values in self.packed.values()) + text + peaks

    def column(self, name: str) -> NDArray[np.int64]:
        """A column, widened. Starts are absolute, and an absent column reads as its default."""
        if name not in self.packed:
            return self.column("duration_ns") if name == "self_ns" else np.zeros(len(self), np.int64)
        values = self.packed[name].astype(np.int64)
        return values + self.base_ns if name == "start_ns" else values

    def words(self, name: str) -> list[str]:
        """Each event's text in one of `WORD_COLUMNS`."""
        if name not in self.packed:
            return [""] * len(self)
        table = self.lanes if name == "lane" else self.texts
        return [table[index] for index in self.packed[name].tolist()]

    def take(self, rows: slice | NDArray[Any]) -> "EventBatch":
        """Some of the events, at least one. The memory peaks come along."""
        columns: dict[str, Any] = {name: self.column(name)[rows] for name in self.packed if name != "op"}
        for name in columns.keys() & set(WORD_COLUMNS):
            table = self.lanes if name == "lane" else self.texts
            columns[name] = [table[index] for index in columns[name].tolist()]
        taken = EventBatch.of(self.device, self.step, self.op_id[rows], **columns)
        return replace(taken, memory_peaks=self.memory_peaks)


def _integers(name: str, values: ArrayLike) -> NDArray[np.int64]:
    try:
        return np.asarray(values, np.int64)
    except OverflowError:
        raise InputError(f"an event's {name} does not fit in 63 bits") from None


def _narrow(name: str, values: NDArray[np.int64]) -> NDArray[Any]:
    unsigned = values.view(np.uint64)  # in which a negative value is the largest
    bits = int(unsigned[unsigned.argmax()]).bit_length()
    if bits == 64:
        raise InputError(f"an event's {name} is negative")
    return values.astype("<u1" if bits <= 8 else "<u2" if bits <= 16 else "<u4" if bits <= 32 else "<u8")
