"""The Sampling service's calls."""

from collector.client.transport.connection import Connection
from collector.proto.v1.ingest_pb2 import StepRange
from collector.proto.v1.sampling_pb2 import CaptureRequest
from collector.proto.v1.sampling_pb2_grpc import SamplingStub


class SamplingQueries(Connection):
    def capture(self, run: str, steps: int) -> StepRange:
        """Has every worker profile some steps that are still to come, and returns their numbers."""
        return self._call(SamplingStub(self._channel).Capture, CaptureRequest(run=run, steps=steps))
