"""What the fold hands on to the history and event tiers."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collector.model.events import StepId
from collector.model.ops import Kind
from collector.model.profile import WorkerEvents
from collector.model.recording import Step, is_accelerator
from collector.model.steps import NOT_STARTED, STEP_ROW, OpWindow, StepRows, merge_steps, worker_key
from collector.model.totals import Totals
from collector.wire.limits import MAX_DURATION_NS

_NO_TIME = (0,) * len(Kind)


@dataclass(slots=True)
class Recent:
    """One run's additions since they were last taken. `events` are in order of arrival, `windows` by step number."""

    rows: list[tuple[Any, ...]] = field(default_factory=list)  # laid out as `STEP_ROW`
    windows: dict[int, OpWindow] = field(default_factory=dict)
    events: list[WorkerEvents] = field(default_factory=list)

    def add_events(
        self, events: WorkerEvents, totals: Totals, by_kind: list[float], opens_step: bool, arrival_ns: int
    ) -> None:
        """`opens_step` says that these are the first events of their step."""
        self.events.append(events)
        batch = events.batch
        if batch.step is None:
            return
        times = tuple(min(int(time_ns), MAX_DURATION_NS) for time_ns in by_kind)
        sides = (_NO_TIME, times) if is_accelerator(batch.device) else (times, _NO_TIME)
        key = _key(events.worker, events.stream, batch.step, arrival_ns)
        self.rows.append((*key, NOT_STARTED, 0, 0, 0, 1, 0, 0, 0, 0, len(batch), *sides))
        number = batch.step.number
        window = OpWindow(number, number, int(opens_step), arrival_ns, totals)
        self.windows[number] = self.windows[number].merge(window) if number in self.windows else window

    def add_step(self, worker: str, stream: int, step: Step, arrival_ns: int) -> None:
        cleanup_ns = min(max(step.cleanup_ns - step.finish_ns, 0), MAX_DURATION_NS)
        state = (step.start_ns, step.finish_ns, 1, step.status_code != 0, step.profiled)
        sums = (step.finish_ns - step.start_ns, cleanup_ns, step.overhead_ns, step.expected_events, 0)
        self.rows.append((*_key(worker, stream, step.id, arrival_ns), *state, *sums, _NO_TIME, _NO_TIME))

    def steps(self) -> StepRows:
        return merge_steps([np.array(self.rows, STEP_ROW)])


def _key(worker: str, stream: int, step: StepId, arrival_ns: int) -> tuple[int, ...]:
    return worker_key(worker), stream, step.ordinal, step.number, step.number, arrival_ns
