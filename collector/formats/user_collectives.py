"""The collectives that users name themselves, beside those of `model.collectives`."""

import fnmatch
import os
import re
from dataclasses import replace

from collector.model.recording import Recording, is_accelerator
from collector.model.tracing.ops import Kind, Op
from collector.model.xprof.kinds import kind_of_row, state_kind
from collector.proto.v1.op_metrics_pb2 import OpMetricsDb

VARIABLE = "OPCOLLECTOR_COLLECTIVES"


def with_user_collectives(recording: Recording) -> Recording:
    """Makes collectives of the compute ops that match one of the variable's comma-separated patterns.

    A pattern may match anywhere in an op's name or type, and `*` stands for any text. Where it matches an op that
    launches kernels, those become the collectives, since they do the work.
    """
    wanted = _user_patterns()
    if wanted is None:
        return recording
    on_device = [events for events in recording.events if is_accelerator(events.device)]
    kernels = {op_id for events in on_device for op_id in events.op_ids.tolist()}
    launchers = {op.scope[-1] for op in recording.ops if op.id in kernels and op.scope}

    def is_wanted(op: Op) -> bool:
        if op.id in kernels:
            return any(map(wanted.match, (op.name, op.type, *op.scope[-1:])))
        return op.name not in launchers and any(map(wanted.match, (op.name, op.type)))

    ops = [
        replace(op, kind=Kind.COLLECTIVE) if op.kind is Kind.COMPUTE and is_wanted(op) else op for op in recording.ops
    ]
    op_metrics = [(device, _with_marked_rows(db, wanted)) for device, db in recording.op_metrics]
    return replace(recording, ops=ops, op_metrics=op_metrics)


def _user_patterns() -> re.Pattern[str] | None:
    patterns = [pattern.strip() for pattern in os.environ.get(VARIABLE, "").split(",") if pattern.strip()]
    if not patterns:
        return None
    with_literal_brackets = [pattern.replace("[", "[[]") for pattern in patterns]
    return re.compile("|".join(fnmatch.translate(f"*{pattern}*") for pattern in with_literal_brackets))


def _with_marked_rows(db: OpMetricsDb, wanted: re.Pattern[str]) -> OpMetricsDb:
    marked = OpMetricsDb()
    marked.CopyFrom(db)
    for row in marked.metrics_db:
        if kind_of_row(row) is Kind.COMPUTE and (wanted.match(row.name) or wanted.match(row.category)):
            state_kind(row, Kind.COLLECTIVE)
    return marked
