"""Every worker of a run, with its score and its breakdown."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from collector.model.errors import NotFoundError
from collector.proto.v1.diagnosis_pb2 import BreakdownRequest, BreakdownResponse, StragglersRequest
from collector.queries.breakdown import BREAKDOWN
from collector.queries.stragglers import STRAGGLERS
from collector.server.web.absence import why_no_events
from collector.server.web.address import Address, without
from collector.server.web.answers import Answers
from collector.server.web.table import arrange


async def page(answers: Answers, address: Address) -> dict[str, Any]:
    """As in the command, the selected workers are each other's peers. If they are too few for that, all workers are."""
    selector = address.selector()
    scores = await answers.ask(STRAGGLERS, StragglersRequest(run=address.run, selector=selector))
    selected = {row.worker for row in scores.workers}
    of_all = await answers.ask(STRAGGLERS, StragglersRequest(run=address.run, selector=without(selector, "workers")))
    is_against_all = of_all.judged and not scores.judged
    if is_against_all:
        scores = of_all

    rows = [row for row in scores.workers if row.worker in selected]
    sorts = ("", "score", "worker", "excess_ns", "last_step", "cause")
    table = arrange(rows, address, sorts, text=("worker", "cause", "op"), size=25)
    return {
        "table": table,
        "scores": scores,
        "is_against_all": is_against_all,
        "other_stragglers": sum(row.straggler for row in of_all.workers if row.worker not in selected),
        **await breakdown_of(answers, address, [row.worker for row in table.rows]),
    }


async def breakdown_of(answers: Answers, address: Address, workers: Sequence[str]) -> dict[str, Any]:
    """Only of the workers on show, since it reads all their retained events."""
    selector = address.selector()
    if workers:
        selector.workers[:] = sorted(workers)
    breakdown = BreakdownResponse()
    no_breakdown = "None of these workers has the selected device."
    with suppress(NotFoundError):
        if workers:
            breakdown = await answers.ask(BREAKDOWN, BreakdownRequest(run=address.run, selector=selector))
        no_breakdown = "" if breakdown.rows else await why_no_events(answers, address.run, selector)
    return {"breakdown": breakdown, "no_breakdown": no_breakdown}
