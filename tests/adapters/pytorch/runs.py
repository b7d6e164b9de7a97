"""What the PyTorch tests share: commands under `opcollector exec`, and what the daemon holds of a run."""

import io
from collections import Counter

from collector import QueryClient
from collector.formats.tfprof.snapshot import read_snapshot
from tests.daemons import COMMAND


def under_exec(address, run, *command, profile_every=1):
    rate = ["--profile-every", str(profile_every)] if profile_every else []
    return [*COMMAND, "exec", "--run", run, "--server", address, *rate, "--", *map(str, command)]


def summary(daemon, run):
    with QueryClient(daemon.address) as queries:
        return next((found for found in queries.list_runs().runs if found.name == run), None)


def top(daemon, run, by="type", selector=None):
    with QueryClient(daemon.address) as queries:
        return {row.name: row for row in queries.top(run, by=by, selector=selector).rows}


def counts_by_step(daemon, run, op_type):
    """For each worker, how often ops of a type ran in each of its profiled steps."""
    out = io.BytesIO()
    with QueryClient(daemon.address) as queries:
        queries.export_profile(run, out)
    recordings = read_snapshot(out.getvalue(), worker="")
    wanted = {op.id for recording in recordings for op in recording.ops if op.type == op_type}
    counts = {recording.worker: Counter() for recording in recordings}
    for recording in recordings:
        for events in recording.events:
            counts[recording.worker][events.step.number] += sum(op in wanted for op in events.op_id.tolist())
    return {worker: dict(steps) for worker, steps in counts.items()}
