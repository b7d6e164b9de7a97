"""What the fold hands on to the tiers on disk."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from collector.model.history.op_vitals import names_for
from collector.model.history.op_windows import OpWindow
from collector.model.history.sample_rows import SampleRows
from collector.model.history.steps import NOT_STARTED, StepRows, merge_steps, worker_key
from collector.model.profile import WorkerEvents
from collector.model.recording import Step
from collector.model.stacks import StackSamples
from collector.model.totals import Totals
from collector.model.vitals import Summary
from collector.wire.limits import MAX_DURATION_NS


class Origin(NamedTuple):
    """Whose data it is, and when it reached the daemon."""

    worker: str
    stream: int
    arrival_ns: int


class _Row(NamedTuple):
    """One part of a step: its record, or a batch of its events. The fields are columns of `StepRows`."""

    worker: int
    stream: int
    ordinal: int  # the column `index`, which a tuple cannot have as a field
    step: int
    arrival_ns: int
    first_version: int
    start_ns: int = NOT_STARTED
    finish_ns: int = 0
    finished: int = 0
    failed: int = 0
    profiled: int = 0
    cleanup_ns: int = 0
    overhead_ns: int = 0
    expected_events: int = 0
    events: int = 0


@dataclass(slots=True)
class Recent:
    """One run's additions since they were last taken. `events` are in order of arrival, `windows` by step number."""

    windows: dict[int, OpWindow] = field(default_factory=dict)
    events: list[WorkerEvents] = field(default_factory=list)
    summaries: Mapping[str, Summary] = field(default_factory=dict)  # of the run's vitals
    # By the names of the rows' vitals, whose values follow the fields of `_Row`.
    _rows: defaultdict[tuple[str, ...], list[tuple[int, ...]]] = field(default_factory=lambda: defaultdict(list))
    _samples: list[tuple[int, int, StackSamples]] = field(default_factory=list)

    def add_step(self, origin: Origin, step: Step, vitals: Mapping[str, int], version: int) -> None:
        """`version` is that of the run's op table."""
        cleanup_ns = max(step.cleanup_ns - step.finish_ns, 0)
        row = _Row(
            worker=worker_key(origin.worker),
            stream=origin.stream,
            ordinal=step.id.ordinal,
            step=step.id.number,
            arrival_ns=origin.arrival_ns,
            first_version=version,
            start_ns=step.start_ns,
            finish_ns=step.finish_ns,
            finished=1,
            failed=step.status_code != 0,
            profiled=step.profiled,
            cleanup_ns=min(cleanup_ns, MAX_DURATION_NS),
            overhead_ns=step.overhead_ns,
            expected_events=step.expected_events,
        )
        self._rows[tuple(vitals)].append((*row, *vitals.values()))

    def add_op_vitals(self, origin: Origin, events: WorkerEvents, times_ns: Sequence[float], version: int) -> None:
        """For events within a step. `times_ns` are in the order of `names_for`."""
        batch = events.batch
        assert batch.step is not None
        row = _Row(
            worker=worker_key(origin.worker),
            stream=origin.stream,
            ordinal=batch.step.ordinal,
            step=batch.step.number,
            arrival_ns=origin.arrival_ns,
            first_version=version,
            profiled=1,
            events=len(batch),
        )
        values = [min(int(time_ns), MAX_DURATION_NS) for time_ns in times_ns]
        self._rows[names_for(batch.device)].append((*row, *values))

    def add_op_totals(self, number: int, totals: Totals, *, opens_step: bool, arrival_ns: int) -> None:
        """`opens_step` says that these are the first events of their worker's step."""
        window = OpWindow(number, number, int(opens_step), arrival_ns, totals)
        if number in self.windows:
            window = self.windows[number].merge(window)
        self.windows[number] = window

    def add_samples(self, origin: Origin, samples: StackSamples) -> None:
        self._samples.append((worker_key(origin.worker), origin.arrival_ns, samples))

    def steps(self) -> StepRows:
        return merge_steps(self._table(names, rows) for names, rows in self._rows.items())

    def samples(self) -> SampleRows:
        return SampleRows.of(self._samples)

    def _table(self, names: Sequence[str], rows: Sequence[tuple[int, ...]]) -> StepRows:
        by_column = np.ascontiguousarray(np.array(rows, np.uint64).T)
        columns = dict(zip(_Row._fields, by_column, strict=False))
        columns["index"] = columns.pop("ordinal")
        columns["last_step"] = columns["step"]
        columns["last_version"] = columns["first_version"]
        vitals = dict(zip(names, by_column[len(_Row._fields) :], strict=True))
        return StepRows.of(columns, vitals, self.summaries)
