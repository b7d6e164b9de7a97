"""Adds XLA's cost figures to a trace. XLA gives them for a whole program, not for its ops."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from collector.model.recording import Recording
from collector.model.tracing.events import EventBatch
from collector.model.tracing.ops import Op

PROGRAM_TYPE = "XlaProgram"


class ProgramCost(NamedTuple):
    """Of one execution, on one device."""

    name: str
    flops: int
    transcendentals: int
    bytes_accessed: int


def with_programs(recording: Recording, costs: Mapping[int, ProgramCost | None]) -> Recording:
    """Each execution of a program becomes an event that spans its ops, has no self time, and carries the costs."""
    ops, events = list(recording.ops), list(recording.events)
    for program_id in sorted({op.module_id for op in recording.ops}):
        if cost := costs.get(program_id):
            program = Op(type=PROGRAM_TYPE, module_id=program_id, **cost._asdict())
            members = np.array([op.id for op in recording.ops if op.module_id == program_id], np.uint64)
            ops.append(program)
            for batch in recording.events:
                if (rows := np.isin(batch.op_id, members)).any():
                    starts, durations = zip(*_executions(batch.take(rows)), strict=True)
                    count = len(starts)
                    ids, lanes = [program.id] * count, ["XLA programs"] * count
                    events.append(
                        EventBatch.of(batch.device, None, ids, starts, durations, self_ns=[0] * count, lane=lanes)
                    )
    return replace(recording, ops=ops, events=events)


def _executions(events: EventBatch) -> Iterator[tuple[int, int]]:
    """Start and duration of each. The op that ran least often lies in no loop, so it ran once in each."""
    starts = events.column("start_ns")
    ends = starts + events.column("duration_ns")
    count = int(np.bincount(events.column("op")).min())
    for rows in np.array_split(np.argsort(starts), count):
        yield int(starts[rows[0]]), int(ends[rows].max() - starts[rows[0]])
