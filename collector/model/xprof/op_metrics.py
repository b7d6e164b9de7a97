"""`OpMetricsDb`s into ops and totals, and a profile back into one.

A row's metadata goes into its op, its figures into columns, and the database's own sums into scalars. Figures that
events do not have live in columns named `xprof/<field>` and `memory/<space>/<direction>`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf.message import Message

from collector.model.errors import InputError, LimitError
from collector.model.profile import Profile
from collector.model.tracing.ops import Op
from collector.model.tracing.totals import NO_MINIMUM, Column, Totals
from collector.model.xprof.combiner import (
    DB_SUMS,
    PRECISION_SUMS,
    ROW_FLAGS,
    ROW_FLOAT_SUMS,
    ROW_INTEGER_SUMS,
    OpMetricsDbCombiner,
    largest,
)
from collector.model.xprof.kinds import kind_of_row, remove_stated_kind, state_kind
from collector.proto.v1.op_metrics_pb2 import OpMetrics, OpMetricsDb

IDLE = "IDLE"
MAX_CHILD_DEPTH = 16  # protobuf parses 100 levels; each generation takes two, and the envelopes some more
_MAX_DOUBLE = 1e200  # no number of sums takes this to infinity
_MEMORY_SPACES = {*range(64), 2**31 - 2, 2**31 - 1}  # each makes columns; the last two are XProf's "on chip" and "all"
_DOUBLES = (*ROW_FLOAT_SUMS, "vdd_energy_j")
_OWN_COLUMNS = ("normalized_time_ps", "flops", "model_flops", "dma_stall_ps", *ROW_FLAGS, *_DOUBLES)


def check(db: OpMetricsDb) -> None:
    """Raises InputError unless `totals_of` can take the database and every sum with it stays meaningful."""
    for row in db.metrics_db:
        if not row.name:
            raise InputError("a row of the OpMetricsDb has no name")
        where = f"row {row.name[:80]!r} of the OpMetricsDb"
        if row.min_time_ps >= NO_MINIMUM and row.occurrences:
            raise InputError(f"{where} has a min_time_ps of over 100 days")
        for field in _DOUBLES:
            if not 0 <= getattr(row, field) <= _MAX_DOUBLE:
                raise InputError(f"{where} has {field} = {getattr(row, field)}; it must be from 0 to {_MAX_DOUBLE}")
        for entry in row.memory_accessed_breakdown:
            if entry.operation_type not in OpMetrics.MemoryAccessed.OperationType.values():
                raise InputError(f"{where} has the unknown operation_type {entry.operation_type}")
            if entry.memory_space not in _MEMORY_SPACES:
                raise LimitError(f"{where} names memory space {entry.memory_space}; the limit is 63")
    generation = list(db.metrics_db)
    for _ in range(MAX_CHILD_DEPTH + 1):
        generation = [child for row in generation for child in row.children.metrics_db]
    if generation:
        raise LimitError(f"the children of an OpMetricsDb's rows may nest at most {MAX_CHILD_DEPTH} deep")


def split(db: OpMetricsDb, max_bytes: int) -> list[OpMetricsDb]:
    """Pieces that combine to `db`, at least one. Only a piece of a single row can be larger than `max_bytes`."""
    if db.ByteSize() <= max_bytes:
        return [db]
    sums: dict[str, Any] = {field.name: value for field, value in db.ListFields() if field.name != "metrics_db"}
    pieces = [OpMetricsDb(**sums)]
    used = pieces[0].ByteSize()
    for row in db.metrics_db:
        size = row.ByteSize() + 6  # its tag and length
        if used + size > max_bytes:
            pieces.append(OpMetricsDb())
            used = 0
        pieces[-1].metrics_db.append(row)
        used += size
    return pieces


def totals_of(db: OpMetricsDb) -> tuple[list[Op], Totals]:
    """What a checked database adds to its core. Idle time is no op, so that row goes into the scalars."""
    scalars = defaultdict(int, {field: getattr(db, field) for field in DB_SUMS})
    scalars.update({field: getattr(db.precision_stats, field) for field in PRECISION_SUMS})
    rows = []
    for row in db.metrics_db:
        if (row.hlo_module_id, row.name, row.occurrences) == (0, IDLE, 0):
            for field in ROW_INTEGER_SUMS:
                scalars[f"{IDLE}/{field}"] += getattr(row, field)
        else:
            rows.append(row)
            scalars["rows_self_ps"] += row.self_time_ps

    columns: dict[str, Column] = {}
    for index, row in enumerate(rows):
        for name, value in _figures(row):
            if value:
                if name not in columns:
                    columns[name] = np.zeros(len(rows), float if isinstance(value, float) else object)
                columns[name][index] += value
    columns["min_ps"] = np.array([row.min_time_ps if row.occurrences else NO_MINIMUM for row in rows], np.int64)
    for name in ("count", "total_ns", "self_ns"):
        columns.setdefault(name, np.zeros(len(rows), np.int64))
    ops = [_op_of(row) for row in rows]
    op_ids = np.array([op.id for op in ops], np.uint64)
    return ops, Totals.of_rows(op_ids, columns, {name: value for name, value in scalars.items() if value})


def export(profile: Profile) -> tuple[OpMetricsDb, list[str]]:
    """The profile as XProf would hold it, by falling self time, and a warning for each field that saturated."""
    totals = profile.totals()
    ops = [profile.op(op_id) for op_id in totals.op_ids.tolist()]
    keys = {key: index for index, key in enumerate(sorted({(op.module_id, op.name) for op in ops} | {(0, IDLE)}))}
    key_of = np.array([keys[op.module_id, op.name] for op in ops], np.intp)
    rows = [OpMetrics(hlo_module_id=module_id, name=name) for module_id, name in keys]
    figures: list[dict[str, Any]] = [defaultdict(int) for _ in keys]

    columns = {name: values.tolist() for name, values in totals.columns.items()}
    for index, (op, key) in enumerate(zip(ops, key_of.tolist(), strict=True)):
        metadata = OpMetrics.FromString(op.xprof_row)
        metadata.category = op.type
        OpMetricsDbCombiner.copy_metadata(metadata, rows[key])
        _add_op(op, defaultdict(int, {name: values[index] for name, values in columns.items()}), figures[key])
    # Ops of one name share a row, which takes the kind of the one with the most time.
    by_rising_time = np.argsort(totals["self_ns"], kind="stable").tolist()
    for key, kind in {int(key_of[index]): ops[index].kind for index in by_rising_time}.items():
        state_kind(rows[key], kind)

    cores = np.zeros(len(keys), np.int64)
    sums = defaultdict(int, {field: totals.scalars.get(field, 0) for field in (*DB_SUMS, *PRECISION_SUMS)})
    sums["total_time_ps"] = sums["total_op_time_ps"] = 0
    idle = figures[keys[0, IDLE]]
    for core in profile.cores():
        ran = core.totals.op_ids[(core.totals["count"] > 0) | (core.totals["total_ns"] > 0)]
        cores[np.unique(key_of[np.searchsorted(totals.op_ids, ran)])] += 1
        total_ps, op_ps = _core_times(core.totals, profile.workers[core.worker].counts.profiled_ns)
        sums["total_time_ps"] += total_ps
        sums["total_op_time_ps"] += op_ps
        for field in ROW_INTEGER_SUMS:
            least = total_ps - op_ps if field in ("time_ps", "self_time_ps") else 0
            idle[field] += max(core.totals.scalars.get(f"{IDLE}/{field}", 0), least)
    rows[keys[0, IDLE]].category = rows[keys[0, IDLE]].category or IDLE

    db, saturated = OpMetricsDb(), set[str]()
    db.precision_stats.SetInParent()
    _set(db.precision_stats, {field: sums.pop(field) for field in PRECISION_SUMS}, saturated)
    _set(db, sums, saturated)
    for row, values, count in zip(rows, figures, cores.tolist(), strict=True):
        for name in sorted(name for name in values if name.startswith("memory/")):
            _, space, direction = name.split("/")
            entry = row.memory_accessed_breakdown.add(memory_space=int(space), operation_type=int(direction))
            _set(entry, {"bytes_accessed": values.pop(name)}, saturated)
        _set(row, {**values, "num_cores": count}, saturated)
    db.metrics_db.extend(sorted(rows, key=lambda row: (row.name == IDLE, -row.self_time_ps)))
    return db, [
        f"{field} is too large for an OpMetricsDb and stays at {largest(field)}; select fewer cores for the exact sum."
        for field in sorted(saturated)
    ]


def _op_of(row: OpMetrics) -> Op:
    metadata = OpMetrics()
    OpMetricsDbCombiner.copy_metadata(row, metadata)
    metadata.category = ""  # it is the op's type
    remove_stated_kind(metadata)
    kind = kind_of_row(row)
    return Op(row.name, row.category, module_id=row.hlo_module_id, kind=kind, xprof_row=metadata.SerializeToString())


def _figures(row: OpMetrics) -> Iterator[tuple[str, float]]:
    yield "count", row.occurrences
    yield from zip(("total_ns", "total_ps"), divmod(row.time_ps, 1000), strict=True)
    yield from zip(("self_ns", "self_ps"), divmod(row.self_time_ps, 1000), strict=True)
    yield "flops", row.flops
    yield "bytes_accessed", row.bytes_accessed
    for field in _OWN_COLUMNS:
        yield f"xprof/{field}", getattr(row, field)
    for entry in row.memory_accessed_breakdown:
        yield f"memory/{entry.memory_space}/{entry.operation_type}", entry.bytes_accessed


def _add_op(op: Op, columns: Mapping[str, Any], row: dict[str, Any]) -> None:
    """Adds one op's totals to the figures of its row, which go by the row's field names."""
    count = columns["count"]
    if count and columns.get("min_ps", NO_MINIMUM) != NO_MINIMUM:
        row["min_time_ps"] = min(row.get("min_time_ps", NO_MINIMUM), columns["min_ps"])
    row["occurrences"] += count
    row["time_ps"] += columns["total_ns"] * 1000 + columns["total_ps"]
    row["self_time_ps"] += columns["self_ns"] * 1000 + columns["self_ps"]
    row["bytes_accessed"] += columns["bytes_accessed"] or op.bytes_accessed * count
    # Events know one count of flops, and XProf's tools read any of its four.
    event_flops = (columns["flops"] or op.flops * count) - columns["xprof/flops"]
    for field in ("flops", "model_flops", "flops_v2", "model_flops_v2"):
        row[field] += event_flops
    for name, value in columns.items():
        if value and name.startswith(("xprof/", "memory/")):
            row[name.removeprefix("xprof/")] += value


def _core_times(totals: Totals, profiled_ns: int) -> tuple[int, int]:
    """A core's total time and op time. Databases state their own; events were watched for the profiled steps."""
    rows_ps = totals.scalars.get("rows_self_ps", 0)
    events_ps = max(totals.sum("self_ns") * 1000 + totals.sum("self_ps") - rows_ps, 0)
    op_ps = totals.scalars.get("total_op_time_ps") or rows_ps
    total_ps = totals.scalars.get("total_time_ps") or op_ps + totals.scalars.get(f"{IDLE}/time_ps", 0)
    return total_ps + (events_ps and max(events_ps, profiled_ns * 1000)), op_ps + events_ps


def _set(message: Message, values: Mapping[str, Any], saturated: set[str]) -> None:
    for field, value in values.items():
        if field in ROW_FLAGS:
            value = bool(value)
        elif field in _DOUBLES:
            value = float(value)
        elif value > largest(field):
            value = largest(field)
            saturated.add(field)
        setattr(message, field, value)
