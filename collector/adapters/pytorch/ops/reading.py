"""Reads a profiled step from the trace that torch exports. It needs no torch, and runs on the client's own thread.

The exported file holds what torch's event objects lack, such as the names of GPUs and the sizes of copies, and is the
very input of recorded traces.
"""

import io
from array import array
from collections.abc import Sequence

import numpy as np

from collector.adapters.pytorch.ops.sightings import Sighting, Wait, frames_of
from collector.formats.kineto.attribution import attribute
from collector.formats.kineto.parsing import parse_trace
from collector.formats.kineto.trace import LOST, Role, Trace
from collector.formats.user_collectives import with_user_collectives
from collector.model.recording import Recording

_TRANSFERS = ("gloo:send", "gloo:recv", "gloo:recvAnySource")


def read_step(
    exported: bytes, thread: str, sightings: Sequence[Sighting], waits: Sequence[Wait], end_ns: int
) -> Recording:
    """`sightings` and `waits` are those of `thread`, which ran the step until `end_ns`."""
    trace, _ = parse_trace(io.StringIO(exported.decode(errors="replace")))
    _own_columns(trace)
    _mark_waits(trace, thread, waits)
    for name, start_ns, frame_end_ns in frames_of(sightings, end_ns):
        trace.add("python_function", name, thread, start_ns, frame_end_ns - start_ns)
    # A user's profiler marks its steps even while it waits for its turn.
    np.asarray(trace.duration_ns)[np.asarray(trace.role) == Role.STEP] = LOST
    return with_user_collectives(attribute(trace))


def _mark_waits(trace: Trace, thread: str, waits: Sequence[Wait]) -> None:
    """Gives gloo's waits ops of their own. On a GPU it is kernels that wait.

    Gloo's record of a send or a receive lasts from its start until the script waits for it, and so holds whatever the
    thread computes meanwhile. A wait for a collective would count as the own time of the op around it, such as FSDP's.
    """
    if not any(name.startswith("gloo:") for name in trace.names):
        return
    transfers = [trace.names[name] for name in _TRANSFERS if name in trace.names]
    is_transfer = np.isin(np.array(trace.name), transfers)
    for row in np.flatnonzero(is_transfer).tolist():
        trace.duration_ns[row] = LOST

    on_thread = (np.array(trace.thread) == trace.threads.get(thread, -1)) & ~is_transfer
    starts_ns = np.array(trace.start_ns)[on_thread]
    ends_ns = starts_ns + np.array(trace.duration_ns)[on_thread]
    for wait in waits:
        is_within_op = ((starts_ns <= wait.start_ns) & (wait.end_ns <= ends_ns)).any()
        if wait.direction or is_within_op:
            name = f"gloo:{wait.direction or 'wait'}"
            trace.add("user_annotation", name, thread, wait.start_ns, wait.end_ns - wait.start_ns)


def _own_columns(trace: Trace) -> None:
    """A column cannot grow while numpy has a view of it, and a stack sample may keep the parser's views alive."""
    for name, column in vars(trace).items():
        if isinstance(column, array):
            setattr(trace, name, column[:])
