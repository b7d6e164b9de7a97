"""Collects the events of a Chrome trace that are not in one of Kineto's categories of ops."""

from collections import Counter

from collector.formats.chrome.events import Event

# These only repeat the time of ops that are read, or mark the recording itself.
_REPEATS = frozenset({"gpu_user_annotation", "cuda_sync", "xpu_sync", "cuda_event", "Trace"})


class OtherEvents:
    def __init__(self) -> None:
        self.left_out: Counter[str] = Counter()

    def add(self, event: Event) -> None:
        """Takes an event of any phase but "B" and "E"."""
        if event.ph == "X" and event.cat not in _REPEATS:
            self.left_out[event.cat or "(no category)"] += 1

    def add_pair(self, begin: Event, end: Event | None) -> None:
        """Takes a "B" event, with its "E" event if that came."""
        if begin.cat not in _REPEATS:
            self.left_out[begin.cat or "(no category)"] += 1
