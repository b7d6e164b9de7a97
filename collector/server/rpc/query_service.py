"""The Query service."""

from collections.abc import AsyncIterator
from typing import Any, BinaryIO

import grpc

from collector.analysis.top import top
from collector.formats.tfprof.snapshot import write_snapshot
from collector.model.profile import Profile
from collector.model.selection import coverage_of_steps
from collector.model.xprof import op_metrics
from collector.proto.v1 import query_pb2 as pb
from collector.proto.v1.ingest_pb2 import RunSettings
from collector.proto.v1.query_pb2_grpc import QueryServicer, add_QueryServicer_to_server
from collector.server.background.snapshotter import Snapshotter
from collector.server.engine import Engine
from collector.server.rpc.chunks import stream_file


class QueryService(QueryServicer):
    def __init__(self, engine: Engine, snapshotter: Snapshotter) -> None:
        self._engine, self._snapshotter = engine, snapshotter

    async def ListRuns(self, request: pb.ListRunsRequest, context: Any) -> pb.ListRunsResponse:
        async with self._engine.query_slot(""):
            return await self._engine.backend.list_runs()

    async def Top(self, request: pb.TopRequest, context: Any) -> pb.TopResponse:
        by_worker = request.by == pb.TopRequest.BY_WORKER
        return await self._engine.ask(
            request.run, request.selector, lambda p: top(p, request), by_worker=by_worker, summed=not by_worker
        )

    async def GetOpMetrics(self, request: pb.GetOpMetricsRequest, context: Any) -> pb.GetOpMetricsResponse:
        def combine(profile: Profile) -> pb.GetOpMetricsResponse:
            db, warnings = op_metrics.export(profile)
            return pb.GetOpMetricsResponse(db=db, coverage=profile.noting(*warnings).coverage())

        return await self._engine.ask(request.run, request.selector, combine, by_worker=True)

    async def ExportProfile(self, request: pb.ExportProfileRequest, context: Any) -> AsyncIterator[pb.Chunk]:
        def write(profile: Profile, out: BinaryIO) -> pb.Coverage:
            steps = write_snapshot(profile, out, budget_bytes=self._engine.settings.snapshot_bytes)
            return coverage_of_steps(profile, steps)

        async for chunk in stream_file(self._engine, request.run, request.selector, write, history=True):
            yield chunk

    async def ListSnapshots(self, request: pb.ListSnapshotsRequest, context: Any) -> pb.ListSnapshotsResponse:
        await self._engine.current(request.run)
        return pb.ListSnapshotsResponse(snapshots=await self._snapshotter.stored(request.run))

    async def FetchSnapshot(self, request: pb.FetchSnapshotRequest, context: Any) -> AsyncIterator[pb.Chunk]:
        await self._engine.current(request.run)
        async for chunk in self._snapshotter.fetch(request):
            yield chunk

    async def GetSettings(self, request: pb.GetSettingsRequest, context: Any) -> RunSettings:
        return (await self._engine.current(request.run)).settings.message


def add_to(server: grpc.aio.Server, engine: Engine, snapshotter: Snapshotter) -> None:
    add_QueryServicer_to_server(QueryService(engine, snapshotter), server)
