"""Batches for a daemon that reads only their first form, and would drop what it does not know without a word."""

from collector.proto.v1.batch_pb2 import Batch
from collector.wire.steps import decode_columns, encode_record

RECORD_BYTES = 64
"""The most that a step without a status message takes as a record. A batch must leave this room for each step."""


def in_format_1(data: bytes) -> bytes:
    """Steps in columns become records. Vitals, stack samples, pulses and who the worker is are left out."""
    batch = Batch.FromString(data)
    for columns in batch.step_columns:
        batch.steps.extend(map(encode_record, decode_columns(columns).steps()))
    for name in ("step_columns", "stack_nodes", "stack_samples", "pulse", "info"):
        batch.ClearField(name)
    return batch.SerializeToString()
