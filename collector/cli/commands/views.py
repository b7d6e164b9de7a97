"""`opcollector view`."""

import dataclasses
import sys
from collections.abc import Collection, Iterator
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import typer

from collector.cli import options
from collector.cli.output import note, print_coverage, print_rows, terminal_width
from collector.cli.source import Source, with_source
from collector.formats.tfprof.view_columns import TEXTS, occurrences
from collector.formats.tfprof.view_output import request_for, write_file
from collector.formats.tfprof.view_result import depths, json_chunks, message_of
from collector.formats.tfprof.view_table import table_lines
from collector.model.errors import InputError
from collector.model.tfprof.options import COLUMNS, MEASURES, ORDERS, Options, step_selector
from collector.present.table import shorten_to_cells
from collector.proto.v1.reports_pb2 import ExportTimelineRequest
from collector.proto.v1.views_pb2 import ViewRequest, ViewResponse
from collector.queries.exports import EXPORTS
from collector.queries.view import VIEW

app = typer.Typer()


class View(str, Enum):
    op = "op"
    scope = "scope"
    graph = "graph"
    code = "code"


def _flag(text: str, metavar: str, *names: str, **bounds: Any) -> Any:
    return typer.Option(
        *names, help=text, metavar=metavar, rich_help_panel="tfprof's options", show_default=False, **bounds
    )


def _minimum(what: str) -> Any:
    return _flag(f"Hide nodes with {what}.", "N", min=0)


def _regexes(text: str) -> Any:
    return _flag(f"{text}; repeatable.", "REGEX")


@app.command()
@with_source
def view(
    context: typer.Context,
    kind: Annotated[View, typer.Argument(metavar="op|scope|graph|code", help="What to group ops by.")],
    source: Source,
    options_file: Annotated[
        Path | None, typer.Option("--options", metavar="FILE", help="tfprof's options as JSON; flags win over it.")
    ] = None,
    limit: Annotated[int, typer.Option(min=0, metavar="N", help="How many nodes a table shows; 0 for all.")] = 50,
    max_depth: Annotated[int | None, _flag("Show this many levels; the root is the first.", "N", min=0)] = None,
    min_micros: Annotated[int | None, _minimum("fewer microseconds")] = None,
    min_accelerator_micros: Annotated[int | None, _minimum("fewer microseconds on accelerators")] = None,
    min_cpu_micros: Annotated[int | None, _minimum("fewer microseconds on hosts")] = None,
    min_bytes: Annotated[int | None, _minimum("fewer requested bytes")] = None,
    min_peak_bytes: Annotated[int | None, _minimum("fewer bytes at their peak")] = None,
    min_residual_bytes: Annotated[int | None, _minimum("fewer bytes left allocated")] = None,
    min_output_bytes: Annotated[int | None, _minimum("fewer bytes of output")] = None,
    min_params: Annotated[int | None, _minimum("fewer parameters")] = None,
    min_float_ops: Annotated[int | None, _minimum("fewer flops")] = None,
    min_occurrence: Annotated[int | None, _minimum("fewer ops (op view) or runs (scope and graph views)")] = None,
    step: Annotated[int | None, _flag("One step's figures; -1, the default, averages all.", "N", min=-1)] = None,
    order_by: Annotated[str | None, _flag(f"One of {', '.join(ORDERS)}.", "KEY")] = None,
    account_type_regexes: Annotated[list[str] | None, _regexes("Count only ops of a matching type or device")] = None,
    start_name_regexes: Annotated[list[str] | None, _regexes("Begin at matching nodes")] = None,
    trim_name_regexes: Annotated[list[str] | None, _regexes("Show nothing below matching nodes")] = None,
    show_name_regexes: Annotated[list[str] | None, _regexes("Show only matching nodes")] = None,
    hide_name_regexes: Annotated[list[str] | None, _regexes("Hide matching nodes")] = None,
    account_displayed_op_only: Annotated[
        bool | None, _flag("Leave hidden nodes out of the totals.", "", "--account-displayed-op-only")
    ] = None,
    select: Annotated[list[str] | None, _flag(f"Columns, with commas between: {', '.join(COLUMNS)}.", "LIST")] = None,
    output: Annotated[str | None, _flag("file, timeline or pprof, followed by :outfile=PATH.", "KIND")] = None,
    output_format: options.OutputFormat = options.Format.table,
) -> None:
    """Show ops by type, name scope, graph or line of Python, as TensorFlow's tfprof does. Figures are per step."""
    flags = {field.name: context.params[field.name] for field in dataclasses.fields(Options)}
    flags["select"] = [column.strip() for columns in select or () for column in columns.split(",")]
    given = {name: value for name, value in flags.items() if value not in (None, (), [])}
    chosen = dataclasses.replace(_read_options(options_file), **given)
    request = request_for(kind.value, chosen, source.selector, source.run or "")

    answer = source.ask(VIEW, request)
    written = write_file(request, answer, partial(_write_events, source, request))

    if output_format is options.Format.json:
        sys.stdout.writelines(json_chunks(answer))
    elif output_format is options.Format.csv:
        print_rows(list(_rows(answer, chosen)), [], output_format)
    elif not written:
        lines = table_lines(answer, request.view, chosen, limit=limit, width=terminal_width(), shorten=shorten_to_cells)
        print(*lines, sep="\n")
        if answer.coverage.steps:
            note("figures are per step, summed over workers and devices")
    print_coverage(answer.coverage)
    if written:
        note(f"wrote {written}")


def _read_options(path: Path | None) -> Options:
    try:
        return Options() if path is None else Options.from_json(path.read_bytes())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _write_events(source: Source, request: ViewRequest, op_ids: Collection[int], out: BinaryIO) -> None:
    selector = step_selector(request) or request.selector
    source.export(EXPORTS["timeline"], source.request(ExportTimelineRequest, selector=selector, op_ids=op_ids), out)


def _rows(answer: ViewResponse, chosen: Options) -> Iterator[dict[str, object]]:
    for node, depth in zip(answer.nodes, depths(answer), strict=True):
        message = message_of(node)
        row: dict[str, object] = {"depth": depth, "name": message.name}
        for column in chosen.select:
            if column in MEASURES:
                row |= {name: getattr(message, name) for name in (MEASURES[column], f"total_{MEASURES[column]}")}
            elif column in TEXTS:
                row[column] = TEXTS[column](node)
            else:
                row["runs"], row["ops"] = occurrences(node)
        yield row
