"""One result of `opcollector doctor`."""

from typing import Literal, NamedTuple


class Check(NamedTuple):
    """`detail` says what was measured, or what is wrong and what to do about it."""

    name: str
    status: Literal["ok", "failed", "skipped"]
    detail: str = ""
