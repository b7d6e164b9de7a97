"""TensorFlow's messages, or our mirrors of them, as recordings that are made later, in the background."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.message import Message

from collector.client.tensorflow.step_layouts import StepLayouts
from collector.formats.tfprof.graph import graph_ops
from collector.model.errors import InputError
from collector.model.recording import Recording
from collector.proto.v1.graph_pb2 import GraphDef
from collector.proto.v1.tfprof_pb2 import OpLogProto

TRANSFERS = frozenset({"_Send", "_Recv", "_HostSend", "_HostRecv", "Send", "Recv", "RecvTensor", "RecvBuf"})
"""The types of TensorFlow's send, receive and RPC events."""


class StepReader:
    """`collect_rpcs` tells whether transfers are wanted. The functions that it returns are for one thread at a time."""

    def __init__(self, collect_rpcs: Callable[[], bool]) -> None:
        self._collect_rpcs = collect_rpcs
        self._layouts = StepLayouts()

    def later(self, run_metadata: Message) -> tuple[Callable[[], Recording], int]:
        """What reads a copy of the step, and the size of that copy."""
        data = _checked(run_metadata, "RunMetadata").step_stats.SerializeToString()  # without the graphs
        return partial(self._read, data), len(data)

    def _read(self, data: bytes) -> Recording:
        recording = self._layouts.read(data)
        return recording if self._collect_rpcs() else without_types(recording, TRANSFERS)


def graph_reader(graph: Message | None, op_log: Message | None) -> Callable[[], Recording]:
    graph_data = None if graph is None else _serialized(graph, "GraphDef")
    log_data = None if op_log is None else _serialized(op_log, "OpLogProto")

    def read() -> Recording:
        parsed_graph = None if graph_data is None else GraphDef.FromString(graph_data)
        return Recording(ops=graph_ops(parsed_graph, None if log_data is None else OpLogProto.FromString(log_data)))

    return read


def without_types(recording: Recording, types: Collection[str]) -> Recording:
    op_ids = {op.id for op in recording.ops if op.type_or_name in types}
    if not op_ids:
        return recording
    unwanted = np.array(list(op_ids), np.uint64)
    events = []
    for batch in recording.events:
        is_kept = ~np.isin(batch.op_id, unwanted)
        if is_kept.any():
            events.append(batch.take(is_kept))
    return replace(recording, ops=[op for op in recording.ops if op.id not in op_ids], events=events)


def _serialized(message: Message, expected: str) -> bytes:
    """Bytes are a copy that the caller cannot change, and are the same for our messages and TensorFlow's."""
    data: bytes = _checked(message, expected).SerializeToString()
    return data


def _checked(message: Message, expected: str) -> Any:
    if not isinstance(message, Message) or message.DESCRIPTOR.name != expected:
        raise InputError(f"expected a {expected}, ours or TensorFlow's, but got {type(message).__name__}")
    return message
