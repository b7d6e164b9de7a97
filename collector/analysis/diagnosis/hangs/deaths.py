"""Workers that ended with an exception, or vanished. Of several, only those whose end did not follow from another's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from collector.analysis.diagnosis.findings import Cause, Evidence, Finding, FindingKind, Verdict
from collector.analysis.diagnosis.hangs.conditions import SECOND_NS, Condition, Status, ended_ns, statuses_at
from collector.analysis.diagnosis.hangs.wording import after, listed, workers
from collector.analysis.diagnosis.job import Job
from collector.model.history.steps import worker_key
from collector.model.profile import Death, Profile
from collector.model.text import shorten
from collector.model.units import size

_LOST_A_PEER = re.compile(
    r"connection (closed|reset|refused)|broken pipe|remote process exit|Dist(Backend|Network|Store)Error"
    r"|ncclRemoteError|communicator was aborted|BrokenBarrierError|/gloo/",
    re.IGNORECASE,
)
_WAS_TOLD_TO = re.compile(r"KeyboardInterrupt|SignalException")
_AT_ONCE_NS = SECOND_NS // 10
_LOST_PEER_NS = 8 * SECOND_NS
_SAME_RESTART_NS = 60 * SECOND_NS
_NEARLY_FULL = 0.9
_MAX_ERROR = 300
_ALIVE = (Condition.RUNNING, Condition.STARTING, Condition.OVERDUE)


def find_deaths(job: Job, earlier: Sequence[Finding]) -> Verdict:
    if job.now_ns is None:
        return Verdict()
    statuses = statuses_at(job.profile, job.now_ns, job.patience)
    findings = _before_the_restart(job.profile)

    # The workers of a job that hangs end by a timeout, or are killed, and that is no second fault.
    if not any(one.kind is FindingKind.HANG and one.share == 1 for one in earlier):
        findings += _present(job.profile, statuses, job.now_ns)
    return Verdict(findings)


def _present(profile: Profile, statuses: Mapping[str, Status], now_ns: int) -> list[Finding]:
    deaths = {
        name: Death(ended_ns(one.worker), one.worker.counts.last_step, one.worker.counts.error)
        for name, one in statuses.items()
        if one.condition in (Condition.FAILED, Condition.VANISHED)
    }
    if not deaths:
        return []

    # A worker whose connection has just ended may turn out to have been the first.
    first_ns = min(death.at_ns for death in deaths.values())
    undecided = [one for one in statuses.values() if one.condition in _ALIVE and one.worker.counts.vanished_ns]
    if any(one.worker.counts.vanished_ns <= first_ns for one in undecided):
        return []

    # A killed worker's peers may report their lost connection before the daemon sees that worker's own end.
    if all(_LOST_A_PEER.search(death.error) for death in deaths.values()):
        others_seem_alive = any(one.condition in _ALIVE for one in statuses.values())
        if undecided or (others_seem_alive and now_ns - first_ns < _LOST_PEER_NS):
            return []

    last_ns = max(death.at_ns for death in deaths.values())
    survivors = [
        one
        for one in statuses.values()
        if one.condition in _ALIVE and one.worker.counts.last_seen_ns > last_ns and not one.worker.counts.vanished_ns
    ]
    at_fault = _at_fault(profile, deaths, {one.worker.info.host for one in survivors})
    if not at_fault:
        return []

    run_goes_on = any(one.worker.counts.last_step_ns > last_ns + SECOND_NS for one in survivors)
    finding = _finding(profile, deaths, at_fault)
    return [replace(finding, share=len(deaths) / len(statuses)) if run_goes_on else finding]


def _before_the_restart(profile: Profile) -> list[Finding]:
    """A launcher may restart a job within seconds, before anyone has asked."""
    earlier = {name: worker.counts.earlier_death for name, worker in profile.workers.items()}
    latest_ns = max((death.at_ns for death in earlier.values()), default=0)
    deaths = {name: death for name, death in earlier.items() if death.at_ns > max(latest_ns - _SAME_RESTART_NS, 0)}
    at_fault = _at_fault(profile, deaths, set())
    if not at_fault:
        return []
    finding = _finding(profile, deaths, at_fault, with_memory=False)
    return [replace(finding, until_step=finding.since_step, sentence=f"{finding.sentence} It was started again.")]


def _at_fault(profile: Profile, deaths: Mapping[str, Death], hosts_with_survivors: set[str]) -> list[str]:
    """Empty where the user interrupted the job."""
    in_order = sorted(deaths, key=lambda name: deaths[name].at_ns)
    unasked = [name for name in in_order if not _WAS_TOLD_TO.match(deaths[name].error)]
    if not unasked or (unasked[0] != in_order[0] and not deaths[unasked[0]].error):
        return []
    suspects = [name for name in unasked if not _LOST_A_PEER.search(deaths[name].error)]
    if not suspects:
        return unasked[:1]

    first = deaths[suspects[0]]
    if first.error:
        error_type = first.error.partition(":")[0]
        return [name for name in suspects if deaths[name].error.partition(":")[0] == error_type]

    # A launcher ends all workers of its host once one has ended. So where some live on, each end is a fault of its own.
    vanished = [name for name in suspects if not deaths[name].error]
    if profile.workers[suspects[0]].info.host in hosts_with_survivors:
        return [name for name in vanished if profile.workers[name].info.host in hosts_with_survivors]
    return suspects[:1]


def _finding(
    profile: Profile, deaths: Mapping[str, Death], at_fault: Sequence[str], *, with_memory: bool = True
) -> Finding:
    first = min(at_fault, key=lambda name: deaths[name].at_ns)
    death = deaths[first]
    subject = listed(at_fault)
    evidence = _last_memory(profile, first) if with_memory else Evidence()

    if death.error:
        error = shorten(" ".join(death.error.split()), _MAX_ERROR).rstrip(".")
        sentence = f"{subject} ended {after(death.last_step)} with {error}."
        advice = "Its output has the traceback."
        if _LOST_A_PEER.search(death.error):
            advice = "It lost a peer. Look for a worker that ended early, or that is not profiled, and at the network."
    else:
        sentence = f"{subject} vanished {after(death.last_step)}, without closing."
        advice = "A signal or a crash outside Python ended it, or its host is gone. See the launcher's log, and dmesg."
        all_vanished = sum(not one.error and one.at_ns - death.at_ns < _AT_ONCE_NS for one in deaths.values())
        if all_vanished == len(profile.workers) > 1:
            advice += " All ended within a moment, so the job may also have been cancelled or preempted."

    if evidence.usual:
        sentence += f" It last used {size(evidence.value)} of its {size(evidence.usual)} of memory."
        if evidence.value >= _NEARLY_FULL * evidence.usual and not death.error:
            advice = "It was probably killed for want of memory; dmesg would say so. Use less, or raise the limit."
    if len(deaths) > len(at_fault):
        sentence += f" Then {workers(len(deaths) - len(at_fault))} ended too."
    return Finding(
        FindingKind.DIED,
        Cause.UNKNOWN,
        sentence,
        advice,
        share=1.0,
        workers=tuple(at_fault),
        since_step=death.last_step + 1,
        evidence=evidence,
    )


def _last_memory(profile: Profile, name: str) -> Evidence:
    """A worker's last resident memory, with its limit as the usual value."""
    rows = profile.steps[profile.steps["worker"] == worker_key(name)]
    rows = rows[np.argsort(rows["arrival_ns"], kind="stable")]
    used, limits = rows.vital("rss_bytes"), rows.vital("memory_limit_bytes")
    used, limits = used[~np.isnan(used)], limits[~np.isnan(limits)]
    if not len(used) or not len(limits):
        return Evidence()
    return Evidence("rss_bytes", value=float(used[-1]), usual=float(limits[-1]))
