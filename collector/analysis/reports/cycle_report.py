"""The text of XLA's human-readable profile: ops by falling time with their rates, then tables by category."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from collector.model.errors import InputError
from collector.model.text import shorten

MIN_CLOCK_RATE_GHZ = 1e-9
_TOP_OPS_OF_A_CATEGORY = 3
_ROOM_FOR_A_NAME = 48


@dataclass(frozen=True, slots=True)
class OpCost:
    """One row of the text. None stands for unknown."""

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
        seconds = cycles / self._hertz if cycles >= 0 else None
        flops, transcendentals, size, optimal = (None if figure < 0 else figure for figure in figures[1:])
        known_cycles = cycles if cycles >= 0 else None
        self._ops.append(
            OpCost(op_name, short_name, category, seconds, known_cycles, flops, transcendentals, size, optimal)
        )

    def to_string(self) -> str:
        total = total_of(self._ops, self._total_cycles / self._hertz, self._total_cycles, self._total_name)
        return format_profile(self._name, total, self._ops)

    __str__ = to_string


def total_of(ops: Sequence[OpCost], seconds: float, cycles: int | None, name: str = "[total]") -> OpCost:
    """The row that sums what is known of `ops`. An op that beat its optimum counts with its actual time."""

    def known_sum(figures: list[float | None]) -> float | None:
        known = [figure for figure in figures if figure is not None]
        return sum(known) if known else None

    return OpCost(
        name,
        name,
        "",
        seconds,
        cycles,
        known_sum([op.flops for op in ops]),
        known_sum([op.transcendentals for op in ops]),
        known_sum([op.bytes_accessed for op in ops]),
        known_sum([min(op.optimal_seconds, op.seconds or 0) for op in ops if op.optimal_seconds is not None]),
    )


def format_profile(name: str, total: OpCost, ops: Sequence[OpCost], *, limit: int = 0, width: int = 0) -> str:
    """The whole text; without cycles if `total` has none.

    `limit` keeps that many ops, half as many categories, and the top ops of each. `width` is that of a terminal: blank
    columns and separators are dropped, and names are cut to fit or get a line of their own. 0 turns either off.
    """
    shown = [op for op in ops if op.seconds or op.optimal_seconds]
    shown.sort(key=lambda op: -(op.seconds or 0))
    seconds = total.seconds or 0
    clock = "" if total.cycles is None else " @ f_nom"
    lines = [f"Execution profile for {name}: ({_elapsed(seconds)}{clock})", *_op_lines(total, shown, limit, width)]
    if not seconds:
        lines.append(f"****** 0 total {'time' if total.cycles is None else 'cycles'} ******")
        return "\n".join(lines) + "\n"

    limit = (limit + 1) // 2
    above = [
        (op, max(op.seconds - op.optimal_seconds, 0) * 1e6)
        for op in shown
        if op.seconds and op.optimal_seconds is not None
    ]
    if total.optimal_seconds:
        lines += _category_table("microseconds above estimated optimum", above, None, limit, width)
    times = [(op, (op.seconds or 0) * 1e6) for op in shown]
    lines += _category_table("microseconds", times, seconds * 1e6, limit, width)
    if total.bytes_accessed:
        sizes = [(op, op.bytes_accessed / 2**20) for op in ops if op.bytes_accessed]
        lines += _category_table("MiB read+written", sizes, None, limit, width)
    return "\n".join(lines) + "\n"


def _op_lines(total: OpCost, ops: Sequence[OpCost], limit: int, width: int) -> list[str]:
    listed = ops[: limit or None]
    rows = [_cells(total, total.seconds or 0, total.seconds or 0)]
    so_far = 0.0
    for op in listed:
        so_far += op.seconds or 0
        rows.append(_cells(op, so_far, total.seconds or 0))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    longest_name = max(len(op.name) for op in (total, *listed))
    lines = []
    for op, row in zip([total, *listed], rows, strict=True):
        cycles, share, time, optimal, *rates, bound = (cell.rjust(size) for cell, size in zip(row, widths, strict=True))
        columns = [f"{cycles} {share}" if cycles else share, f"{time} {optimal}" if optimal else time]
        columns += [rate for rate in rates if rate or not width] + ([bound] if bound else [])
        start = ("  " if width else " :: ").join([*columns, ""])
        if width and width - len(start) < min(longest_name, _ROOM_FOR_A_NAME):
            lines += [_named("", op.name, width), f"  {start.rstrip()}"]
        else:
            lines.append(_named(start, op.name, width))
    if len(ops) > len(listed):
        lines.append(f"... ({len(ops) - len(listed):,} more ops)")
    return lines


def _cells(op: OpCost, seconds_so_far: float, total_seconds: float) -> list[str]:
    def rate(amount: float | None, unit: str) -> str:
        return _scaled(amount / op.seconds, 1000, ("", "K", "M", "G", "T", "P")) + unit if amount and op.seconds else ""

    def byte_rate(divisor: float | None, unit: str) -> str:
        if op.bytes_accessed is None or not divisor:
            return ""
        amount = op.bytes_accessed / divisor
        number = f"{amount:.3f}" if amount < 1 else _scaled(amount, 1024, ("", "Ki", "Mi", "Gi", "Ti", "Pi"))
        return number + unit

    share, cumulative = _percent(op.seconds or 0, total_seconds), _percent(seconds_so_far, total_seconds)
    return [
        "" if op.cycles is None else f"{op.cycles} cycles",
        "" if op.seconds is None else f"({share:6.2f}% {cumulative:3.0f}Σ)",
        "" if op.seconds is None else f"{op.seconds * 1e6:.1f} usec",
        "" if op.optimal_seconds is None else f"({op.optimal_seconds * 1e6:.1f} optimal)",
        rate(op.flops, "FLOP/s"),
        rate(op.transcendentals, "TROP/s"),
        byte_rate(op.seconds, "B/s"),
        byte_rate(op.cycles, "B/cycle"),
        op.bound and f"{op.bound}-bound",
    ]


def _category_table(
    metric: str, entries: list[tuple[OpCost, float]], total: float | None, limit: int, width: int
) -> list[str]:
    """Shares are of `total`, or else of the entries' sum. What they leave unexplained starts the running share."""
    accounted = sum(value for _, value in entries)
    total = accounted if total is None else total
    so_far = total - accounted if not math.isclose(total, accounted) else 0.0
    by_category = defaultdict(list)
    for op, value in sorted(entries, key=lambda entry: -entry[1]):
        by_category[op.category].append((op, value))
    sums = {category: sum(value for _, value in members) for category, members in by_category.items()}
    categories = sorted(sums, key=lambda category: -sums[category])

    lines = ["", f"********** {metric} by category **********", f"{total:,.1f} in total, in {_ops(len(entries))}."]
    if so_far:
        lines[-1] += f" {so_far:,.1f} ({_percent(so_far, total):.2f}%) belong to no op."
    number_width = len(f"{max(total, accounted):,.1f}")
    for category in categories[: limit or None]:
        members = by_category[category]
        so_far += sums[category]
        shares = f"({_percent(sums[category], total):6.2f}% Σ{_percent(so_far, total):6.2f}%)"
        start = f"{sums[category]:{number_width},.1f} {shares}  "
        lines.append(_named(start, f"{category or '[no category]'} ({_ops(len(members))})", width))
        indent = " " * number_width + "   * "
        top = members[: _TOP_OPS_OF_A_CATEGORY if limit else None]
        if limit and len(members) == 1 and members[0][0].short_name == category:
            continue  # the category's line has said it all
        lines += [_named(f"{indent}{_percent(value, total):6.2f}% ", op.short_name, width) for op, value in top]
        if len(members) > len(top):
            lines.append(f"{indent}... ({len(members) - len(top):,} more)")
    if limit and len(categories) > limit:
        lines.append(f"... ({len(categories) - limit:,} more categories)")
    return lines


def _named(start: str, name: str, width: int) -> str:
    """`start` and `name`, whose middle gives way: both ends of a kernel's name or a scope path tell something."""
    room = max(width - len(start), 24)
    return start + (shorten(name, room) if width else name)


def _ops(count: int) -> str:
    return "1 op" if count == 1 else f"{count:,} ops"


def _percent(part: float, whole: float) -> float:
    return 100 * part / whole if whole else 0.0


def _scaled(amount: float, base: int, prefixes: Sequence[str]) -> str:
    power = 0
    while amount >= base and power + 1 < len(prefixes):
        amount, power = amount / base, power + 1
    return f"{amount:.2f}{prefixes[power]}"


def _elapsed(seconds: float) -> str:
    units = ((3600, "h"), (60, "min"), (1, "s"), (1e-3, "ms"))
    size, unit = next(((size, unit) for size, unit in units if seconds >= size), (1e-6, "us"))
    return f"{seconds / size:.4g} {unit}"
