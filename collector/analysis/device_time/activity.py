"""The events of one life of a worker as one table, with the links between its host and its devices."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collector.analysis.device_time.op_index import OpIndex
from collector.analysis.device_time.spans import lane_numbers, times_of
from collector.model.profile import WorkerEvents
from collector.model.recording import is_accelerator
from collector.model.tracing.intervals import NONE, Innermost, Pieces, Rows, Times, sums_by
from collector.model.tracing.ops import Kind, Op

_FLOW_BITS = 40


class PythonPlace(NamedTuple):
    line: str
    next_op: Op | None
    time_ns: int


class Activity:
    """The arrays have an entry for each event, in the order of the batches. A lane is a thread or a device's stream."""

    def __init__(self, events: Sequence[WorkerEvents], ops: OpIndex, steps: tuple[Times, Times]) -> None:
        self.ops = ops
        self.batches = [one.batch for one in events]
        self.step_start_ns, self.step_end_ns = steps
        self._lengths = [len(batch) for batch in self.batches]
        self.first_rows = np.cumsum([0, *self._lengths])

        self.start_ns, self.end_ns = times_of(self.batches)
        self.op = np.concatenate([ops.of_events(batch) for batch in self.batches])
        self.kind = ops.kind[self.op]
        self.on_device = self.for_each_event([is_accelerator(batch.device) for batch in self.batches])
        self.lane = lane_numbers(self.batches)
        self.launch = self._launches()
        self._innermost: dict[int, Innermost] = {}

    def for_each_event(self, of_each_batch: Sequence[bool]) -> NDArray[np.bool_]:
        return np.repeat(of_each_batch, self._lengths)

    @cached_property
    def threads(self) -> list[int]:
        """The threads that take part in the steps. One that only polls the device or pins memory does not."""
        takes_part = np.isin(self.kind, (Kind.INPUT, Kind.COLLECTIVE))
        launches = self.launch[self.launch != NONE]
        if len(launches):
            takes_part[launches] = True
        else:
            takes_part |= self.kind != Kind.RUNTIME
        threads: list[int] = np.unique(self.lane[takes_part & ~self.on_device]).tolist()
        return threads

    @cached_property
    def host_ops(self) -> Rows:
        """The events of `threads` that are not plain Python, by start. One comes before those inside it."""
        rows = np.flatnonzero(np.isin(self.lane, self.threads) & ~self.ops.is_python[self.op])
        return rows[np.lexsort((-self.end_ns[rows], self.start_ns[rows]))]

    def innermost(self, thread: int) -> Innermost:
        """Of a thread's `host_ops`. Where there is none, the thread runs plain Python or waits in it."""
        if thread not in self._innermost:
            rows = self.host_ops[self.lane[self.host_ops] == thread]
            self._innermost[thread] = Innermost(rows, self.start_ns[rows], self.end_ns[rows])
        return self._innermost[thread]

    def split_by_steps(self, starts: Times, ends: Times) -> tuple[Pieces, NDArray[np.bool_]]:
        """Cuts intervals at the ends of steps, and says which pieces lie in one. Between steps no profiler may run."""
        steps = Innermost(np.arange(len(self.step_start_ns)), self.step_start_ns, self.step_end_ns)
        pieces = steps.cut(starts, ends)
        return pieces, (pieces.row != NONE) | (len(self.step_start_ns) == 0)

    def python_places(self, ends_ns: Times, lengths_ns: Times) -> Iterator[PythonPlace]:
        """Sums up pieces of plain Python by their line, and by the op that they led up to.

        The line is where the trace's frames had the thread before that op, or else the op's own.
        """
        following = np.searchsorted(self.start_ns[self.host_ops], ends_ns)
        is_followed = following < len(self.host_ops)
        if after_the_last_ns := int(lengths_ns[~is_followed].sum()):
            yield PythonPlace("", None, after_the_last_ns)

        rows = self.host_ops[following[is_followed]]
        texts, text_of_event = self._python_lines
        keys = text_of_event[rows] * len(self.ops.ops) + self.op[rows]
        for key, time_ns in sums_by(keys, lengths_ns[is_followed]).items():
            text, op = divmod(key, len(self.ops.ops))
            yield PythonPlace(texts[text] or self.ops.line(op), self.ops.ops[op], time_ns)

    @cached_property
    def _python_lines(self) -> tuple[list[str], Rows]:
        """The column `python_line` of all batches: its texts, and the number of each event's."""
        texts, parts = [""], []
        for batch in self.batches:
            if "python_line" in batch.packed:
                parts.append(batch.column("python_line") + len(texts))
                texts += batch.texts
            else:
                parts.append(np.zeros(len(batch), np.intp))
        return texts, np.concatenate(parts)

    def _launches(self) -> Rows:
        """For a device op, the row of the host's call with the same flow in the same step."""
        launch = np.full(len(self.op), NONE, np.intp)
        flow = np.concatenate([batch.column("flow") for batch in self.batches])
        calls, launched = (np.flatnonzero((flow > 0) & side) for side in (~self.on_device, self.on_device))
        if not len(calls):
            return launch

        numbers: dict[object, int] = {}
        step = np.repeat([numbers.setdefault(batch.step, len(numbers)) for batch in self.batches], self._lengths)
        key = (step << _FLOW_BITS) ^ flow
        calls = calls[np.argsort(key[calls], kind="stable")]
        nearest = calls[np.minimum(np.searchsorted(key[calls], key[launched]), len(calls) - 1)]
        launch[launched] = np.where(key[nearest] == key[launched], nearest, NONE)
        return launch
