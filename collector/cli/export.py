"""`opcollector export profile`, `op-metrics`, `pprof` and `timeline`."""

import gzip
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

import typer

from collector.cli import options
from collector.cli.output import note, output_file, print_coverage, progress
from collector.cli.source import Source, connect
from collector.proto.v1.query_pb2 import Coverage, Selector

if TYPE_CHECKING:
    from collector.client.query import QueryClient
    from collector.model.profile import Profile

app = typer.Typer(name="export", help="Write a run, or files, in the format of another tool.", no_args_is_help=True)


def _add_command(
    name: str,
    help_text: str,
    of_files: Callable[["Profile", BinaryIO], Coverage],
    of_daemon: Callable[["QueryClient", str, BinaryIO, Selector], Coverage],
) -> None:
    @app.command(name, help=help_text)
    def export(
        path: options.Output,
        run: options.Run = None,
        paths: options.From = None,
        file_type: options.FileType = None,
        workers: options.Workers = None,
        devices: options.Devices = None,
        steps: options.Steps = None,
        since: options.Since = None,
        server: options.Server = None,
    ) -> None:
        source = Source(run, paths, server, options.selector(workers, devices, steps, since), file_type)
        if run is None:
            profile = source.profile()
            with _output(path, name) as out, progress("writing"):
                coverage = of_files(profile, out)
        else:
            with connect(server) as client, _output(path, name) as out, progress("exporting"):
                coverage = of_daemon(client, run, out, source.selector)
        note(f"wrote {path}")
        print_coverage(coverage)
        if name == "profile" and not coverage.steps:
            note("note: the file holds no step, since the selection has no retained events of one")


@contextmanager
def _output(path: Path, name: str) -> Iterator[BinaryIO]:
    """Compressed if the file's name says so. The pprof format is that in any case."""
    with output_file(path) as out:
        if path.suffix.lower() == ".gz" and name != "pprof":
            with gzip.GzipFile(path.name, "wb", 6, out) as compressed:
                yield cast(BinaryIO, compressed)
        else:
            yield out


def _write_profile(profile: "Profile", out: BinaryIO) -> Coverage:
    from collector.formats.tfprof.snapshot import write_snapshot
    from collector.model.selection import coverage_of_steps

    return coverage_of_steps(profile, write_snapshot(profile, out))


def _write_op_metrics(profile: "Profile", out: BinaryIO) -> Coverage:
    from collector.model.xprof.op_metrics import export

    db, warnings = export(profile)
    out.write(db.SerializeToString())
    return profile.noting(*warnings).coverage()


def _fetch_op_metrics(client: "QueryClient", run: str, out: BinaryIO, selector: Selector) -> Coverage:
    response = client.op_metrics(run, selector=selector)
    out.write(response.db.SerializeToString())
    return response.coverage


def _write_pprof(profile: "Profile", out: BinaryIO) -> Coverage:
    from collector.analysis.views.op_stacks import stack_samples
    from collector.formats.pprof import pprof_of_samples

    samples, notes = stack_samples(profile)
    out.write(pprof_of_samples(samples))
    return profile.noting(*notes).coverage()


def _write_timeline(profile: "Profile", out: BinaryIO) -> Coverage:
    from collector.formats.chrome.timeline import write_timeline

    return write_timeline(profile, out)


_add_command(
    "profile",
    "The retained steps as a ProfileProto, for tfprof. Name it *.profile.pb for --from to read it.",
    _write_profile,
    lambda client, run, out, selector: client.export_profile(run, out, selector=selector),
)
_add_command(
    "op-metrics",
    "Totals per op as XProf's OpMetricsDb. Name it *.op_metrics.pb for --from to read it.",
    _write_op_metrics,
    _fetch_op_metrics,
)
_add_command(
    "pprof",
    "Time, bytes and flops of a step by Python stack, for `go tool pprof`.",
    _write_pprof,
    lambda client, run, out, selector: client.export_pprof(run, out, selector=selector),
)
_add_command(
    "timeline",
    "The events of the retained steps as Chrome trace JSON, for Perfetto.",
    _write_timeline,
    lambda client, run, out, selector: client.export_timeline(run, out, selector=selector),
)
