"""The Reports service."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Any, BinaryIO

import grpc

from collector.analysis.reports.report import report
from collector.analysis.views.op_stacks import stack_samples
from collector.formats.chrome.timeline import write_timeline
from collector.formats.pprof import pprof_of_samples
from collector.model.profile import Profile
from collector.proto.v1 import reports_pb2 as pb
from collector.proto.v1.query_pb2 import Chunk, Coverage
from collector.proto.v1.reports_pb2_grpc import ReportsServicer, add_ReportsServicer_to_server
from collector.server.engine import Engine
from collector.server.rpc.chunks import stream_file


class ReportsService(ReportsServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def GetReport(self, request: pb.GetReportRequest, context: Any) -> pb.GetReportResponse:
        # By worker, since totals summed over all cores have no one roofline.
        return await self._engine.ask(request.run, request.selector, partial(report, request=request), by_worker=True)

    async def ExportPprof(self, request: pb.ExportPprofRequest, context: Any) -> AsyncIterator[Chunk]:
        async for chunk in stream_file(self._engine, request.run, request.selector, write_pprof, events=False):
            yield chunk

    async def ExportTimeline(self, request: pb.ExportTimelineRequest, context: Any) -> AsyncIterator[Chunk]:
        write = partial(write_timeline, op_ids=request.op_ids or None)
        async for chunk in stream_file(self._engine, request.run, request.selector, write, history=True):
            yield chunk


def write_pprof(profile: Profile, out: BinaryIO) -> Coverage:
    samples, notes = stack_samples(profile)
    out.write(pprof_of_samples(samples))
    return profile.noting(*notes).coverage()


def add_to(server: grpc.aio.Server, engine: Engine) -> None:
    add_ReportsServicer_to_server(ReportsService(engine), server)
