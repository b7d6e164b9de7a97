"""The query client's calls to the Diagnosis service."""

from typing import Literal

from collector.client.transport.connection import Connection
from collector.proto.v1 import diagnosis_pb2 as pb
from collector.proto.v1.diagnosis_pb2_grpc import DiagnosisStub
from collector.proto.v1.query_pb2 import Selector


class DiagnosisQueries(Connection):
    def stragglers(self, run: str, *, selector: Selector | None = None) -> pb.StragglersResponse:
        return self._call(DiagnosisStub(self._channel).Stragglers, pb.StragglersRequest(run=run, selector=selector))

    def regressions(self, run: str, *, selector: Selector | None = None) -> pb.RegressionsResponse:
        return self._call(DiagnosisStub(self._channel).Regressions, pb.RegressionsRequest(run=run, selector=selector))

    def breakdown(self, run: str, *, selector: Selector | None = None) -> pb.BreakdownResponse:
        return self._call(DiagnosisStub(self._channel).Breakdown, pb.BreakdownRequest(run=run, selector=selector))

    def diff(
        self,
        before: str | pb.DiffSide,
        after: str | pb.DiffSide,
        *,
        by: Literal["type", "op", "scope"] = "type",
        limit: int = 0,
    ) -> pb.DiffResponse:
        """A side is a run's name, or a run with a selector."""
        before, after = (pb.DiffSide(run=side) if isinstance(side, str) else side for side in (before, after))
        request = pb.DiffRequest(
            before=before, after=after, by=pb.DiffRequest.By.Value(f"BY_{by.upper()}"), limit=limit
        )
        return self._call(DiagnosisStub(self._channel).Diff, request)
