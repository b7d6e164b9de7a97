"""Which workers are slower than their peers, or have fallen silent?"""

from collector.analysis.diagnosis.diagnose import diagnose
from collector.analysis.diagnosis.listings.workers import list_workers
from collector.model.profile import Profile
from collector.model.tiers import Tier
from collector.present.figures import signed_duration
from collector.present.table import Column
from collector.proto.v1.diagnosis_pb2 import StragglersRequest, StragglersResponse
from collector.queries.diagnose import job_of, notes_on_steps, with_earlier_steps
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
    job = job_of(profile, context)
    response = list_workers(job, diagnose(job))
    response.coverage.notes.extend(notes_on_steps(profile, request.selector, context))
    return response


def _headline(response: StragglersResponse) -> list[str]:
    sentences = list(dict.fromkeys(row.sentence for row in response.workers if row.straggler))
    return sentences or ["No stragglers." if response.judged else "Too little data for a verdict."]


STRAGGLERS = Query(
    StragglersRequest,
    needs=Tier.HISTORY | Tier.STACKS | Tier.BY_WORKER,
    answer=_answer,
    selection=with_earlier_steps,
    columns=COLUMNS,
    headline=_headline,
    help="Find workers that are slower than their peers or have fallen silent, and say why.",
)
