"""What an op costs, as a row of the cycle report, and what both of that report's tables need to print it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from collector.model.text import shorten

_MIN_NAME_WIDTH = 24


@dataclass(frozen=True, slots=True)
class OpCost:
    """None stands for unknown."""

    name: str
    short_name: str
    category: str
    seconds: float | None
    cycles: int | None = None
    flops: float | None = None
    transcendentals: float | None = None
    bytes_accessed: float | None = None
    optimal_seconds: float | None = None
    bound: str = ""


def total_of(ops: Sequence[OpCost], seconds: float, cycles: int | None, name: str = "[total]") -> OpCost:
    """The row that sums what is known of `ops`. An op that beat its optimum counts with its actual time."""
    optimal_seconds = [min(op.optimal_seconds, op.seconds or 0) for op in ops if op.optimal_seconds is not None]
    return OpCost(
        name=name,
        short_name=name,
        category="",
        seconds=seconds,
        cycles=cycles,
        flops=_sum_of_known(op.flops for op in ops),
        transcendentals=_sum_of_known(op.transcendentals for op in ops),
        bytes_accessed=_sum_of_known(op.bytes_accessed for op in ops),
        optimal_seconds=_sum_of_known(optimal_seconds),
    )


def percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0.0


def with_name(start: str, name: str, width: int) -> str:
    """A line that ends in a name, which is shortened to fit `width` unless that is 0."""
    if not width:
        return start + name
    room = max(width - len(start), _MIN_NAME_WIDTH)
    return start + shorten(name, room)


def _sum_of_known(figures: Iterable[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return sum(known) if known else None
