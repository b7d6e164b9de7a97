"""One figure across workers."""

from collections.abc import Collection, Mapping
from statistics import median
from typing import Any

from collector.model.text import natural_order
from collector.server.web.labels import distinct_labels

_LABEL_WIDTH = 20
_MARKED_ABOVE = 1.25


def bars(values: Mapping[str, float], unit: str, marked: Collection[str] = ()) -> dict[str, Any]:
    """By worker, of which there is at least one. Unless some are `marked`, those well above the median stand out."""
    workers = sorted(values, key=natural_order)
    labels = distinct_labels(workers, _LABEL_WIDTH)
    usual = median(values.values())
    marked = marked or {name for name in workers if values[name] > _MARKED_ABOVE * usual}
    highest = max(workers, key=values.__getitem__)
    return {
        "unit": unit,
        "workers": workers,
        "labels": [labels[name] for name in workers],
        "values": [round(values[name], 2) for name in workers],
        "marked": [name in marked for name in workers],
        "median": usual,
        "highest": {"worker": highest, "value": values[highest]},
    }
