"""Reads a profiled step from the trace that torch exports. It needs no torch, and runs on the client's own thread.

The exported file holds what torch's event objects lack, such as the names of GPUs and the sizes of copies, and is the
very input of recorded traces.
"""

import io
from array import array
from collections.abc import Sequence

import numpy as np

from collector.adapters.pytorch.ops.sightings import Sighting, frames_of
from collector.formats.kineto.attribution import attribute
from collector.formats.kineto.parsing import parse_trace
from collector.formats.kineto.trace import Role, Trace
from collector.formats.user_collectives import with_user_collectives
from collector.model.recording import Recording


def read_step(
    exported: bytes, thread: str, sightings: Sequence[Sighting], waits: Sequence[tuple[int, int]], end_ns: int
) -> Recording:
    """`sightings` and `waits` are those of `thread`, which ran the step until `end_ns`."""
    trace, _ = parse_trace(io.StringIO(exported.decode(errors="replace")))
    _own_columns(trace)
    for name, start_ns, frame_end_ns in frames_of(sightings, end_ns):
        trace.add("python_function", name, thread, start_ns, frame_end_ns - start_ns)
    # A user's profiler marks its steps even while it waits for its turn.
    np.asarray(trace.duration_ns)[np.asarray(trace.role) == Role.STEP] = -1
    return with_user_collectives(attribute(trace))


def _own_columns(trace: Trace) -> None:
    """A column cannot grow while numpy has a view of it, and a stack sample may keep the parser's views alive."""
    for name, column in vars(trace).items():
        if isinstance(column, array):
            setattr(trace, name, column[:])
