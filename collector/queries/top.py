"""Where did the time go?"""

from collector.analysis.top import top
from collector.model.profile import Profile
from collector.model.tiers import Tier
from collector.model.units import duration
from collector.present.figures import number, percent
from collector.present.table import Column
from collector.proto.v1.query_pb2 import TopRequest, TopResponse
from collector.queries.query import Flag, Query
from collector.queries.runner import Context

_FIGURES = (
    Column("self_ns", "SELF", duration),
    Column("share", "SHARE", percent),
    Column("total_ns", "TOTAL", duration),
    Column("count", "COUNT", number),
)


def _needs(request: TopRequest) -> Tier:
    return Tier.BY_WORKER if request.by == TopRequest.BY_WORKER else Tier.SUMS


def _answer(profile: Profile, request: TopRequest, context: Context) -> TopResponse:
    return top(profile, request)


def _columns(request: TopRequest, response: TopResponse) -> list[Column]:
    if request.by == TopRequest.BY_WORKER:
        return [*_FIGURES, Column("name", "WORKER")]
    heading = TopRequest.By.Name(request.by).removeprefix("BY_")
    return [*_FIGURES, Column("kind", "KIND"), Column("name", heading)]


def _notes(response: TopResponse) -> list[str]:
    if response.rows:
        return []
    if response.coverage.steps and not response.coverage.profiled_steps:
        return ["no ops: no step was profiled; `opcollector capture` profiles the next"]
    return ["no ops"]


TOP = Query(
    TopRequest,
    needs=_needs,
    answer=_answer,
    columns=_columns,
    notes=_notes,
    help="Show where the time went. Self time leaves out nested ops, so it adds up.",
    flags=(
        Flag("by", "What a row stands for."),
        Flag("limit", "How many rows; 0 for all.", default=20),
    ),
)
