"""An answer as its command prints it, for the panels that need no look of their own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from collector.present.rows import Row
from collector.present.table import Column, Table
from collector.queries.query import Query
from collector.server.web.labels import distinct_labels

_MOST_ROWS = 40
_WIDEST_TEXT = 90


class Cell(NamedTuple):
    """`text` may be `full` shortened."""

    text: str
    full: str
    is_figure: bool


class PrintedTable(NamedTuple):
    title: str
    headings: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    left_out: int


def printed_tables(query: Query[Any, Any], request: Any, response: Any) -> list[PrintedTable]:
    """Those that have rows."""
    if query.tables:
        tables = query.tables(request, response)
    else:
        tables = [Table(query.rows(response), query.columns_for(request, response))]
    return [_printed(table) for table in tables if table.rows]


def _printed(table: Table) -> PrintedTable:
    rows = table.rows[:_MOST_ROWS]
    columns = [column for column in table.columns if not column.optional or any(map(column.value_in, rows))]
    headings = [Cell(column.heading.capitalize(), "", column.show is not None) for column in columns]
    by_column = [_cells(column, rows) for column in columns]
    return PrintedTable(table.title, headings, list(zip(*by_column, strict=True)), len(table.rows) - len(rows))


def _cells(column: Column, rows: Sequence[Row]) -> list[Cell]:
    texts = [column.text_in(row) for row in rows]
    if column.show:
        return [Cell(text.replace(" us", " µs"), "", is_figure=True) for text in texts]
    labels = distinct_labels(texts, _WIDEST_TEXT)
    return [Cell(labels[text], text, is_figure=False) for text in texts]
