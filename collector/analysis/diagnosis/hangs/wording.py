"""Parts of sentences that hangs and deaths share."""

from collections.abc import Collection

from collector.model.text import natural_order

_NAMED = 4


def listed(names: Collection[str]) -> str:
    """Such as `rank-1, rank-2 and rank-10`. Of many only the first are named."""
    ordered = sorted(names, key=natural_order)
    if len(ordered) > _NAMED:
        return f"{', '.join(ordered[:_NAMED])} and {len(ordered) - _NAMED:,} more"
    *others, last = ordered
    return f"{', '.join(others)} and {last}" if others else last


def workers(count: int) -> str:
    return "1 worker" if count == 1 else f"{count:,} workers"


def after(last_step: int) -> str:
    return f"after step {last_step:,}" if last_step >= 0 else "before its first step"
