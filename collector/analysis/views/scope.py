"""The scope view: ops under the scopes in their names."""

from collections.abc import Iterable

from collector.analysis.views.figures import DEFINED, OpFigures
from collector.analysis.views.tree import ROOT_NAME, Node, Rules, bottom_up, keep_shown, roll_up


def scope_tree(ops: Iterable[OpFigures], rules: Rules) -> Node:
    """`ops` have distinct names. One that does not count stays where it is the scope of one that does."""
    root = Node(ROOT_NAME)
    nodes: dict[str, Node] = {}
    for one in ops:
        node = _node_at(one.op.segments, root, nodes)
        node.ops = [one]
        node.own = one.figures

    def stays(node: Node) -> bool:
        return bool(node.children) or any(map(rules.counts, node.ops))

    for node in bottom_up(root):
        node.children = sorted(filter(stays, node.children), key=lambda child: child.name)
    roll_up(root)
    root.own = DEFINED  # tfprof counts the root as a node only when it recounts
    keep_shown(root, rules, trim_hides=False, recount=rules.options.account_displayed_op_only)
    return root


def _node_at(path: tuple[str, ...], root: Node, nodes: dict[str, Node]) -> Node:
    """Makes the scopes on the way that are not in `nodes` yet, which has them by their full names."""
    node = root
    name = None
    for segment in path:
        name = segment if name is None else f"{name}/{segment}"
        if name not in nodes:
            nodes[name] = Node(name, own=DEFINED)
            node.children.append(nodes[name])
        node = nodes[name]
    return node
