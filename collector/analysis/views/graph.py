"""The graph view: each op under the first consumer of its output that a depth-first walk reaches."""

from collections.abc import Sequence

from collector.analysis.views.figures import DEFINED, OpFigures
from collector.analysis.views.tree import ROOT_NAME, Node, Rules, keep_shown, roll_up
from collector.model.tfprof.rules import producer


def graph_tree(ops: Sequence[OpFigures], rules: Rules) -> Node:
    """`ops` have distinct names and are in name order. One that does not count hands its inputs to its consumer."""
    inputs = {one.name: [producer(edge) for edge in one.op.inputs] for one in ops}
    consumed = {name for names in inputs.values() for name in names}
    # Ops that only a cycle consumes are out of reach from the outputs, so every op gets a turn after those.
    outputs = [name for name in inputs if name not in consumed]
    starts = outputs + list(inputs)
    unvisited = {one.name: one for one in ops}

    root = Node(ROOT_NAME)
    stack = [(name, root) for name in reversed(starts)]
    while stack:
        name, parent = stack.pop()
        one = unvisited.pop(name, None)
        if one is None:
            continue
        if rules.counts(one):
            node = Node(name, [one], own=one.figures)
            parent.children.append(node)
            parent = node
        stack.extend([(source, parent) for source in reversed(inputs[name])])

    roll_up(root)
    root.own = DEFINED  # tfprof counts the root as a node only when it recounts
    keep_shown(root, rules, trim_hides=False, recount=rules.options.account_displayed_op_only)
    return root
