"""What did each worker's devices do during the retained steps?"""

from collector.analysis.breakdown import Breakdown
from collector.model.profile import Profile
from collector.model.tiers import Tier
from collector.model.units import duration
from collector.present.figures import percent
from collector.present.table import Column
from collector.proto.v1.diagnosis_pb2 import BreakdownRequest, BreakdownResponse
from collector.queries.query import Query
from collector.queries.runner import Context


def _share_of_span(key: str, heading: str) -> Column:
    return Column(key, heading, percent, value=lambda row: row[key] / max(row["span_ns"], 1))


COLUMNS = (
    Column("worker", "WORKER"),
    Column("device", "DEVICE", value=lambda row: row["device"] or "host"),
    Column("span_ns", "SPAN", duration),
    _share_of_span("compute_ns", "COMPUTE"),
    _share_of_span("collective_ns", "COLLECTIVE"),
    _share_of_span("input_ns", "INPUT"),
    _share_of_span("other_ns", "OTHER"),
    _share_of_span("idle_ns", "IDLE"),
    Column("overlap_pct", "OVERLAP", "{:.2f}%".format),
)


def _answer(profile: Profile, request: BreakdownRequest, context: Context) -> BreakdownResponse:
    breakdown = Breakdown(profile)
    for events in context.events_in_turns():
        breakdown.add(events)
    return breakdown.response()


BREAKDOWN = Query(
    BreakdownRequest,
    needs=Tier.STEPS | Tier.BY_WORKER,
    answer=_answer,
    columns=COLUMNS,
    help="Split each worker's device time into compute, collectives, input, other work and idling.",
)
