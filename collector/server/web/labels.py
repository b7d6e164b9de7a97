"""Short labels for long names, such that those shown together can be told apart."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from collector.model.text import shorten
from collector.model.units import safe


def distinct_labels(names: Iterable[str], width: int) -> dict[str, str]:
    """By name. A label has both ends of its name, or else the start and the place where it differs from the others."""
    alike = defaultdict(list)
    for name in sorted(set(names)):
        alike[shorten(name, width)].append(name)

    labels = {}
    for label, group in alike.items():
        if len(group) == 1:
            labels[group[0]] = label
            continue
        for place, name in enumerate(group):
            neighbours = group[max(place - 1, 0) : place] + group[place + 1 : place + 2]
            differs_at = max(_length_in_common(name, other) for other in neighbours)
            labels[name] = _around(name, differs_at, width)
    return _numbered({name: safe(label) for name, label in labels.items()})


def _length_in_common(name: str, other: str) -> int:
    differences = (place for place, (mine, theirs) in enumerate(zip(name, other, strict=False)) if mine != theirs)
    return next(differences, min(len(name), len(other)))


def _around(name: str, place: int, width: int) -> str:
    head_width = width // 3
    part_width = width - head_width - 2
    start = max(place - part_width // 2, head_width)
    end = start + part_width
    return f"{name[:head_width]}…{name[start:end]}{'…' if end < len(name) else ''}"


def _numbered(labels: dict[str, str]) -> dict[str, str]:
    """Names that differ in several distant places can still look alike."""
    seen: Counter[str] = Counter()
    numbered = {}
    for name, label in labels.items():
        seen[label] += 1
        numbered[name] = label if seen[label] == 1 else f"{label} ({seen[label]})"
    return numbered
