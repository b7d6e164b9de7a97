"""How tfprof sees ops. The views and the snapshots share these rules, so that both give its figures."""

from collections.abc import Iterable
from dataclasses import replace

from collector.model.profile import Profile
from collector.model.tracing.ops import Op


def tfprof_ops(profile: Profile, ran: Iterable[int]) -> dict[int, Op]:
    """By id, the ops that `ran` and those of the run's graph, each with the type that tfprof gives it."""
    ops = {op_id: op for op_id, op in profile.ops.items() if op.in_graph}
    has_graph = bool(ops)
    for op_id in ran:
        op = profile.op(op_id)
        outside_graph = op.node and not op.in_graph
        if outside_graph and _is_bookkeeping(op.name):
            continue
        if not op.type or (outside_graph and has_graph):
            op = replace(op, type=op.name)
        ops[op_id] = op
    return ops


def producer(edge: str) -> str:
    """The node that one of `Op.inputs` refers to."""
    node, _, _output = edge.removeprefix("^").partition(":")  # ^ marks a control edge
    return node


def _is_bookkeeping(name: str) -> bool:
    """Whether this is one of the runtime's own events, which tfprof leaves out."""
    return name in ("_SOURCE", "RecvTensor") or "MEMCPY" in name
