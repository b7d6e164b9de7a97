"""The tiers that live on disk: step history, op history and retained events, each within its budget."""

import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

from collector.fold.fold import Changes
from collector.fold.recent import Recent
from collector.model.events import EventBatch
from collector.model.profile import WorkerEvents, in_order
from collector.model.steps import OpWindow, StepRows, coarsen_steps, merge_steps
from collector.store.errors import DamagedError, StorageError
from collector.store.packing import pack, unpack

_MAX_STEP_CHUNKS = 200
_MAX_EVENT_BLOCKS = 10_000  # of one worker; each write looks at them all

_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = INCREMENTAL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = OFF;
CREATE TABLE IF NOT EXISTS progress (id INTEGER PRIMARY KEY, position INTEGER);
CREATE TABLE IF NOT EXISTS steps (run TEXT, size INTEGER, data BLOB);
CREATE INDEX IF NOT EXISTS steps_by_run ON steps (run, size);
CREATE TABLE IF NOT EXISTS windows (run TEXT, first INTEGER, last INTEGER, arrival_ns INTEGER, data BLOB);
CREATE INDEX IF NOT EXISTS windows_by_run ON windows (run, first, last, arrival_ns);
CREATE TABLE IF NOT EXISTS events (run TEXT, worker TEXT, step TEXT, number INTEGER, size INTEGER, data BLOB);
CREATE INDEX IF NOT EXISTS events_by_worker ON events (run, worker, step, number, size);
"""


@dataclass(frozen=True, slots=True)
class Budgets:
    """For each run."""

    step_rows: int
    op_history_steps: int  # kept singly; half as many windows hold all that is older
    retained_steps: int  # for each worker
    retained_bytes: int


class Archive:
    """Blocking, and for one thread at a time. Each write names its journal position, so that a replay repeats none."""

    def __init__(self, path: Path, budgets: Budgets) -> None:
        self._path, self._budgets = path, budgets
        self._shares: dict[str, int] = {}  # a worker's bytes for events, by run, as of the last write
        with self._errors():
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.executescript(_SCHEMA)
            self.position: int = self._db.execute("SELECT coalesce(max(position), 0) FROM progress").fetchone()[0]

    def close(self) -> None:
        self._db.close()

    def copy_to(self, path: Path) -> None:
        with self._errors():
            self._db.execute("VACUUM INTO ?", (str(path),))

    def write(self, changes: Changes, position: int, workers: dict[str, int]) -> None:
        """All or nothing. `workers` has each run's number of workers, who share its budget for events."""
        shares = {run: self._budgets.retained_bytes // max(count, 1) for run, count in workers.items()}
        with self._errors(), self._db:
            for run in changes.deleted:
                for table in ("steps", "windows", "events"):
                    self._db.execute(f"DELETE FROM {table} WHERE run = ?", (run,))
            for run, recent in changes.recent.items():
                self._add_steps(run, recent)
                self._add_windows(run, recent.windows.values())
                self._add_events(run, recent.events, shares[run])
            self._db.execute("INSERT OR REPLACE INTO progress VALUES (0, ?)", (position,))
        self.position, self._shares = position, shares
        if changes.deleted:
            with suppress(sqlite3.OperationalError):  # the space is reused in any case
                self._db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE);")

    def steps(self, run: str) -> StepRows:
        with self._errors():
            chunks = self._db.execute("SELECT data FROM steps WHERE run = ?", (run,))
            return merge_steps(unpack(data, _Chunk).rows for (data,) in chunks)

    def windows(self, run: str, first: int, last: int) -> tuple[OpWindow, ...]:
        with self._errors():
            query = "SELECT data FROM windows WHERE run = ? AND last >= ? AND first <= ? ORDER BY first, last"
            return tuple(unpack(data, OpWindow) for (data,) in self._db.execute(query, (run, first, last)))

    def events(self, run: str, workers: Collection[str], first: int, last: int) -> tuple[WorkerEvents, ...]:
        """Those of a range of steps, and those outside every step."""
        query = "SELECT data FROM events WHERE run = ? AND worker = ? AND (number IS NULL OR number BETWEEN ? AND ?)"
        with self._errors():
            rows = (row for worker in workers for row in self._db.execute(query, (run, worker, first, last)))
            return in_order(_sharing_op_ids(unpack(data, WorkerEvents) for (data,) in rows))

    def _add_steps(self, run: str, recent: Recent) -> None:
        if not recent.rows:
            return
        rows = recent.steps()
        chunks, size = self._db.execute("SELECT count(*), total(size) FROM steps WHERE run = ?", (run,)).fetchone()
        if chunks >= _MAX_STEP_CHUNKS or size + len(rows) > self._budgets.step_rows:
            rows = coarsen_steps(merge_steps([self.steps(run), rows]), self._budgets.step_rows * 7 // 8)
            self._db.execute("DELETE FROM steps WHERE run = ?", (run,))
        self._db.execute("INSERT INTO steps VALUES (?, ?, ?)", (run, len(rows), pack(_Chunk(rows))))

    def _add_windows(self, run: str, new: Collection[OpWindow]) -> None:
        """Decides on the windows first, so that only those that change are read, and each is written once."""
        if not new:
            return
        members: dict[tuple[int, int], list[int | OpWindow]] = defaultdict(list)
        arrivals: dict[tuple[int, int], int] = {}
        query = "SELECT rowid, first, last, arrival_ns FROM windows WHERE run = ?"
        stored = self._db.execute(query, (run,)).fetchall()
        for member, first, last, arrival_ns in stored + [(w, w.first_step, w.last_step, w.arrival_ns) for w in new]:
            members[first, last].append(member)
            arrivals[first, last] = arrival_ns
        for spans in _plan_windows(arrivals, self._budgets.op_history_steps):
            group = [member for span in spans for member in members[span]]
            if len(group) > 1 or isinstance(group[0], OpWindow):
                window = reduce(OpWindow.merge, map(self._take_window, group))
                values = (run, window.first_step, window.last_step, window.arrival_ns, pack(window))
                self._db.execute("INSERT INTO windows VALUES (?, ?, ?, ?, ?)", values)

    def _take_window(self, member: int | OpWindow) -> OpWindow:
        if isinstance(member, OpWindow):
            return member
        (data,) = self._db.execute("SELECT data FROM windows WHERE rowid = ?", (member,)).fetchone()
        self._db.execute("DELETE FROM windows WHERE rowid = ?", (member,))
        return unpack(data, OpWindow)

    def _add_events(self, run: str, new: list[WorkerEvents], share_bytes: int) -> None:
        """Decides what stays first, so that events that are old already are never written."""
        by_worker: dict[str, list[WorkerEvents]] = defaultdict(list)
        if share_bytes != self._shares.get(run):  # more workers share the budget, so those that have left get less too
            query = "SELECT worker FROM events WHERE run = ? GROUP BY worker HAVING total(size) > ?"
            by_worker.update((worker, []) for (worker,) in self._db.execute(query, (run, share_bytes)))
        for events in new:
            by_worker[events.worker].append(events)
        for worker, added in by_worker.items():
            query = "SELECT rowid, step, size FROM events WHERE run = ? AND worker = ? ORDER BY rowid"
            stored = self._db.execute(query, (run, worker)).fetchall()
            blocks = [row[1:] for row in stored] + [(_step_key(events), events.batch.nbytes) for events in added]
            kept = _plan_events(blocks, self._budgets.retained_steps, share_bytes)
            expired = [row[:1] for place, row in enumerate(stored) if place not in kept]
            self._db.executemany("DELETE FROM events WHERE rowid = ?", expired)
            for place, events in enumerate(added, len(stored)):
                if place in kept:
                    number = events.batch.step and events.batch.step.number
                    values = (run, worker, blocks[place][0], number, blocks[place][1], pack(events))
                    self._db.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", values)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise StorageError(f"cannot use {self._path}: {error}") from None
        except (sqlite3.DatabaseError, DamagedError) as error:
            raise DamagedError(
                f"{self._path} is damaged; restore a backup, or stop the daemon and move {self._path.name}* elsewhere, "
                "which keeps the totals and gives up history and retained events"
            ) from error


@dataclass(frozen=True, slots=True)
class _Chunk:
    rows: StepRows


def _plan_windows(arrivals: dict[tuple[int, int], int], singles: int) -> list[list[tuple[int, int]]]:
    """Groups step ranges: the newest steps stay alone, and the rest fall into windows aligned to a power of two."""
    newest = sorted((span for span in arrivals if span[0] == span[1]), key=lambda span: (arrivals[span], span))
    alone = set(newest[-singles:])
    old = sorted(arrivals.keys() - alone)
    shift = max(((first ^ last).bit_length() for first, last in old), default=0)
    while len({first >> shift for first, _ in old}) > max(singles // 2, 1):
        shift += 1
    groups: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for span in old:
        groups[span[0] >> shift].append(span)
    return [*groups.values(), *([span] for span in alone)]


def _plan_events(blocks: list[tuple[str | None, int]], max_steps: int, max_bytes: int) -> set[int]:
    """Which of one worker's blocks (step, size; oldest first) stay: whole steps, newest first, while they fit.

    A block outside every step stands alone. A newest step that outgrows the budget by itself keeps its newest blocks.
    """
    units: dict[str | int, list[int]] = defaultdict(list)
    for place in range(len(blocks))[: -_MAX_EVENT_BLOCKS - 1 : -1]:
        units[blocks[place][0] or place].append(place)
    kept: set[int] = set()
    for key, places in units.items():
        max_steps -= isinstance(key, str)
        if isinstance(key, str) and max_steps < 0:
            continue
        if kept and sum(blocks[place][1] for place in places) > max_bytes:
            break
        for place in places:
            if kept and blocks[place][1] > max_bytes:
                return kept
            kept.add(place)
            max_bytes -= blocks[place][1]
    return kept


def _step_key(events: WorkerEvents) -> str | None:
    return events.batch.step and f"{events.stream:x}.{events.batch.step.ordinal}"


def _sharing_op_ids(loaded: Iterator[WorkerEvents]) -> Iterator[WorkerEvents]:
    """Most steps run the same ops, whose ids are nearly half of a step's bytes."""
    shared: dict[bytes, EventBatch] = {}
    for events in loaded:
        first = shared.setdefault(events.batch.op_ids.tobytes(), events.batch)
        yield replace(events, batch=replace(events.batch, op_ids=first.op_ids))
