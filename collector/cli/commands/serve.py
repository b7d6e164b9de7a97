"""`opcollector serve`. Its flags are made from the settings, so that the two cannot differ."""

import asyncio
import inspect
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from collector.cli.options import set_parameters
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
    """Values stay text here, since the settings parse them as they do variables."""
    default = field.default
    if field.annotation is ByteSize:
        default = ByteSize(default).human_readable().replace(".0", "")
    option = typer.Option(
        "--" + name.replace("_", "-"),
        help=f"{field.description} Default: {default}." if default else field.description,
        metavar=_metavar(field),
        show_default=False,
        rich_help_panel=_panel(name),
    )
    kind = bool if field.annotation is bool else str
    return _parameter(name, Annotated[kind | None, option])


def _metavar(field: FieldInfo) -> str | None:
    if field.annotation is bool:
        return None
    if field.annotation is ByteSize:
        return "SIZE"
    is_optional_path = "Path" in str(field.annotation) and not field.default
    return "FILE" if is_optional_path else "VALUE"


def _panel(name: str) -> str | None:
    for panel, prefixes in _PANELS.items():
        if name.startswith(prefixes):
            return panel
    return None


def _parameter(name: str, annotation: object) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


_config = typer.Option("--config", metavar="FILE", envvar="OPCOLLECTOR_CONFIG", help="A TOML file of settings.")
_flags = [_flag(name, field) for name, field in Settings.model_fields.items()]
set_parameters(serve, [_parameter("config", Annotated[Path | None, _config]), *_flags])
app.command()(serve)
