"""The Diagnosis service. Each answer loads the events of only those workers that it needs, and few at a time."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import grpc

from collector.analysis.breakdown import Breakdown
from collector.analysis.diagnosis.peer_scores import score_workers
from collector.analysis.diagnosis.regressions import find_regressions
from collector.analysis.diagnosis.stragglers import explain, workers_to_examine
from collector.analysis.diff import Side, compare, side_of
from collector.model.profile import Profile, WorkerEvents
from collector.model.selection import select, selects_steps
from collector.proto.v1 import diagnosis_pb2 as pb
from collector.proto.v1.diagnosis_pb2_grpc import DiagnosisServicer, add_DiagnosisServicer_to_server
from collector.proto.v1.query_pb2 import Selector
from collector.server.engine import Engine, in_thread

_WORKERS_AT_ONCE = 32


class DiagnosisService(DiagnosisServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def Stragglers(self, request: pb.StragglersRequest, context: Any) -> pb.StragglersResponse:
        return await stragglers(self._engine, request)

    async def Regressions(self, request: pb.RegressionsRequest, context: Any) -> pb.RegressionsResponse:
        return await regressions(self._engine, request)

    async def Diff(self, request: pb.DiffRequest, context: Any) -> pb.DiffResponse:
        return await diff(self._engine, request)

    async def Breakdown(self, request: pb.BreakdownRequest, context: Any) -> pb.BreakdownResponse:
        return await breakdown(self._engine, request)


def add_to(server: grpc.aio.Server, engine: Engine) -> None:
    add_DiagnosisServicer_to_server(DiagnosisService(engine), server)


async def stragglers(engine: Engine, request: pb.StragglersRequest) -> pb.StragglersResponse:
    now_ns = time.time_ns()  # taken first, so that a slow answer makes nobody look silent
    async with engine.profile(request.run, request.selector, history=True, by_worker=True) as loaded:
        scores = await in_thread(lambda: score_workers(loaded))
        events = await _events(engine, request.run, request.selector, loaded, workers_to_examine(scores))
        return await in_thread(lambda: explain(replace(loaded, events=events), scores, now_ns))


async def regressions(engine: Engine, request: pb.RegressionsRequest) -> pb.RegressionsResponse:
    beyond_op_history = bool(request.selector.workers or request.selector.devices)
    run, selector = request.run, request.selector
    return await engine.ask(run, selector, find_regressions, history=True, events=beyond_op_history, summed=True)


async def diff(engine: Engine, request: pb.DiffRequest) -> pb.DiffResponse:
    async def ask(run: str, selector: Selector) -> Side:
        """Only what lies inside the range, or a window of old steps could count on both sides."""
        return await engine.ask(
            run, selector, partial(side_of, selector=selector, by=request.by), history=True, inside=True
        )

    before, after = [await ask(side.run, side.selector) for side in (request.before, request.after)]
    return await in_thread(lambda: compare(before, after, request.limit))


async def breakdown(engine: Engine, request: pb.BreakdownRequest) -> pb.BreakdownResponse:
    async with engine.profile(request.run, request.selector, history=True, by_worker=True) as loaded:
        result, names = await in_thread(lambda: Breakdown(loaded)), sorted(loaded.workers)
        for first in range(0, len(names), _WORKERS_AT_ONCE):
            events = await _events(engine, request.run, request.selector, loaded, names[first:][:_WORKERS_AT_ONCE])
            await in_thread(partial(result.add, events))
        return result.response()


async def _events(
    engine: Engine, run: str, selector: Selector, loaded: Profile, workers: Sequence[str]
) -> tuple[WorkerEvents, ...]:
    """The selected events of some workers of a profile that the caller holds a query slot for."""
    if selects_steps(selector) or not workers:  # selecting steps has loaded them
        return tuple(one for one in loaded.events if one.worker in workers)
    some = await engine.backend.load(run, Selector(workers=workers), history=False, events=True)
    if selector.devices:
        some = await in_thread(lambda: select(some, Selector(devices=selector.devices), 0))
    return some.events
