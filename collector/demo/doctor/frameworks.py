"""Runs each installed framework's own checks, in a process of its own, since a broken driver may crash or hang."""

import importlib
import importlib.util
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile
from typing import IO

from collector.client.checks import Check

_MODULES = {"torch": "collector.adapters.pytorch.doctor", "jax": "collector.adapters.jax.doctor"}
_MARK = "opcollector-check "  # a framework may print to stdout too


def check_frameworks(deadline: float) -> Iterator[Check]:
    """They run one after the other, since two cannot profile one GPU at a time. `deadline` is by `time.monotonic`."""
    for framework, module in _MODULES.items():
        if importlib.util.find_spec(framework) is None:
            yield Check(framework, "skipped", f"not installed for {sys.executable}")
        else:
            yield from _checks_of(framework, module, deadline - time.monotonic())


def _checks_of(framework: str, module: str, timeout: float) -> Iterator[Check]:
    with ExitStack() as stack:
        output = stack.enter_context(TemporaryFile())
        errors = stack.enter_context(TemporaryFile())
        command = [sys.executable, "-m", __name__, module]
        failure = ""
        try:
            if status := subprocess.run(command, stdout=output, stderr=errors, timeout=max(timeout, 1)).returncode:
                failure = f"its checks ended with status {status}: {''.join(_lines(errors)[-1:])}"
        except subprocess.TimeoutExpired:
            failure = f"its checks did not end within {max(timeout, 1):.0f} s; --timeout gives them longer"
        for line in _lines(output):
            if line.startswith(_MARK):
                yield Check(*json.loads(line.removeprefix(_MARK)))
        if failure:
            yield Check(framework, "failed", failure)


def _lines(file: IO[bytes]) -> list[str]:
    file.seek(0)
    return file.read().decode(errors="replace").splitlines()


if __name__ == "__main__":
    for check in importlib.import_module(sys.argv[1]).checks():
        print(f"\n{_MARK}{json.dumps(check)}", flush=True)
