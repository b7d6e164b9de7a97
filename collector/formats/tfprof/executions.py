"""Each op's executions as tfprof's `ExecProfile` messages. A fleet has millions, so they are encoded as arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.formats import proto_columns as wire
from collector.formats.proto_columns import Bytes
from collector.model.tracing.events import EventBatch
from collector.proto.v1.tfprof_pb2 import ExecMemory, ExecProfile, ExecTime, Tuple

MEMORY = ("requested_bytes", "peak_bytes", "residual_bytes", "output_bytes")

_OUTSIDE = -1  # in place of a step's place
_ROWS_AT_ONCE = 16_384

_Columns = dict[str, NDArray[Any]]


class Core(NamedTuple):
    device: str
    is_accelerator: bool


@dataclass(slots=True)
class Executions:
    """Of one op. `runners` are the places of the cores that ran it, and `by_step` has serialized `ExecProfile`s."""

    runners: list[int] = field(default_factory=list)
    runs: int = 0
    flops: int = 0
    by_step: dict[int, bytes] = field(default_factory=dict)


def executions_by_op(
    op_ids: Sequence[int], batches: Sequence[tuple[int, EventBatch]], cores: Sequence[Core], steps: Sequence[int]
) -> Iterator[Executions]:
    """One for each op, in their order. Each batch comes after the place of its core."""
    if not batches:
        yield from (Executions() for _ in op_ids)
        return
    columns = _sorted_columns(op_ids, batches, len(cores), steps)
    first_rows = np.searchsorted(columns["op"], np.arange(len(op_ids) + 1))
    encoder = _Encoder(cores, steps)
    first = 0
    while first < len(op_ids):
        fitting = int(np.searchsorted(first_rows, first_rows[first] + _ROWS_AT_ONCE, "right")) - 1
        stop = max(fitting, first + 1)
        rows = slice(first_rows[first], first_rows[stop])
        by_op = encoder.encode({name: values[rows] for name, values in columns.items()})
        yield from (by_op.get(op) or Executions() for op in range(first, stop))
        first = stop


def _sorted_columns(
    op_ids: Sequence[int], batches: Sequence[tuple[int, EventBatch]], cores: int, steps: Sequence[int]
) -> _Columns:
    """A row for each event, ordered by the places of its op, its step and its core."""
    place_of_op = {op_id: place for place, op_id in enumerate(op_ids)}
    place_of_step = {number: place for place, number in enumerate(steps)}
    tables = {id(batch.op_ids): batch.op_ids for _, batch in batches}  # batches share them
    unwritten = len(op_ids)
    places = {
        key: np.array([place_of_op.get(one, unwritten) for one in ids.tolist()], np.int32)
        for key, ids in tables.items()
    }
    sizes = [len(batch) for _, batch in batches]

    op = np.concatenate([places[id(batch.op_ids)][batch.packed["op"]] for _, batch in batches])
    core = np.repeat(np.array([core for core, _ in batches], np.int32), sizes)
    own_steps = [place_of_step[batch.step.number] if batch.step else _OUTSIDE for _, batch in batches]
    step = np.repeat(np.array(own_steps, np.int32), sizes)
    if _OUTSIDE in own_steps:
        step = np.where(step == _OUTSIDE, _oldest_steps(op, step, unwritten + 1)[op], step)

    order = np.argsort((op.astype(np.int64) * len(steps) + step) * cores + core, kind="stable")
    columns = {"op": op[order], "step": step[order], "core": core[order]}
    columns["time_ns"] = np.concatenate([_times_ns(batch) for _, batch in batches])[order]
    for name in ("start_ns", "flops", *MEMORY):
        if any(name in batch.packed for _, batch in batches):
            columns[name] = np.concatenate([batch.column(name) for _, batch in batches])[order]
    return columns


def _oldest_steps(op: NDArray[np.int32], step: NDArray[np.int32], ops: int) -> NDArray[np.int32]:
    """For each op the oldest step in which it ran, or else the oldest of all."""
    never = np.iinfo(np.int32).max
    oldest = np.full(ops, never, np.int32)
    np.minimum.at(oldest, op, np.where(step == _OUTSIDE, never, step))
    oldest[oldest == never] = 0
    return oldest


def _times_ns(batch: EventBatch) -> NDArray[np.int64]:
    if "micros" not in batch.packed:
        return batch.column("self_ns")
    micros = batch.column("micros").clip(max=2**52)
    return np.where(micros > 0, micros * 1000, batch.column("self_ns"))


class _Encoder:
    def __init__(self, cores: Sequence[Core], steps: Sequence[int]) -> None:
        self._steps = steps
        self._is_accelerator = np.array([core.is_accelerator for core in cores])
        self._openings = Bytes.of([_opening_of(core) for core in cores])
        self._keys = Bytes.of([wire.field_of_bytes(1, core.device.encode()) + wire.tag_of_bytes(2) for core in cores])

    def encode(self, columns: _Columns) -> dict[int, Executions]:
        """Takes all rows of some ops. Returns by the ops' places."""
        op, step, core = columns["op"], columns["step"], columns["core"]
        if not len(op):
            return {}
        opens_op = np.r_[True, op[1:] != op[:-1]]
        opens_step = opens_op | np.r_[True, step[1:] != step[:-1]]
        opens_core = opens_step | np.r_[True, core[1:] != core[:-1]]
        op_rows, step_rows = np.flatnonzero(opens_op), np.flatnonzero(opens_step)

        # An op with both sides launched its own kernels, and they are not further runs of it.
        on_host = ~self._is_accelerator[core]
        is_run = on_host | ~np.logical_or.reduceat(on_host, op_rows)[np.cumsum(opens_op) - 1]
        by_op = {}
        for first, stop in pairwise([*op_rows.tolist(), len(op)]):
            runners = core[first:stop][is_run[first:stop]]
            flops = sum(columns["flops"][first:stop].tolist()) if "flops" in columns else 0
            by_op[int(op[first])] = Executions(np.flatnonzero(np.bincount(runners)).tolist(), len(runners), flops)

        starts_us = columns["start_ns"] // 1000
        times_us = _rounded_us(columns["time_ns"], opens_op)
        ends_us = starts_us + times_us
        times = _by_step(self._times(core, opens_core, starts_us, times_us), step_rows)
        memory = _by_step(_memory(columns, ends_us), step_rows)
        run_counts = np.add.reduceat(is_run, step_rows, dtype=np.int64).tolist()
        firsts_us = np.minimum.reduceat(starts_us, step_rows).tolist()
        lasts_us = np.maximum.reduceat(ends_us, step_rows).tolist()
        for place, (own_op, own_step) in enumerate(zip(op[step_rows].tolist(), step[step_rows].tolist(), strict=True)):
            span = ExecProfile(
                run_count=run_counts[place], all_start_micros=firsts_us[place], latest_end_micros=lasts_us[place]
            )
            by_op[own_op].by_step[self._steps[own_step]] = span.SerializeToString() + times[place] + memory[place]
        return by_op

    def _times(
        self, core: NDArray[Any], opens_core: NDArray[np.bool_], starts_us: NDArray[Any], times_us: NDArray[Any]
    ) -> list[Bytes]:
        """Each execution's start and time. A core's first in a step also opens the core's entry in the map."""
        pair = wire.nested(Tuple.INT64_VALUES_FIELD_NUMBER, [wire.varints(starts_us), wire.varints(times_us)])
        execution = wire.nested(ExecTime.TIMES_FIELD_NUMBER, pair)

        value_sizes = np.zeros(len(core), np.int64)
        value_sizes[opens_core] = np.add.reduceat(wire.size_of(execution), np.flatnonzero(opens_core))
        key_and_size = [self._keys.take(core), wire.varints(value_sizes)]
        entry_sizes = wire.size_of(key_and_size) + value_sizes
        header = [self._openings.take(core), wire.varints(entry_sizes), *key_and_size]
        return [*(piece.only(opens_core) for piece in header), *execution]


def _opening_of(core: Core) -> bytes:
    """The core's entry in `devices`, and the tag of its entry in the map of its side."""
    side = ExecProfile.ACCELERATOR_EXECS_FIELD_NUMBER if core.is_accelerator else ExecProfile.CPU_EXECS_FIELD_NUMBER
    return ExecProfile(devices=[core.device]).SerializeToString() + wire.tag_of_bytes(side)


def _rounded_us(times_ns: NDArray[np.int64], opens_op: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Rounding the running sum keeps an op's total true, even if each execution takes less than a microsecond."""
    whole_us, rest_ns = np.divmod(times_ns, 1000)
    running_ns = np.cumsum(rest_ns)
    running_ns -= (running_ns - rest_ns)[opens_op][np.cumsum(opens_op) - 1]
    carried_us: NDArray[np.int64] = (running_ns + 500) // 1000 - (running_ns - rest_ns + 500) // 1000
    return carried_us + whole_us


def _memory(columns: Mapping[str, NDArray[Any]], ends_us: NDArray[np.int64]) -> list[Bytes]:
    figures = {name: columns[name] for name in MEMORY if name in columns}
    if not figures:
        return []
    fields = ExecMemory.DESCRIPTOR.fields_by_name
    pieces = wire.numbers(ExecMemory.MEMORY_MICROS_FIELD_NUMBER, ends_us)
    for name, values in figures.items():
        pieces += wire.numbers(fields[name].number, values)
    has_any = np.any(list(figures.values()), axis=0)
    return [piece.only(has_any) for piece in wire.nested(ExecProfile.MEMORY_EXECS_FIELD_NUMBER, pieces)]


def _by_step(pieces: Sequence[Bytes], step_rows: NDArray[np.intp]) -> list[bytes]:
    if not pieces:
        return [b""] * len(step_rows)
    data = wire.joined(pieces)
    ends = np.cumsum(np.add.reduceat(wire.size_of(pieces), step_rows)).tolist()
    return [data[start:stop] for start, stop in pairwise([0, *ends])]
