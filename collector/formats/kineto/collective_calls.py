"""The operation, size and group of each collective, from its own arguments or those of the ops that launched it."""

from collections.abc import Sequence
from typing import Any

from collector.formats.kineto.tensors import item_bytes, tensors_in
from collector.formats.kineto.trace import Trace
from collector.model.tracing.collective_calls import CollectiveCall, operation_of
from collector.model.tracing.collectives import is_host_collective, only_queues_collective

_MAX_BYTES = 10**18
_MAX_GROUP_SIZE = 10**9
_MAX_GROUP_NAME = 256
_OPS_AROUND = 3  # `nccl:all_reduce` lies in `record_param_comms`, and that in `c10d::allreduce_`


def stated_call(name: Any, elements: Any, dtype: Any, group_size: Any, group: Any) -> CollectiveCall:
    """From the arguments of an event, which may be of any type."""
    nbytes = _whole_number(elements, _MAX_BYTES) * item_bytes(dtype)
    return CollectiveCall(
        operation=operation_of(str(name)),
        input_bytes=nbytes if nbytes < _MAX_BYTES else 0,
        group_size=_whole_number(group_size, _MAX_GROUP_SIZE),
        group="" if group is None else str(group)[:_MAX_GROUP_NAME],
    )


def call_of(trace: Trace, names: Sequence[str], row: int, launcher: int, holder: Sequence[int]) -> CollectiveCall:
    """What arguments state comes before what names and shapes suggest. `launcher` is a row, or -1."""
    rows = [row]
    while launcher >= 0 and len(rows) <= _OPS_AROUND:
        rows.append(launcher)
        launcher = holder[launcher]

    call = CollectiveCall()
    for one in rows:
        if one in trace.collective_calls:
            call = call.completed_by(trace.collective_calls[one])
    for one in rows[:2]:
        name, inputs = names[trace.name[one]], trace.inputs[one]
        if is_host_collective(name) or only_queues_collective(name):
            nbytes = sum(tensor.nbytes for tensor in tensors_in(inputs)) if inputs else 0
            call = call.completed_by(CollectiveCall(operation_of(name), nbytes if nbytes < _MAX_BYTES else 0))
    return call


def _whole_number(value: Any, limit: int) -> int:
    """Some exporters write numbers as text."""
    text = str(value)
    return int(text) if text.isascii() and text.isdigit() and len(text) < len(str(limit)) else 0
