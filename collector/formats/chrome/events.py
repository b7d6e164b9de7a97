"""One event of a Chrome trace, and the numbers in it.

Fields are `Any` where exporters disagree: a number may come as an integer, with a fraction, or in quotes.
"""

from decimal import Decimal
from typing import Any

import msgspec

from collector.formats.bad_times import LATEST_NS

BAD_NUMBER = (ValueError, TypeError, ArithmeticError, RecursionError)  # what the functions below raise

_CLAMP_US = Decimal(2 * LATEST_NS // 1000)


class Args(msgspec.Struct, gc=False, frozen=True):
    """The arguments that are read from events other than Kineto's."""

    name: Any = None  # of a process, a thread, TensorFlow's node, or XLA's framework op
    labels: Any = None
    op: Any = None  # TensorFlow 1
    task_type: Any = msgspec.field(name="Task Type", default=None)  # Ascend
    # Our own timelines
    type: Any = None
    scope: Any = None
    source: Any = None
    step: Any = None
    flops: Any = None
    bytes_accessed: Any = None
    # The stats of an XSpace
    hlo_op: Any = None
    hlo_module: Any = None
    hlo_category: Any = None
    program_id: Any = None
    tf_op: Any = None
    eager_op: Any = None
    is_func: Any = None
    step_num: Any = None
    correlation_id: Any = None
    device_ordinal: Any = None
    device_offset_ps: Any = None
    device_duration_ps: Any = None
    long_name: Any = None
    run_id: Any = None
    source_stack: Any = None
    model_flops: Any = None


class Event(msgspec.Struct, gc=False):
    ph: str | None = None
    cat: str | None = None
    name: str | None = None
    pid: int | float | str | None = None
    tid: int | float | str | None = None
    ts: Any = None
    dur: Any = None
    id: Any = None
    args: Args | None = None


def nanoseconds(microseconds: Any) -> int:
    """Exact, since a number with a fraction comes as its text."""
    if type(microseconds) is int:
        result = microseconds * 1000
    elif type(microseconds) is not str:
        raise TypeError(microseconds)
    elif microseconds[-4:-3] == "." and microseconds[-3:].isdigit():
        result = int(microseconds.replace(".", "", 1))
    else:
        # Clamped first, since an exponent can make a short text a huge number.
        result = round(max(-_CLAMP_US, min(Decimal(microseconds), _CLAMP_US)) * 1000)
    if not -LATEST_NS < result < LATEST_NS:
        raise OverflowError(microseconds)
    return result


def integer(value: Any, absent: int = 0) -> int:
    if type(value) is int:
        return value
    return absent if value is None else int(str(value).removesuffix(".0"))
