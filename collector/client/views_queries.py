"""The query client's views."""

from collections.abc import Collection
from typing import BinaryIO

from collector.client.transport.connection import Connection
from collector.formats.tfprof.view_output import deliver, request_for
from collector.formats.tfprof.view_result import Result
from collector.model.tfprof.options import Options, step_selector
from collector.proto.v1.query_pb2 import Coverage, Selector
from collector.proto.v1.reports_pb2 import ExportTimelineRequest
from collector.proto.v1.reports_pb2_grpc import ReportsStub
from collector.proto.v1.tfprof_pb2 import GraphNodeProto, MultiGraphNodeProto
from collector.proto.v1.views_pb2 import ViewRequest, ViewResponse
from collector.proto.v1.views_pb2_grpc import ViewsStub


class ViewsQueries(Connection):
    """The four `profile_` methods are those of `Profiler`: they write the options' output, and warn of any notes."""

    def profile_operations(
        self, run: str, options: Options | None = None, *, selector: Selector | None = None
    ) -> MultiGraphNodeProto:
        return self._nested(request_for("op", options, selector, run), MultiGraphNodeProto())

    def profile_name_scope(
        self, run: str, options: Options | None = None, *, selector: Selector | None = None
    ) -> GraphNodeProto:
        return self._nested(request_for("scope", options, selector, run), GraphNodeProto())

    def profile_graph(
        self, run: str, options: Options | None = None, *, selector: Selector | None = None
    ) -> GraphNodeProto:
        return self._nested(request_for("graph", options, selector, run), GraphNodeProto())

    def profile_code(
        self, run: str, options: Options | None = None, *, selector: Selector | None = None
    ) -> MultiGraphNodeProto:
        return self._nested(request_for("code", options, selector, run), MultiGraphNodeProto())

    def view(self, request: ViewRequest) -> ViewResponse:
        """A view as it travels: flat, of any depth, and with what it covers. No output is written."""
        return self._call(ViewsStub(self._channel).GetView, request)

    def _nested(self, request: ViewRequest, root: Result) -> Result:
        def write_events(op_ids: Collection[int], out: BinaryIO) -> Coverage:
            selector = step_selector(request) or request.selector
            export = ExportTimelineRequest(run=request.run, selector=selector, op_ids=op_ids)
            return self._download(ReportsStub(self._channel).ExportTimeline, export, out)

        return deliver(request, self.view(request), root, write_events)
