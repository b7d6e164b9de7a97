"""Databases for tests."""

from pathlib import Path

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from collector.proto.v1.op_metrics_pb2 import OpMetrics, OpMetricsDb

_VALUES = {FieldDescriptor.TYPE_STRING: "text", FieldDescriptor.TYPE_BOOL: True, FieldDescriptor.TYPE_ENUM: 1}


def full_db() -> OpMetricsDb:
    """Has every field set. They are found from the descriptor, so that a new field is set too."""
    db = OpMetricsDb()
    _fill(db, depth=4)
    db.metrics_db[0].num_cores = 1
    return db


def _fill(message: Message, depth: int) -> None:
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.type != FieldDescriptor.TYPE_MESSAGE:
            setattr(message, field.name, _VALUES.get(field.type, 1001 * field.number))
        elif depth:
            _fill(value if isinstance(value, Message) else value.add(), depth - 1)


def eight_cores(traces: Path) -> list[tuple[str, OpMetricsDb]]:
    paths = sorted((traces / "op_metrics").iterdir())
    return [(f"gpu:{n}", OpMetricsDb.FromString(path.read_bytes())) for n, path in enumerate(paths)]


def by_name(db: OpMetricsDb) -> dict[str, OpMetrics]:
    return {row.name: row for row in db.metrics_db}
