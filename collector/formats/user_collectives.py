"""The collectives that users name themselves, beside those of `model.collectives`."""

import fnmatch
import os
import re
from dataclasses import replace

from collector.model.ops import Kind, Op
from collector.model.recording import Recording, is_accelerator

VARIABLE = "OPCOLLECTOR_COLLECTIVES"


def with_user_collectives(recording: Recording) -> Recording:
    """Makes collectives of the compute ops that match one of the variable's comma-separated patterns.

    A pattern may match anywhere in an op's name or type, or in the name of the op that launched a kernel. `*` stands
    for any text.
    """
    patterns = [pattern.strip() for pattern in os.environ.get(VARIABLE, "").split(",") if pattern.strip()]
    if not patterns:
        return recording
    wanted = re.compile("|".join(fnmatch.translate(f"*{pattern.replace('[', '[[]')}*") for pattern in patterns))
    on_device = [events for events in recording.events if is_accelerator(events.device)]
    kernels = {op_id for events in on_device for op_id in events.op_ids.tolist()}

    def marked(op: Op) -> Op:
        names = [op.name, op.type]
        if op.id in kernels and op.scope:
            names.append(op.scope[-1])
        is_wanted = op.kind is Kind.COMPUTE and any(wanted.match(name) for name in names)
        return replace(op, kind=Kind.COLLECTIVE) if is_wanted else op

    return replace(recording, ops=[marked(op) for op in recording.ops])
