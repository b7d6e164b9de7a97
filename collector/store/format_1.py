"""Reads what format 1 stored. Its journal was an SQLite file, and its checkpoints and step history lack fields.

Each stored thing says which format it is in, and is converted when it is opened. No step depends on another, so a
daemon that is killed halfway just does the rest at its next start.
"""

import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np

from collector.fold.counters import OVERFLOW
from collector.fold.fold import State
from collector.fold.run_state import RunState
from collector.model.history.op_vitals import DEVICE, HOST, op_vital
from collector.model.history.steps import StepRows
from collector.model.history.vital_columns import VitalColumn
from collector.model.profile import StepCounts
from collector.model.ranges import Ranges
from collector.model.tracing.ops import Kind
from collector.model.watching.vitals import Summary
from collector.store.errors import StorageError
from collector.store.files import atomic_file
from collector.store.packing import stored_arrays
from collector.store.segments import Entry, damaged, entry_parts, marked_position, segment_path

_NUMBERS = (
    *("index", "step", "last_step", "arrival_ns", "start_ns", "finish_ns", "finished", "failed", "profiled"),
    *("duration_ns", "cleanup_ns", "overhead_ns", "expected_events", "events"),
)
_KINDS = (Kind.COMPUTE, Kind.COPY, Kind.COLLECTIVE, Kind.INPUT, Kind.RUNTIME)
_STEP_ROW = np.dtype(
    [
        ("worker", "<u8"),
        ("stream", "<u8"),
        *((name, "<i8") for name in _NUMBERS),
        (HOST, "<i8", len(_KINDS)),  # self time by kind
        (DEVICE, "<i8", len(_KINDS)),
    ]
)
_OTHER = "other"


def upgrade_journal(folder: Path, after: int) -> None:
    """Copies what follows a position into a segment. Raises DamagedError, having changed nothing."""
    database = folder / "journal.db"
    if database.exists():
        try:
            with atomic_file(segment_path(folder, after + 1)) as segment:
                segment.writelines(chain.from_iterable(map(entry_parts, _journal_entries(database, after))))
            database.unlink()
        except OSError as error:
            raise StorageError(f"cannot convert {database}: {error.strerror}") from None
    for companion in folder.glob("journal.db-*"):
        companion.unlink()


def _journal_entries(database: Path, after: int) -> Iterator[Entry]:
    end = after
    for position, checksum, data in _journal_rows(database, after):
        if position != end + 1 or not isinstance(data, bytes) or checksum != zlib.crc32(data, position % 2**32):
            raise damaged(database.parent, f"entry {end + 1} is missing or fails its checksum")
        yield Entry(position, msgspec.msgpack.decode(data))
        end = position
    if marked_position(database.parent) > end:  # SQLite takes a damaged write-ahead log for a short one
        raise damaged(database.parent, f"entry {end + 1} is missing")


def _journal_rows(database: Path, after: int) -> Iterator[tuple[int, int, object]]:
    try:
        # Read-only, since a writer would fold a damaged write-ahead log into the database and remove the evidence.
        with closing(sqlite3.connect(f"{database.resolve().as_uri()}?mode=ro", uri=True)) as db:
            if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'entries'").fetchone():
                yield from db.execute("SELECT * FROM entries WHERE position > ? ORDER BY position", (after,))
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        raise damaged(database.parent, str(error)) from None


def read_steps(data: bytes) -> StepRows:
    """A chunk of step history, which was one array of fixed rows."""
    (raw,) = stored_arrays(data)
    old = np.frombuffer(raw, _STEP_ROW)
    steps = np.where(old["events"] > 0, np.maximum(old["finished"], 1), 0).astype(np.int32)

    vitals = {}
    for side, side_steps in ((HOST, steps), (DEVICE, steps * old[DEVICE].any(axis=1))):
        for place, kind in enumerate(_KINDS):
            vitals[op_vital(side, kind)] = VitalColumn(Summary.SUM, old[side][:, place].copy(), side_steps)

    # Format 1 did not record which collectives ran beside compute. On a host they count as waits, as they did then.
    # On a device most do not, so the wait stays unknown, and the retained events give it where they reach.
    vitals[op_vital(HOST, "wait")] = vitals[op_vital(HOST, Kind.COLLECTIVE)]
    on_device = vitals[op_vital(DEVICE, Kind.COLLECTIVE)]
    no_collectives = on_device.values == 0
    vitals[op_vital(DEVICE, "wait")] = on_device.where(no_collectives, VitalColumn.unknown(Summary.SUM, len(old)))

    columns = {name: old[name].copy() for name in ("worker", "stream", *_NUMBERS)}
    return StepRows(columns, {name: column for name, column in vitals.items() if column.steps.any()})


def upgrade_state(state: State) -> None:
    """Completes a checkpoint's state, in which the fields that are new have their defaults."""
    for run in state.runs.values():
        run.table.kind_since = np.zeros(len(run.table.ids), np.int64)
        if len(run.table.ids) > state.bounds.max_ops:  # what was counted as "other" so far stays under that name
            run.table.or_other(run.table.ids)
        _part_overflow_from_other(run)
        for worker in run.workers.values():
            worker.step_numbers = _likely_steps(run.step_numbers, worker.counts)


def _part_overflow_from_other(run: RunState) -> None:
    counters = run.counters
    counters.types = {OVERFLOW if name == _OTHER else name: place for name, place in counters.types.items()}
    if _OTHER in counters.worker_ns:
        is_a_worker = _OTHER in run.workers
        counters.worker_ns[OVERFLOW] = [0.0] * len(Kind) if is_a_worker else counters.worker_ns.pop(_OTHER)


def _likely_steps(of_run: Ranges, counts: StepCounts) -> Ranges:
    """Format 1 kept only how many steps a worker ran, and its last. So these are as many of the run's, up to that."""
    if not counts.finished:
        return of_run.copy() if counts.profiled else Ranges()
    up_to_last = of_run.within(0, counts.last_step)
    if up_to_last.size <= counts.finished:
        return up_to_last

    numbers = Ranges()
    missing = counts.finished
    for first, last in reversed(up_to_last.spans()):
        numbers.add(max(first, last - missing + 1), last)
        missing = max(missing - (last - first + 1), 0)
    return numbers
