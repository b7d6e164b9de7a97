"""The code view: ops under the Python frames that made or called them."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from collector.analysis.views.figures import OpFigures, add_up, joined
from collector.analysis.views.tree import ROOT_NAME, Node, Rules, bottom_up, keep_shown, roll_up
from collector.model.tracing.ops import Frame

_LONG_FUNCTION_NAME = 20


def code_tree(ops: Sequence[OpFigures], rules: Rules) -> Node:
    """`ops` are in name order. Those without a stack are left out."""
    root = Node(ROOT_NAME)
    nodes: dict[tuple[Node, str], Node] = {}  # by parent and name
    for one, frames, is_gradient in stacks(ops):
        node = root
        for name in _frame_names(frames, shorten=one.op.node, is_gradient=is_gradient):
            child = nodes.get((node, name))
            if child is None:
                child = nodes[node, name] = Node(name)
                node.children.append(child)
            node = child
        if rules.counts(one):
            node.ops.append(one)

    # Frames that tie are ordered by their first op, counted or not. So the empty frames are removed only now.
    for node in bottom_up(root):
        if not rules.account.everything:
            node.children = [child for child in node.children if child.ops or child.children]
        if len(node.ops) > 1:
            node.ops = joined(sorted(node.ops, key=lambda one: one.name))
        if node.ops:
            node.own = add_up([one.figures for one in node.ops])
    roll_up(root)
    keep_shown(root, rules, trim_hides=True, recount=False)
    return root


def stacks(ops: Sequence[OpFigures]) -> Iterator[tuple[OpFigures, tuple[Frame, ...], bool]]:
    """Each op that has a place in the view, with the frames that it hangs under and whether it is a gradient op.

    All of TensorFlow's gradient ops are made by the one line that asks for gradients, so each goes under its forward
    op's frames instead, and is left out if there is none.
    """
    forward_stacks: dict[str, tuple[Frame, ...]] = {}
    gradients = []
    for one in ops:
        if not one.op.stack:
            continue
        if one.op.node and _forward_name(one):
            gradients.append(one)
        else:
            forward_stacks[one.name] = one.op.stack
            yield one, one.op.stack, False
    for one in sorted(gradients, key=_forward_name):
        if stack := forward_stacks.get(_forward_name(one)):
            yield one, stack, True


def _forward_name(one: OpFigures) -> str:
    """`X` for an op named `...gradients/X_grad/...`; empty for other ops."""
    _, _, within_gradients = one.name.partition("gradients/")
    forward, found, _ = within_gradients.partition("_grad/")
    return forward if found else ""


@lru_cache(maxsize=4096)
def _frame_names(frames: tuple[Frame, ...], *, shorten: bool, is_gradient: bool) -> tuple[str, ...]:
    """tfprof shortens long function names, and its users' regexes expect that."""
    suffix = " (gradient)" if is_gradient else ""
    names = []
    for frame in frames:
        _, _, file_name = frame.file.rpartition("/")
        function = frame.function
        if shorten and len(function) >= _LONG_FUNCTION_NAME:
            function = function[: _LONG_FUNCTION_NAME - 3] + "..."
        names.append(f"{file_name}:{frame.line}:{function}{suffix}")
    return tuple(names)
