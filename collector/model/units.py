"""Figures and users' text as people read them in a table."""

from collections.abc import Sequence

_TIMES = (("h", 3600e9), ("min", 60e9), ("s", 1e9), ("ms", 1e6), ("us", 1e3))
_SIZES = (("EiB", 2.0**60), ("PiB", 2.0**50), ("TiB", 2.0**40), ("GiB", 2.0**30), ("MiB", 2.0**20), ("KiB", 2.0**10))
_COUNTS = (("E", 1e18), ("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3))


def duration(ns: float) -> str:
    return _scaled(ns, _TIMES, "ns")


def size(nbytes: float) -> str:
    return _scaled(nbytes, _SIZES, "B")


def count(number: float) -> str:
    return _scaled(number, _COUNTS, "")


def percent_change(percent: float) -> str:
    """With its sign. A fall that rounds to nothing is +0.0%, not -0.0%."""
    rounded = round(percent, 1) or 0.0
    return f"{rounded:+,.1f}%"


def safe(text: str) -> str:
    """Spells out control characters, so that a name can neither break a line nor command a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _scaled(amount: float, units: Sequence[tuple[str, float]], smallest: str) -> str:
    """Three significant digits."""
    for unit, scale in units:
        value = abs(amount) / scale
        if value >= 0.9995:
            return f"{amount / scale:.{_decimals(value)}f} {unit}"
    return f"{amount:.0f} {smallest}".rstrip()


def _decimals(value: float) -> int:
    """The bounds are where rounding would add a digit."""
    if value < 9.995:
        return 2
    return 1 if value < 99.95 else 0
