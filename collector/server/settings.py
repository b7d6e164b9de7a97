"""The daemon's settings. Each is a flag, a variable and a key of a TOML file, which win in that order."""

import ipaddress
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from collector.model.errors import InputError
from collector.store.archive import Budgets
from collector.wire.limits import Limits

_LIMITS = Limits()


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535 or (":" in host and not host.startswith("[")):
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:7447 or [::1]:7447")
    return host.strip("[]"), int(port)


def is_loopback(address: str) -> bool:
    host, _ = split_address(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _checked_address(address: str) -> str:
    split_address(address)
    return address


def _number(default: float, description: str, *, least: float = 1) -> Any:
    return Field(default, ge=least, lt=2**62, description=description)


Address = Annotated[str, AfterValidator(_checked_address)]
UserPath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    data_dir: UserPath = Field(Path("opcollector-data"), description="Where all data is kept.")
    listen: Address = Field("127.0.0.1:7447", description="The gRPC address; port 0 picks a free one.")
    http_listen: Address = Field("127.0.0.1:7448", description="The address of metrics, health and web pages.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="debug, info, warning or error."
    )

    snapshot_interval: float = _number(60, "Seconds between snapshots of a run that changed; 0 for none.", least=0)
    snapshots_kept: int = _number(10, "Snapshots kept for each run.")
    snapshot_bytes: ByteSize = _number(384 * 2**20, "A snapshot holds the newest steps that fit in this size.")
    checkpoint_interval: float = _number(60, "Seconds between checkpoints, at most.", least=0.01)
    retention_days: float = _number(30, "A run that sent nothing for this long is deleted; 0 for never.", least=0)
    retained_steps: int = _number(32, "Profiled steps of each worker whose events are kept.")
    retained_bytes: ByteSize = _number(256 * 2**20, "Space for each run's retained events.")
    history_steps: int = _number(200, "Profiled steps whose op totals are kept singly; older ones are summed up.")
    history_rows: int = _number(250_000, "Step records of each run; the oldest are summed up to fit.", least=64)

    max_message_bytes: ByteSize = Field(
        ByteSize(64 * 2**20), ge=2**20, lt=2**31, description="The largest request, also after decompression."
    )
    max_name_length: int = _number(_LIMITS.max_name_length, "Characters in an op's name, type or scope segment.")
    max_depth: int = _number(_LIMITS.max_depth, "Frames in a stack, and segments in a scope.")
    max_ops_per_run: int = _number(_LIMITS.max_ops_per_run, "Distinct ops; further ones count under 'other'.")
    max_workers_per_run: int = _number(32_768, "Workers of one run.")
    max_cores_per_worker: int = _number(1_024, "Devices of one worker.")
    max_streams_per_run: int = _number(500_000, "Lives of worker processes, and files sent, of one run.")
    max_runs: int = _number(1_000, "Runs at one time.")
    max_series: int = _number(_LIMITS.max_series, "Prometheus series; further labels count under 'other'.", least=0)
    max_queries: int = _number(4, "Queries that run at once; 16 times as many may wait.")
    min_free_bytes: ByteSize = _number(64 * 2**20, "With less free disk space, new data is refused.", least=0)

    tls_cert: UserPath | None = Field(None, description="The daemon's certificate chain (PEM); turns TLS on.")
    tls_key: UserPath | None = Field(None, description="The key of that certificate (PEM).")
    tls_client_ca: UserPath | None = Field(None, description="Clients need a certificate signed by this CA (PEM).")
    write_token_file: UserPath | None = Field(None, description="Tokens that may send data, one on each line.")
    read_token_file: UserPath | None = Field(None, description="Tokens that may query, scrape and browse.")
    admin_token_file: UserPath | None = Field(None, description="Tokens that may do everything.")
    insecure: bool = Field(False, description="Allow listening beyond loopback without TLS and authentication.")

    nats: str | None = Field(None, description="Join a cluster on these NATS servers: URLs, separated by commas.")
    shard: str | None = Field(None, description="This collector's share of the cluster, as I/N; I counts from 0.")
    advertise: Address | None = Field(None, description="Where other collectors reach this one, if not at --listen.")
    nats_partitions: int = Field(12, ge=1, le=256, description="Fixed for a cluster's life; N can be at most this.")
    nats_credentials: UserPath | None = Field(None, description="A NATS user's .creds file.")
    nats_ca: UserPath | None = Field(None, description="The CA of the NATS servers' certificates (PEM).")
    tls_peer_ca: UserPath | None = Field(None, description="The CA of the other collectors' certificates (PEM).")

    @field_validator("*", mode="before")
    @classmethod
    def _unmistakable(cls, value: object, info: ValidationInfo) -> object:
        """Refuses what pydantic would misread: true as 1, "1,5GB" as 1 byte, and "" as the current folder."""
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and kind is not bool:
            raise ValueError("this is no switch")
        if isinstance(value, str):
            if "Path" in str(kind) and (not value or "\0" in value):
                raise ValueError("a path must not be empty, nor hold a null character")
            if kind is ByteSize and not re.fullmatch(r"[\d_]*\.?\d+ *[A-Za-z]*", value.strip()):
                raise ValueError("expected a size, such as 1500000, 1.5MB or 256MiB")
            if info.field_name == "log_level":
                return value.lower()
        return value

    @property
    def limits(self) -> Limits:
        return Limits(self.max_name_length, self.max_depth, self.max_ops_per_run, self.max_series)

    @property
    def budgets(self) -> Budgets:
        return Budgets(self.history_rows, self.history_steps, self.retained_steps, self.retained_bytes)


def load_settings(flags: Mapping[str, object], environment: Mapping[str, str], config: Path | None) -> Settings:
    """Flags that are None are not set. An error names the setting as its user spelled it."""
    given: dict[str, tuple[str, object]] = {}
    for key, value in (_read_toml(config) if config else {}).items():
        if (name := key.replace("-", "_")) in given:
            raise InputError(f"{given[name][0]} is set again as {key}; keep one")
        given[name] = f"{key} in {config}", value
    for name in Settings.model_fields:
        variable = f"OPCOLLECTOR_{name.upper()}"
        if environment.get(variable):
            given[name] = variable, environment[variable]
        if flags.get(name) is not None:
            given[name] = "--" + name.replace("_", "-"), flags[name]
    try:
        return Settings.model_validate({name: value for name, (_, value) in given.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        spelling, value = given[str(problem["loc"][0])]
        if problem["type"] == "extra_forbidden":
            raise InputError(f"{spelling} is not a setting; `opcollector serve --help` lists them") from None
        cause = problem["msg"].removeprefix("Value error, ")
        shown = "that" if problem["loc"][0] == "nats" else repr(value)  # a URL can hold a password
        raise InputError(f"{spelling} cannot be {shown}: {cause[0].lower()}{cause[1:]}") from None


def _read_toml(path: Path) -> dict[str, object]:
    try:
        return msgspec.toml.decode(path.read_text("utf-8-sig"), type=dict[str, object])
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8, which TOML must be; save it as UTF-8") from None
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
