"""The entry point: finds the command's module, and turns errors into one line and an exit status."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from collector.queries.catalog import QUESTIONS, find_query

if TYPE_CHECKING:
    import typer

# The module of each command that has one. The command of any other question is made from the question's definition.
# Only the module of the command that runs is imported, so that start-up stays quick.
_MODULES = {
    "serve": "serve",
    "demo": "demo",
    "exec": "execute",
    "send": "send",
    "runs": "runs",
    "settings": "runs",
    "delete": "runs",
    "stacks": "stacks",
    "diagnose": "diagnose",
    "view": "views",
    "report": "report",
    "diff": "diff",
    "capture": "capture",
    "export": "export",
    "snapshot": "snapshot",
    "doctor": "doctor",
    "backup": "backup",
    "restore": "backup",
}

# In the order of --help.
COMMANDS = tuple(dict.fromkeys(("serve", "demo", "exec", "send", "runs", *QUESTIONS, *_MODULES)))


def main() -> None:
    gc.set_threshold(50_000)  # imports and trace files make many objects and few cycles
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a locale that lacks a character of some name
    try:
        _run(sys.argv[1] if len(sys.argv) > 1 else "")
    except KeyboardInterrupt:  # during the imports, which is why they are in `_run`; later ones are typer's
        sys.exit(130)


def _run(command: str) -> None:
    import typer

    from collector.cli.output import fail
    from collector.model.errors import ExplainedError

    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

    @app.callback(invoke_without_command=True)
    def root(version: bool = typer.Option(False, "--version", help="Print the version and exit.")) -> None:
        """An always-on profiler for ML jobs: which op is slow, on which worker, since which step, from which line."""
        if version:
            print(import_module("importlib.metadata").version("opcollector"))
            raise typer.Exit

    if command != "exec":  # whose job inherits the environment
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # looking for them reads every installed package's list
    if command in QUESTIONS:  # numpy would start a thread for each core, and they spin while the command starts
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    _add_commands(app, [command] if command in COMMANDS else COMMANDS)
    try:
        app(prog_name="opcollector")
    except ExplainedError as error:
        fail(str(error))
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except UnicodeEncodeError as error:  # a path may hold any bytes, but a name in a message may not
        fail(f"{error.object[:140]!r} is not valid UTF-8, which names must be; check the terminal's encoding")


def _add_commands(app: "typer.Typer", names: Sequence[str]) -> None:
    added_modules = set()
    for name in names:
        module = _MODULES.get(name)
        if module is None:
            from collector.cli.question import command_of

            app.add_typer(command_of(name, find_query(name)))
        elif module not in added_modules:
            app.add_typer(import_module(f"collector.cli.commands.{module}").app)
            added_modules.add(module)
