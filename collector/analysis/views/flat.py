"""A view's tree as tfprof's messages in a flat list. Filling in messages is most of what a view costs."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress

from collector.analysis.views.figures import FIELDS, Figures, OpFigures
from collector.analysis.views.tree import Node
from collector.model.tracing.ops import Shape
from collector.proto.v1.tfprof_pb2 import GraphNodeProto, MultiGraphNodeProto
from collector.proto.v1.views_pb2 import ViewResponse

_INT64_MAX = 2**63 - 1
_TOTAL_FIELDS = tuple(f"total_{name}" for name in FIELDS)
# `Figures` starts with the definition count and the run count. A GraphNodeProto has no definition count of its own,
# and a MultiGraphNodeProto has neither count. They are cut off by position, which is much faster than by name.
_RUN_COUNT = FIELDS.index("run_count")
_AFTER_COUNTS = _RUN_COUNT + 1
_SINGLE_FIELDS = FIELDS[_RUN_COUNT:] + _TOTAL_FIELDS
_GROUP_FIELDS = FIELDS[_AFTER_COUNTS:] + _TOTAL_FIELDS[_AFTER_COUNTS:]


def write_flat(root: Node, response: ViewResponse, *, grouped: bool, with_types: bool, with_ids: bool) -> None:
    """Adds each node before those below it. `grouped` picks `MultiGraphNodeProto` over `GraphNodeProto`."""
    groups: dict[tuple[Figures, Figures], bytes] = {}  # a frame mostly has the same figures as its caller
    add_node = response.nodes.add
    stack = [(root, -1)]  # nodes to write, each with its parent's position in the list
    position = 0
    while stack:
        node, parent = stack.pop()
        flat = add_node()
        flat.parent = parent
        if grouped:
            _write_group(flat.multi_graph_node, node, groups)
        else:
            _write_single(flat.graph_node, node.name, node.own, node.total, node.ops)
            if node.ops and node.ops[0].op.shape:
                flat.shape.extend(node.ops[0].op.shape)
        if with_types:
            flat.op_types.extend(sorted({name for one in node.ops for name in one.types}))
        if with_ids:
            flat.op_ids.extend(op_id for one in node.ops for op_id in one.ids)
        for child in reversed(node.children):
            stack.append((child, position))
        position += 1


def _write_group(message: MultiGraphNodeProto, node: Node, written: dict[tuple[Figures, Figures], bytes]) -> None:
    """`written` holds figures that were serialized before; merging those is faster than setting each field."""
    serialized = written.get((node.own, node.total))
    if serialized is None:
        _write_figures(message, _GROUP_FIELDS, node.own[_AFTER_COUNTS:] + node.total[_AFTER_COUNTS:])
        written[node.own, node.total] = message.SerializeToString()
    elif serialized:
        message.MergeFromString(serialized)
    message.name = node.name
    for one in node.ops:
        _write_single(message.graph_nodes.add(), one.name, one.figures, one.figures, (one,))


def _write_single(message: GraphNodeProto, name: str, own: Figures, total: Figures, ops: Sequence[OpFigures]) -> None:
    message.name = name
    _write_figures(message, _SINGLE_FIELDS, own[_RUN_COUNT:] + total)
    for one in ops:
        message.MergeFromString(_description(one.devices, len(one.op.inputs), one.op.input_shapes))


def _write_figures(message: object, names: Sequence[str], values: Sequence[int]) -> None:
    """Sets the fields whose values are not 0, which most are."""
    nonzero_names = compress(names, values)
    nonzero_values = filter(None, values)
    for name, value in zip(nonzero_names, nonzero_values, strict=True):
        setattr(message, name, value if value < _INT64_MAX else _INT64_MAX)


@lru_cache(maxsize=1024)  # a model has few distinct shapes
def _description(devices: frozenset[str], inputs: int, input_shapes: tuple[Shape, ...]) -> bytes:
    """A serialized GraphNodeProto with an op's devices, and a shape for each input, be it unknown."""
    message = GraphNodeProto(devices=sorted(devices))
    dims_by_slot: dict[int, tuple[int, ...]] = dict.fromkeys(range(inputs), ())
    dims_by_slot.update(input_shapes)
    for slot, dims in dims_by_slot.items():
        shape = message.input_shapes[slot]
        shape.unknown_rank = not dims
        for size in dims:
            shape.dim.add(size=size)
    return message.SerializeToString()
