"""TensorFlow's messages, or our mirrors of them, as recordings that are made later, in the background."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
from google.protobuf.message import Message

from collector.formats.tfprof.graph import graph_ops
from collector.formats.tfprof.run_metadata import read_run_metadata
from collector.model.errors import InputError
from collector.model.recording import Recording
from collector.proto.v1.graph_pb2 import GraphDef
from collector.proto.v1.tfprof_pb2 import OpLogProto

TRANSFERS = frozenset({"_Send", "_Recv", "_HostSend", "_HostRecv", "Send", "Recv", "RecvTensor", "RecvBuf"})
"""The types of TensorFlow's send, receive and RPC events."""


def step_reader(run_metadata: Message, collect_rpcs: Callable[[], bool]) -> Callable[[], Recording]:
    copy: Any = type(_checked(run_metadata, "RunMetadata"))()  # TensorFlow's has the same fields as ours
    copy.CopyFrom(run_metadata)

    def read() -> Recording:
        recording = read_run_metadata(copy, worker="", step=0)
        return recording if collect_rpcs() else without_types(recording, TRANSFERS)

    return read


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
    kept = ((batch, ~np.isin(batch.op_id, np.array(list(op_ids), np.uint64))) for batch in recording.events)
    events = [batch.take(rows) for batch, rows in kept if rows.any()]
    return replace(recording, ops=[op for op in recording.ops if op.id not in op_ids], events=events)


def _serialized(message: Message, expected: str) -> bytes:
    """Bytes are a copy that the caller cannot change, and are the same for our messages and TensorFlow's."""
    return _checked(message, expected).SerializeToString()


def _checked(message: Message, expected: str) -> Message:
    if not isinstance(message, Message) or message.DESCRIPTOR.name != expected:
        raise InputError(f"expected a {expected}, ours or TensorFlow's, but got {type(message).__name__}")
    return message
