"""Bounds on what workers may send. The daemon's settings can change those in `Limits`."""

from dataclasses import dataclass

MAX_BATCH_BYTES = 500 * 1024  # with its envelope, a batch fits the 512 KiB record of a replicated log
MAX_DURATION_NS = 2**52  # 52 days: in picoseconds that still fits 63 bits
MAX_LABEL_LENGTH = 256  # of a worker's or a device's name


@dataclass(frozen=True, slots=True)
class Limits:
    max_name_length: int = 65_536
    max_depth: int = 1_000
    max_ops_per_run: int = 100_000
    max_series: int = 10_000
