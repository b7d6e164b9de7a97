"""The findings that a run has had, as its daemon keeps them. See `FindingLog` in journal.proto."""

from dataclasses import dataclass

from collector.proto.v1 import journal_pb2 as pb


@dataclass(frozen=True, slots=True, order=True)
class FindingLog:
    """Of two logs the greater is the later. It stays serialized, so a checkpoint need not know a finding's fields."""

    written_ns: int = 0
    data: bytes = b""

    def message(self) -> pb.FindingLog:
        return pb.FindingLog.FromString(self.data)
