"""Figures and users' text as people read them in a table."""

from collections.abc import Sequence

_TIMES = (("h", 3600e9), ("min", 60e9), ("s", 1e9), ("ms", 1e6), ("us", 1e3))
_SIZES = tuple((f"{prefix}iB", 1024.0**power) for power, prefix in zip(range(6, 0, -1), "EPTGMK", strict=True))
_COUNTS = tuple((prefix, 1000.0**power) for power, prefix in zip(range(6, 0, -1), "EPTGMk", strict=True))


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
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _scaled(amount: float, units: Sequence[tuple[str, float]], smallest: str) -> str:
    """Three significant digits."""
    for unit, scale in units:
        if (value := abs(amount) / scale) >= 0.9995:
            return f"{amount / scale:.{2 if value < 9.995 else 1 if value < 99.95 else 0}f} {unit}"
    return f"{amount:.0f} {smallest}".rstrip()
