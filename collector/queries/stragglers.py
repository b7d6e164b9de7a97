"""Which workers are slower than their peers, or have fallen silent?"""

from dataclasses import replace

from collector.analysis.diagnosis.peer_scores import score_workers
from collector.analysis.diagnosis.stragglers import explain, workers_to_examine
from collector.model.profile import Profile
from collector.model.tiers import Tier
from collector.present.figures import signed_duration
from collector.present.table import Column
from collector.proto.v1.diagnosis_pb2 import StragglersRequest, StragglersResponse
from collector.queries.query import Query
from collector.queries.runner import Context

COLUMNS = (
    Column("worker", "WORKER"),
    Column("score", "SCORE", "{:+.1%}".format),
    Column("excess_ns", "EXCESS", signed_duration),
    Column("since_step", "SINCE", str),
    Column("last_step", "LAST STEP", str),
    Column("cause", "CAUSE"),
    Column("op", "OP"),
)


def _answer(profile: Profile, request: StragglersRequest, context: Context) -> StragglersResponse:
    scores = score_workers(profile)
    events = context.events_of(workers_to_examine(scores))
    return explain(replace(profile, events=events), scores, context.now_ns)


def _headline(response: StragglersResponse) -> list[str]:
    sentences = [row.sentence for row in response.workers if row.straggler]
    return sentences or ["No stragglers." if response.judged else "Too little data for a verdict."]


STRAGGLERS = Query(
    StragglersRequest,
    needs=Tier.STEPS | Tier.BY_WORKER,
    answer=_answer,
    columns=COLUMNS,
    headline=_headline,
    help="Find workers that are slower than their peers or have fallen silent, and say why.",
)
