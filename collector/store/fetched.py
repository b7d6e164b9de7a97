"""A run's stored tiers, fetched from the archive but still packed.

Fetching is quick and needs the archive's one thread. Unpacking is slow, and any thread can do it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from collector.model.history.op_windows import OpWindow
from collector.model.history.sample_rows import SampleRows, join_samples
from collector.model.history.steps import StepRows, merge_steps
from collector.model.profile import WorkerEvents, in_order
from collector.model.tracing.events import EventBatch
from collector.store.errors import DamagedError
from collector.store.packing import unpack

T = TypeVar("T")


@dataclass(slots=True)
class Fetched:
    """Each tier can be taken once, and gives up its bytes as it is unpacked. `path` is the archive's."""

    path: Path
    steps: list[bytes] = field(default_factory=list)
    samples: list[bytes] = field(default_factory=list)
    windows: list[bytes] = field(default_factory=list)
    events: list[bytes] = field(default_factory=list)

    def take_steps(self) -> StepRows:
        return merge_steps(self._unpacked(self.steps, StepRows))

    def take_samples(self) -> SampleRows:
        return join_samples(self._unpacked(self.samples, SampleRows))

    def take_windows(self) -> tuple[OpWindow, ...]:
        return tuple(self._unpacked(self.windows, OpWindow))

    def take_events(self) -> tuple[WorkerEvents, ...]:
        return in_order(_sharing_op_ids(self._unpacked(self.events, WorkerEvents)))

    def _unpacked(self, values: list[bytes], kind: type[T]) -> Iterator[T]:
        values.reverse()
        try:
            while values:
                yield unpack(values.pop(), kind)
        except DamagedError as error:
            raise damaged_history(self.path) from error


def damaged_history(path: Path) -> DamagedError:
    return DamagedError(
        f"{path} is damaged; restore a backup, or stop the daemon and move {path.name}* elsewhere, "
        "which keeps the totals and gives up history and retained events"
    )


def _sharing_op_ids(loaded: Iterator[WorkerEvents]) -> Iterator[WorkerEvents]:
    """Most steps run the same ops, whose ids are nearly half of a step's bytes."""
    shared: dict[bytes, EventBatch] = {}
    for events in loaded:
        first = shared.setdefault(events.batch.op_ids.tobytes(), events.batch)
        yield replace(events, batch=replace(events.batch, op_ids=first.op_ids))
