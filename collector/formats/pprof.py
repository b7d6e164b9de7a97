"""Figures by stack as a gzipped pprof profile."""

import gzip
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from collector.formats.proto_columns import Bytes, constant, joined, nested, varints
from collector.model.tracing.ops import Frame
from collector.proto.v1.pprof_pb2 import PprofProfile
from collector.proto.v1.tfprof_pb2 import MultiGraphNodeProto

Sample = tuple[tuple[Frame, ...], str, Sequence[int]]
"""A stack with its outermost frame first, a worker or "", and a value for each of `SAMPLE_TYPES`."""

SAMPLE_TYPES = (("time", "microseconds"), ("bytes", "bytes"), ("flops", "count"))
_ROWS_AT_ONCE = 4096
_LARGE_BYTES = 4 * 2**20  # beyond this, good compression would take seconds
_FRAME_NAME = re.compile(r"(.*?):(\d{1,9}):(.*)", re.DOTALL)


class _Writer:
    """Gives each string, function and line its number, once."""

    def __init__(self, sample_types: Iterable[tuple[str, str]]) -> None:
        self._profile = PprofProfile()
        self._strings = {"": 0}
        self._functions: dict[tuple[str, str], int] = {}
        self._locations: dict[Frame, int] = {}
        self._stacks: dict[tuple[Frame, ...], list[int]] = {}
        self._encoded: list[bytes] = []  # further samples
        for name, unit in sample_types:
            self._profile.sample_type.add(type=self._string(name), unit=self._string(unit))
        self._profile.default_sample_type = self._profile.sample_type[0].type

    def add(self, stack: tuple[Frame, ...], values: Sequence[int], **labels: str) -> None:
        """A value past 63 bits saturates. An empty label is left out."""
        if not any(values):
            return
        if stack not in self._stacks:
            self._stacks[stack] = [self._location(frame) for frame in reversed(stack)]
        saturated = [min(value, 2**63 - 1) for value in values]
        sample = self._profile.sample.add(location_id=self._stacks[stack], value=saturated)
        for key, text in labels.items():
            if text:
                sample.label.add(key=self._string(key), str=self._string(text))

    def add_tables(
        self, stacks: Sequence[tuple[Frame, ...]], tables: Iterable[tuple[str, NDArray[np.float64]]]
    ) -> None:
        """As `add` for each row of each worker's table. A fleet has millions, so they are encoded as arrays."""
        locations = [[self._location(frame) for frame in reversed(stack)] for stack in stacks]
        encoded = [PprofProfile.Sample(location_id=ids).SerializeToString() for ids in locations]
        padded = [Bytes.of(encoded[first : first + _ROWS_AT_ONCE]) for first in range(0, len(encoded), _ROWS_AT_ONCE)]
        for worker, table in tables:
            labels = [PprofProfile.Label(key=self._string("worker"), str=self._string(worker))] if worker else []
            label = PprofProfile.Sample(label=labels).SerializeToString()
            for place, some_stacks in enumerate(padded):
                values = table[place * _ROWS_AT_ONCE : (place + 1) * _ROWS_AT_ONCE]
                self._encoded.append(_encoded_samples(some_stacks, values, label))

    def finish(self) -> bytes:
        self._profile.string_table.extend(self._strings)
        data = b"".join([self._profile.SerializeToString(), *self._encoded])
        return gzip.compress(data, compresslevel=6 if len(data) < _LARGE_BYTES else 1, mtime=0)

    def _string(self, text: str) -> int:
        return self._strings.setdefault(text, len(self._strings))

    def _function(self, file: str, name: str) -> int:
        if (file, name) not in self._functions:
            number = self._functions[file, name] = len(self._functions) + 1
            self._profile.function.add(id=number, name=self._string(name), filename=self._string(file))
        return self._functions[file, name]

    def _location(self, frame: Frame) -> int:
        if frame not in self._locations:
            line = PprofProfile.Line(function_id=self._function(frame.file, frame.function), line=frame.line)
            number = self._locations[frame] = len(self._locations) + 1
            self._profile.location.add(id=number, line=[line])
        return self._locations[frame]


def _encoded_samples(stacks: Bytes, values: NDArray[np.float64], label: bytes) -> bytes:
    rows = np.flatnonzero(values.any(axis=1))
    fits = values[rows] < 2.0**63
    saturated = np.where(fits, np.where(fits, values[rows], 0).astype(np.int64), 2**63 - 1)
    packed = nested(PprofProfile.Sample.VALUE_FIELD_NUMBER, [varints(column) for column in saturated.T])
    return joined(nested(PprofProfile.SAMPLE_FIELD_NUMBER, [stacks.take(rows), *packed, constant(label, len(rows))]))


def pprof_of_tables(stacks: Sequence[tuple[Frame, ...]], tables: Iterable[tuple[str, NDArray[np.float64]]]) -> bytes:
    """Each worker, or "", has a table of whole numbers: a row for each stack, a column for each of `SAMPLE_TYPES`."""
    writer = _Writer(SAMPLE_TYPES)
    writer.add_tables(stacks, tables)
    return writer.finish()


def pprof_of_samples(samples: Iterable[Sample]) -> bytes:
    writer = _Writer(SAMPLE_TYPES)
    for stack, worker, values in samples:
        writer.add(stack, values, worker=worker)
    return writer.finish()


def pprof_of_stack_times(times: Iterable[tuple[tuple[Frame, ...], str, str, int]]) -> bytes:
    """Each has a stack, a worker, the source of the samples, and the nanoseconds for which the stack was seen."""
    writer = _Writer([("wall", "nanoseconds")])
    for stack, worker, source, time_ns in times:
        writer.add(stack, [time_ns], worker=worker, source=source)
    return writer.finish()


def pprof_of_code_view(root: MultiGraphNodeProto) -> bytes:
    """The result of a code view. Each node keeps what its children leave of its totals, so the sums are the root's."""
    return pprof_of_samples(_samples(root))


def _samples(root: MultiGraphNodeProto) -> Iterator[Sample]:
    def totals(node: MultiGraphNodeProto) -> tuple[int, ...]:
        return node.total_exec_micros, node.total_requested_bytes, node.total_float_ops

    pending: list[tuple[MultiGraphNodeProto, tuple[Frame, ...]]] = [(root, ())]
    while pending:
        node, stack = pending.pop()
        columns = zip(totals(node), *map(totals, node.children), strict=True)
        yield stack or (_frame(root.name),), "", [max(total - sum(below), 0) for total, *below in columns]
        pending += [(child, (*stack, _frame(child.name))) for child in node.children]


def _frame(name: str) -> Frame:
    match = _FRAME_NAME.fullmatch(name)
    return Frame(match[1], int(match[2]), match[3]) if match else Frame("", 0, name)
