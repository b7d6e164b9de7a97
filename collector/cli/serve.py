"""`opcollector serve`. Its flags are made from the settings, so that the two cannot differ."""

import asyncio
import inspect
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from collector.server.settings import Settings, load_settings

app = typer.Typer()

_PANELS = {
    "Limits": ("max_", "min_"),
    "Access": ("tls_", "write_", "read_", "admin_", "insecure"),
    "Cluster": ("nats", "shard", "advertise"),
    "Storage": ("snapshot", "checkpoint", "ret", "history"),
}


def serve(config: Path | None = None, **flags: Any) -> None:
    """Run the daemon.

    Each flag is also a variable, such as OPCOLLECTOR_DATA_DIR, and a key of the TOML file, such as data_dir. A flag wins over a variable, and that over the file.
    """  # noqa: E501 - the help keeps line breaks
    from collector.server.daemon import serve as run
    from collector.server.logs import configure_logging

    settings = load_settings(flags, config)
    configure_logging(settings.log_level)
    asyncio.run(run(settings))


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    default, metavar = field.default, "FILE" if "Path" in str(field.annotation) and not field.default else "VALUE"
    if field.annotation is ByteSize:
        default, metavar = ByteSize(default).human_readable().replace(".0", ""), "SIZE"
    option = typer.Option(
        "--" + name.replace("_", "-"),
        help=f"{field.description} Default: {default}." if default else field.description,
        metavar=None if field.annotation is bool else metavar,
        show_default=False,
        rich_help_panel=next((panel for panel, starts in _PANELS.items() if name.startswith(starts)), None),
    )
    return _parameter(name, Annotated[(bool | None) if field.annotation is bool else (str | None), option])


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_config = typer.Option("--config", metavar="FILE", envvar="OPCOLLECTOR_CONFIG", help="A TOML file of settings.")
_parameters = [
    _parameter("config", Annotated[Path | None, _config]),
    *(_flag(*f) for f in Settings.model_fields.items()),
]
serve.__signature__ = inspect.Signature(_parameters)  # type: ignore[attr-defined]
serve.__annotations__ = {parameter.name: parameter.annotation for parameter in _parameters}
app.command()(serve)
