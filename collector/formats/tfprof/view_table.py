"""A view as a table for people to read: the selected figures, and then the tree of names."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from collector.formats.tfprof.view_columns import TEXTS, figure_columns, lines_by_input_shapes, total_of
from collector.formats.tfprof.view_result import depths, message_of
from collector.model import units
from collector.model.tfprof.options import MEASURES, Options
from collector.proto.v1.views_pb2 import ViewNode, ViewRequest, ViewResponse

_MAX_INDENT = 24  # levels; deeper nodes state their depth instead
_MIN_NAME_WIDTH = 24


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
    is_op_view = kind == ViewRequest.VIEW_OP
    ranked_by = options.order_by if options.order_by in MEASURES else "micros"
    kept = _largest(view, ranked_by, limit or len(view.nodes))
    nodes = [view.nodes[index] for index in kept]
    indents = [""] * len(kept) if is_op_view else _indents(view, kept)

    columns = list(figure_columns(view, kind, options))
    headings = [column.heading.upper() for column in columns]
    rows = [[column.cell(node) for column in columns] for node in nodes]
    widths = [max(map(len, cells)) for cells in zip(headings, *rows, strict=True)]

    # Texts vary too much in length to make columns, so they follow the name. The op view gives shapes their own lines.
    texts = [name for name in options.select if name in TEXTS]
    shapes_get_lines = is_op_view and "input_shapes" in texts
    if shapes_get_lines:
        texts = [name for name in texts if name != "input_shapes"]

    def line(cells: Sequence[str], indent: str, name: str) -> str:
        start = "".join(f"{cell:>{size}}  " for cell, size in zip(cells, widths, strict=True))
        room = max(width - len(start) - len(indent), _MIN_NAME_WIDTH)
        return start + indent + shorten(name, room)

    yield line(headings, "", "TYPE" if is_op_view else "NAME") + _in_brackets([name.upper() for name in texts])
    for node, cells, indent in zip(nodes, rows, indents, strict=True):
        label = units.safe(_label(view, node, kind))
        yield line(cells, indent, label) + _in_brackets([TEXTS[name](node) for name in texts])
        if shapes_get_lines:
            for text in lines_by_input_shapes(node):
                yield line([""] * len(columns), "  ", text)
    if len(kept) < len(view.nodes):
        yield f"... and {len(view.nodes) - len(kept):,} smaller; --limit 0 shows all"


def _in_brackets(texts: Sequence[str]) -> str:
    return "".join(f"  [{units.safe(text)}]" for text in texts if text)


def _indents(view: ViewResponse, kept: Sequence[int]) -> list[str]:
    all_depths = depths(view)
    kept_depths = [all_depths[index] for index in kept]
    per_level = "  " if max(kept_depths) <= _MAX_INDENT // 2 else " "
    indents = []
    for depth in kept_depths:
        level = max(depth - 1, 0)  # the root's children line up with it
        indent = per_level * min(level, _MAX_INDENT)
        indents.append(f"{indent}[{level}] " if level > _MAX_INDENT else indent)
    return indents


def _label(view: ViewResponse, node: ViewNode, kind: int) -> str:
    if node.parent < 0:
        return "(total)"
    name = message_of(node).name
    if kind == ViewRequest.VIEW_SCOPE:
        return name.removeprefix(f"{view.nodes[node.parent].graph_node.name}/")
    return name


def _largest(view: ViewResponse, measure: str, limit: int) -> list[int]:
    """The root and the `limit` nodes with the largest totals, each with its ancestors, in the view's order."""
    children = defaultdict(list)
    for index, node in enumerate(view.nodes):
        children[node.parent].append(index)
    kept: list[int] = []
    candidates = [(0, 0)]  # a heap of the negated total and the index; at first only the root
    while candidates and len(kept) <= limit:
        _, index = heapq.heappop(candidates)
        kept.append(index)
        for child in children[index]:
            heapq.heappush(candidates, (-total_of(view.nodes[child], measure), child))
    return sorted(kept)
