"""A view's result as a Chrome trace: a flame chart in which each node is as long as its total time."""

from collections.abc import Iterator

from collector.formats.chrome import trace_json
from collector.proto.v1.tfprof_pb2 import GraphNodeProto, MultiGraphNodeProto

Node = GraphNodeProto | MultiGraphNodeProto


def tree_timeline_chunks(root: Node) -> Iterator[bytes]:
    """Children follow each other from their parent's start; nodes without time are left out."""
    return trace_json.document(_events(root))


def _events(root: Node) -> Iterator[str]:
    yield trace_json.title("time by node", 1)
    yield trace_json.title("nodes", 1, 1)
    pending: list[tuple[Node, int, int]] = [(root, 0, root.total_exec_micros)]
    while pending:
        node, start, end = pending.pop()
        if end <= start:
            continue
        args = {
            "cpu_micros": node.total_cpu_exec_micros,
            "accelerator_micros": node.total_accelerator_exec_micros,
            "requested_bytes": node.total_requested_bytes,
            "float_ops": node.total_float_ops,
        }
        yield trace_json.span(node.name, "node", 1, 1, start * 1000, (end - start) * 1000, args)
        children: list[tuple[Node, int, int]] = []
        for child in node.children:
            child_end = min(start + child.total_exec_micros, end)
            children.append((child, start, child_end))
            start = child_end
        pending += reversed(children)
