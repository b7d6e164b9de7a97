"""The Views service."""

from typing import Any

import grpc

from collector.analysis.views.answer import view
from collector.model.tfprof.options import step_selector
from collector.proto.v1.views_pb2 import ViewRequest, ViewResponse
from collector.proto.v1.views_pb2_grpc import ViewsServicer, add_ViewsServicer_to_server
from collector.server.engine import Engine


class ViewsService(ViewsServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def GetView(self, request: ViewRequest, context: Any) -> ViewResponse:
        one_step = step_selector(request)
        # The step comes first, so that the profile is at least as new and knows all of the step's ops.
        step = None if one_step is None else await self._engine.ask(request.run, one_step, lambda profile: profile)
        return await self._engine.ask(request.run, request.selector, lambda profile: view(profile, request, step))


def add_to(server: grpc.aio.Server, engine: Engine) -> None:
    add_ViewsServicer_to_server(ViewsService(engine), server)
