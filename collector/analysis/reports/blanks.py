"""Why an op has no verdict of the roofline."""

import re

from collector.model.text import shorten
from collector.model.tracing.ops import Kind, Op
from collector.proto.v1.reports_pb2 import Rates, ReportRow

_LONGEST_NAME = 60
_BY_KIND = {
    Kind.COLLECTIVE: "a collective: see `opcollector collectives`",
    Kind.INPUT: "it waits for input",
    Kind.RUNTIME: "a call of the runtime",
    Kind.COPY: "the trace lacks the copy's size",
}
_ONLY_VIEWS_OR_ALLOCATES = re.compile(
    r"aten::(_unsafe_view|alias|as_strided_?|detach|empty\w*|expand|flatten|narrow|permute|reshape|resize_|select|slice"
    r"|split|(un)?squeeze_?|t|transpose|view|view_as)"
)


def why_blank(row: ReportRow, op: Op, rates: Rates, *, is_host: bool) -> str:
    """Empty where the row has a verdict. `op` is the row's costliest."""
    if row.bound:
        return ""
    has_flops, has_bytes = row.HasField("flops"), row.HasField("bytes_accessed")
    if has_flops and has_bytes:
        known = rates.peak_flops_per_second and rates.peak_bytes_per_second
        return "it does no work" if known else "the core's peak rates are unknown"
    if has_flops or has_bytes:
        return f"its {'bytes' if has_flops else 'flops'} are unknown"
    return _BY_KIND.get(op.kind) or (_why_on_host(op) if is_host else _why_on_device(op))


def _why_on_device(op: Op) -> str:
    if op.node or op.module_id:
        return "the framework states no cost for it"
    if not op.launcher:
        return "no op launched it: it ran in a graph, or was launched before the trace"
    launcher = shorten(op.launcher, _LONGEST_NAME)
    if not op.input_shapes:
        return f"the trace has no shapes for {launcher}"
    return f"there is no formula for {launcher} with these arguments"


def _why_on_host(op: Op) -> str:
    if op.node or op.module_id:
        return "the framework states no cost for it"
    if op.annotation:
        return "a named region: this is the time outside the ops in it"
    if _ONLY_VIEWS_OR_ALLOCATES.fullmatch(op.name):
        return "it only makes a view or allocates"
    if not op.input_shapes:
        return "the trace has no shapes for it"
    return "its cost is on the kernels or ops that it starts, or there is no formula for it"
