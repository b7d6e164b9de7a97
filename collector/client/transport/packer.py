"""Turns raw entries into checked, serialized pieces of batches."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from collector.client.notices import warn_once
from collector.client.transport.definitions import Definitions
from collector.client.transport.entries import Deferred, Entry, NodeEntry, Status, TimedOp, timed_op
from collector.client.transport.outbox import Outbox
from collector.model.events import EventBatch, StepId
from collector.model.ops import Op
from collector.model.recording import Recording, Step
from collector.proto.v1.batch_pb2 import Batch, Idle
from collector.proto.v1.step_stats_pb2 import NodeExecStats
from collector.wire.batches import cut
from collector.wire.limits import Limits
from collector.wire.node_stats import NodeEvent, node_event, node_events, node_op
from collector.wire.validation import check_recording

T = TypeVar("T")

_LIMITS = Limits()
_MAX_HELD_EVENTS = 50_000
_MAX_HELD_SECONDS = 2.0
_MAX_HELD_RECORDS = 64
_MAX_TEXT_LENGTH = 32_768  # of a label or details; an event too large for a batch would take its whole step with it
_MIN_OVERDUE_SECONDS = 5.0


@dataclass(slots=True)
class _OpenStep:
    """Events are by device."""

    since: float = field(default_factory=time.monotonic)
    ops: dict[int, Op] = field(default_factory=dict)  # by `id()`, which is quicker than hashing an op
    nodes: defaultdict[str, list[NodeEvent]] = field(default_factory=lambda: defaultdict(list))
    timed: defaultdict[str, list[tuple[int, TimedOp]]] = field(default_factory=lambda: defaultdict(list))
    count: int = 0


class Packer:
    """Holds a step's events until it ends, so that it travels, or is dropped, as a whole. For one thread at a time.

    Nothing here raises: what cannot be used is left out with a warning, and takes nothing else with it.
    """

    def __init__(self, outbox: Outbox, definitions: Definitions) -> None:
        self._outbox, self._definitions = outbox, definitions
        self._open: defaultdict[StepId | None, _OpenStep] = defaultdict(_OpenStep)
        self._records: list[Step] = []  # of steps without events
        self._last_step: Step | None = None
        self._overdue_at = math.inf

    def add(self, entry: Entry) -> None:
        try:
            if isinstance(entry, Step):
                self._end_step(entry)
            elif isinstance(entry, TimedOp):
                self._add_timed(entry)
            elif isinstance(entry, Deferred):
                self._add_deferred(entry)
            elif isinstance(entry, Status):
                self._put(Recording(info=entry.info), [])
            else:
                self._add_node(entry)
        except Exception as error:
            self._lose(error)

    def release(self, *, everything: bool) -> None:
        """Passes on what is held. Of open steps that is only the long ones, unless `everything` is asked for."""
        self._release_records()
        for step, held in list(self._open.items()):
            if everything or time.monotonic() - held.since > _MAX_HELD_SECONDS:
                self._release_step(step)

    def report_idle(self, *, closing: bool) -> None:
        """After a `release`: tells the daemon, once, that the next step is overdue or will never come."""
        if self._last_step and (closing or time.monotonic() > self._overdue_at):
            idle = Idle(after_step=self._last_step.id.number, closed=closing)
            self._outbox.put([Batch(idle=idle).SerializeToString()], ())
            self._last_step, self._overdue_at = None if closing else self._last_step, math.inf

    def _add_node(self, entry: NodeEntry) -> None:
        step, device, data, is_copy, label, op_type, details = entry
        stats = NodeExecStats.FromString(data)
        op = node_op(stats.node_name, op_type, bool(is_copy))
        event = node_event(op.id, stats, label[:_MAX_TEXT_LENGTH], details[:_MAX_TEXT_LENGTH])
        self._holding(step, op).nodes[device].append(event)

    def _add_timed(self, entry: TimedOp) -> None:
        op = timed_op(entry.name, entry.op_type, entry.kind, entry.stack)
        self._holding(entry.step, op).timed[entry.device].append((op.id, entry))

    def _holding(self, step: StepId | None, op: Op) -> _OpenStep:
        if self._open[step].count >= _MAX_HELD_EVENTS:
            self._release_step(step)
        held = self._open[step]
        held.ops[id(op)] = op
        held.count += 1
        return held

    def _end_step(self, record: Step) -> None:
        if record.id in self._open:
            self._release_step(record.id, record)
            return
        self._records.append(record)
        if len(self._records) >= _MAX_HELD_RECORDS:
            self._release_records()

    def _add_deferred(self, entry: Deferred) -> None:
        make, step, record = entry
        began_ns = time.thread_time_ns()
        if step in self._open:
            self._release_step(step)
        with self._or_warn():
            recording = make()
            events = [replace(batch, step=step) for batch in recording.events]
            steps = [replace(one, id=step) for one in recording.steps] if step and not record else []
            data = replace(recording, ops=(), events=events, steps=steps)
            check_recording(data, _LIMITS)
            self._define(recording.ops)
            self._put(data, [step] if step else [])
        if record:
            self._release_step(record.id, _charged(record, began_ns))

    def _release_step(self, step: StepId | None, record: Step | None = None) -> None:
        began_ns = time.thread_time_ns()
        held = self._open.pop(step, None) or _OpenStep()
        events: list[EventBatch] = []
        for device, nodes in held.nodes.items():
            events += self._usable(nodes, _node_batch, device, step)
        for device, timed in held.timed.items():
            events += self._usable(timed, _timed_batch, device, step)
        records = self._usable([_charged(record, began_ns)], _checked_steps) if record else []
        with self._or_warn():
            self._define(list(held.ops.values()))
            self._put(Recording(events=events, steps=records), [step] if step else [])

    def _release_records(self) -> None:
        held, self._records = self._records, []
        if records := self._usable(held, _checked_steps):
            with self._or_warn():
                self._put(Recording(steps=records), [record.id for record in records])

    def _define(self, ops: Sequence[Op]) -> None:
        if new := self._usable(self._definitions.unseen(ops), _checked_ops):
            self._outbox.define(self._definitions.add(new))

    def _put(self, recording: Recording, steps: Sequence[StepId]) -> None:
        self._release_records()  # they are older
        pieces = []
        for batch in cut(replace(recording, worker=""), run=""):
            batch.ClearField("sequence")
            pieces.append(batch.SerializeToString())
        self._outbox.put(filter(None, pieces), tuple(step.ordinal for step in steps))
        if recording.steps:
            last = self._last_step = recording.steps[-1]
            self._overdue_at = time.monotonic() + max(2 * (last.finish_ns - last.start_ns) / 1e9, _MIN_OVERDUE_SECONDS)

    def _usable(self, items: Sequence[Any], convert: Callable[..., Sequence[T]], *arguments: Any) -> list[T]:
        """Converts all items at once. If that fails, it halves them until the bad ones stand alone."""
        try:
            return list(convert(items, *arguments)) if items else []
        except Exception as error:
            if len(items) == 1:
                self._lose(error)
                return []
        half = len(items) // 2
        return self._usable(items[:half], convert, *arguments) + self._usable(items[half:], convert, *arguments)

    @contextmanager
    def _or_warn(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._lose(error)

    def _lose(self, error: Exception) -> None:
        self._outbox.note_loss()
        warn_once(f"unusable {type(error).__name__}", f"some recorded data is left out: {error}")


def _charged(record: Step, began_ns: int) -> Step:
    """Adds this thread's CPU time since then to what a sampled step cost."""
    spent_ns = time.thread_time_ns() - began_ns if record.profiled else 0
    return replace(record, overhead_ns=record.overhead_ns + spent_ns)


def _node_batch(events: Sequence[NodeEvent], device: str, step: StepId | None) -> Sequence[EventBatch]:
    return _checked_events(node_events(device, step, events))


def _timed_batch(events: Sequence[tuple[int, TimedOp]], device: str, step: StepId | None) -> Sequence[EventBatch]:
    op_ids, entries = zip(*events, strict=True)
    fields = dict(zip(TimedOp._fields, zip(*entries, strict=True), strict=True))
    columns = {name: fields[name] for name in ("start_ns", "duration_ns", "self_ns", "flops", "bytes_accessed", "lane")}
    return _checked_events(EventBatch.of(device, step, op_ids, **columns))


def _checked_events(events: EventBatch) -> Sequence[EventBatch]:
    check_recording(Recording(events=[events]), _LIMITS)
    return [events]


def _checked_steps(steps: Sequence[Step]) -> Sequence[Step]:
    check_recording(Recording(steps=steps), _LIMITS)
    return steps


def _checked_ops(ops: Sequence[Op]) -> Sequence[Op]:
    check_recording(Recording(ops=ops), _LIMITS)
    return ops
