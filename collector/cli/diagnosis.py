"""`opcollector stragglers`, `regressions`, `breakdown` and `diff`."""

import math
import time
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from google.protobuf.message import Message

from collector.cli import options
from collector.cli.options import Format
from collector.cli.output import Column, covered_steps, fields, note, percent, print_coverage, print_rows
from collector.cli.source import Source, connect
from collector.model.errors import InputError
from collector.model.units import duration, safe
from collector.proto.v1.diagnosis_pb2 import (
    BreakdownRow,
    DiffRequest,
    DiffResponse,
    DiffRow,
    DiffSide,
    Regression,
    WorkerScore,
)

T = TypeVar("T")

GATE_FAILED = 3  # 1 and 2 mean that nothing was judged

app = typer.Typer()


@app.command()
def stragglers(
    run: options.Run = None,
    paths: options.From = None,
    file_type: options.FileType = None,
    workers: options.Workers = None,
    devices: options.Devices = None,
    steps: options.Steps = None,
    since: options.Since = None,
    output: options.OutputFormat = Format.table,
    server: options.Server = None,
) -> None:
    """Find workers that are slower than their peers or have fallen silent, and say why."""
    from collector.analysis.diagnosis.stragglers import find_stragglers

    source = Source(run, paths, server, options.selector(workers, devices, steps, since), file_type)
    response = source.ask(find_stragglers, lambda client, name: client.stragglers(name, selector=source.selector))
    columns = [
        Column("worker", "WORKER"),
        Column("score", "SCORE", lambda score: f"{score:+.1%}"),
        Column("excess_ns", "EXCESS", _signed),
        Column("since_step", "SINCE", _optional),
        Column("last_step", "LAST STEP", _optional),
        Column("cause", "CAUSE"),
        Column("op", "OP"),
    ]
    if output is Format.table:
        sentences = [row.sentence for row in response.workers if row.straggler]
        _print_sentences(sentences or ["No stragglers." if response.judged else "Too little data for a verdict."])
    print_rows([_row(row) for row in response.workers], columns, output, fields(WorkerScore()))
    print_coverage(response.coverage)


@app.command()
def regressions(
    run: options.Run = None,
    paths: options.From = None,
    file_type: options.FileType = None,
    workers: options.Workers = None,
    devices: options.Devices = None,
    steps: options.Steps = None,
    since: options.Since = None,
    output: options.OutputFormat = Format.table,
    server: options.Server = None,
) -> None:
    """Find ops, and the step time, that became slower at some step and stayed so."""
    from collector.analysis.diagnosis.regressions import find_regressions

    source = Source(run, paths, server, options.selector(workers, devices, steps, since), file_type)
    response = source.ask(find_regressions, lambda client, name: client.regressions(name, selector=source.selector))
    columns = [
        Column("since_step", "SINCE", str),
        Column("before_ns", "BEFORE", duration),
        Column("after_ns", "AFTER", duration),
        Column("name", "NAME"),
        *([Column("line", "LINE")] if any(row.line for row in response.regressions) else []),
    ]
    if output is Format.table and response.regressions:
        _print_sentences([response.regressions[0].sentence])
    elif output is Format.table:
        print("No regressions." if response.judged else "Too little data for a verdict.")
    print_rows([_row(row) for row in response.regressions], columns, output, fields(Regression()))
    print_coverage(response.coverage)


@app.command()
def breakdown(
    run: options.Run = None,
    paths: options.From = None,
    file_type: options.FileType = None,
    workers: options.Workers = None,
    devices: options.Devices = None,
    steps: options.Steps = None,
    since: options.Since = None,
    output: options.OutputFormat = Format.table,
    server: options.Server = None,
) -> None:
    """Split each worker's device time into compute, collectives, input, other work and idling."""
    from collector.analysis.breakdown import break_down

    source = Source(run, paths, server, options.selector(workers, devices, steps, since), file_type)
    response = source.ask(break_down, lambda client, name: client.breakdown(name, selector=source.selector))
    rows, parts = [_row(row) for row in response.rows], ("compute", "collective", "input", "other", "idle")
    if output is Format.table:
        for row in rows:
            row.update({part: row[f"{part}_ns"] / max(row["span_ns"], 1) for part in parts})
            row["device"] = row["device"] or "host"
    columns = [
        Column("worker", "WORKER"),
        Column("device", "DEVICE"),
        Column("span_ns", "SPAN", duration),
        *(Column(part, part.upper(), percent) for part in parts),
        Column("overlap_pct", "OVERLAP", lambda pct: f"{pct:.2f}%"),
    ]
    print_rows(rows, columns, output, fields(BreakdownRow()))
    print_coverage(response.coverage)


class By(str, Enum):
    type = "type"
    op = "op"
    scope = "scope"


def _pair_flag(name: str, metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(
        name, metavar=metavar, help=text, rich_help_panel="Once for both sides, or twice to compare", **more
    )


@app.command()
def diff(
    runs: Annotated[list[str] | None, typer.Argument(metavar="RUN [RUN]", help="Before, then after.")] = None,
    by: Annotated[By, typer.Option(help="What a row stands for.")] = By.type,
    limit: Annotated[
        int | None, typer.Option(min=0, max=2**31, metavar="N", help="How many rows; 0 for all. A table has 20.")
    ] = None,
    fail_above: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", help="Exit with 3 if the step time or the ops' time rose by more than this."),
    ] = None,
    paths: Annotated[
        list[Path] | None,
        _pair_flag("--from", "PATH", "A file or folder, in place of a run.", parser=options.input_path),
    ] = None,
    workers: Annotated[list[str] | None, _pair_flag("--worker", "NAME", "Only this worker; * and ? match.")] = None,
    devices: Annotated[list[str] | None, _pair_flag("--device", "NAME", "Only this device; * and ? match.")] = None,
    steps: Annotated[list[str] | None, _pair_flag("--steps", "A:B", "Only steps A to B, both included.")] = None,
    since: Annotated[list[str] | None, _pair_flag("--since", "TIME", "Only steps of the last 90s, 10m or 2h.")] = None,
    file_type: options.FileType = None,
    output: options.OutputFormat = Format.table,
    server: options.Server = None,
) -> None:
    """Compare two runs, files, step ranges or workers, per step: whatever is given twice, the first being before."""
    if bool(runs) == bool(paths):
        raise typer.BadParameter("name runs, or give --from PATH, but not both; `send` makes a run of files")
    given = {"RUN": runs, "--from": paths, "--worker": workers, "--device": devices, "--steps": steps, "--since": since}
    counts = {name: len(values or ()) for name, values in given.items()}
    if (most := max(counts.values())) != 2:
        problem = (
            f"{max(counts, key=counts.__getitem__)} is given {most} times" if most > 2 else "nothing is given twice"
        )
        raise typer.BadParameter(f"{problem}; name two runs, or give --from, --steps or --worker twice")
    if fail_above is not None and not math.isfinite(fail_above):
        raise typer.BadParameter("it must be a finite number", param_hint="--fail-above")
    before, after = (
        DiffSide(
            run="".join(_on_side(runs, side)),
            selector=options.selector(
                _on_side(workers, side),
                _on_side(devices, side),
                steps[side] if steps else None,
                since[side] if since else None,
            ),
        )
        for side in (0, -1)
    )
    limit = (20 if output is Format.table else 0) if limit is None else limit
    if paths:
        request = DiffRequest(
            before=before, after=after, by=DiffRequest.By.Value(f"BY_{by.value.upper()}"), limit=limit
        )
        response = _diff_files(paths, file_type, request)
    else:
        with connect(server) as client:
            response = client.diff(before, after, by=by.value, limit=limit)
    _print_diff(response, by, output)
    if fail_above is not None:
        gate(response, fail_above)


def _on_side(values: Sequence[T] | None, side: int) -> list[T]:
    return [values[side]] if values else []


def _diff_files(paths: Sequence[Path], file_type: str | None, request: DiffRequest) -> DiffResponse:
    from collector.analysis.diff import diff as answer
    from collector.model.selection import select

    profiles = [Source(None, [path], file_type=file_type).profile() for path in paths]
    before = select(profiles[0], request.before.selector, time.time_ns())
    return answer(before, select(profiles[-1], request.after.selector, time.time_ns()), request)


def _print_diff(response: DiffResponse, by: By, output: Format) -> None:
    rows = [_row(row) for row in response.rows]
    if output is Format.table:
        _print_sentences([response.sentence])
        for row in rows:
            row["relative"] = row["status"] or (
                "" if row["change_pct"] is None else f"{round(row['change_pct'], 1) + 0:+,.1f}%"
            )
            row["counts"] = " -> ".join(dict.fromkeys(f"{round(row[k], 1):g}" for k in ("before_count", "after_count")))
    else:
        note(response.sentence)
    columns = [
        Column("before_ns", "BEFORE", duration),
        Column("after_ns", "AFTER", duration),
        Column("change_ns", "CHANGE", _signed),
        Column("relative", "RELATIVE", str),
        Column("counts", "COUNT", str),
        Column("name", by.value.upper()),
    ]
    print_rows(rows, columns, output, fields(DiffRow()))
    if len(rows) < response.total_rows:
        note(f"{len(rows)} of {response.total_rows:,} rows; --limit 0 shows all")
    for side, coverage in (("before", response.before), ("after", response.after)):
        if coverage.steps:
            note(f"{side}: {covered_steps(coverage)}")
        for text in coverage.notes:
            note(f"note on {side}: {text}")


def gate(response: DiffResponse, most_pct: float) -> None:
    """Ends the command unless the whole of both sides was seen, and neither total rose by more than `most_pct`."""
    if response.before.partial or response.after.partial:
        raise InputError("--fail-above: a part of the run could not be reached, so there is no verdict; try again")
    totals = {"the step time": response.step, "the ops' time": response.ops}
    changes = {name: row.change_pct for name, row in totals.items() if row.HasField("change_pct")}
    if not changes:
        raise InputError("--fail-above: the side before took no time, so there is no percentage")
    if failures := [f"{name} rose by {pct:.1f}%" for name, pct in changes.items() if pct > most_pct]:
        note(f"failed: {' and '.join(failures)}, more than {most_pct:g}%")
        raise typer.Exit(GATE_FAILED)


def _row(message: Message) -> dict[str, Any]:
    """An optional field that is absent becomes null."""
    absent = (
        field.name for field in message.DESCRIPTOR.fields if field.has_presence and not message.HasField(field.name)
    )
    return fields(message) | dict.fromkeys(absent)


def _print_sentences(sentences: Sequence[str]) -> None:
    print(*map(safe, sentences), "", sep="\n")


def _signed(time_ns: int) -> str:
    return f"{'+' if time_ns > 0 else ''}{duration(time_ns)}"


def _optional(step: int | None) -> str:
    return "" if step is None else str(step)
