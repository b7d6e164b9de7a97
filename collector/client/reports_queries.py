"""The query client's report and exports."""

from collections.abc import Iterable
from typing import BinaryIO

from collector.client.transport.connection import Connection
from collector.proto.v1 import reports_pb2 as pb
from collector.proto.v1.query_pb2 import Coverage, Selector
from collector.proto.v1.reports_pb2_grpc import ReportsStub


class ReportsQueries(Connection):
    def report(
        self, run: str, *, rates: pb.Rates | None = None, accelerator: str = "", selector: Selector | None = None
    ) -> pb.GetReportResponse:
        """Each op's time beside its roofline. `rates` and `accelerator` override what the cores state."""
        request = pb.GetReportRequest(run=run, selector=selector, rates=rates, accelerator=accelerator)
        return self._call(ReportsStub(self._channel).GetReport, request)

    def export_pprof(self, run: str, out: BinaryIO, *, selector: Selector | None = None) -> Coverage:
        """Writes a gzipped pprof profile."""
        request = pb.ExportPprofRequest(run=run, selector=selector)
        return self._download(ReportsStub(self._channel).ExportPprof, request, out)

    def export_timeline(
        self, run: str, out: BinaryIO, *, selector: Selector | None = None, op_ids: Iterable[int] = ()
    ) -> Coverage:
        """Writes the retained steps as Chrome trace JSON."""
        request = pb.ExportTimelineRequest(run=run, selector=selector, op_ids=op_ids)
        return self._download(ReportsStub(self._channel).ExportTimeline, request, out)
