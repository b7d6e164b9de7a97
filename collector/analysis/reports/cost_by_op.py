"""The cycle report's first table: a line for each op, with its time and its rates."""

from collections.abc import Sequence
from typing import NamedTuple

from collector.analysis.reports.op_cost import OpCost, percent, with_name

_ROOM_FOR_A_NAME = 48  # with less room on its line, a longer name gets a line of its own
_DECIMAL_PREFIXES = ("", "K", "M", "G", "T", "P")
_BINARY_PREFIXES = ("", "Ki", "Mi", "Gi", "Ti", "Pi")


class _Cells(NamedTuple):
    """Each is empty where its figure is unknown."""

    cycles: str
    share: str
    time: str
    optimal_time: str
    flop_rate: str
    transcendental_rate: str
    bytes_per_second: str
    bytes_per_cycle: str
    bound: str


def op_table(total: OpCost, ops: Sequence[OpCost], *, limit: int, width: int) -> list[str]:
    """The total's line, then those of the first `limit` ops. `limit` and `width` are as for `format_profile`."""
    listed = ops[: limit or None]
    total_seconds = total.seconds or 0
    rows = [_cells(total, total_seconds, total_seconds)]
    seconds_so_far = 0.0
    for op in listed:
        seconds_so_far += op.seconds or 0
        rows.append(_cells(op, seconds_so_far, total_seconds))

    names = [total.name, *(op.name for op in listed)]
    room_wanted = min(max(map(len, names)), _ROOM_FOR_A_NAME)
    lines = []
    for name, cells in zip(names, _aligned(rows), strict=True):
        figures = _joined(cells, compact=bool(width))
        if width and width - len(figures) < room_wanted:
            lines.append(with_name("", name, width))
            lines.append(f"  {figures.rstrip()}")
        else:
            lines.append(with_name(figures, name, width))
    if len(ops) > len(listed):
        lines.append(f"... ({len(ops) - len(listed):,} more ops)")
    return lines


def _cells(op: OpCost, seconds_so_far: float, total_seconds: float) -> _Cells:
    share = percent(op.seconds or 0, total_seconds)
    cumulative = percent(seconds_so_far, total_seconds)
    return _Cells(
        cycles="" if op.cycles is None else f"{op.cycles} cycles",
        share="" if op.seconds is None else f"({share:6.2f}% {cumulative:3.0f}Σ)",
        time="" if op.seconds is None else f"{op.seconds * 1e6:.1f} usec",
        optimal_time="" if op.optimal_seconds is None else f"({op.optimal_seconds * 1e6:.1f} optimal)",
        flop_rate=_rate(op.flops, op.seconds, "FLOP/s"),
        transcendental_rate=_rate(op.transcendentals, op.seconds, "TROP/s"),
        bytes_per_second=_byte_rate(op.bytes_accessed, op.seconds, "B/s"),
        bytes_per_cycle=_byte_rate(op.bytes_accessed, op.cycles, "B/cycle"),
        bound=f"{op.bound}-bound" if op.bound else "",
    )


def _aligned(rows: Sequence[_Cells]) -> list[_Cells]:
    """Pads each cell to its column's width. So a cell stays empty only if its whole column is."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [_Cells._make(map(str.rjust, row, widths)) for row in rows]


def _joined(cells: _Cells, *, compact: bool) -> str:
    """All that stands before the name. XLA's form keeps a place for every rate, and the compact one does not."""
    rates = [cells.flop_rate, cells.transcendental_rate, cells.bytes_per_second, cells.bytes_per_cycle]
    if compact:
        rates = [rate for rate in rates if rate]
    columns = [
        f"{cells.cycles} {cells.share}" if cells.cycles else cells.share,
        f"{cells.time} {cells.optimal_time}" if cells.optimal_time else cells.time,
        *rates,
    ]
    if cells.bound:
        columns.append(cells.bound)
    separator = "  " if compact else " :: "
    return separator.join(columns) + separator


def _rate(operations: float | None, seconds: float | None, unit: str) -> str:
    if not operations or not seconds:
        return ""
    return _with_prefix(operations / seconds, 1000, _DECIMAL_PREFIXES) + unit


def _byte_rate(size_bytes: float | None, divisor: float | None, unit: str) -> str:
    if size_bytes is None or not divisor:
        return ""
    rate = size_bytes / divisor
    if rate < 1:
        return f"{rate:.3f}{unit}"
    return _with_prefix(rate, 1024, _BINARY_PREFIXES) + unit


def _with_prefix(amount: float, base: int, prefixes: Sequence[str]) -> str:
    power = 0
    while amount >= base and power + 1 < len(prefixes):
        amount /= base
        power += 1
    return f"{amount:.2f}{prefixes[power]}"
