"""How tfprof sees ops. The views and the snapshots share these rules, so that both give its figures."""

from collections.abc import Iterable
from dataclasses import replace

from collector.model.ops import Op
from collector.model.profile import Profile


def tfprof_ops(profile: Profile, ran: Iterable[int]) -> dict[int, Op]:
    """By id, the ops that `ran` and those of the run's graph, each with the type that tfprof gives it."""
    ops = {op_id: op for op_id, op in profile.ops.items() if op.in_graph}
    has_graph = bool(ops)
    for op_id in ran:
        op = profile.op(op_id)
        outside_graph = op.node and not op.in_graph
        if outside_graph and (op.name in ("_SOURCE", "RecvTensor") or "MEMCPY" in op.name):
            continue
        ops[op_id] = replace(op, type=op.name) if not op.type or (outside_graph and has_graph) else op
    return ops


def producer(edge: str) -> str:
    """The node that one of `Op.inputs` refers to."""
    return edge.removeprefix("^").partition(":")[0]
