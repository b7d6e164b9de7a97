"""The clock of all that a worker measures, and the time that measuring takes."""

import threading
import time
from collections import deque

_EPOCH_NS = time.time_ns() - time.perf_counter_ns()


def now_ns() -> int:
    """Time since the Unix epoch, on a clock that never steps back."""
    return time.perf_counter_ns() + _EPOCH_NS


class OwnCost:
    """Sums up the time that watching costs, over the client's threads."""

    def __init__(self) -> None:
        self._thread = threading.local()
        self._parts_ns: deque[int] = deque(maxlen=10_000)

    def add(self, time_ns: int) -> None:
        self._parts_ns.append(time_ns)

    def count_thread(self, *, is_watching: bool = True) -> None:
        """Adds the calling thread's CPU time since its last call, unless that went into something else."""
        spent_ns = time.thread_time_ns()
        if is_watching:
            self.add(spent_ns - getattr(self._thread, "spent_ns", spent_ns))
        self._thread.spent_ns = spent_ns

    def take_ns(self) -> int:
        total_ns = 0
        while self._parts_ns:
            total_ns += self._parts_ns.popleft()
        return total_ns
