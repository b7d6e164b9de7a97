"""What one execution of an op costs."""

from collections.abc import Callable
from typing import NamedTuple

from collector.formats.kineto.tensors import Inputs


class Cost(NamedTuple):
    flops: int
    nbytes: int  # 0 where the element type is unknown
    listed_elements: int = 0  # moved in lists of tensors, whose element type only the kernel's name tells


Formula = Callable[[Inputs], Cost]


def aten(names: str, formula: Formula) -> dict[str, Formula]:
    """The entries of a table of formulas, for names that are parted by blanks."""
    return {f"aten::{name}": formula for name in names.split()}
