"""Records on their way through a journal."""

from collector.proto.v1.journal_pb2 import Record
from collector.wire.contents import Contents


class Decoded(bytes):
    """A serialized batch that remembers what validation has made of it.

    A journal hands its own process the very objects that were appended, so the fold need not decode them again.
    """

    record: Record
    contents: Contents


def serialized(record: Record, contents: Contents | None = None) -> bytes:
    if contents is None:
        return record.SerializeToString()
    data = Decoded(record.SerializeToString())
    data.record = record
    data.contents = contents
    return data
