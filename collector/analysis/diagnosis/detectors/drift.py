"""The run grows slower gradually."""

from collections.abc import Sequence

import numpy as np

from collector.analysis.diagnosis.causes.wording import finding_of, names_of
from collector.analysis.diagnosis.changes.jumps import logarithms
from collector.analysis.diagnosis.changes.spans import Span, points_of, stop_of, until_step, votes_of
from collector.analysis.diagnosis.changes.trends import BLOCKS, block_medians, block_sizes, fit_ramp, rises_steadily
from collector.analysis.diagnosis.detectors.run_wide import Rise, explain_rise, is_crowding, slowed_workers
from collector.analysis.diagnosis.findings import Finding, FindingKind, NotJudged, Verdict
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.steps.arrays import Values, median, running_medians, spread
from collector.model.units import duration

_LEAST_BLOCK = 5
_MIN_STEPS = BLOCKS * _LEAST_BLOCK
_WARM_UP = 5
_MIN_RISE = 0.07  # as a logarithm
_ERRORS = 8  # standard errors of a block's median, which the rise must reach
_LEAST_EFFECT = 0.5  # of a rise in the series that shows it, which must show in the step time


def find_drift(job: Job, earlier: Sequence[Finding]) -> Verdict:
    pace = job.pace
    steps = int(pace.table.steps.sum())
    if steps < _MIN_STEPS:
        reason = f"too few steps to tell a trend: it takes {_MIN_STEPS}, not {steps}"
        return Verdict(not_judged=[NotJudged(FindingKind.DRIFT, reason)])

    jumps_ns = _known_jumps_ns(job, earlier)
    for series in (pace.work_ns, pace.balanced_ns):
        climb = _first_climb(series - jumps_ns, points_of(pace.table))
        finding = climb and _finding(job, series - jumps_ns, pace.balanced_ns - jumps_ns, climb)
        if finding and not _is_known(finding, earlier):
            return Verdict([finding])
    return Verdict()


def _known_jumps_ns(job: Job, earlier: Sequence[Finding]) -> Values:
    """By column, what the jumps that have been found already add to a step."""
    pace = job.pace
    jumps_ns = np.zeros(len(pace.table))
    for finding in earlier:
        columns = pace.table.columns_of(finding.since_step, finding.until_step)
        is_of_one_op = not finding.evidence.vital
        if finding.kind is FindingKind.REGRESSION and not is_of_one_op:
            jumps_ns[columns] += finding.evidence.excess_ns
        elif finding.kind is FindingKind.IMBALANCE and columns.start > _WARM_UP:
            # Uneven work raises the median worker's time too, and noisily enough to look gradual.
            before_ns = median(pace.work_ns[: columns.start][-_MIN_STEPS:])
            after_ns = median(pace.work_ns[columns][:_MIN_STEPS])
            jumps_ns[columns] += np.nan_to_num(after_ns - before_ns)
    return jumps_ns


def _first_climb(series: Values, points: Values) -> Span | None:
    """The earliest stretch of columns in which the series climbs steadily to a level that it has not had before."""
    places = np.repeat(np.arange(len(series)), points.astype(np.intp))
    places = places[series[places] > 0]
    if len(places) < _MIN_STEPS:
        return None
    logs = logarithms(series[places])
    noise = spread(np.diff(logs))

    climbs = []
    for size in block_sizes(len(logs), _LEAST_BLOCK):
        blocks = block_medians(logs, size)
        stretches = np.lib.stride_tricks.sliding_window_view(blocks, BLOCKS)
        rises = stretches[:, -1] - stretches[:, 0]
        for first in np.flatnonzero(rises_steadily(stretches) & (rises >= _MIN_RISE)).tolist():
            start = len(logs) % size + first * size
            if rises[first] >= _ERRORS * noise / size**0.5 and _is_new(blocks, first):
                climbs.append(Span(int(places[start]), int(places[start + BLOCKS * size - 1]) + 1))
                break
    return min(climbs, key=lambda climb: climb.stop, default=None)


def _is_new(blocks: Values, first: int) -> bool:
    """A return from a quick spell is no drift. The run's first block is excused, as warm-up."""
    middle = (blocks[first] + blocks[first + BLOCKS - 1]) / 2
    return bool(blocks[1:first][-2 * BLOCKS :].max(initial=-np.inf) < middle)


def _finding(job: Job, series: Values, step_ns: Values, climb: Span) -> Finding | None:
    table = job.pace.table
    block = max(climb.size // BLOCKS, 1)
    around = Span(max(climb.start - climb.size, 0), climb.stop)
    middles = (table.first_step + table.last_step) / 2
    smooth = running_medians(series[around.columns], 5)
    if around.start == 0:
        smooth[:_WARM_UP] = np.minimum(smooth[:_WARM_UP], smooth[_WARM_UP:][:1])
    start = around.start + fit_ramp(smooth, middles[around.columns]).start

    before = Span(max(start - 2 * block, 0), start + block)
    low, high = Rise(before, Span(climb.stop - block, climb.stop)).levels(series)
    if not high > low:
        return None
    span = Span(start, stop_of(votes_of(series, low, high), climb.stop - 1))
    rise = Rise(before, Span(span.stop - max(span.size // BLOCKS, block), span.stop))
    if is_crowding(job, rise) or not rise.of(step_ns) >= _LEAST_EFFECT * rise.of(series) > 0:
        return None

    before_ns, after_ns = rise.levels(step_ns)
    workers = slowed_workers(job, rise)
    names = [table.workers[worker] for worker in workers.tolist()] if len(workers) < len(table.workers) else []
    since, until = int(table.first_step[start]), until_step(table, span)
    last = int(table.last_step[span.stop - 1])
    seen = (
        f"Steps {'have grown' if until is None else 'grew'} gradually slower, from {duration(before_ns)} at step "
        f"{since:,} to {duration(after_ns)} at step {last:,} (+{after_ns / max(before_ns, 1) - 1:.0%})"
    )
    if names:
        seen += f", because of {names_of(names)}"
    why = explain_rise(job, rise, workers, rise.after, step_ns)
    share = min((after_ns - before_ns) / max(rise.levels(job.pace.step_ns)[1], 1), 1)  # at its latest level
    return finding_of(FindingKind.DRIFT, seen, why, workers=names, share=share, since_step=since, until_step=until)


def _is_known(drift: Finding, earlier: Sequence[Finding]) -> bool:
    """Whether the workers that grow slower have been named for it already."""
    return any(finding.is_open and set(finding.workers) & set(drift.workers) for finding in earlier)
