"""The cycle report's later tables: one metric, summed by category, with the top ops of each."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from collector.analysis.reports.op_cost import OpCost, percent, with_name

_TOP_OPS_OF_A_CATEGORY = 3


class Amount(NamedTuple):
    """One op's amount of the table's metric."""

    op: OpCost
    value: float


class _Category(NamedTuple):
    name: str
    value: float
    members: list[Amount]  # the largest first


def category_table(
    metric: str, amounts: Sequence[Amount], *, total: float | None = None, limit: int, width: int
) -> list[str]:
    """Shares are of `total`, or else of the amounts' sum. What the amounts leave unexplained starts the running share.

    `limit` keeps that many categories, and the top ops of each; 0 keeps all.
    """
    accounted = sum(amount.value for amount in amounts)
    if total is None:
        total = accounted
    unexplained = 0.0 if math.isclose(total, accounted) else total - accounted

    summary = f"{total:,.1f} in total, in {_count_of_ops(len(amounts))}."
    if unexplained:
        summary += f" {unexplained:,.1f} ({percent(unexplained, total):.2f}%) belong to no op."
    lines = ["", f"********** {metric} by category **********", summary]

    categories = _categories(amounts)
    listed = categories[: limit or None]
    number_width = len(f"{max(total, accounted):,.1f}")
    indent = " " * number_width + "   * "
    so_far = unexplained
    for name, value, members in listed:
        so_far += value
        shares = f"({percent(value, total):6.2f}% Σ{percent(so_far, total):6.2f}%)"
        label = f"{name or '[no category]'} ({_count_of_ops(len(members))})"
        lines.append(with_name(f"{value:{number_width},.1f} {shares}  ", label, width))

        only_repeats_the_category = len(members) == 1 and members[0].op.short_name == name
        if limit and only_repeats_the_category:
            continue
        top = members[:_TOP_OPS_OF_A_CATEGORY] if limit else members
        for member in top:
            lines.append(with_name(f"{indent}{percent(member.value, total):6.2f}% ", member.op.short_name, width))
        if len(members) > len(top):
            lines.append(f"{indent}... ({len(members) - len(top):,} more)")
    if len(categories) > len(listed):
        lines.append(f"... ({len(categories) - len(listed):,} more categories)")
    return lines


def _categories(amounts: Sequence[Amount]) -> list[_Category]:
    """The largest first."""
    members_by_name = defaultdict(list)
    for amount in sorted(amounts, key=lambda amount: -amount.value):
        members_by_name[amount.op.category].append(amount)
    categories = [
        _Category(name, sum(member.value for member in members), members) for name, members in members_by_name.items()
    ]
    return sorted(categories, key=lambda category: -category.value)


def _count_of_ops(count: int) -> str:
    return "1 op" if count == 1 else f"{count:,} ops"
