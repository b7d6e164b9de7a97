"""`opcollector demo`."""

import os
import signal
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from collector.cli.output import note, progress
from collector.client.query import QueryClient
from collector.client.transport.connection import CollectorError, Credentials
from collector.demo import job
from collector.demo.daemon import Addresses, running_daemon

app = typer.Typer()

_METRICS = ("opcollector_op_self_seconds_total", "opcollector_step_duration_seconds_count")


@app.command()
def demo(
    stay: Annotated[bool, typer.Option("--stay", help="Keep the daemon up for browsing, until Ctrl-C.")] = False,
) -> None:
    """Train a small model in four processes, slow one of them down halfway, and find it."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in [name for name in os.environ if name.startswith("OPCOLLECTOR_")]:
        del os.environ[name]  # those are meant for another daemon
    folder = Path(tempfile.mkdtemp(prefix="opcollector-demo-"))
    with running_daemon(folder) as addresses, QueryClient(addresses.grpc, credentials=Credentials()) as client:
        print(f"A daemon serves gRPC on {addresses.grpc}, and pages and metrics on {addresses.http}")
        _train(addresses)
        _show_command(addresses, "top", job.RUN, "--limit", "8")
        _show_metrics(addresses)
        name = client.take_snapshot(job.RUN).snapshot.name
        print(f"\nA snapshot, which TensorFlow's tfprof opens:\n{folder}/data/snapshots/{job.RUN}/{name}.profile.pb")
        _show_findings(addresses, client)
        if stay:
            print(f"\nBrowse {addresses.http}, or query with --server {addresses.grpc}. Ctrl-C stops.", flush=True)
            with suppress(KeyboardInterrupt):
                signal.pause()
    note(f"stopped; `opcollector serve --data-dir {folder}/data` serves this run again")


def _train(addresses: Addresses) -> None:
    print(f"{job.WORKERS} workers train a numpy model for {job.STEPS} steps, and stream their ops to it.", flush=True)
    with progress("starting the workers") as update:
        losses = job.train(addresses.grpc, lambda done: update(f"step {done} of {job.STEPS}"))
    print(f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}.")


def _show_command(addresses: Addresses, *arguments: str) -> None:
    print(f"\n$ opcollector {' '.join(arguments)}", flush=True)
    if subprocess.run([sys.executable, "-m", "collector", *arguments, "--server", addresses.grpc]).returncode:
        raise CollectorError(f"the demo's `opcollector {arguments[0]}` failed")


def _show_metrics(addresses: Addresses) -> None:
    print(f"\nSome of {addresses.http}/metrics:")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{addresses.http}/metrics", timeout=60) as reply:
        lines = reply.read().decode().splitlines()
    for metric in _METRICS:
        samples = [line for line in lines if line.startswith(metric + "{")]
        print(*sorted(samples, key=lambda line: -float(line.rpartition(" ")[2]))[:3], sep="\n")


def _show_findings(addresses: Addresses, client: QueryClient) -> None:
    print(
        f"\nFrom step {job.SLOW_FROM_STEP} on, rank-{job.SLOW_RANK} blurred its pictures {job.SLOW_BLUR_PASSES} times "
        "in place of once. The daemon was not told."
    )
    _show_command(addresses, "stragglers", job.RUN)
    found = [row for row in client.stragglers(job.RUN).workers if row.straggler]
    for row in found:
        print(f"\nFound: {row.worker}, since step {row.since_step}, because of {row.op or row.cause}.")
    if not found:
        print("\nNo straggler was found; other load on this machine can hide one.")
