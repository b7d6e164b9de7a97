"""Real daemons and commands, as processes, for tests and benchmarks."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).resolve().parent.parent
TRACES = ROOT.parent / "shared" / "traces"
COMMAND = [sys.executable, "-m", "collector"]


def wait_until(condition, timeout=90, what=None):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting for {what or condition} after {timeout} s")
        time.sleep(0.02)
    return value


def environment(extra=None):
    """Without the developer's own opcollector settings."""
    return {name: value for name, value in os.environ.items() if not name.startswith("OPCOLLECTOR_")} | (extra or {})


def importing_first(folder):
    """Variables with which a Python runs the `sitecustomize.py` in that folder at its start."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def run_cli(*args, env=None, check=True, cwd=None):
    command = [*COMMAND, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(env), cwd=cwd, timeout=300)
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, done.stderr
    return done


class Daemon:
    """`opcollector serve` on free ports. `start` after `stop` or `kill` brings it back on the same ones."""

    def __init__(self, data_dir, *flags, env=None, cwd=None):
        self.cwd = cwd  # Python imports `collector` from there first
        self.data_dir, self.flags, self.env = Path(data_dir), [str(flag) for flag in flags], env
        self.address, self.http = "127.0.0.1:0", "http://127.0.0.1:0"
        self.process = self._log = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def spawn(self):
        """Starts the process, and does not wait for it to serve."""
        places = ["--data-dir", self.data_dir, "--listen", self.address, "--http-listen", self.http.split("//")[1]]
        self._log = tempfile.NamedTemporaryFile(suffix=".log", mode="a")  # noqa: SIM115 - goes with this object
        command = [*COMMAND, "serve", *map(str, places), *self.flags]
        self.process = subprocess.Popen(command, stderr=self._log, env=environment(self.env), cwd=self.cwd)

    def start(self):
        self.spawn()
        wait_until(lambda: self.events("serving") or self.process.poll() is not None, what="the daemon to serve")
        assert self.process.poll() is None, self.log()
        self.address, self.http = (self.events("serving")[0][key] for key in ("grpc", "http"))
        return self

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(120) == 0, self.log()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def log(self):
        return Path(self._log.name).read_text()

    def events(self, name):
        """The log's entries of one kind."""
        entries = (json.loads(line) for line in self.log().splitlines() if line.startswith("{") and line.endswith("}"))
        return [entry for entry in entries if entry["event"] == name]

    def cli(self, *args, env=None, check=True):
        return run_cli(*args, env={"OPCOLLECTOR_SERVER": self.address} | (env or {}), check=check)

    def json(self, *args):
        return json.loads(self.cli(*args, "--format", "json").stdout)

    def get(self, path):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.http + path, timeout=60) as reply:
            return reply.read().decode()

    def samples(self):
        return [sample for family in text_string_to_metric_families(self.get("/metrics")) for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())
