"""The step history as a diagnosis reads it: the steps that count, and their times as plain columns."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from collector.analysis.diagnosis.shifts import Values
from collector.model.history.op_vitals import DEVICE, HOST, has_op_vitals, op_vital
from collector.model.history.steps import StepRows
from collector.model.ops import Kind


@dataclass(frozen=True, slots=True)
class StepTimes:
    """Columns with a value for each step of each worker, by worker and then by step number.

    An entry that is not `single` is the mean of several old steps. `ops_ns` is the time in ops that do work, as opposed
    to waiting for input or for other workers.
    """

    worker: NDArray[np.uint64]
    step: NDArray[np.int64]
    single: NDArray[np.bool_]
    profiled: NDArray[np.bool_]
    has_events: NDArray[np.bool_]
    duration_ns: Values
    collective_ns: Values
    input_ns: Values
    ops_ns: Values

    @classmethod
    def of(cls, rows: StepRows) -> "StepTimes":
        """The steps that finished well. Of a number that a worker ran twice, only the later counts."""
        good = np.flatnonzero(rows["finished"] > rows["failed"])
        good = good[_current(rows["worker"][good], rows["step"][good], rows["start_ns"][good])]
        steps = rows["finished"][good].astype(np.float64)
        host, accelerator = (
            np.nan_to_num(np.column_stack([rows.vital(op_vital(side, kind))[good] for kind in Kind]))
            for side in (HOST, DEVICE)
        )
        on_accelerator = accelerator[:, Kind.COMPUTE] + accelerator[:, Kind.COPY]
        # Beside an accelerator, the host's runtime calls mostly wait for it.
        on_host = host[:, Kind.COMPUTE] + host[:, Kind.COPY] + host[:, Kind.RUNTIME] * (on_accelerator == 0)
        return cls(
            worker=rows["worker"][good],
            step=rows["step"][good],
            single=rows["index"][good] >= 0,
            profiled=rows["profiled"][good] > 0,
            has_events=has_op_vitals(rows)[good],
            duration_ns=rows["duration_ns"][good] / steps,
            collective_ns=np.maximum(host[:, Kind.COLLECTIVE], accelerator[:, Kind.COLLECTIVE]),
            input_ns=host[:, Kind.INPUT],
            ops_ns=np.where(on_accelerator > 0, on_accelerator, on_host),
        )

    def __len__(self) -> int:
        return len(self.step)

    def take(self, rows: NDArray[Any]) -> "StepTimes":
        return StepTimes(*(getattr(self, column.name)[rows] for column in fields(self)))

    def over_workers(self, values: Values, quantile: float) -> tuple[NDArray[np.int64], Values]:
        """The step numbers, and for each the value of the worker at a quantile: 0 the lowest, 1 the highest."""
        order = np.lexsort((values, self.step))
        numbers, firsts, sizes = np.unique(self.step[order], return_index=True, return_counts=True)
        return numbers, values[order[firsts + ((sizes - 1) * quantile).astype(np.intp)]]


def _current(worker: NDArray[np.uint64], step: NDArray[np.int64], start_ns: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Masks out what a restart from a checkpoint has replaced or undone: numbers past that of the latest step."""
    if not len(worker):
        return np.zeros(0, bool)
    first = np.r_[True, worker[1:] != worker[:-1]]
    starts, owner = np.flatnonzero(first), np.cumsum(first) - 1
    latest = start_ns == np.maximum.reduceat(start_ns, starts)[owner]
    front = np.maximum.reduceat(np.where(latest, step, -1), starts)
    last_of_number = np.r_[first[1:] | (step[1:] != step[:-1]), True]
    current: NDArray[np.bool_] = last_of_number & (step <= front[owner])
    return current
