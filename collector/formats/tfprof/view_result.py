"""A view's flat answer as tfprof's nested result message, and as that message's JSON."""

import json
from collections.abc import Iterator
from typing import TypeVar

from google.protobuf import json_format

from collector.model.errors import LimitError
from collector.proto.v1.tfprof_pb2 import GraphNodeProto, MultiGraphNodeProto
from collector.proto.v1.views_pb2 import ViewNode, ViewResponse

# Protobuf copies, compares and serializes by recursion in C, where a much deeper message overflows the stack.
MAX_NESTING = 10_000

Result = TypeVar("Result", GraphNodeProto, MultiGraphNodeProto)


def message_of(node: ViewNode) -> GraphNodeProto | MultiGraphNodeProto:
    return node.multi_graph_node if node.HasField("multi_graph_node") else node.graph_node


def depths(view: ViewResponse) -> list[int]:
    """Each node's distance from the root."""
    found: list[int] = []
    for node in view.nodes:
        found.append(found[node.parent] + 1 if found else 0)
    return found


def nest(view: ViewResponse, root: Result) -> Result:
    """Fills the empty message `root` with the view's tree, and returns it."""
    if len(view.nodes) > MAX_NESTING:
        depth = max(depths(view))
        if depth > MAX_NESTING:
            raise LimitError(f"the view is {depth} levels deep, and a message holds {MAX_NESTING}; lower max_depth")
    field = "graph_node" if isinstance(root, GraphNodeProto) else "multi_graph_node"
    messages: list[Result] = []
    for node in view.nodes:
        message = messages[node.parent].children.add() if messages else root
        message.CopyFrom(getattr(node, field))
        messages.append(message)
    return root


def json_chunks(view: ViewResponse) -> Iterator[str]:
    """The nested message in proto JSON, with the proto's field names. Written by hand so that any depth works."""
    levels = depths(view)
    next_levels = [*levels[1:], 0]  # after the last node, all are closed down to the root
    for node, level, next_level in zip(view.nodes, levels, next_levels, strict=True):
        fields = json_format.MessageToDict(message_of(node), preserving_proto_field_name=True)
        has_children = next_level > level
        if has_children:
            yield json.dumps({**fields, "children": []}).removesuffix("]}")  # left open
        else:
            closed_parents = "]}" * (level - next_level)
            separator = ",\n" if next_level else "\n"
            yield json.dumps(fields) + closed_parents + separator
