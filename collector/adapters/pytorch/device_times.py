"""A step's time on its device, by phase. Events mark the boundaries, and are read some steps later, once done."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

_PHASES = ("wait", "input", "forward", "backward", "optimizer")
_MAX_MARKS = 4096  # in a step; one with more gets only its whole time
_MAX_UNREAD = 64  # steps


class Event(Protocol):
    """As `torch.cuda.Event`."""

    def query(self) -> bool: ...

    def elapsed_time(self, end: "Event") -> float: ...


class MarkedStep:
    """Each mark has the phase that begins there. The last is the step's end."""

    def __init__(self) -> None:
        self.marks: list[tuple[Event, str]] = []
        self.has_all_marks = True
        self.vitals: dict[str, int] | None = None


class DeviceTimes:
    """Only the thread that runs the steps touches events. `record` records one, reusing its argument if not None."""

    def __init__(self, record: Callable[[Event | None], Event]) -> None:
        self._record = record
        self._open: MarkedStep | None = None
        self._unread: deque[MarkedStep] = deque()
        self._spare: list[Event] = []

    @property
    def in_step(self) -> bool:
        return self._open is not None

    def begin_step(self) -> None:
        self._open = MarkedStep()
        self.mark("")

    def drop_step(self) -> None:
        self._open = None

    def mark(self, phase: str) -> None:
        step = self._open
        if step is None:
            return
        if len(step.marks) < _MAX_MARKS:
            step.marks.append((self._new_event(), phase))
        else:
            step.has_all_marks = False

    def end_step(self) -> Callable[[], dict[str, int] | None] | None:
        """Returns what gives the step's vitals once `read_finished` has found them. Any thread may call that."""
        step, self._open = self._open, None
        if step is None:
            return None
        step.marks.append((self._new_event(), ""))
        self._unread.append(step)
        if len(self._unread) > _MAX_UNREAD:
            self._unread.popleft().vitals = {}
        return lambda: step.vitals

    def read_finished(self) -> None:
        """Never waits for the device."""
        while self._unread and self._unread[0].marks[-1][0].query():
            step = self._unread.popleft()
            step.vitals = _vitals_of(step)
            self._spare.extend(event for event, _ in step.marks)

    def _new_event(self) -> Event:
        return self._record(self._spare.pop() if self._spare else None)


def _vitals_of(step: MarkedStep) -> dict[str, int]:
    first, last = step.marks[0][0], step.marks[-1][0]
    vitals = {"device_step_ns": _between_ns(first, last)}
    if not step.has_all_marks:
        return vitals

    spent_ns = dict.fromkeys(_PHASES, 0)
    for (begin, phase), (end, _) in zip(step.marks, step.marks[1:], strict=False):
        if phase in spent_ns:
            spent_ns[phase] += _between_ns(begin, end)
    return vitals | {f"device_{phase}_ns": time_ns for phase, time_ns in spent_ns.items()}


def _between_ns(begin: Event, end: Event) -> int:
    return round(begin.elapsed_time(end) * 1e6)
