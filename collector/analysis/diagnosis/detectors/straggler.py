"""A worker that is slower than its peers, step after step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from collector.analysis.diagnosis.causes.contrast import Contrast, Side
from collector.analysis.diagnosis.causes.explain import Explanation, explain, measured_cause
from collector.analysis.diagnosis.causes.wording import finding_of, names_of, period, took
from collector.analysis.diagnosis.changes.spans import Span, until_step
from collector.analysis.diagnosis.changes.spells import MIN_STEPS, Bar, Spell, find_spells, first_slow_step
from collector.analysis.diagnosis.findings import Cause, Finding, FindingKind, NotJudged, Verdict
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import Values, median, medians, medians_of_others
from collector.analysis.diagnosis.steps.table import StepTable
from collector.model.units import duration

MIN_WORKERS = 2

_BAR = Bar(excess=0.05, steps=20)
_CONTENTION_BAR = Bar(excess=0.08, steps=40, large_steps=32)  # on a crowded machine, workers take turns at that
_SUDDEN_CONTENTION_BAR = Bar(excess=0.17, steps=40)
_CALM_STEPS = 20
_FAR_LONGER = 2.5
_LASTING_STEPS = 200
_EXPLAINED_SINGLY = 6
_MAX_LOOKED_AT = 64
_SAME_STEP = 5
_CROWDED_PART = 0.15


@dataclass(frozen=True, slots=True)
class _Fault:
    """Workers that are slow for one reason. `spell` is that of the slowest."""

    workers: tuple[int, ...]
    spell: Spell
    why: Explanation


def find_stragglers(job: Job, earlier: Sequence[Finding]) -> Verdict:
    table = job.own_times
    if _is_alone(job):
        return Verdict()
    if lacking := why_not_comparable(table):
        return Verdict(not_judged=[NotJudged(FindingKind.STRAGGLER, lacking)])

    excess_ns = excess_over_peers(table, table.work_ns)
    spells = _spells(table, excess_ns)
    faults = _joined([fault for fault in _explained(job, spells, excess_ns) if not _is_passing_load(table, fault)])
    findings = [_finding(table, fault, excess_ns) for fault in faults]
    return Verdict(findings, [NotJudged(FindingKind.STRAGGLER, reason) for reason in _gaps(table, findings)])


def _is_alone(job: Job) -> bool:
    """Whether the run has one worker, and not just the trace of one."""
    workers = job.profile.workers.values()
    return len(workers) == 1 and all(len(group.ranks) <= 1 for worker in workers for group in worker.info.groups)


def why_not_comparable(table: StepTable) -> str:
    """What is lacking to compare any worker with another, or "" if nothing is."""
    if len(table.workers) < MIN_WORKERS:
        return f"too few workers to compare: it takes {MIN_WORKERS}, not {len(table.workers)}"
    steps = int(np.sort(_known_steps(table))[-MIN_WORKERS])
    if steps < MIN_STEPS:
        return f"too few steps to compare workers: it takes {MIN_STEPS} with a known wait, not {steps}"
    return ""


def excess_over_peers(table: StepTable, times_ns: Values) -> Values:
    return times_ns - table.among_peers(times_ns, medians_of_others)


def _known_steps(table: StepTable) -> Values:
    steps: Values = (~np.isnan(table.own_ns) * table.steps).sum(axis=1)
    return steps


def _gaps(table: StepTable, findings: Sequence[Finding]) -> list[str]:
    """What the verdict leaves open."""
    reasons = []
    if not table.has_waits and not findings:
        reasons.append("no worker's wait for the others is known, so a slow one shows only if they do not wait for it")
    if few := np.count_nonzero(_known_steps(table) < MIN_STEPS):
        reasons.append(f"{few} of {len(table.workers)} workers have too few steps to be compared")
    if alone := sum(len(members) == 1 for members in table.peers.sets):
        reasons.append(f"{alone} of {len(table.workers)} workers have no peer, and are judged as stages")

    names_contention = any(finding.cause is Cause.CONTENTION and finding.is_open for finding in findings)
    if not names_contention and (part := _latest_cpu_wait(table)) >= _CROWDED_PART:
        reasons.append(f"workers wait for a CPU for up to {part:.0%} of a step, and such load can hide a slow one")
    return reasons


def _latest_cpu_wait(table: StepTable) -> float:
    """The part of the latest steps that the worker with the longest wait for a CPU has spent waiting."""
    latest = slice(-_BAR.steps, None)
    return float(np.max(medians(table.runqueue_ns[:, latest] / table.usual_ns[latest], axis=1)))


def _spells(table: StepTable, excess_ns: Values) -> list[Spell]:
    """Time lost to other processes is judged apart, by a higher bar."""
    step_ns = table.usual_ns
    if not table.runqueue_ns.any():
        return find_spells(table, excess_ns / step_ns, _BAR)

    while_running_ns = excess_over_peers(table, table.work_ns - table.runqueue_ns)
    spells = find_spells(table, np.minimum(excess_ns, while_running_ns) / step_ns, _BAR)
    unexplained = excess_ns / step_ns
    for spell in spells:
        unexplained[spell.row] = np.nan
    return spells + _contention_spells(table, unexplained)


def _contention_spells(table: StepTable, excess: Values) -> list[Spell]:
    """Those that have lasted, and young ones on a machine that was calm until they began."""
    lasting = find_spells(table, excess, _CONTENTION_BAR)
    known = {spell.row for spell in lasting}
    sudden = find_spells(table, excess, _SUDDEN_CONTENTION_BAR)
    return lasting + [spell for spell in sudden if spell.row not in known and _ends_a_calm(table, spell)]


def _ends_a_calm(table: StepTable, spell: Spell) -> bool:
    """Whether, in the steps before it, workers hardly ever waited half as long for a CPU."""
    before = slice(spell.span.start)
    if table.steps[before].sum() < _CALM_STEPS:
        return False
    waiting_ns = median(table.runqueue_ns[spell.row, spell.span.columns])
    return bool(np.quantile(table.runqueue_ns[:, before], 0.95) < waiting_ns / 2)


def _explained(job: Job, spells: Sequence[Spell], excess_ns: Values) -> list[_Fault]:
    """The worst are explained one by one. Of the rest, those that look alike share the explanation of their worst."""
    table = job.own_times
    is_slow = np.zeros(len(table.workers), bool)
    is_slow[[spell.row for spell in spells]] = True

    def contrast_of(spell: Spell) -> Contrast:
        peers = table.peers.set_of(spell.row)
        usual = peers[~is_slow[peers]] if not is_slow[peers].all() else peers[peers != spell.row]
        return Contrast(Side.of(table, np.array([spell.row]), spell.span), Side.of(table, usual, spell.span))

    def excess_of(spell: Spell) -> float:
        return median(excess_ns[spell.row, spell.span.columns])

    worst_first = sorted(spells, key=lambda spell: (-spell.span.stop, -spell.excess))
    alike: dict[tuple[Cause | None, bool], list[Spell]] = defaultdict(list)
    cause = None
    for place, spell in enumerate(worst_first[_EXPLAINED_SINGLY:]):
        # Of very many, only some are looked at. The others go with the next worse one that was.
        if place % (len(spells) // _MAX_LOOKED_AT + 1) == 0:
            cause = measured_cause(contrast_of(spell), excess_of(spell))
        alike[cause, spell.span.stop == len(table)].append(spell)

    faults = []
    for group in [*([spell] for spell in worst_first[:_EXPLAINED_SINGLY]), *alike.values()]:
        why = explain(job, contrast_of(group[0]), excess_of(group[0]))
        faults.append(_Fault(tuple(spell.row for spell in group), group[0], why))
    return faults


def _is_passing_load(table: StepTable, fault: _Fault) -> bool:
    """Where all workers wait for a CPU, one of them often waits somewhat longer for a while."""
    evidence = fault.why.evidence
    is_brief = table.steps[fault.spell.span.columns].sum() < _LASTING_STEPS
    stands_out = evidence.value >= _FAR_LONGER * evidence.usual and not table.is_overloaded
    return bool(fault.why.cause is Cause.CONTENTION and is_brief and not stands_out)


def _joined(faults: Sequence[_Fault]) -> list[_Fault]:
    """Workers that turn slow together for the same reason, as those of one host do, are one finding."""
    joined: list[_Fault] = []
    for fault in faults:
        for place, other in enumerate(joined):
            same_reason = (fault.why.cause, fault.why.op) == (other.why.cause, other.why.op)
            same_function = fault.why.line.rpartition(":")[2] == other.why.line.rpartition(":")[2]
            if same_reason and same_function and _are_close(fault.spell.span, other.spell.span):
                joined[place] = replace(other, workers=other.workers + fault.workers)
                break
        else:
            joined.append(fault)
    return joined


def _are_close(one: Span, other: Span) -> bool:
    return abs(one.start - other.start) <= _SAME_STEP and abs(one.stop - other.stop) <= _SAME_STEP


def _finding(table: StepTable, fault: _Fault, excess_ns: Values) -> Finding:
    spell, lost_ns = fault.spell, fault.why.evidence.excess_ns
    since = first_slow_step(table, excess_ns[spell.row], spell.span, lost_ns)
    until = until_step(table, spell.span)
    names = [table.workers[worker] for worker in sorted(set(fault.workers))]
    peers = "its peers" if len(names) == 1 else "their peers"
    amount = duration(lost_ns) if len(names) == 1 else f"up to {duration(lost_ns)}"
    seen = f"{names_of(names)} {took(len(names), until)} {amount} a step longer than {peers} {period(since, until)}"
    return finding_of(FindingKind.STRAGGLER, seen, fault.why, workers=names, since_step=since, until_step=until)
