"""`python -m collector.demo.cluster`: three NATS servers, two collectors and the demo's job, all on loopback."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from collector.client.transport.connection import CollectorError
from collector.demo import job
from collector.demo.daemon import running_daemon
from collector.demo.nats_servers import running_nats
from collector.model.errors import InputError

_COLLECTORS = 2


def main() -> None:
    """On a terminal it stays up until Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for name in [name for name in os.environ if name.startswith("OPCOLLECTOR_")]:
        del os.environ[name]  # those are meant for another daemon
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opcollector-cluster-")))
        urls = ",".join(server.url for server in stack.enter_context(running_nats(folder, 3)))
        print(f"Three NATS servers listen on {urls}", flush=True)
        collectors = []
        for index in range(_COLLECTORS):
            shard = f"{index}/{_COLLECTORS}"
            own = folder / f"collector-{index}"
            own.mkdir()
            collectors.append(stack.enter_context(running_daemon(own, "--nats", urls, "--shard", shard)))
            print(f"Collector {shard} serves gRPC on {collectors[-1].grpc}, and {collectors[-1].http}", flush=True)
        print(
            f"{job.WORKERS} workers train for {job.STEPS} steps and send to the first; we ask the second.", flush=True
        )
        job.train(collectors[0].grpc, lambda done: None)
        for question in (["runs"], ["diagnose", job.RUN], ["goodput", job.RUN]):
            arguments = [*question, "--server", collectors[1].grpc]
            print(f"\n$ opcollector {' '.join(arguments)}", flush=True)
            if subprocess.run([sys.executable, "-m", "collector", *arguments]).returncode:
                raise CollectorError(f"`opcollector {question[0]}` failed")
        if sys.stdout.isatty():
            print("\nCtrl-C stops the cluster and removes its data.")
            with suppress(KeyboardInterrupt):
                signal.pause()


if __name__ == "__main__":
    try:
        main()
    except (CollectorError, InputError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
