"""The clock of all that a worker measures."""

import time

_EPOCH_NS = time.time_ns() - time.perf_counter_ns()


def now_ns() -> int:
    """Time since the Unix epoch, on a clock that never steps back."""
    return time.perf_counter_ns() + _EPOCH_NS
