"""Collects the events of a Chrome trace that are not in one of Kineto's categories of ops."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from collector.formats.chrome.events import BAD_NUMBER, Args, Event, nanoseconds

Id = int | float | str | None  # of a process or a thread

# These only repeat the time of ops that are read, or mark the recording itself.
_REPEATS = frozenset({"gpu_user_annotation", "cuda_sync", "xpu_sync", "cuda_event", "Trace"})
_ASCEND_LAUNCH = "async_npu"
_NO_ARGS = Args()


@dataclass(slots=True)
class Slice:
    """An event with a duration."""

    name: str
    category: str
    pid: Id
    tid: Id
    start_ns: int
    duration_ns: int
    args: Args


class OtherEvents:
    """`lost` counts the events whose times are no numbers, and `unread` those of a form that no reader takes."""

    def __init__(self) -> None:
        self.slices: list[Slice] = []
        self.launch_flows: list[Event] = []
        self.process_names: dict[Id, str] = {}
        self.process_labels: dict[Id, str] = {}
        self.thread_names: dict[tuple[Id, Id], str] = {}
        self.lost = 0
        self.unread: Counter[str] = Counter()

    def add(self, event: Event) -> None:
        """Takes an event of any phase but "B" and "E"."""
        phase = event.ph
        if phase == "s" or phase == "f":
            if event.cat == _ASCEND_LAUNCH:
                self.launch_flows.append(event)
        elif phase == "X":
            self._add_slice(event, None)
        elif phase == "M" and event.args:
            self._add_name(event, event.args)
        elif phase == "b" or phase == "S":
            self.unread[f"{event.cat or event.name} (asynchronous)"] += 1

    def add_pair(self, begin: Event, end: Event | None) -> None:
        """Takes a "B" event, with its "E" event if that came."""
        if end is None:
            self.lost += 1
        else:
            self._add_slice(begin, end)

    def process_of(self, one: Slice) -> str:
        return self.process_names.get(one.pid, str(one.pid))

    def thread_of(self, one: Slice) -> str:
        return self.thread_names.get((one.pid, one.tid), str(one.tid))

    def categories(self, slices: Iterable[Slice]) -> Counter[str]:
        """Counts events by category. One that has none goes by its process."""
        return Counter(one.category or self.process_of(one) for one in slices)

    def _add_slice(self, event: Event, end: Event | None) -> None:
        if event.cat in _REPEATS:
            return
        try:
            start_ns = nanoseconds(event.ts)
            duration_ns = nanoseconds(end.ts) - start_ns if end else nanoseconds(event.dur)
        except BAD_NUMBER:
            self.lost += 1
            return
        name, args = event.name or "(unnamed)", event.args or _NO_ARGS
        self.slices.append(Slice(name, event.cat or "", event.pid, event.tid, start_ns, duration_ns, args))

    def _add_name(self, event: Event, args: Args) -> None:
        if event.name == "process_name" and args.name is not None:
            self.process_names[event.pid] = str(args.name)
        elif event.name == "process_labels" and args.labels is not None:
            self.process_labels[event.pid] = str(args.labels)
        elif event.name == "thread_name" and args.name is not None:
            self.thread_names[event.pid, event.tid] = str(args.name)
