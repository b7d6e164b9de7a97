"""Every worker of a run, with its score and its breakdown."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from collector.analysis.diagnosis.peer_scores import MIN_WORKERS
from collector.model.errors import NotFoundError
from collector.proto.v1.diagnosis_pb2 import BreakdownRequest, BreakdownResponse, StragglersRequest, StragglersResponse
from collector.queries.breakdown import BREAKDOWN
from collector.queries.stragglers import STRAGGLERS
from collector.server.engine import Engine
from collector.server.web.address import Address
from collector.server.web.table import arrange


async def page(engine: Engine, address: Address) -> dict[str, Any]:
    scores = await scores_of(engine, address)
    sorts = ("", "score", "worker", "excess_ns", "last_step", "cause")
    table = arrange(scores.workers, address, sorts, text=("worker", "cause", "op"), size=25)
    breakdown = await breakdown_of(engine, address, [row.worker for row in table.rows])
    return {"table": table, "scores": scores, "breakdown": breakdown}


async def scores_of(engine: Engine, address: Address) -> StragglersResponse:
    """Workers that are too few to be peers of each other, as on one worker's page, are held against all."""
    request = StragglersRequest(run=address.run, selector=address.selector())
    scores = await engine.ask(STRAGGLERS, request)
    chosen = {row.worker for row in scores.workers}
    if request.selector.workers and len(chosen) < MIN_WORKERS:
        request.selector.ClearField("workers")
        among_all = await engine.ask(STRAGGLERS, request)
        rows = [row for row in among_all.workers if row.worker in chosen]
        return StragglersResponse(workers=rows, judged=among_all.judged, coverage=among_all.coverage)
    return scores


async def breakdown_of(engine: Engine, address: Address, workers: Sequence[str]) -> BreakdownResponse:
    """Only of the workers on show, since it reads all their retained events."""
    request = BreakdownRequest(run=address.run, selector=address.selector())
    request.selector.workers[:] = workers
    if workers:
        with suppress(NotFoundError):  # none of them has the selected device
            return await engine.ask(BREAKDOWN, request)
    return BreakdownResponse()
