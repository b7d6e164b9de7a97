"""The tree behind every view, and the options that decide which of its nodes are shown.

Graphs are as deep as they are large, so nothing here recurses.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from collector.analysis.views.figures import ZERO, Figures, OpFigures, add_up
from collector.analysis.views.patterns import Patterns
from collector.model.tfprof.options import MEASURES, Options

ROOT_NAME = "_TFProfRoot"

_TOP_LEVEL = 2  # of the root's children; the root is level 1


@dataclass(eq=False, slots=True)
class Node:
    """`own` is the sum over `ops`; `total` adds what is counted below the node."""

    name: str
    ops: list[OpFigures] = field(default_factory=list)
    own: Figures = ZERO
    total: Figures = ZERO
    children: list["Node"] = field(default_factory=list)


def bottom_up(root: Node) -> list[Node]:
    """All nodes, each after its children."""
    nodes = [root]
    for node in nodes:
        nodes.extend(node.children)
    return nodes[::-1]


def roll_up(root: Node) -> None:
    """Sets each node's total."""
    for node in bottom_up(root):
        parts = [child.total for child in node.children]
        if node.own is not ZERO or not parts:  # without a ZERO, an only child's total is used as it is
            parts.append(node.own)
        node.total = add_up(parts)


class _Minimum(NamedTuple):
    figure: str  # a field of `Figures`
    least: int


class Rules:
    """One view's options, compiled.

    `grouped` is for the op and code views, whose nodes stand for many ops. tfprof holds their totals against every
    minimum, but in the other two views holds an op's own parameters, flops and runs against those three.
    """

    def __init__(self, options: Options, *, grouped: bool) -> None:
        self.options = options
        self.account = Patterns("account_type_regexes", options.account_type_regexes)
        self.start = Patterns("start_name_regexes", options.start_name_regexes)
        self.trim = Patterns("trim_name_regexes", options.trim_name_regexes)
        self._show = Patterns("show_name_regexes", options.show_name_regexes)
        self._hide = Patterns("hide_name_regexes", options.hide_name_regexes)
        self._grouped = grouped

        self._own_minimums: list[_Minimum] = []
        self._total_minimums: list[_Minimum] = []
        for measure, figure in MEASURES.items():
            least = getattr(options, f"min_{measure}")
            if not least:
                continue
            if not grouped and measure in ("params", "float_ops"):
                self._own_minimums.append(_Minimum(figure, least))
            else:
                self._total_minimums.append(_Minimum(figure, least))
        if not grouped and options.min_occurrence:
            self._own_minimums.append(_Minimum("run_count", options.min_occurrence))

        hides_by_name = options.trim_name_regexes or options.hide_name_regexes or not self._show.everything
        self.hides_any = bool(hides_by_name or self._own_minimums or self._total_minimums)

    def counts(self, op: OpFigures) -> bool:
        return self.account.everything or any(map(self.account.match, op.types))

    def shows(self, node: Node) -> bool:
        return (
            all(getattr(node.total, figure) >= least for figure, least in self._total_minimums)
            and all(getattr(node.own, figure) >= least for figure, least in self._own_minimums)
            and self._show.match(node.name)
            and not self._hide.match(node.name)
        )

    def in_order(self, nodes: Sequence[Node]) -> list[Node]:
        """Largest first, or else by name. Ties keep their order."""
        order_by = self.options.order_by
        if order_by in MEASURES:
            figure = MEASURES[order_by]
            return sorted(nodes, key=lambda node: -getattr(node.total, figure))
        if order_by == "occurrence" and self._grouped:
            return sorted(nodes, key=lambda node: -len(node.ops))
        return sorted(nodes, key=lambda node: node.name)


def keep_shown(root: Node, rules: Rules, *, trim_hides: bool, recount: bool) -> None:
    """Cuts a tree with totals down to the nodes that are shown, and orders them.

    The shown descendants of a hidden node take its place. With `trim_hides` a trimmed node goes along with all below
    it; with `recount` the totals become those of the nodes that remain.
    """
    root.children = [] if rules.trim.match(root.name) else _starts(root, rules.start)
    if rules.hides_any or _levels(root) > rules.options.max_depth:
        _hide(root, rules, trim_hides=trim_hides)
    if recount:
        roll_up(root)
    for node in bottom_up(root):
        if len(node.children) > 1:
            node.children = rules.in_order(node.children)


def _hide(root: Node, rules: Rules, *, trim_hides: bool) -> None:
    """Rebuilds the tree from the top, hanging each shown node under its nearest shown ancestor."""
    stack = [(node, root, _TOP_LEVEL) for node in reversed(root.children)]
    root.children = []
    while stack:
        node, parent, depth = stack.pop()
        trimmed = rules.trim.match(node.name)
        if depth > rules.options.max_depth or (trimmed and trim_hides):
            continue
        below = node.children
        node.children = []
        if rules.shows(node):
            parent.children.append(node)
            parent = node
        if not trimmed:
            stack.extend([(child, parent, depth + 1) for child in reversed(below)])


def _levels(root: Node) -> int:
    count = 0
    level = [root]
    while level:
        count += 1
        level = [child for node in level for child in node.children]
    return count


def _starts(root: Node, start: Patterns) -> list[Node]:
    """The topmost nodes that match."""
    found = []
    stack = root.children[::-1]
    while stack:
        node = stack.pop()
        if start.match(node.name):
            found.append(node)
        else:
            stack.extend(reversed(node.children))
    return found
