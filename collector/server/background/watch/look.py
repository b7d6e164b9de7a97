"""One look at a run: all that the watch wants to know, from one load of its profile."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from collector.analysis.diagnosis.diagnose import diagnose
from collector.analysis.diagnosis.findings import Cause, Finding, FindingKind
from collector.analysis.diagnosis.regressions import step_regression
from collector.analysis.diagnosis.step_times import StepTimes
from collector.analysis.goodput.split import Goodput, goodput_of
from collector.model.profile import Profile
from collector.proto.v1.diagnosis_pb2 import RegressionsRequest, StragglersRequest
from collector.proto.v1.findings_pb2 import DiagnoseRequest
from collector.queries.diagnose import DIAGNOSE, job_of
from collector.queries.query import Query
from collector.queries.regressions import REGRESSIONS
from collector.queries.runner import Context
from collector.queries.stragglers import STRAGGLERS


@dataclass(frozen=True, slots=True)
class Look:
    """`counts` are by the name of their metric. `partial` says that a part of the run could not be reached."""

    findings: Sequence[Finding]
    to_capture: Sequence[Finding]
    goodput: Goodput
    scores: Mapping[str, float]
    counts: Mapping[str, int]
    partial: bool


def _answer(profile: Profile, request: DiagnoseRequest, context: Context) -> Look:
    job = job_of(profile, context)
    findings = diagnose(job).findings
    workers = STRAGGLERS.answer(profile, StragglersRequest(), context).workers
    regressions = REGRESSIONS.answer(profile, RegressionsRequest(), context).regressions
    silent = sum(row.cause == "silent" for row in workers)
    return Look(
        findings=findings,
        to_capture=_to_capture(profile),
        goodput=goodput_of(job),
        scores={row.worker: row.score for row in workers},
        counts={
            "stragglers": sum(row.straggler for row in workers) - silent,
            "silent_workers": silent,
            "open_regressions": len(regressions),
        },
        partial=profile.partial,
    )


def _to_capture(profile: Profile) -> list[Finding]:
    slower = step_regression(StepTimes.of(profile.steps))
    if slower is None:
        return []
    share = 1 - slower.before_ns / slower.after_ns
    return [Finding(FindingKind.REGRESSION, Cause.UNKNOWN, slower.sentence, "", share, since_step=slower.since_step)]


LOOK = Query(DiagnoseRequest, needs=DIAGNOSE.needs, answer=_answer)
