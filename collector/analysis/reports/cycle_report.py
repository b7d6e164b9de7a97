"""The text of XLA's human-readable profile: ops by falling time with their rates, then tables by category."""

import math
from collections.abc import Sequence

from collector.analysis.reports.cost_by_category import Amount, category_table
from collector.analysis.reports.cost_by_op import op_table
from collector.analysis.reports.op_cost import OpCost, total_of
from collector.model.errors import InputError

MIN_CLOCK_RATE_GHZ = 1e-9
_SECONDS_OF_UNIT = {"h": 3600, "min": 60, "s": 1, "ms": 1e-3}


class HumanReadableProfileBuilder:
    """Collects the cycle counts of a computation's ops and gives them as text, as XLA's class of this name does."""

    def __init__(
        self, computation_name: str, total_cycles: int, clock_rate_ghz: float, *, is_entry_computation: bool = False
    ) -> None:
        if not MIN_CLOCK_RATE_GHZ <= clock_rate_ghz < math.inf:
            raise InputError(f"clock_rate_ghz is {clock_rate_ghz}; it must be finite and at least {MIN_CLOCK_RATE_GHZ}")
        if not 0 <= total_cycles < math.inf:
            raise InputError(f"total_cycles is {total_cycles}; it must be finite and not negative")
        self._name = computation_name
        self._total_cycles = total_cycles
        self._hertz = clock_rate_ghz * 1e9
        self._total_name = "[total] [entry]" if is_entry_computation else "[total]"
        self._ops: list[OpCost] = []

    @property
    def total_cycles(self) -> int:
        return self._total_cycles

    def add_op(
        self,
        op_name: str,
        short_name: str,
        category: str,
        cycles: int,
        flop_count: int = -1,
        transcendental_count: int = -1,
        bytes_accessed: int = -1,
        optimal_seconds: float = -1,
    ) -> None:
        """Adds an op. A figure of -1 is unknown, and is left blank."""
        figures = (cycles, flop_count, transcendental_count, bytes_accessed, optimal_seconds)
        if not all(map(math.isfinite, figures)):
            raise InputError(f"op {op_name!r}: a figure is not finite; give -1 where it is unknown")
        cost = OpCost(
            name=op_name,
            short_name=short_name,
            category=category,
            seconds=cycles / self._hertz if cycles >= 0 else None,
            cycles=cycles if cycles >= 0 else None,
            flops=_if_known(flop_count),
            transcendentals=_if_known(transcendental_count),
            bytes_accessed=_if_known(bytes_accessed),
            optimal_seconds=_if_known(optimal_seconds),
        )
        self._ops.append(cost)

    def to_string(self) -> str:
        total = total_of(self._ops, self._total_cycles / self._hertz, self._total_cycles, self._total_name)
        return format_profile(self._name, total, self._ops)

    __str__ = to_string


def format_profile(name: str, total: OpCost, ops: Sequence[OpCost], *, limit: int = 0, width: int = 0) -> str:
    """The whole text; without cycles if `total` has none.

    `limit` keeps that many ops, half as many categories, and the top ops of each. `width` is that of a terminal: blank
    columns and separators are dropped, and names are cut to fit or get a line of their own. 0 turns either off.
    """
    shown = [op for op in ops if op.seconds or op.optimal_seconds]
    shown.sort(key=lambda op: -(op.seconds or 0))
    seconds = total.seconds or 0
    has_cycles = total.cycles is not None
    clock = " @ f_nom" if has_cycles else ""
    lines = [f"Execution profile for {name}: ({_elapsed(seconds)}{clock})"]
    lines += op_table(total, shown, limit=limit, width=width)
    if not seconds:
        lines.append(f"****** 0 total {'cycles' if has_cycles else 'time'} ******")
        return "\n".join(lines) + "\n"

    categories = (limit + 1) // 2
    if total.optimal_seconds:
        excesses = _micros_above_optimum(shown)
        lines += category_table("microseconds above estimated optimum", excesses, limit=categories, width=width)
    times = [Amount(op, (op.seconds or 0) * 1e6) for op in shown]
    lines += category_table("microseconds", times, total=seconds * 1e6, limit=categories, width=width)
    if total.bytes_accessed:
        sizes = [Amount(op, op.bytes_accessed / 2**20) for op in ops if op.bytes_accessed]
        lines += category_table("MiB read+written", sizes, limit=categories, width=width)
    return "\n".join(lines) + "\n"


def _micros_above_optimum(ops: Sequence[OpCost]) -> list[Amount]:
    amounts = []
    for op in ops:
        if op.seconds and op.optimal_seconds is not None:
            excess_seconds = max(op.seconds - op.optimal_seconds, 0)
            amounts.append(Amount(op, excess_seconds * 1e6))
    return amounts


def _if_known(figure: float) -> float | None:
    return None if figure < 0 else figure


def _elapsed(seconds: float) -> str:
    for unit, unit_seconds in _SECONDS_OF_UNIT.items():
        if seconds >= unit_seconds:
            return f"{seconds / unit_seconds:.4g} {unit}"
    return f"{seconds / 1e-6:.4g} us"
