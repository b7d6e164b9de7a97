"""The caller's side of a view, the same with a daemon and without: the request, and the output that it names."""

import io
import os
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import BinaryIO

from collector.formats.chrome.tree_timeline import tree_timeline_chunks
from collector.formats.tfprof.view_result import Result, nest
from collector.formats.tfprof.view_table import table_lines
from collector.model.errors import InputError
from collector.model.tfprof.options import Options, options_of
from collector.proto.v1.query_pb2 import Selector
from collector.proto.v1.tfprof_pb2 import GraphNodeProto, MultiGraphNodeProto
from collector.proto.v1.views_pb2 import ViewRequest, ViewResponse

EventWriter = Callable[[Collection[int], BinaryIO], object]
"""Writes the timeline of the events of some ops, which only the holder of the profile can do."""


def request_for(view: str, options: Options | None, selector: Selector | None, run: str = "") -> ViewRequest:
    """`view` is op, scope, graph or code."""
    options = Options() if options is None else options
    if not isinstance(options, Options):
        raise InputError(f"options: expected an Options, not a {type(options).__name__}; see Options.from_proto")
    output = options.destination().kind
    if output == "pprof" and view != "code":
        raise InputError("output: only the code view can be written as pprof")
    if output == "timeline" and view == "op":
        raise InputError("output: the op view has no timeline; use the graph, scope or code view")
    kind = ViewRequest.View.Value(f"VIEW_{view.upper()}")
    return ViewRequest(run=run, selector=selector, view=kind, options=options.to_proto())


def deliver(request: ViewRequest, answer: ViewResponse, root: Result, write_events: EventWriter) -> Result:
    """For the libraries' views: warns of the answer's notes, writes its output, and fills the empty message `root`."""
    for note in answer.coverage.notes:
        warnings.warn(note, stacklevel=4)  # names the line of the user's call
    options = options_of(request)
    if options.destination().kind == "stdout":
        print(*table_lines(answer, request.view, options), sep="\n")
    write_file(request, answer, write_events)
    return nest(answer, root)


def write_file(request: ViewRequest, answer: ViewResponse, write_events: EventWriter) -> str:
    """Writes the file that the request's options name, if they name one, and returns its path."""
    options = options_of(request)
    kind, path = options.destination()
    if not path:
        return ""
    out = io.BytesIO()  # whole before the file is touched, so that a failure leaves an older one as it was
    if kind == "file":
        out.writelines(f"{line}\n".encode() for line in table_lines(answer, request.view, options))
    elif kind == "pprof":
        from collector.formats.pprof import pprof_of_code_view  # it loads numpy, which `view` otherwise starts without

        out.write(pprof_of_code_view(nest(answer, MultiGraphNodeProto())))
    elif request.view == ViewRequest.VIEW_GRAPH:
        if len(answer.nodes) == 1:  # only the root
            raise InputError("output: the options leave no op to put on a timeline")
        write_events([op_id for node in answer.nodes for op_id in node.op_ids], out)
    elif request.view == ViewRequest.VIEW_CODE:
        out.writelines(tree_timeline_chunks(nest(answer, MultiGraphNodeProto())))
    else:
        out.writelines(tree_timeline_chunks(nest(answer, GraphNodeProto())))
    try:
        Path(os.path.expanduser(path)).write_bytes(out.getbuffer())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)  # a null character in the path raises ValueError
        raise InputError(f"{path}: cannot be written: {cause}") from None
    return path
