"""The vitals that are worked out from a step's events, so that a sender of nothing but ops can be diagnosed too."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from collector.model.history.steps import StepRows
from collector.model.history.vital_columns import VitalColumn
from collector.model.recording import is_accelerator
from collector.model.tracing.events import EventBatch
from collector.model.tracing.ops import Kind
from collector.model.watching.vitals import Summary

PREFIX = "ops_"
HOST, DEVICE = "host", "device"


def op_vital(side: str, what: Kind | str) -> str:
    """Such as `ops_host_compute_ns`: the self time of one kind of op, or with "wait" the exposed collectives."""
    return f"{PREFIX}{side}_{what.label if isinstance(what, Kind) else what}_ns"


_NAMES = {side: (*(op_vital(side, kind) for kind in Kind), op_vital(side, "wait")) for side in (HOST, DEVICE)}


def names_for(device: str) -> tuple[str, ...]:
    """The vitals that a device's events give: the self time of each kind in the order of `Kind`, and then the wait."""
    return _NAMES[DEVICE if is_accelerator(device) else HOST]


def exposed_ns(events: EventBatch, op_kinds: NDArray[np.int64]) -> int:
    """The time in which a collective ran and nothing computed beside it. `op_kinds` runs parallel to `op_ids`."""
    kinds = op_kinds[events.packed["op"]]
    starts, durations = events.column("start_ns"), events.column("duration_ns")
    collective = kinds == Kind.COLLECTIVE
    if len(events.lanes) <= 1:  # one thread or stream does one thing at a time
        return _union_ns(starts[collective], durations[collective])

    # An op with others inside it may be an annotation, whose thread does nothing but wait.
    computing = (kinds == Kind.COMPUTE) & (events.column("self_ns") == durations)
    either = collective | computing
    return _union_ns(starts[either], durations[either]) - _union_ns(starts[computing], durations[computing])


def has_op_vitals(rows: StepRows) -> NDArray[np.bool_]:
    """False for a step that was not profiled, and for one whose ops changed their kind after its events were gone."""
    known = np.zeros(len(rows), bool)
    for side in (HOST, DEVICE):
        if (column := rows.vitals.get(op_vital(side, Kind.COMPUTE))) is not None:
            known |= column.steps > 0
    return known


def with_derived_vitals(rows: StepRows) -> StepRows:
    """Where the worker has not measured `wait_ns` or `input_ns`, they come from the step's ops."""
    if not has_op_vitals(rows).any():
        return rows

    def column(name: str) -> VitalColumn:
        return rows.vitals.get(name) or VitalColumn.unknown(Summary.SUM, len(rows))

    # A host that launches collectives on a device does not wait for them; the device does.
    on_device = column(op_vital(DEVICE, Kind.COLLECTIVE)).values > 0
    only_device = column(op_vital(HOST, Kind.COMPUTE)).steps == 0
    derived = {
        "wait_ns": column(op_vital(DEVICE, "wait")).where(on_device | only_device, column(op_vital(HOST, "wait"))),
        "input_ns": column(op_vital(HOST, Kind.INPUT)),
    }
    filled = {name: column(name).where(column(name).steps > 0, from_ops) for name, from_ops in derived.items()}
    return replace(rows, vitals={**rows.vitals, **filled})


def _union_ns(starts: NDArray[np.int64], durations: NDArray[np.int64]) -> int:
    if not len(starts):
        return 0
    order = np.argsort(starts)
    starts = starts[order]
    reached = np.maximum.accumulate(starts + durations[order])
    gaps = np.maximum(starts[1:] - reached[:-1], 0)
    return int(reached[-1] - starts[0] - gaps.sum())
