"""The tree behind every view, and the options that decide which of its nodes are shown.

Graphs are as deep as they are large, so nothing here recurses.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from collector.analysis.views.figures import FIELDS, ZERO, Figures, OpFigures, add_up
from collector.analysis.views.patterns import Patterns
from collector.model.tfprof.options import MEASURES, Options

ROOT_NAME = "_TFProfRoot"

_POSITION = {option: FIELDS.index(name) for option, name in MEASURES.items()}
_RUN_COUNT = FIELDS.index("run_count")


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
    for node in bottom_up(root):
        parts = [child.total for child in node.children]
        node.total = add_up(parts if parts and node.own is ZERO else [node.own, *parts])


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

        minimums = {name: getattr(options, f"min_{name}") for name in MEASURES}
        own = [] if grouped else [(_RUN_COUNT, options.min_occurrence)]
        own += [] if grouped else [(_POSITION[name], minimums.pop(name)) for name in ("params", "float_ops")]
        self._own_minimums = [(position, least) for position, least in own if least]
        self._total_minimums = [(_POSITION[name], least) for name, least in minimums.items() if least]
        filters = (options.trim_name_regexes, options.hide_name_regexes, self._own_minimums, self._total_minimums)
        self.hides_any = any(filters) or not self._show.everything

    def counts(self, op: OpFigures) -> bool:
        return self.account.everything or any(map(self.account.match, op.types))

    def shows(self, node: Node) -> bool:
        return (
            all(node.total[position] >= least for position, least in self._total_minimums)
            and all(node.own[position] >= least for position, least in self._own_minimums)
            and self._show.match(node.name)
            and not self._hide.match(node.name)
        )

    def in_order(self, nodes: Sequence[Node]) -> list[Node]:
        """Largest first; ties keep their order."""
        order_by = self.options.order_by
        key: Callable[[Node], Any]
        if order_by in _POSITION:
            position = _POSITION[order_by]
            key = lambda node: -node.total[position]  # noqa: E731
        elif order_by == "occurrence" and self._grouped:
            key = lambda node: -len(node.ops)  # noqa: E731
        else:
            key = lambda node: node.name  # noqa: E731
        return sorted(nodes, key=key)


def keep_shown(root: Node, rules: Rules, *, trim_hides: bool, recount: bool) -> None:
    """Cuts a tree with totals down to the nodes that are shown, and orders them.

    The shown descendants of a hidden node take its place. With `trim_hides` a trimmed node goes along with all below
    it; with `recount` the totals become those of the nodes that remain.
    """
    root.children = [] if rules.trim.match(root.name) else _starts(root, rules.start)
    if rules.hides_any or _height(root) > rules.options.max_depth:
        _hide(root, rules, trim_hides)
    if recount:
        roll_up(root)
    for node in bottom_up(root):
        if len(node.children) > 1:
            node.children = rules.in_order(node.children)


def _hide(root: Node, rules: Rules, trim_hides: bool) -> None:
    stack = [(node, root, 2) for node in reversed(root.children)]
    root.children = []
    while stack:
        node, parent, depth = stack.pop()
        trimmed = rules.trim.match(node.name)
        if depth > rules.options.max_depth or (trimmed and trim_hides):
            continue
        below, node.children = node.children, []
        if rules.shows(node):
            parent.children.append(node)
            parent = node
        if not trimmed:
            stack.extend([(child, parent, depth + 1) for child in reversed(below)])


def _height(root: Node) -> int:
    level, height = [root], 0
    while level:
        level, height = [child for node in level for child in node.children], height + 1
    return height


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
