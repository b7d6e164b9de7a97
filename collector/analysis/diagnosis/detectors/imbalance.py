"""The slowest worker changes from step to step, as with sequences of uneven lengths, and the run waits for it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from collector.analysis.diagnosis.causes.contrast import Contrast, Side
from collector.analysis.diagnosis.causes.explain import Explanation, explain
from collector.analysis.diagnosis.causes.wording import finding_of, period, took
from collector.analysis.diagnosis.changes.spans import Span, high_spans, since_step, until_step, votes_of
from collector.analysis.diagnosis.changes.spells import MIN_STEPS
from collector.analysis.diagnosis.detectors.regression import jumps_of
from collector.analysis.diagnosis.detectors.run_wide import Rise, is_crowding
from collector.analysis.diagnosis.detectors.straggler import why_not_comparable
from collector.analysis.diagnosis.findings import Cause, Finding, FindingKind, NotJudged, Verdict
from collector.analysis.diagnosis.job import Job
from collector.analysis.diagnosis.shares import evened_out, without_stragglers
from collector.analysis.diagnosis.steps.arrays import (
    Values,
    means,
    median,
    medians,
    running_medians,
    spread,
    trimmed_mean,
)
from collector.analysis.diagnosis.steps.replay import saved_ns
from collector.analysis.diagnosis.steps.table import StepTable
from collector.model.units import duration

_MIN_LOSS = 0.07  # of the step
_MIN_SPREAD = 0.05  # of the step, among peers. The slowest of very many is far out even where they differ little
_MIN_NEW_LOSS = 0.015
_MIN_NEW_SPREAD = 0.025
_PART_OF_A_JUMP = 0.15  # even among two workers, a third of what uneven work adds is lost to waiting
_MIN_STEPS = 32
_MIN_CELLS = 128  # with which many workers make up for few steps
_MOSTLY_ONE = 0.8  # a worker that is the slowest this often is on its way to being a straggler
_EXPLAINED_STEPS = 64
_ADVICE = "Give the workers equal work in each step: group samples by length, or pack them to equal token counts."


def find_imbalance(job: Job, earlier: Sequence[Finding]) -> Verdict:
    table = job.own_times
    if len(table.workers) < 2 or not table.has_waits:
        return Verdict()  # nobody waits for anybody
    needed = max(MIN_STEPS, min(_MIN_STEPS, _MIN_CELLS // len(table.workers)))
    if lacking := why_not_comparable(table):
        return Verdict(not_judged=[NotJudged(FindingKind.IMBALANCE, lacking)])
    if len(table) < needed:
        reason = f"too few steps to tell uneven work from noise: it takes {needed}, not {len(table)}"
        return Verdict(not_judged=[NotJudged(FindingKind.IMBALANCE, reason)])

    own_ns = without_stragglers(table, earlier)
    running_ns = own_ns - table.runqueue_ns
    lost_ns = saved_ns(table, own_ns, evened_out(table, own_ns))
    lost_running_ns = saved_ns(table, running_ns, evened_out(table, running_ns))
    loss = np.minimum(lost_ns, lost_running_ns) / np.maximum(table.run_ns, 1)
    loss[table.steps > 1] = np.nan  # a window's means hide the differences

    def is_long(span: Span) -> bool:
        steps = int(np.count_nonzero(~np.isnan(loss[span.columns])))
        return steps >= (needed if 2 * span.size > len(table) else _MIN_STEPS)

    def uneven(spans: Iterable[Span], least_spread: float) -> list[Span]:
        return [span for span in spans if is_long(span) and _takes_turns(table, running_ns, span, least_spread)]

    spans = uneven((span for span in _spans(loss) if median(loss[span.columns]) >= _MIN_LOSS), _MIN_SPREAD)
    if not spans:
        spans = uneven(_spans_after_jumps(job, loss), _MIN_NEW_SPREAD)[:1]
    return Verdict([_finding(job, own_ns, lost_ns, span) for span in spans])


def _spans(loss: Values) -> list[Span]:
    smooth = np.where(np.isnan(loss), np.nan, running_medians(loss, 3))
    guesses = high_spans(votes_of(smooth, _MIN_LOSS / 2, _MIN_LOSS), MIN_STEPS / 2)
    if not guesses:
        return []
    level = max(median(loss[guess.columns]) for guess in guesses)
    return high_spans(votes_of(smooth, level / 4, level * 3 / 4), MIN_STEPS / 2)


def _spans_after_jumps(job: Job, loss: Values) -> Iterator[Span]:
    """Noise can cause a small loss. One that began when the steps became longer is the work that was added then."""
    pace, steps = job.pace, job.pace.table
    for jump in jumps_of(job, pace.step_ns):
        columns = job.own_times.columns_of(steps.first_step[jump.span.start], steps.last_step[jump.span.stop - 1])
        before = trimmed_mean(loss[: columns.start])
        after = trimmed_mean(loss[columns])
        before_ns, after_ns = jump.levels(pace.step_ns)
        least = max(_MIN_NEW_LOSS, before, _PART_OF_A_JUMP * (1 - before_ns / after_ns))
        if after - before >= least and not is_crowding(job, Rise(jump.before, jump.after)):
            yield Span(columns.start, columns.stop)


def _takes_turns(table: StepTable, own_ns: Values, span: Span, least_spread: float) -> bool:
    """Whether peers differ widely within a step, beyond what each always differs by, and none is always the slowest."""
    step_ns = median(table.run_ns[span.columns])
    for members in table.peers.sets:
        times_ns = own_ns[members, span.columns][:, table.steps[span.columns] == 1]
        # A worker is a part of its peers' mean, which brings the two closer the fewer they are.
        deviations = (times_ns - means(times_ns, axis=0)) * (len(members) / max(len(members) - 1, 1)) ** 0.5
        is_wide = spread(deviations - medians(deviations, axis=1)[:, None]) >= least_spread * step_ns
        slowest = np.nan_to_num(times_ns).argmax(axis=0)
        if is_wide and np.bincount(slowest).max() < _MOSTLY_ONE * len(slowest):
            return True
    return False


def _finding(job: Job, own_ns: Values, lost_ns: Values, span: Span) -> Finding:
    table = job.own_times
    mean_lost_ns = trimmed_mean(lost_ns[span.columns])
    why = _explained(job, own_ns, span)

    # Windows cannot show it, so it may have begun at any time within them.
    follows_windows = table.steps[: span.start + 1][-2:].max() > 1
    since = since_step(table, lost_ns, span, 0, max(mean_lost_ns, 1))
    until = until_step(table, span)
    seen = (
        f"The slowest worker, another one from step to step, {took(1, until)} {duration(mean_lost_ns)} longer than "
        f"the mean of its peers {period(since, until)}{' at least' if follows_windows else ''}"
    )
    why = replace(why, evidence=replace(why.evidence, excess_ns=round(mean_lost_ns)))
    finding = finding_of(
        FindingKind.IMBALANCE, seen, why, since_step=None if follows_windows else since, until_step=until
    )
    return replace(finding, advice=_ADVICE) if why.cause in (Cause.OP, Cause.PYTHON, Cause.UNKNOWN) else finding


def _explained(job: Job, own_ns: Values, span: Span) -> Explanation:
    """By the steps before it, if there are any and work was added, and else by a worker's slow and quick steps."""
    table = job.own_times
    if span.start >= MIN_STEPS:
        workers = np.arange(len(table.workers))
        contrast = Contrast(Side.of(table, workers, span), Side.of(table, workers, Span(0, span.start)))
        added_ns = contrast.excess(table.work_ns - table.runqueue_ns)
        if added_ns >= _MIN_SPREAD * median(table.run_ns[span.columns]):
            return explain(job, contrast, added_ns)

    contrast = _slow_against_quick(table, own_ns, span)
    why = explain(job, contrast, max(contrast.excess(table.work_ns), 1))
    # Slow and quick steps share their windows of stack samples, which therefore cannot tell the line.
    return why if why.op else replace(why, line="")


def _slow_against_quick(table: StepTable, own_ns: Values, span: Span) -> Contrast:
    """The worker whose time varies most, in its slowest third of the steps and in its quickest."""
    columns = np.arange(span.start, span.stop)[-_EXPLAINED_STEPS:]
    deviations = np.nan_to_num(own_ns - evened_out(table, own_ns))[:, columns]
    worker = np.abs(deviations).sum(axis=1).argmax(keepdims=True)
    quickest_first = columns[np.argsort(deviations[worker[0]])]
    third = max(len(columns) // 3, 1)
    return Contrast(
        Side.of(table, worker, np.sort(quickest_first[-third:])),
        Side.of(table, worker, np.sort(quickest_first[:third])),
    )
