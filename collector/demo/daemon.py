"""A daemon of the demo's own, in a child process."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from collector.client.transport.connection import CollectorError

_PATIENCE_SECONDS = 180


class Addresses(NamedTuple):
    grpc: str
    http: str


@contextmanager
def running_daemon(folder: Path, *more: str) -> Iterator[Addresses]:
    """On free ports and with the default settings, or `more` flags. Its data and its log go into `folder`."""
    log_path = folder / "daemon.log"
    command = [sys.executable, "-m", "collector", "serve"]
    flags = ["--data-dir", str(folder / "data"), "--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPCOLLECTOR_")}
    with (
        log_path.open("wb") as log,
        subprocess.Popen([*command, *flags, *more], stderr=log, env=environment) as process,
    ):
        try:
            yield _addresses(process, log_path)
        finally:
            process.terminate()
            try:
                process.wait(_PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
    if process.returncode:
        raise CollectorError(f"the demo's daemon ended with status {process.returncode}; see {log_path}")


def _addresses(process: "subprocess.Popen[bytes]", log_path: Path) -> Addresses:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        for line in log_path.read_bytes().splitlines():
            with suppress(ValueError):  # gRPC's own lines are not JSON
                if (entry := json.loads(line)).get("event") == "serving":
                    return Addresses(entry["grpc"], entry["http"])
        time.sleep(0.05)
    raise CollectorError(f"the demo's daemon did not start; see {log_path}")
