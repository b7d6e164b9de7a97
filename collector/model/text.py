"""Shortening and sorting users' names."""

import re
from collections.abc import Callable


def shorten(text: str, width: int, measure: Callable[[str], int] = len) -> str:
    """Cuts out the middle, since long names differ at both ends. `measure` gives the width of a text."""
    if measure(text) <= width:
        return text
    head_width = width // 2
    tail_width = max(width - head_width - 1, 0)
    head = text[:head_width]
    while measure(head) > head_width:
        head = head[:-1]
    tail = text[-tail_width:] if tail_width else ""
    while measure(tail) > tail_width:
        tail = tail[1:]
    return f"{head}…{tail}"


def natural_order(name: str) -> tuple[list[tuple[int, str]], str]:
    """A sort key that puts rank-2 before rank-10, whatever the case of the letters."""
    key = []
    for place, part in enumerate(re.split(r"([0-9]+)", name.casefold())):
        is_number = place % 2 == 1
        if is_number:
            digits = part.lstrip("0")
            key.append((len(digits), digits))  # as text, since int() refuses thousands of digits
        else:
            key.append((0, part))
    return key, name  # the name settles the order of "A" and "a"
