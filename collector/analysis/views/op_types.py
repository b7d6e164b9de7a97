"""The op view: a chain of op types, in which a node's totals are what remains from it on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import dropwhile, pairwise, takewhile

from collector.analysis.views.figures import OpFigures, add_up, joined
from collector.analysis.views.tree import ROOT_NAME, Node, Rules, roll_up


def op_chain(ops: Iterable[OpFigures], rules: Rules) -> Node:
    by_type = defaultdict(list)
    for one in joined(filter(rules.counts, ops), key=lambda one: (one.op.type, one.name)):
        by_type[one.op.type].append(one)

    nodes = []
    for name, members in sorted(by_type.items()):
        own = add_up([one.figures for one in members])
        nodes.append(Node(name, members, own=own, total=own))
    nodes = rules.in_order(nodes)

    # Totals are those of the whole chain, unless the options ask to recount after nodes were taken out.
    root = Node(ROOT_NAME)
    _link([root, *nodes])
    roll_up(root)

    _link([root, *_shown(nodes, rules)])
    if rules.options.account_displayed_op_only:
        roll_up(root)
    return root


def _shown(chain: Sequence[Node], rules: Rules) -> list[Node]:
    options = rules.options
    from_start = dropwhile(lambda node: not rules.start.match(node.name), chain)
    before_trim = list(takewhile(lambda node: not rules.trim.match(node.name), from_start))
    within_depth = before_trim[: options.max_depth + 1]  # in this view, tfprof counts the first type as level 0
    return [node for node in within_depth if len(node.ops) >= options.min_occurrence and rules.shows(node)]


def _link(chain: Sequence[Node]) -> None:
    for node, following in pairwise(chain):
        node.children = [following]
    chain[-1].children = []
