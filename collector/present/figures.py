"""How counts, shares, times and an answer's coverage read, in a table and on a page."""

import time
from datetime import datetime

from collector.model.units import duration
from collector.proto.v1.query_pb2 import Coverage

_AGE_UNITS = (("d", 86400), ("h", 3600), ("min", 60))


def number(value: int) -> str:
    return f"{value:,}"


def percent(share: float) -> str:
    return f"{share:.1%}"


def signed_duration(time_ns: float) -> str:
    sign = "+" if time_ns > 0 else ""
    return sign + duration(time_ns)


def moment(time_ns: int) -> str:
    return datetime.fromtimestamp(time_ns / 1e9).strftime("%Y-%m-%d %H:%M:%S")


def ago(time_ns: int) -> str:
    """A unit is used from two of it on, since "1 h ago" could be nearly twice that."""
    if not time_ns:
        return "never"
    seconds = max(time.time_ns() - time_ns, 0) // 10**9
    for unit, unit_seconds in _AGE_UNITS:
        if seconds >= 2 * unit_seconds:
            return f"{seconds // unit_seconds} {unit} ago"
    return f"{seconds} s ago"


def covered_steps(coverage: Coverage) -> str:
    if coverage.first_step == coverage.last_step:
        steps = f"step {coverage.first_step}"
    else:
        steps = f"{coverage.steps:,} steps, {coverage.first_step} to {coverage.last_step}"
    if 0 < coverage.profiled_steps < coverage.steps:
        return f"{steps}; ops are from the {coverage.profiled_steps:,} profiled"
    return steps
