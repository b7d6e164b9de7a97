"""What became slower at some step, and still is?"""

from collector.analysis.diagnosis.diagnose import diagnose
from collector.analysis.diagnosis.listings.rises import list_rises
from collector.model.profile import Profile
from collector.model.tiers import Tier
from collector.model.units import duration
from collector.present.table import Column
from collector.proto.v1.diagnosis_pb2 import RegressionsRequest, RegressionsResponse
from collector.queries.diagnose import job_of
from collector.queries.query import Query
from collector.queries.runner import Context

COLUMNS = (
    Column("since_step", "SINCE", str),
    Column("before_ns", "BEFORE", duration),
    Column("after_ns", "AFTER", duration),
    Column("name", "NAME"),
    Column("line", "LINE", optional=True),
)


def _needs(request: RegressionsRequest) -> Tier:
    """The op history is a sum over all workers and devices, so a narrower selection needs the events."""
    if request.selector.workers or request.selector.devices:
        return Tier.HISTORY | Tier.STACKS | Tier.EVENTS
    return Tier.HISTORY | Tier.STACKS


def _answer(profile: Profile, request: RegressionsRequest, context: Context) -> RegressionsResponse:
    job = job_of(profile, context)
    return list_rises(job, diagnose(job))


def _headline(response: RegressionsResponse) -> list[str]:
    if response.regressions:
        return [response.regressions[0].sentence]
    return ["No regressions." if response.judged else "Too little data for a verdict."]


REGRESSIONS = Query(
    RegressionsRequest,
    needs=_needs,
    answer=_answer,
    columns=COLUMNS,
    headline=_headline,
    help="Find ops, and the step time, that became slower at some step and stayed so.",
)
