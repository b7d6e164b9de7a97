"""Flame graphs, laid out here so that a zoom is a link and can reach any detail."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

from collector.model.errors import NotFoundError
from collector.model.tracing.ops import Frame

_NARROWEST = 0.002
_MOST_BOXES = 4000


@dataclass(eq=False)
class Node:
    """`reference_ns` is the time of the same path in what the graph is compared with."""

    name: str
    label: str
    parent: "Node | None" = None
    total_ns: float = 0
    self_ns: float = 0
    reference_ns: float = 0
    children: dict[str, "Node"] = field(default_factory=dict)
    key: str = ""
    """Names the node in an address, for as long as its path exists."""


class Box(NamedTuple):
    """`left` and `width` are shares of the graph's width."""

    node: Node
    depth: int
    left: float
    width: float


class Layout(NamedTuple):
    """`above` are the ancestors of the node in focus, root first. `boxes` start with that node."""

    above: list[Box]
    boxes: list[Box]


class Tree:
    """With `scopes`, a node's name is its whole path, as that of an op is."""

    def __init__(self, *, scopes: bool = False) -> None:
        self.root = Node("all", "all")
        self._scopes = scopes
        self._by_key = {"": self.root}

    def add(self, path: Iterable[str], time_ns: float, reference_ns: float = 0) -> None:
        nodes = [self.root]
        for label in path:
            nodes.append(nodes[-1].children.get(label) or self._new_child(nodes[-1], label))
        nodes[-1].self_ns += time_ns
        for node in nodes:
            node.total_ns += time_ns
            node.reference_ns += reference_ns

    def lay_out(self, focus: str) -> Layout | None:
        """The node with this key and what is wide enough below it. None if it has no time here."""
        top = self._by_key.get(focus)
        if top is None or not top.total_ns:
            return None
        ancestors = []
        ancestor = top.parent
        while ancestor:
            ancestors.append(ancestor)
            ancestor = ancestor.parent
        above = [Box(node, depth, 0, 1) for depth, node in enumerate(reversed(ancestors))]

        boxes = [Box(top, len(above), 0, 1)]
        for box in boxes:  # level by level, so that the limit cuts off the deepest
            left = box.left
            for _, child in sorted(box.node.children.items()):
                width = child.total_ns / top.total_ns
                if width >= _NARROWEST and len(boxes) < _MOST_BOXES:
                    boxes.append(Box(child, box.depth + 1, left, width))
                left += width
        return Layout(above, boxes)

    def _new_child(self, parent: Node, label: str) -> Node:
        name = f"{parent.name}/{label}" if self._scopes and parent.parent else label
        key = blake2b(f"{parent.key}/{name}".encode(), digest_size=6).hexdigest()
        child = Node(name, label, parent, key=key)
        parent.children[label] = child
        self._by_key[key] = child
        return child


def check_focus(focus: str, layouts: Iterable[Layout | None]) -> None:
    if focus and not any(layouts):
        raise NotFoundError("the part of the flame graph that the address zooms in on is not in this selection")


def frame_labels(frames: Sequence[Frame]) -> list[str]:
    """As the code view names them, without the folders."""
    labels = []
    for frame in frames:
        _, _, file_name = frame.file.rpartition("/")
        labels.append(f"{file_name}:{frame.line}:{frame.function}" if file_name else frame.function)
    return labels
