"""Flame graphs of the scope and code views, laid out here so that a zoom is a link and can reach any detail."""

from collections.abc import Sequence
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

from collector.formats.tfprof.view_output import request_for
from collector.formats.tfprof.view_result import message_of
from collector.model.errors import NotFoundError
from collector.proto.v1.views_pb2 import ViewNode
from collector.queries.view import VIEW
from collector.server.engine import Engine, in_thread
from collector.server.web.address import Address

_NARROWEST = 0.002
_MOST_BOXES = 4000


class Box(NamedTuple):
    """`left` and `width` are shares of the graph's width. `key` names the node for as long as its path exists."""

    key: str
    name: str
    label: str
    total_ns: int
    self_ns: int
    depth: int
    left: float
    width: float


async def page(engine: Engine, address: Address) -> dict[str, Any]:
    kind = address.choice("view", ("scope", "code"))
    answer = await engine.ask(VIEW, request_for(kind, None, address.selector(), address.run))
    above, boxes = await in_thread(lambda: lay_out(answer.nodes, address.get("focus")))
    return {"view": kind, "coverage": answer.coverage, "above": above, "boxes": boxes}


def lay_out(nodes: Sequence[ViewNode], focus: str) -> tuple[list[Box], list[Box]]:
    """The ancestors of the node whose key is `focus`, root first; and that node with what is wide enough below."""
    messages, parents = [message_of(node) for node in nodes], [node.parent for node in nodes]
    keys, children = [""], [list[int]() for _ in nodes]
    for place in range(1, len(nodes)):
        keys.append(blake2b(f"{keys[parents[place]]}/{messages[place].name}".encode(), digest_size=6).hexdigest())
        children[parents[place]].append(place)
    if focus not in keys:
        raise NotFoundError("the part of the flame graph that the address zooms in on is not in this selection")

    def box(place: int, depth: int, left: float, width: float) -> Box:
        name, total = messages[place].name, messages[place].total_exec_micros
        label = name.removeprefix(f"{messages[parents[place]].name}/") if place else "all"
        own = total - sum(messages[child].total_exec_micros for child in children[place])
        return Box(keys[place], name if place else "all", label, total * 1000, max(own, 0) * 1000, depth, left, width)

    top = keys.index(focus)
    ancestors = [parents[top]]
    while ancestors[-1] >= 0:
        ancestors.append(parents[ancestors[-1]])
    above = list(map(partial(box, depth=0, left=0, width=1), ancestors[-2::-1]))
    whole = messages[top].total_exec_micros
    placed = [(top, 0, 0.0, 1.0)] if whole else []
    for place, depth, left, _ in placed:  # level by level, so that the limit cuts off the deepest
        for child in children[place]:
            width = messages[child].total_exec_micros / whole
            if width >= _NARROWEST and len(placed) < _MOST_BOXES:
                placed.append((child, depth + 1, left, width))
            left += width
    return above, [box(*where) for where in placed]
