"""The Admin service."""

from typing import Any

import grpc

from collector.model.errors import InputError, NotFoundError
from collector.proto.v1 import admin_pb2 as pb
from collector.proto.v1.admin_pb2_grpc import AdminServicer, add_AdminServicer_to_server
from collector.proto.v1.ingest_pb2 import RunSettings
from collector.proto.v1.journal_pb2 import Deletion, Record
from collector.server.background.snapshotter import Snapshotter
from collector.server.engine import Engine


class AdminService(AdminServicer):
    def __init__(self, engine: Engine, snapshotter: Snapshotter) -> None:
        self._engine, self._snapshotter = engine, snapshotter

    async def TakeSnapshot(self, request: pb.TakeSnapshotRequest, context: Any) -> pb.TakeSnapshotResponse:
        async with self._engine.query_slot(request.run):
            return await self._snapshotter.take(request.run)

    async def UpdateSettings(self, request: pb.UpdateSettingsRequest, context: Any) -> RunSettings:
        await self._engine.current(request.run)
        if request.HasField("overhead_budget") and not 0 < request.overhead_budget <= 1:
            raise InputError(f"overhead_budget is a share above 0 and at most 1, not {request.overhead_budget}")
        await self._engine.append(Record(settings=request))
        return self._engine.run(request.run).settings.message

    async def DeleteRun(self, request: pb.DeleteRunRequest, context: Any) -> pb.DeleteRunResponse:
        try:
            await self._engine.current(request.run)
        except NotFoundError:  # in a cluster, a deletion that failed halfway leaves the run in some partitions
            if all(run.name != request.run for run in (await self._engine.backend.list_runs()).runs):
                raise
        await self._snapshotter.delete(Deletion(run=request.run))
        return pb.DeleteRunResponse()


def add_to(server: grpc.aio.Server, engine: Engine, snapshotter: Snapshotter) -> None:
    add_AdminServicer_to_server(AdminService(engine, snapshotter), server)
