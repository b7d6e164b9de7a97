"""One set of peers, such as a pipeline stage, that has more work than the others."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from collector.analysis.diagnosis.causes.contrast import Contrast, Side
from collector.analysis.diagnosis.causes.explain import explain
from collector.analysis.diagnosis.causes.wording import finding_of, names_of, period, took
from collector.analysis.diagnosis.changes.jumps import MIN_SIDE
from collector.analysis.diagnosis.changes.spans import until_step
from collector.analysis.diagnosis.changes.spells import Bar, Spell, find_spells, first_slow_step
from collector.analysis.diagnosis.detectors.straggler import why_not_comparable
from collector.analysis.diagnosis.findings import Cause, Finding, FindingKind, NotJudged, Verdict
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.shares import share_alone, without_stragglers
from collector.analysis.diagnosis.steps.arrays import Values, low_medians, median, medians_of_others
from collector.model.units import duration

_BAR = Bar(excess=0.07, steps=20)
_MIN_SHARE = 0.02
_NOT_WORK = (Cause.CONTENTION, Cause.THROTTLED, Cause.GC, Cause.INPUT)
_ADVICE = "Move layers from this stage to the others. The last stage often needs fewer, since it computes the loss too."


def find_long_stages(job: Job, earlier: Sequence[Finding]) -> Verdict:
    table = job.own_times
    if len(table.peers.sets) < 2:
        return Verdict()
    if lacking := why_not_comparable(table):
        return Verdict(not_judged=[NotJudged(FindingKind.STAGE, lacking)])

    own_ns = without_stragglers(table, earlier)

    def excess_of(times_ns: Values) -> Values:
        stages_ns = np.array([low_medians(times_ns[members], axis=0) for members in table.peers.sets])
        return stages_ns - medians_of_others(stages_ns)

    excess_ns = excess_of(own_ns)
    while_running_ns = np.minimum(excess_ns, excess_of(own_ns - table.runqueue_ns))
    spells = find_spells(table, while_running_ns / table.usual_ns, _BAR)
    spells.sort(key=lambda spell: (-spell.span.stop, -spell.excess))

    findings = [_finding(job, spell, excess_ns[spell.row]) for spell in spells]
    stragglers = [finding for finding in findings if finding.kind is FindingKind.STRAGGLER]
    # One new split of the layers mends all stages, so only the longest is named.
    stages = [finding for finding in findings if finding.kind is FindingKind.STAGE][:1]
    return Verdict(stragglers + [stage for stage in stages if share_alone(table, own_ns, stage) >= _MIN_SHARE])


def _finding(job: Job, spell: Spell, excess_ns: Values) -> Finding:
    table = job.own_times
    members = table.peers.sets[spell.row]
    others = np.setdiff1d(np.arange(len(table.workers)), members)
    lost_ns = median(excess_ns[spell.span.columns])
    why = explain(job, Contrast(Side.of(table, members, spell.span), Side.of(table, others, spell.span)), lost_ns)

    since = first_slow_step(table, excess_ns, spell.span, lost_ns)
    until = until_step(table, spell.span)
    names = [table.workers[member] for member in members.tolist()]
    seen = f"{took(1, until)} {duration(lost_ns)} a step longer than the other stages {period(since, until)}"

    # A stage's work does not change in mid-run. If its only worker turns slow, that worker is at fault.
    if len(names) == 1 and (spell.span.start >= MIN_SIDE or why.cause in _NOT_WORK):
        kind, seen = FindingKind.STRAGGLER, f"{names[0]} {seen}"
    else:
        kind, seen = FindingKind.STAGE, f"The stage of {names_of(names)} {seen}"
    finding = finding_of(kind, seen, why, workers=names, since_step=since, until_step=until)
    if kind is FindingKind.STAGE and why.cause not in _NOT_WORK:
        return replace(finding, advice=_ADVICE)
    return finding
