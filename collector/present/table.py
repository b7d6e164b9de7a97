"""Rows as a table of text that fits a width."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len, set_cell_size

from collector.model.text import shorten
from collector.model.units import safe
from collector.present.rows import Row

_GAP = "  "
_NARROWEST_TEXT = 12


@dataclass(frozen=True, slots=True)
class Column:
    """A column of a table. Its cell is blank where a row lacks the key or has None, and a list has commas."""

    key: str
    heading: str
    show: Callable[[Any], str] | None = None
    """Given for figures, which stand to the right and are never shortened."""
    value: Callable[[Row], Any] | None = None
    """Works the value out from the whole row, in place of looking up `key`."""
    optional: bool = False
    """The column is left out if all its values are absent, empty or 0."""
    spare: bool = False
    """The column is left out where the table is too wide with it."""
    whole: bool = False
    """Its text is never shortened, even if the table is then too wide."""

    def value_in(self, row: Row) -> Any:
        return self.value(row) if self.value else row.get(self.key)

    def text_in(self, row: Row) -> str:
        value = self.value_in(row)
        if value is None:
            return ""
        if self.show:
            return safe(self.show(value))
        if isinstance(value, list):
            return safe(", ".join(map(str, value)))
        return safe(str(value))


@dataclass(frozen=True, slots=True)
class Table:
    """One of several tables of an answer."""

    rows: Sequence[Row]
    columns: Sequence[Column]
    title: str = ""


def table_lines(rows: Sequence[Row], columns: Sequence[Column], width: int) -> Iterator[str]:
    """The headings, and a line for each row. Texts are shortened to fit `width`."""
    shown = [column for column in columns if not column.optional or any(map(column.value_in, rows))]
    lines, wanted = _cells(rows, shown)
    is_too_wide = sum(wanted) + len(_GAP) * (len(shown) - 1) > width
    if is_too_wide and any(column.spare for column in shown):
        shown = [column for column in shown if not column.spare]
        lines, wanted = _cells(rows, shown)

    widths = _fit(wanted, shown, width)
    for cells in lines:
        yield _GAP.join(map(_pad, cells, widths, shown)).rstrip()


def shorten_to_cells(text: str, width: int) -> str:
    """In a terminal some characters take two cells."""
    return shorten(text, width, measure=cell_len)


def _cells(rows: Sequence[Row], columns: Sequence[Column]) -> tuple[list[list[str]], list[int]]:
    """The cells of each line, and the width that each column wants."""
    lines = [[safe(column.heading) for column in columns]]
    lines += [[column.text_in(row) for column in columns] for row in rows]
    return lines, [max(map(cell_len, cells)) for cells in zip(*lines, strict=True)]


def _fit(wanted: Sequence[int], columns: Sequence[Column], width: int) -> list[int]:
    """Figures get the width that they want. Texts share the rest, and narrow ones leave their room to wide ones."""
    text_places = [place for place, column in enumerate(columns) if column.show is None and not column.whole]
    figures_width = sum(wanted) - sum(wanted[place] for place in text_places)
    room = width - figures_width - len(_GAP) * (len(columns) - 1)
    widths = list(wanted)
    for done, place in enumerate(sorted(text_places, key=lambda place: wanted[place])):
        equal_share = room // (len(text_places) - done)
        widths[place] = min(wanted[place], max(equal_share, _NARROWEST_TEXT))
        room -= widths[place]
    return widths


def _pad(cell: str, width: int, column: Column) -> str:
    if column.show:
        return " " * (width - cell_len(cell)) + cell
    return set_cell_size(shorten_to_cells(cell, width), width)
