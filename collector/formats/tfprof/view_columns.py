"""The columns of a view's table: for each name in the option `select`, how a node's value is written."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from collector.formats.tfprof.view_result import message_of
from collector.model import units
from collector.model.tfprof.options import MEASURES, Options
from collector.proto.v1.tfprof_pb2 import GraphNodeProto
from collector.proto.v1.views_pb2 import ViewNode, ViewRequest, ViewResponse


class Column(NamedTuple):
    heading: str
    cell: Callable[[ViewNode], str]


class Occurrences(NamedTuple):
    runs: int
    ops: int


def _micros(micros: float) -> str:
    return f"{micros:.0f} us" if micros < 1000 else units.duration(micros * 1000)


# Each measure's heading, and how its figures are written.
_HEADINGS: dict[str, tuple[str, Callable[[float], str]]] = {
    "micros": ("time", _micros),
    "accelerator_micros": ("accelerator", _micros),
    "cpu_micros": ("cpu", _micros),
    "bytes": ("requested", units.size),
    "peak_bytes": ("peak", units.size),
    "residual_bytes": ("residual", units.size),
    "output_bytes": ("output", units.size),
    "params": ("params", units.count),
    "float_ops": ("flops", units.count),
}


def figure_columns(view: ViewResponse, kind: int, options: Options) -> Iterator[Column]:
    """The columns that stand before the name, in the order of `select`."""
    root = view.nodes[0]
    selected = list(options.select)
    ran_on_both_sides = total_of(root, "accelerator_micros") and total_of(root, "cpu_micros")
    if "micros" in selected and ran_on_both_sides:
        selected.insert(selected.index("micros") + 1, "accelerator_micros")
    first_measure = next((name for name in selected if name in MEASURES), None)

    for name in dict.fromkeys(selected):
        if name in MEASURES:
            yield _measure_column(name, kind)
        if name == first_measure:
            yield _share_column(name, kind, whole=total_of(root, name))
            if kind != ViewRequest.VIEW_OP:
                yield _self_column(name)
        if name == "params" and any(node.shape for node in view.nodes):
            yield Column("shape", lambda node: _dims(node.shape))
        if name == "occurrence":
            yield Column("runs", lambda node: str(occurrences(node).runs or ""))
            yield Column("ops", lambda node: str(occurrences(node).ops or ""))


def total_of(node: ViewNode, measure: str) -> int:
    return int(getattr(message_of(node), f"total_{MEASURES[measure]}"))


def occurrences(node: ViewNode) -> Occurrences:
    """How often ops ran, and how many there are: with those below in the scope and graph views, else the node's own."""
    ops = _ops_of(node)
    return Occurrences(
        runs=sum(op.total_run_count for op in ops),
        ops=sum(op.total_definition_count for op in ops),
    )


def lines_by_input_shapes(node: ViewNode) -> Iterator[str]:
    """The time of an op type for each combination of input shapes, the longest first."""
    ops_by_shapes = defaultdict(list)
    for op in _ops_of(node):
        if op.input_shapes:
            ops_by_shapes[_input_shapes(op)].append(op)
    sums = []
    for shapes, ops in ops_by_shapes.items():
        micros = sum(op.exec_micros for op in ops)
        runs = sum(op.run_count for op in ops)
        sums.append((micros, runs, shapes))
    for micros, runs, shapes in sorted(sums, reverse=True):
        yield f"{shapes}: {_micros(micros)} in {runs} {'run' if runs == 1 else 'runs'}"


def _own_of(node: ViewNode, measure: str) -> int:
    return int(getattr(message_of(node), MEASURES[measure]))


def _shown_of(node: ViewNode, measure: str, kind: int) -> int:
    """A tree shows totals. The op view shows each type's own figure, since its total holds all later types too."""
    is_op_type = kind == ViewRequest.VIEW_OP and node.parent >= 0
    return _own_of(node, measure) if is_op_type else total_of(node, measure)


def _measure_column(measure: str, kind: int) -> Column:
    heading, written = _HEADINGS[measure]

    def cell(node: ViewNode) -> str:
        figure = _shown_of(node, measure, kind)
        return written(figure) if figure else "-"

    return Column(heading, cell)


def _share_column(measure: str, kind: int, whole: int) -> Column:
    def cell(node: ViewNode) -> str:
        return f"{_shown_of(node, measure, kind) / whole:.1%}" if whole else "-"

    return Column("share", cell)


def _self_column(measure: str) -> Column:
    _, written = _HEADINGS[measure]

    def cell(node: ViewNode) -> str:
        figure = _own_of(node, measure)
        return written(figure) if figure else ""

    return Column("self", cell)


def _ops_of(node: ViewNode) -> Sequence[GraphNodeProto]:
    return node.multi_graph_node.graph_nodes if node.HasField("multi_graph_node") else [node.graph_node]


def _dims(dims: Sequence[int]) -> str:
    return "x".join("?" if size < 0 else str(size) for size in dims)


def _input_shapes(op: GraphNodeProto) -> str:
    texts = []
    for slot in sorted(op.input_shapes):
        sizes = [dim.size for dim in op.input_shapes[slot].dim]
        texts.append(_dims(sizes) or "?")
    return ", ".join(texts)


def _devices_text(node: ViewNode) -> str:
    devices = {device for op in _ops_of(node) for device in op.devices}
    return " | ".join(sorted(devices))


def _op_types_text(node: ViewNode) -> str:
    return " | ".join(node.op_types)


def _input_shapes_text(node: ViewNode) -> str:
    distinct = dict.fromkeys(_input_shapes(op) for op in _ops_of(node) if op.input_shapes)
    return " | ".join(distinct)


TEXTS: dict[str, Callable[[ViewNode], str]] = {
    "device": _devices_text,
    "op_types": _op_types_text,
    "input_shapes": _input_shapes_text,
}
"""What `select` can name that is not a figure."""
