"""The events of many steps as one set of arrays, so that one array call serves them all."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from operator import sub
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collector.model.errors import InputError
from collector.model.tracing.events import EventBatch, StepId
from collector.proto.v1 import batch_pb2 as pb
from collector.wire.batches import COLUMN_NAMES, decode_events, decode_op_ids

_FIELDS = pb.EventColumns.DESCRIPTOR.fields_by_name
_DEVICE, _STEP, _OP_IDS, _BASE_NS = (_FIELDS[name] for name in ("device", "step", "op_ids", "base_ns"))


@dataclass(frozen=True, eq=False)
class EventGroup:
    """Batches of events, its members, that differ only in their step, their `base_ns` and the values in their columns.

    `joined` has all their events, one member after another; its own step and `base_ns` are the first member's.
    Member `i` has the events from `edges[i]` to `edges[i + 1]`. Outside every step, `indexes` and `numbers` are empty.
    """

    joined: EventBatch
    edges: Sequence[int]
    bases_ns: Sequence[int]
    indexes: Sequence[int]
    numbers: Sequence[int]

    @classmethod
    def of(cls, batch: EventBatch) -> "EventGroup":
        """With one member."""
        if batch.step is None:
            return cls(batch, [0, len(batch)], [batch.base_ns], [], [])
        return cls(batch, [0, len(batch)], [batch.base_ns], [batch.step.ordinal], [batch.step.number])

    def __len__(self) -> int:
        return len(self.bases_ns)

    def sizes(self) -> list[int]:
        """Each member's number of events."""
        return list(map(sub, self.edges[1:], self.edges))

    def member(self, place: int) -> EventBatch:
        if len(self) == 1:
            return self.joined
        events = slice(self.edges[place], self.edges[place + 1])
        return replace(
            self.joined,
            step=StepId(self.indexes[place], self.numbers[place]) if self.indexes else None,
            base_ns=self.bases_ns[place],
            packed={name: values[events] for name, values in self.joined.packed.items()},
        )

    @cached_property
    def cells(self) -> NDArray[np.intp]:
        """Each event's place in a flat table with a row for each member and a column for each op."""
        ops = self.joined.packed["op"]
        if len(self) == 1:
            return ops.astype(np.intp)
        cells: NDArray[np.intp] = np.repeat(np.arange(len(self)) * len(self.joined.op_ids), np.diff(self.edges))
        np.add(cells, ops, out=cells, dtype=np.intp, casting="unsafe")
        return cells


class _Members:
    """Collects one group. `chunks` has the first member's columns, then the second's, and so on."""

    def __init__(self, first: pb.EventColumns, op_ids: bytes) -> None:
        self.first = first
        self.op_ids = op_ids
        self.bases_ns: list[int] = []
        self.indexes: list[int] = []
        self.numbers: list[int] = []
        self.chunks: list[bytes] = []


def decode_groups(messages: Iterable[pb.EventColumns]) -> list[EventGroup]:
    """The loop runs once for each step of a worker, so it reads each field once and builds no object for a step."""
    groups: dict[tuple[Hashable, ...], _Members] = {}
    op_ids = b""
    for place, message in enumerate(messages):
        alike: list[Hashable] = []  # all that the members of a group have in common
        chunks = []
        step = None
        base_ns = 0
        for field, value in message.ListFields():
            if field in COLUMN_NAMES:
                alike += field, value.width
                chunks.append(value.data)
            elif field is _STEP:
                step = value
            elif field is _BASE_NS:
                base_ns = value
            elif field is _OP_IDS:
                op_ids = value
            elif field is _DEVICE:
                alike.append(value)
            elif field.message_type:  # such as memory peaks, which are this member's own
                alike.append(place)
            else:
                alike += field, tuple(value)

        key = (op_ids, step is None, *alike)
        members = groups.get(key) or groups.setdefault(key, _Members(message, op_ids))
        members.bases_ns.append(base_ns)
        members.chunks += chunks
        if step is not None:
            members.indexes.append(step.index)
            members.numbers.append(step.number)
    return [_group_of(members) for members in groups.values()]


def _group_of(members: _Members) -> EventGroup:
    first = decode_events(members.first, decode_op_ids(members.op_ids))
    if len(members.bases_ns) == 1:
        return EventGroup.of(first)

    by_column = {name: members.chunks[place :: len(first.packed)] for place, name in enumerate(first.packed)}
    op_width = first.packed["op"].itemsize
    sizes = [len(chunk) // op_width for chunk in by_column["op"]]
    packed: dict[str, NDArray[Any]] = {}
    for name, chunks in by_column.items():
        dtype = first.packed[name].dtype
        width = dtype.itemsize
        if not all(sizes) or list(map(len, chunks)) != [size * width for size in sizes]:
            raise InputError(f"columns must be of equal length and not empty, and column {name} is not")
        packed[name] = np.frombuffer(b"".join(chunks), dtype)

    return EventGroup(
        joined=replace(first, packed=packed),
        edges=list(accumulate(sizes, initial=0)),
        bases_ns=members.bases_ns,
        indexes=members.indexes,
        numbers=members.numbers,
    )
