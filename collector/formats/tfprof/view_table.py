"""A view as a table for people to read: the selected figures, and then the tree of names."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from collector.formats.tfprof.view_result import depths, message_of
from collector.model import units
from collector.model.tfprof.options import MEASURES, Options
from collector.proto.v1.tfprof_pb2 import GraphNodeProto
from collector.proto.v1.views_pb2 import ViewNode, ViewRequest, ViewResponse

_MAX_INDENT = 24  # levels; deeper nodes state their depth instead
_MIN_NAME_WIDTH = 24


def _micros(micros: float) -> str:
    return f"{micros:.0f} us" if micros < 1000 else units.duration(micros * 1000)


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


class _Column(NamedTuple):
    heading: str
    cell: Callable[[ViewNode], str]


def ops_of(node: ViewNode) -> Sequence[GraphNodeProto]:
    return node.multi_graph_node.graph_nodes if node.HasField("multi_graph_node") else [node.graph_node]


def occurrences(node: ViewNode) -> tuple[int, int]:
    """How often ops ran, and how many there are: with those below in the scope and graph views, else the node's own."""
    ops = ops_of(node)
    return sum(op.total_run_count for op in ops), sum(op.total_definition_count for op in ops)


def _shapes(op: GraphNodeProto) -> str:
    shapes = (shape for _, shape in sorted(op.input_shapes.items()))
    return ", ".join(_dims([dim.size for dim in shape.dim]) or "?" for shape in shapes)


def _dims(dims: Sequence[int]) -> str:
    return "x".join("?" if size < 0 else str(size) for size in dims)


TEXTS: dict[str, Callable[[ViewNode], str]] = {
    "device": lambda node: " | ".join(sorted({device for op in ops_of(node) for device in op.devices})),
    "op_types": lambda node: " | ".join(node.op_types),
    "input_shapes": lambda node: " | ".join(dict.fromkeys(filter(None, map(_shapes, ops_of(node))))),
}
"""What `select` can name that is not a figure."""


def table_lines(
    view: ViewResponse,
    kind: int,
    options: Options,
    *,
    limit: int = 0,
    width: int = 0,
    shorten: Callable[[str, int], str] = lambda name, _: name,
) -> Iterator[str]:
    """With `limit`, only so many of the largest nodes; `shorten` fits a name into what `width` leaves."""
    is_chain = kind == ViewRequest.VIEW_OP
    columns = list(_columns(view, kind, options))
    kept = _largest(view, MEASURES.get(options.order_by, "exec_micros"), limit or len(view.nodes))
    # These vary too much in length to make columns, so they follow the name.
    texts = [name for name in options.select if name in TEXTS and not (is_chain and name == "input_shapes")]
    rows = [[column.heading.upper() for column in columns]]
    rows += [[column.cell(view.nodes[index]) for column in columns] for index in kept]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]

    def line(cells: Sequence[str], indent: str, name: str) -> str:
        start = "".join(f"{cell:>{size}}  " for cell, size in zip(cells, widths, strict=True))
        room = max(width - len(start) - len(indent), _MIN_NAME_WIDTH)
        return start + indent + shorten(name, room)

    yield line(rows[0], "", "TYPE" if is_chain else "NAME") + "".join(f"  [{name.upper()}]" for name in texts)
    levels = depths(view)
    per_level = "  " if max(levels[index] for index in kept) <= _MAX_INDENT // 2 else " "
    for index, cells in zip(kept, rows[1:], strict=True):
        node, depth = view.nodes[index], 0 if is_chain else max(levels[index] - 1, 0)
        indent = per_level * min(depth, _MAX_INDENT) + (f"[{depth}] " if depth > _MAX_INDENT else "")
        after = "".join(f"  [{units.safe(text)}]" for name in texts if (text := TEXTS[name](node)))
        yield line(cells, indent, units.safe(_label(view, node, kind))) + after
        if is_chain and "input_shapes" in options.select:
            yield from (line([""] * len(columns), "  ", text) for text in _by_input_shapes(node))
    if len(kept) < len(view.nodes):
        yield f"... and {len(view.nodes) - len(kept):,} smaller; --limit 0 shows all"


def _label(view: ViewResponse, node: ViewNode, kind: int) -> str:
    if node.parent < 0:
        return "(total)"
    name = message_of(node).name
    if kind == ViewRequest.VIEW_SCOPE:
        return name.removeprefix(f"{view.nodes[node.parent].graph_node.name}/")
    return name


def _columns(view: ViewResponse, kind: int, options: Options) -> Iterator[_Column]:
    root, selected = message_of(view.nodes[0]), list(options.select)
    if "micros" in selected and root.total_accelerator_exec_micros and root.total_cpu_exec_micros:
        after = selected.index("micros") + 1
        selected[after:after] = ["accelerator_micros"]
    first = next((name for name in selected if name in MEASURES), None)
    for name in dict.fromkeys(selected):
        if name in MEASURES:
            yield from _measure_columns(name, getattr(root, f"total_{MEASURES[name]}"), kind, name == first)
            if name == "params" and any(node.shape for node in view.nodes):
                yield _Column("shape", lambda node: _dims(node.shape))
        elif name == "occurrence":
            yield _Column("runs", lambda node: f"{occurrences(node)[0] or ''}")
            yield _Column("ops", lambda node: f"{occurrences(node)[1] or ''}")


def _measure_columns(name: str, whole: int, kind: int, is_first: bool) -> Iterator[_Column]:
    """A tree shows totals, and the chain each type's own figures. The first measure also gets share and self."""
    heading, written = _HEADINGS[name]

    def own(node: ViewNode) -> int:
        return int(getattr(message_of(node), MEASURES[name]))

    def shown(node: ViewNode) -> int:
        is_type = kind == ViewRequest.VIEW_OP and node.parent >= 0
        return own(node) if is_type else int(getattr(message_of(node), f"total_{MEASURES[name]}"))

    yield _Column(heading, lambda node: written(shown(node)) if shown(node) else "-")
    if is_first:
        yield _Column("share", lambda node: f"{shown(node) / whole:.1%}" if whole else "-")
        if kind != ViewRequest.VIEW_OP:
            yield _Column("self", lambda node: written(own(node)) if own(node) else "")


def _by_input_shapes(node: ViewNode) -> Iterator[str]:
    groups = defaultdict(list)
    for op in ops_of(node):
        if op.input_shapes:
            groups[_shapes(op)].append(op)
    sums = [(sum(op.exec_micros for op in ops), sum(op.run_count for op in ops), text) for text, ops in groups.items()]
    for micros, runs, text in sorted(sums, reverse=True):
        yield f"{text}: {_micros(micros)} in {runs} {'run' if runs == 1 else 'runs'}"


def _largest(view: ViewResponse, field: str, limit: int) -> list[int]:
    """The root and the `limit` nodes with the largest totals, each with its ancestors, in the view's order."""
    children = defaultdict(list)
    for index, node in enumerate(view.nodes):
        children[node.parent].append(index)
    kept: list[int] = []
    reachable = [(0, 0)]
    while reachable and len(kept) <= limit:
        kept.append(heapq.heappop(reachable)[1])
        for child in children[kept[-1]]:
            heapq.heappush(reachable, (-getattr(message_of(view.nodes[child]), f"total_{field}"), child))
    return sorted(kept)
