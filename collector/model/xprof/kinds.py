"""The kind of an `OpMetrics` row. Where its category does not tell it, an export states it in the row's long name."""

import re

from collector.model.tracing.collectives import is_collective_type
from collector.model.tracing.ops import Kind
from collector.proto.v1.op_metrics_pb2 import OpMetrics

_CATEGORIES = {Kind.COPY: ("copy", "send", "recv", "outfeed"), Kind.INPUT: ("infeed",)}  # how they begin
_BY_LABEL = {kind.label: kind for kind in Kind}
_STATEMENT = re.compile(rf"(?:, )?opcollector_kind=({'|'.join(_BY_LABEL)})\Z")


def kind_of_row(row: OpMetrics) -> Kind:
    if stated := _STATEMENT.search(row.long_name):
        return _BY_LABEL[stated[1]]
    # XLA wraps an asynchronous collective in an instruction that only its name tells from other wrappers.
    if is_collective_type(row.name if row.category.startswith("async-") else row.category):
        return Kind.COLLECTIVE
    return next((kind for kind, starts in _CATEGORIES.items() if row.category.startswith(starts)), Kind.COMPUTE)


def state_kind(row: OpMetrics, kind: Kind) -> None:
    """Changes the row only if it would be read as another kind."""
    if kind_of_row(row) is not kind:
        remove_stated_kind(row)
        row.long_name = f"{row.long_name}, opcollector_kind={kind.label}".removeprefix(", ")


def remove_stated_kind(row: OpMetrics) -> None:
    row.long_name = _STATEMENT.sub("", row.long_name)
