"""The op history: each op's totals over all workers, by step number."""

from collections.abc import Iterable
from dataclasses import dataclass

from collector.model.tracing.totals import Totals


@dataclass(frozen=True, slots=True)
class OpWindow:
    """Op totals over all workers for one profiled step number, or for a range of old ones.

    `worker_steps` is how many profiled steps of single workers that is: divide by it for a figure per worker and
    step. `steps` is how many step numbers it is.
    """

    first_step: int
    last_step: int
    worker_steps: int
    arrival_ns: int
    totals: Totals
    steps: int = 1

    def merge(self, other: "OpWindow") -> "OpWindow":
        overlap = min(self.last_step, other.last_step) - max(self.first_step, other.first_step) + 1
        fewest_steps = max(self.steps, other.steps, self.steps + other.steps - max(overlap, 0))
        return OpWindow(
            min(self.first_step, other.first_step),
            max(self.last_step, other.last_step),
            self.worker_steps + other.worker_steps,
            max(self.arrival_ns, other.arrival_ns),
            self.totals.merge(other.totals),
            fewest_steps,
        )


def merge_windows(windows: Iterable[OpWindow]) -> tuple[OpWindow, ...]:
    """Orders windows by step, and joins those of the same range."""
    by_range: dict[tuple[int, int], OpWindow] = {}
    for window in windows:
        key = window.first_step, window.last_step
        by_range[key] = by_range[key].merge(window) if key in by_range else window
    return tuple(by_range[key] for key in sorted(by_range))
