"""What the fold remembers of one worker."""

from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from collector.model.events import StepId
from collector.model.profile import Death, StepCounts, Worker
from collector.model.pulses import Pulse
from collector.model.ranges import Ranges
from collector.model.recording import CoreSpec, Step
from collector.model.totals import Totals, contains, same_ids, union
from collector.model.worker_info import WorkerInfo
from collector.proto.v1.batch_pb2 import Idle, Sequence
from collector.proto.v1.journal_pb2 import Presence

_MAX_STEP_RANGES = 64


@dataclass(slots=True)
class Stream:
    """One life of a worker's process."""

    seen: Ranges = field(default_factory=Ranges)
    dropped_steps: int = 0


@dataclass(slots=True)
class OpenStep:
    """A recent step, remembered so that its parts count as one step in whatever order they come."""

    op_ids: dict[str, NDArray[np.uint64]] = field(default_factory=dict)  # by device
    events: int = 0
    expected_events: int = 0
    span: tuple[int, int] | None = None  # set once it has finished
    failed: bool = False
    profiled: bool = False

    @property
    def incomplete(self) -> bool:
        return self.events < self.expected_events


@dataclass(slots=True)
class WorkerState:
    counts: StepCounts = field(default_factory=StepCounts)
    totals: dict[str, Totals] = field(default_factory=dict)
    specs: dict[str, CoreSpec] = field(default_factory=dict)
    streams: dict[int, Stream] = field(default_factory=dict)
    open_steps: dict[str, OpenStep] = field(default_factory=dict)  # least recently touched first
    next_index: int = 0  # of the step that unary calls without an index join
    step_numbers: Ranges = field(default_factory=Ranges)
    info: WorkerInfo = field(default_factory=WorkerInfo)
    pulse: Pulse | None = None  # the latest
    connection: int = 0  # see `Presence` in journal.proto
    possible_death: Death = field(default_factory=Death)  # it was one if a new stream follows, and no older one

    def frozen(self) -> Worker:
        return Worker(
            counts=replace(self.counts),
            totals=dict(self.totals),
            specs=dict(self.specs),
            step_numbers=self.step_numbers.copy(),
            info=self.info,
            pulse=self.pulse,
        )

    def note_step(self, number: int) -> None:
        self.step_numbers.add(number, number)
        self.step_numbers.shrink(_MAX_STEP_RANGES)

    def has_seen(self, sequence: Sequence) -> bool:
        stream = self.streams.get(sequence.stream)
        return stream is not None and sequence.number in stream.seen

    def mark_seen(self, sequence: Sequence) -> None:
        if sequence.stream:
            seen = self._stream(sequence.stream).seen
            seen.add(0, sequence.lowest_held - 1)  # closes the gaps that dropped batches left
            seen.add(sequence.number, sequence.number)

    def note_dropped(self, stream_id: int, dropped_steps: int) -> None:
        if dropped_steps:
            stream = self._stream(stream_id)
            self.counts.dropped += max(dropped_steps - stream.dropped_steps, 0)
            stream.dropped_steps = max(dropped_steps, stream.dropped_steps)

    def note_idle(self, idle: Idle, arrival_ns: int) -> None:
        counts = self.counts
        if idle.HasField("after_step"):
            is_current = idle.after_step == counts.last_step
        else:
            is_current = counts.began_ns > counts.last_step_ns or counts.last_step < 0
        if not is_current:
            return  # a step has finished since
        counts.closed = idle.closed
        counts.error = idle.error if idle.closed else ""
        counts.waiting_since_ns = 0 if idle.closed else arrival_ns

    def note_new_stream(self, arrival_ns: int) -> None:
        self.counts.began_ns = arrival_ns
        if self.possible_death.at_ns >= self.counts.last_seen_ns:
            self.counts.earlier_death = self.possible_death

    def note_pulse(self, pulse: Pulse, arrival_ns: int) -> None:
        settled_ns = arrival_ns
        if self.pulse and (self.pulse.after_step, self.pulse.groups) == (pulse.after_step, pulse.groups):
            settled_ns = self.pulse.settled_ns
        self.pulse = replace(pulse, arrival_ns=arrival_ns, settled_ns=settled_ns)

    def note_presence(self, presence: Presence, arrival_ns: int) -> bool:
        """Returns whether the worker has vanished, or has come back."""
        counts = self.counts
        had_vanished = bool(counts.vanished_ns)
        if presence.connected:
            if self.connection not in (0, presence.connection):
                if counts.vanished_ns or counts.error:
                    at_ns = max(counts.vanished_ns, counts.last_seen_ns)
                    self.possible_death = Death(at_ns, counts.last_step, counts.error)
                counts.closed, counts.error = False, ""
            self.connection = presence.connection
            counts.live, counts.connected_ns, counts.vanished_ns = True, arrival_ns, 0
        elif presence.connection == self.connection:
            counts.connected_ns = 0
            counts.vanished_ns = 0 if counts.closed else arrival_ns
        return bool(counts.vanished_ns) != had_vanished

    def open_step(self, stream: int, step: StepId, remembered: int) -> OpenStep:
        key = f"{stream:x}.{step.ordinal}"
        state = self.open_steps.pop(key) if key in self.open_steps else OpenStep()
        self.open_steps[key] = state
        if len(self.open_steps) > remembered:
            del self.open_steps[next(iter(self.open_steps))]
        return state

    def add_totals(self, device: str, totals: Totals) -> None:
        self.totals[device] = self.totals[device].merge(totals) if device in self.totals else totals

    def join_step(self, state: OpenStep, device: str, totals: Totals, events: int) -> Totals:
        """Adds events to a step. In the totals returned, ops that the step already had count no further step."""
        if device in state.op_ids:
            first_time = ~contains(state.op_ids[device], totals.op_ids)
            totals = replace(totals, columns={**totals.columns, "steps": first_time.astype(np.int64)})
        op_ids = union(state.op_ids.get(device, totals.op_ids), totals.op_ids)
        # Most steps run the same ops, and then share one array.
        earlier = (step.op_ids[device] for step in reversed(self.open_steps.values()) if device in step.op_ids)
        state.op_ids[device] = next((ids for ids in islice(earlier, 4) if same_ids(ids, op_ids)), op_ids)
        was_incomplete = state.incomplete
        state.events += events
        self.counts.incomplete += state.incomplete - was_incomplete
        self._mark_profiled(state)
        return totals

    def finish_step(self, state: OpenStep, step: Step, arrival_ns: int) -> None:
        counts, was_incomplete = self.counts, state.incomplete
        start_ns, finish_ns = state.span or (step.start_ns, step.start_ns)
        counts.finished += state.span is None
        state.span = min(start_ns, step.start_ns), max(finish_ns, step.finish_ns)
        growth_ns = state.span[1] - state.span[0] - (finish_ns - start_ns)
        counts.duration_ns += growth_ns
        counts.profiled_ns += growth_ns * state.profiled
        state.expected_events += step.expected_events
        counts.incomplete += state.incomplete - was_incomplete
        counts.last_step, counts.last_step_ns = step.id.number, arrival_ns
        counts.waiting_since_ns, counts.closed, counts.error = 0, False, ""
        if step.profiled:
            self._mark_profiled(state)
        if step.status_code:
            counts.failed += not state.failed
            state.failed = True
            counts.last_failure = arrival_ns, f"step {step.id.number}, code {step.status_code}: {step.status_message}"

    def _mark_profiled(self, state: OpenStep) -> None:
        if not state.profiled:
            state.profiled = True
            self.counts.profiled += 1
            self.counts.profiled_ns += state.span[1] - state.span[0] if state.span else 0

    def _stream(self, stream_id: int) -> Stream:
        return self.streams.get(stream_id) or self.streams.setdefault(stream_id, Stream())
