"""What the faults of single workers cost, by replaying the steps with each of them taken out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from collector.analysis.diagnosis.findings import Cause, Finding, FindingKind
from collector.analysis.diagnosis.steps.arrays import Values, means, median, medians
from collector.analysis.diagnosis.steps.replay import critical_ns, saved_ns, share_of
from collector.analysis.diagnosis.steps.table import StepTable

_REPLAYED = (FindingKind.STRAGGLER, FindingKind.STAGE, FindingKind.IMBALANCE)
_STEPS_BEFORE = 8


def with_shares(table: StepTable, findings: Sequence[Finding]) -> list[Finding]:
    """Faults of workers mask each other, so each gets what its fix adds to the fixes of the costlier ones."""
    done = [finding for finding in findings if finding.kind not in _REPLAYED]
    left = [finding for finding in findings if finding.kind in _REPLAYED]
    if not left:
        return done

    # A straggler's fix comes first. Evening the work out would spread its excess over its peers.
    own_ns = table.work_ns
    left.sort(key=lambda finding: (finding.kind is not FindingKind.STRAGGLER, -share_alone(table, own_ns, finding)))
    for finding in left:
        done.append(replace(finding, share=share_alone(table, own_ns, finding)))
        own_ns = _fixed(table, own_ns, finding)
    return done


def share_alone(table: StepTable, own_ns: Values, finding: Finding) -> float:
    columns = table.columns_of(finding.since_step, finding.until_step)
    # A stage's work is on its micro-batches, which the next stage waits for.
    may_be_hidden = finding.kind is not FindingKind.STAGE
    lost_ns = saved_ns(table, own_ns, _fixed(table, own_ns, finding), may_be_hidden=may_be_hidden)
    if finding.cause is Cause.CONTENTION:
        lost_ns = lost_ns + _slower_transfers_ns(table, columns)
    return share_of(table, lost_ns, columns)


def _slower_transfers_ns(table: StepTable, columns: slice) -> float:
    """The threads that run a worker's collectives wait for a CPU too. That shows only against the steps before."""
    if columns.start < _STEPS_BEFORE:
        return 0.0
    transfers_ns = table.run_ns - critical_ns(table, table.own_ns)
    rise_ns = median(transfers_ns[columns]) - median(transfers_ns[: columns.start])
    return rise_ns if rise_ns > 0 else 0.0


def without_stragglers(table: StepTable, findings: Sequence[Finding]) -> Values:
    """The workers' own times, had the stragglers among some findings been as quick as their peers."""
    own_ns = table.work_ns
    for finding in findings:
        if finding.kind is FindingKind.STRAGGLER:
            own_ns = _fixed(table, own_ns, finding)
    return own_ns


def evened_out(table: StepTable, own_ns: Values) -> Values:
    """Each worker has the mean of its peers."""
    return table.among_peers(own_ns, lambda rows: means(rows, axis=0))


def _fixed(table: StepTable, own_ns: Values, finding: Finding) -> Values:
    columns = table.columns_of(finding.since_step, finding.until_step)
    during = own_ns[:, columns]
    if finding.kind is FindingKind.IMBALANCE:
        fixed = evened_out(table, during)
    elif finding.kind is FindingKind.STAGE:
        fixed = during - evened_out(table, during) + means(during, axis=0)
    else:
        fixed = _as_quick_as_peers(table, during, finding)
    result = own_ns.copy()
    result[:, columns] = fixed
    return result


def _as_quick_as_peers(table: StepTable, own_ns: Values, finding: Finding) -> Values:
    """A worker that has no peer loses just its excess."""
    named = set(finding.workers)
    is_slow = np.array([name in named for name in table.workers])[:, None]
    peers_ns = table.among_peers(np.where(is_slow, np.nan, own_ns), lambda rows: medians(rows, axis=0))
    peers_ns = np.where(np.isnan(peers_ns), own_ns - finding.evidence.excess_ns, peers_ns)
    return np.where(is_slow, np.minimum(own_ns, peers_ns), own_ns)
