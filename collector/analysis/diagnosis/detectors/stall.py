"""Single long steps or gaps, which recur or are costly, and which a median hides."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from collector.analysis.diagnosis.causes.contrast import Contrast, Side
from collector.analysis.diagnosis.causes.explain import explain
from collector.analysis.diagnosis.causes.wording import finding_of, names_of
from collector.analysis.diagnosis.detectors.long_steps import PLANNED, LongStep, find_long_steps
from collector.analysis.diagnosis.findings import Cause, Finding, FindingKind, NotJudged, Verdict
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import median
from collector.analysis.diagnosis.steps.table import StepTable
from collector.model.units import duration

_MIN_STEPS = 20  # from a series' first long step to its last
_MIN_SHARES = dict.fromkeys(PLANNED, 0.1) | {Cause.LINK: 0.15, Cause.CONTENTION: 0.3}
_MIN_SHARE = 0.05  # for all other causes
_MIN_COUNTS = {Cause.CHECKPOINT: 2, Cause.EVALUATION: 2, Cause.LINK: 5, Cause.CONTENTION: 20}
_MIN_COUNT = 3
_LEAST_WALL_STEPS = 60  # so that a few long steps close together are no series
_PERIODS_TO_END = 3

_COSTLY_STEPS = 10
_COSTLY_NS = 2e9
_COSTLY_SHARE = 0.01
_COSTLY_PLANNED_NS = 60e9

_STEPS_SHOWN = 10
_MAX_FINDINGS = 8


def find_stalls(job: Job, earlier: Sequence[Finding]) -> Verdict:
    # Planned work has its own vitals, so it counts in steps that the profiler has slowed too.
    is_kept = job.table.is_alike | job.table.planned_ns.any(axis=0)
    table = job.table.take(is_kept)
    is_alike = job.table.is_alike[is_kept]
    steps = int(table.steps.sum())
    long_steps = [one for one in find_long_steps(table, is_alike) if not _is_known(table, one, earlier)]

    by_source: dict[tuple[Cause | None, tuple[int, ...]], list[LongStep]] = defaultdict(list)
    for one in long_steps:
        by_source[one.cause, one.workers].append(one)

    # What is no series on any one worker may be one of the run, as when each worker collects garbage in its turn.
    stalls: list[list[LongStep]] = []
    by_cause: dict[Cause | None, list[LongStep]] = defaultdict(list)
    for (cause, _), alike in by_source.items():
        by_cause[cause] += alike
    for cause, of_cause in by_cause.items():
        groups = [alike for (other, _), alike in by_source.items() if other is cause]
        if (cause and 2 * max(map(len, groups)) < len(of_cause)) or cause in PLANNED:
            groups = [sorted(of_cause, key=lambda one: one.column)]
        for series in (series for group in groups for series in _series_of(table, group)):
            stalls += [series] if _recurs(table, series) else [[one] for one in series if _is_costly(table, one)]

    stalls.sort(key=_lost_ns, reverse=True)
    findings = [_finding(job, table, series) for series in stalls[:_MAX_FINDINGS]]
    # Stack samples may show planned work that no vital did.
    findings = [one for one in findings if one.cause not in PLANNED or one.share > _MIN_SHARES[one.cause]]
    if steps <= _MIN_STEPS:
        reason = f"too few steps to tell a stall that recurs: it takes more than {_MIN_STEPS}, not {steps}"
        return Verdict(findings, [NotJudged(FindingKind.STALL, reason)])
    return Verdict(findings)


def _is_known(table: StepTable, one: LongStep, earlier: Sequence[Finding]) -> bool:
    """Whether the long step is just a bad step of a fault that has been found already."""
    if one.cause in PLANNED:
        return False
    names = {table.workers[worker] for worker in one.workers}
    for finding in earlier:
        is_theirs = finding.kind is FindingKind.IMBALANCE or names & set(finding.workers)
        if is_theirs and one.lost_ns < _COSTLY_STEPS * finding.evidence.excess_ns:
            columns = table.columns_of(finding.since_step, finding.until_step)
            if columns.start <= one.column < columns.stop:
                return True
    return False


def _series_of(table: StepTable, alike: list[LongStep]) -> list[list[LongStep]]:
    """Parts the long steps where none came for several of their periods."""
    if len(alike) < 2:
        return [alike]
    gaps = np.diff(table.last_step[[one.column for one in alike]])
    cuts = np.flatnonzero(gaps > max(_PERIODS_TO_END * np.quantile(gaps, 0.75), _LEAST_WALL_STEPS)) + 1
    edges = [0, *cuts.tolist(), len(alike)]
    return [alike[start:stop] for start, stop in pairwise(edges)]


def _recurs(table: StepTable, series: Sequence[LongStep]) -> bool:
    cause = series[0].cause or Cause.UNKNOWN
    steps = table.last_step[series[-1].column] - table.first_step[series[0].column]
    if len(series) < _MIN_COUNTS.get(cause, _MIN_COUNT) or steps < _MIN_STEPS:
        return False
    least_share = _MIN_SHARES.get(cause, _MIN_SHARE)
    # The longest is left out, so that one pause and two slow steps make no series.
    without_longest_ns = _lost_ns(series) - max(one.lost_ns for one in series)
    least_wall_ns = max(_wall_ns(table, series), _LEAST_WALL_STEPS * series[0].usual_ns)
    is_steady = cause in PLANNED or without_longest_ns >= least_share * least_wall_ns * 2 / 3
    return is_steady and _lost_ns(series) > least_share * _wall_ns(table, series)


def _is_costly(table: StepTable, one: LongStep) -> bool:
    wall_ns = float(np.nansum(table.run_ns * table.steps))
    if one.cause in PLANNED:
        return one.lost_ns >= _COSTLY_PLANNED_NS and one.lost_ns > _MIN_SHARES[one.cause] * wall_ns
    least_ns = max(_COSTLY_NS, _COSTLY_STEPS * one.usual_ns, _COSTLY_SHARE * wall_ns)
    return one.cause is not Cause.CONTENTION and one.lost_ns >= least_ns


def _lost_ns(series: Sequence[LongStep]) -> float:
    return sum(one.lost_ns for one in series)


def _period(table: StepTable, series: Sequence[LongStep]) -> float:
    """The mean number of steps from one long step to the next."""
    return float(table.last_step[series[-1].column] - table.last_step[series[0].column]) / (len(series) - 1)


def _wall_ns(table: StepTable, series: Sequence[LongStep]) -> float:
    """The time of as many periods as there are long steps."""
    usual_ns = median(np.array([one.usual_ns for one in series]))
    return len(series) * _period(table, series) * usual_ns + _lost_ns(series)


def _finding(job: Job, table: StepTable, series: Sequence[LongStep]) -> Finding:
    workers = _usual_culprits(series)
    names = [table.workers[worker] for worker in workers]
    lost_ns = _lost_ns(series) / len(series)
    why = explain(job, _contrast(table, series), lost_ns, series[0].cause)

    columns = [one.column for one in series]
    since, last = int(table.first_step[columns[0]]), int(table.last_step[columns[-1]])
    who = f"{names_of(names)} held the run up" if names else "The run stood still"
    until: int | None = last
    if len(series) == 1:
        seen = f"{who} for {duration(lost_ns)} at step {since:,}"
        share = lost_ns / max(float(np.nansum(table.run_ns * table.steps)), lost_ns)
    else:
        period = _period(table, series)
        seen = (
            f"{who} {len(series):,} times from step {since:,} to step {last:,}, about every {period:,.0f} steps, "
            f"for {duration(lost_ns)} each time"
        )
        share = _lost_ns(series) / _wall_ns(table, series)
        if table.last_step[-1] - last <= max(_PERIODS_TO_END * period, _MIN_STEPS):
            until = None

    why = replace(why, evidence=replace(why.evidence, steps=tuple(table.last_step[columns[-_STEPS_SHOWN:]].tolist())))
    return finding_of(FindingKind.STALL, seen, why, workers=names, share=share, since_step=since, until_step=until)


def _usual_culprits(series: Sequence[LongStep]) -> list[int]:
    """The workers that are at fault in most of the long steps."""
    counts = np.bincount([worker for one in series for worker in one.workers], minlength=1)
    culprits: list[int] = np.flatnonzero(2 * counts > len(series)).tolist()
    return culprits


def _contrast(table: StepTable, series: Sequence[LongStep]) -> Contrast:
    """The long steps of the worker that has most of them, against that worker's other steps."""
    worker = np.array([np.bincount([one.slowest for one in series]).argmax()])
    own = [one.column for one in series if one.slowest == worker[0] or not one.workers]
    others = np.setdiff1d(np.arange(len(table)), [one.column for one in series])
    until_then = others[others < own[-1] + _MIN_STEPS]
    return Contrast(Side.of(table, worker, np.array(own)), Side.of(table, worker, until_then))
