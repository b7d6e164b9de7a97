"""Every worker with its score against its peers, and the finding that names it a straggler."""

from collections.abc import Sequence

import numpy as np

from collector.analysis.diagnosis.detectors.straggler import excess_over_peers, why_not_comparable
from collector.analysis.diagnosis.findings import Cause, Finding, FindingKind, Verdict
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.listings.silence import silent_workers
from collector.analysis.diagnosis.shares import without_stragglers
from collector.analysis.diagnosis.steps.arrays import Values, medians
from collector.analysis.diagnosis.steps.table import StepTable
from collector.proto.v1.diagnosis_pb2 import StragglersResponse, WorkerScore
from collector.proto.v1.query_pb2 import Coverage

_SCORED_COLUMNS = 48
_CAUSE_NAMES = {Cause.OP: "op", Cause.THROTTLED: "op", Cause.INPUT: "input", Cause.UNKNOWN: "unknown"}
_OTHER_CAUSES = "outside_ops"


def list_workers(job: Job, verdict: Verdict) -> StragglersResponse:
    table = job.own_times
    stragglers = [one for one in verdict.findings if one.kind is FindingKind.STRAGGLER and one.is_open]
    finding_of = {name: finding for finding in stragglers for name in finding.workers}
    silent = silent_workers(job.profile, job.now_ns)
    recent = table.take(slice(-_SCORED_COLUMNS, None))
    excess_ns = _excess_ns(recent, stragglers)
    scores = np.clip(np.nan_to_num(medians(excess_ns / np.maximum(recent.run_ns, 1), axis=1)), -1, 1)
    typical_ns = np.nan_to_num(medians(excess_ns, axis=1))

    rows = []
    for place, name in enumerate(table.workers):
        row = WorkerScore(worker=name, score=round(scores[place], 4), excess_ns=round(typical_ns[place]))
        last_step = job.profile.workers[name].counts.last_step
        if last_step >= 0:
            row.last_step = last_step
        if name in silent:
            when = f"after step {last_step}" if last_step >= 0 else "before it finished a step"
            sentence = f"{name} fell silent {when}, while other workers {silent[name]}."
            row.MergeFrom(WorkerScore(straggler=True, cause="silent", sentence=sentence))
        elif name in finding_of:
            row.MergeFrom(_of_finding(finding_of[name]))
        rows.append(row)
    rows.sort(key=lambda row: (not row.straggler, -row.score, row.worker))

    lacking = why_not_comparable(table)
    notes = [lacking] if lacking else [one.reason for one in verdict.not_judged if one.kind is FindingKind.STRAGGLER]
    if any(finding.kind is FindingKind.STAGE and finding.is_open for finding in verdict.findings):
        notes.append("workers are compared within their stage, and one stage is slower than the others; see diagnose")
    return StragglersResponse(workers=rows, judged=not lacking, coverage=_coverage(job, recent, notes))


def _excess_ns(table: StepTable, stragglers: Sequence[Finding]) -> Values:
    """A straggler's is of its slow steps alone. The others are compared as if there were no straggler."""
    excess_ns = excess_over_peers(table, without_stragglers(table, stragglers))
    if not stragglers:
        return excess_ns

    as_it_was_ns = excess_over_peers(table, table.work_ns)
    places = {name: place for place, name in enumerate(table.workers)}
    for finding in stragglers:
        rows = [places[name] for name in finding.workers]
        columns = table.columns_of(finding.since_step, None)
        slow_ns = as_it_was_ns[rows, columns]
        has_no_peer = np.isnan(slow_ns).all(axis=1, keepdims=True)
        excess_ns[rows] = np.nan
        excess_ns[rows, columns] = np.where(has_no_peer, finding.evidence.excess_ns, slow_ns)
    return excess_ns


def _of_finding(finding: Finding) -> WorkerScore:
    return WorkerScore(
        straggler=True,
        cause=_CAUSE_NAMES.get(finding.cause, _OTHER_CAUSES),
        since_step=finding.since_step,
        op=finding.op,
        op_excess_ns=finding.evidence.op_excess_ns,
        line=finding.line,
        sentence=finding.sentence,
    )


def _coverage(job: Job, scored: StepTable, notes: Sequence[str]) -> Coverage:
    coverage = job.profile.noting(*notes).coverage()
    if len(scored) and len(scored.workers) > 1:
        coverage.first_step, coverage.last_step = scored.first_step.min(), scored.last_step.max()
        coverage.steps = scored.steps.sum()
        coverage.profiled_steps = scored.steps[scored.profiled].sum()
    return coverage
