"""Steps have stopped: which workers are why, and whether they hang or are only slow."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from collector.analysis.diagnosis.findings import Cause, Evidence, Finding, FindingKind, NotJudged, Verdict
from collector.analysis.diagnosis.hangs.conditions import (
    SECOND_NS,
    Condition,
    Status,
    ended_ns,
    is_starting,
    statuses_at,
    usual_step_ns,
)
from collector.analysis.diagnosis.hangs.waits import Reason, WaitGraph, is_settled, wait_graph
from collector.analysis.diagnosis.hangs.wording import listed, workers
from collector.analysis.diagnosis.job import Job
from collector.model.units import duration

_LEAST_STILL_NS = 5 * SECOND_NS
_STILL_IN_STEPS = 2
_PLANNED = {"checkpoint": Cause.CHECKPOINT, "evaluation": Cause.EVALUATION, "compile": Cause.COMPILE}
_PLANNED_SHARE = 0.1  # of the wall time; planned work that takes less is no stall
_LOADER_WAIT = "_try_get_data"  # a DataLoader waits here for its processes, which may well be working
_DEAD = (Condition.FAILED, Condition.VANISHED)


@dataclass(frozen=True, slots=True)
class _Scene:
    """A run at one moment, which is None for files."""

    job: Job
    moment_ns: int | None
    statuses: Mapping[str, Status]
    graph: WaitGraph
    usual_ns: int

    @property
    def still_ns(self) -> int:
        """A worker that has not moved for this long is blocked."""
        return max(_LEAST_STILL_NS, _STILL_IN_STEPS * self.usual_ns)

    def having(self, *conditions: Condition) -> list[Status]:
        return [status for status in self.statuses.values() if status.condition in conditions]

    def elapsed_ns(self, status: Status) -> int:
        """Since its last step, or since its process started."""
        if self.moment_ns is None or not status.worker.counts.live:
            return 0
        if status.pulse:
            return max(status.pulse.elapsed_ns + self.moment_ns - status.pulse.arrival_ns, 0)
        counts = status.worker.counts
        return max(self.moment_ns - max(counts.last_step_ns, counts.began_ns), 0)


def find_hangs(job: Job, earlier: Sequence[Finding]) -> Verdict:
    """Also the open stall of a worker that is slow, and not hung."""
    if ended_in_a_hang := _hang_before_the_end(job):
        return Verdict(ended_in_a_hang)
    scene = _scene_at(job, job.now_ns)
    if scene.having(*_DEAD) and not scene.having(Condition.RUNNING):
        return Verdict()  # what the others wait for is the death
    return _judge(scene)


def _scene_at(job: Job, moment_ns: int | None) -> _Scene:
    statuses = statuses_at(job.profile, moment_ns, job.patience)
    return _Scene(job, moment_ns, statuses, wait_graph(statuses), usual_step_ns(job.profile))


def _hang_before_the_end(job: Job) -> list[Finding]:
    """A job that hangs ends when a collective times out or someone kills it. The hang stays what was wrong with it."""
    ends = [
        ended_ns(worker) for worker in job.profile.workers.values() if worker.counts.error or worker.counts.vanished_ns
    ]
    if not ends or job.now_ns is None:
        return []
    scene = _scene_at(job, min(ends) - 1)
    if not any(status.pulse and status.pulse.settled_ns < min(ends) for status in scene.statuses.values()):
        return []
    if max(map(scene.elapsed_ns, scene.having(Condition.OVERDUE)), default=0) < scene.still_ns:
        return []
    hangs = [one for one in _judge(scene).findings if one.kind is FindingKind.HANG and one.share == 1]
    return [replace(one, sentence=f"{one.sentence} Since then {workers(len(ends))} ended.") for one in hangs]


def _judge(scene: _Scene) -> Verdict:
    culprits = scene.graph.culprits
    absent = [name for name in culprits if name not in scene.statuses]
    known = [scene.statuses[name] for name in culprits if name in scene.statuses]
    if not culprits:
        known = _suspects(scene)

    hung = [status for status in known if _is_hung(scene, status)]
    if hung:
        return Verdict([_hang(scene, hung)], _missing(absent))
    if absent:
        return _judge_absent(scene, absent)
    if slow := [status for status in known if _is_stalled(scene, status)]:
        return Verdict([_stall(scene, slow)])
    if not known and _all_wait_in_vain(scene):
        return Verdict([_stuck_collective(scene)])
    return Verdict(not_judged=_open_questions(scene))


def _suspects(scene: _Scene) -> list[Status]:
    """Where no worker is known to wait for another."""
    if silent := scene.having(Condition.SILENT):
        return silent
    overdue = [status for status in scene.having(Condition.OVERDUE) if not status.is_dump]
    if scene.graph.waits:
        return [status for status in overdue if status.name not in scene.graph.waits]
    if scene.having(Condition.RUNNING):
        return overdue

    # They may wait where no counter shows it. Then most are at one line, and those elsewhere are why.
    by_line = defaultdict(list)
    for status in overdue:
        by_line[status.line].append(status)
    crowd = max(by_line.values(), key=len, default=[])
    if len(overdue) < 2 * len(crowd) < 2 * len(overdue):
        return [status for status in overdue if status.line != crowd[0].line]
    return overdue


def _is_hung(scene: _Scene, status: Status) -> bool:
    if status.is_dump or status.condition is Condition.SILENT:
        return True
    if status.condition is Condition.CLOSED:
        return _waiters_are_blocked(scene)
    if status.condition is not Condition.OVERDUE:
        return False
    if scene.elapsed_ns(status) > scene.job.patience.hang_after_ns:
        return True

    pulse = status.pulse
    if pulse is None or pulse.phase in _PLANNED:
        return False
    culprit = scene.graph.culprits.get(status.name)
    if culprit and culprit.reason is not Reason.NOT_ISSUED:  # a thread that waits for a GPU spins, and so seems to move
        return is_settled(status, scene.still_ns)
    if any(frame.function.endswith(_LOADER_WAIT) for frame in status.frames):
        return False
    if not culprit and (is_starting(status.worker) or _may_be_idle(scene, status)):
        return False
    return pulse.still_ns >= scene.still_ns


def _is_stalled(scene: _Scene, status: Status) -> bool:
    if status.condition is not Condition.OVERDUE or is_starting(status.worker):
        return False
    if status.name not in scene.graph.culprits and _may_be_idle(scene, status):
        return False
    elapsed_ns = scene.elapsed_ns(status)
    if status.pulse and status.pulse.phase in _PLANNED:
        return elapsed_ns > _PLANNED_SHARE * (status.worker.counts.duration_ns + elapsed_ns)
    return elapsed_ns >= scene.still_ns


def _may_be_idle(scene: _Scene, status: Status) -> bool:
    """A server has nothing to do between requests, whereas a job that trains always has."""
    trains = "optimizer_ns" in scene.job.profile.steps.vitals
    return not trains and (status.pulse is None or not status.pulse.phase)


def _waiters_are_blocked(scene: _Scene) -> bool:
    return any(is_settled(scene.statuses[name], scene.still_ns) for name in scene.graph.waiters)


def _all_wait_in_vain(scene: _Scene) -> bool:
    """Every member has issued the collective, and none finishes it."""
    waiting = [scene.statuses[name] for name in scene.graph.waits]
    if not waiting or scene.having(Condition.RUNNING, Condition.STARTING):
        return False
    is_planned = any(status.pulse and status.pulse.phase in _PLANNED for status in waiting)
    least_ns = scene.job.patience.hang_after_ns if is_planned else 2 * scene.still_ns
    counted = any(status.pulse and status.pulse.groups for status in waiting)
    if not counted:  # then only a thread that stands still shows that it is one and the same wait
        return all(status.pulse and status.pulse.still_ns >= least_ns for status in waiting)
    return all(is_settled(status, least_ns) for status in waiting)


def _judge_absent(scene: _Scene, absent: Sequence[str]) -> Verdict:
    """A rank that hangs or has died often leaves no dump. But where most are missing, that says nothing."""
    waiter = scene.statuses[scene.graph.waiters[0]]
    if len(absent) > len(scene.statuses) or not _waiters_are_blocked(scene):
        return Verdict(not_judged=_missing(absent))
    if not waiter.is_dump and scene.elapsed_ns(waiter) <= scene.job.patience.hang_after_ns:
        return Verdict(not_judged=_missing(absent))

    wait = scene.graph.culprits[absent[0]].wait
    lack = "There is no dump of" if waiter.is_dump else "Nothing has come from"
    sentence = f"{lack} {listed(absent)}, while {wait.worker} waits in {wait.describe()}. {_extent(scene, [waiter])}"
    advice = "Check whether that process and its host are alive, and read its log."
    return Verdict([_finding(scene, [waiter], FindingKind.HANG, Cause.UNKNOWN, sentence, advice, absent)])


def _missing(absent: Sequence[str]) -> list[NotJudged]:
    if not absent:
        return []
    return [NotJudged(FindingKind.HANG, f"others may wait for {listed(absent)}, of which there is no data")]


def _open_questions(scene: _Scene) -> list[NotJudged]:
    reasons = []
    if unheard := [one.name for one in scene.having(Condition.UNKNOWN) if one.worker.counts.live and scene.moment_ns]:
        reasons.append(f"the daemon has not heard from {listed(unheard)} since it started")
    if overdue := [one for one in scene.having(Condition.OVERDUE) if not one.is_dump]:
        waited = duration(max(map(scene.elapsed_ns, overdue)))
        reasons.append(
            f"{listed([one.name for one in overdue])} finished no step for {waited}, and may be busy or idle"
        )
    return [NotJudged(FindingKind.HANG, reason) for reason in reasons]


def _hang(scene: _Scene, hung: Sequence[Status]) -> Finding:
    first = hung[0]
    names = [status.name for status in hung]
    cause, doing, advice = _explain(scene, first)
    sentence = f"{first.name} {doing}."
    if culprit := scene.graph.culprits.get(first.name):
        tail = "that its peers have finished" if culprit.reason is Reason.NOT_FINISHED else "that others wait in"
        blame = f"{culprit.reason.value} {culprit.wait.describe()} {tail}"
        sentence = f"{first.name} {doing}. It {blame}." if doing else f"{first.name} {blame}."
    if len(hung) > 1:
        sentence += f" {listed(names[1:])} {'is' if len(hung) == 2 else 'are'} at fault too."

    is_whole_run = len(hung) == len(scene.statuses) > 1 and not scene.graph.culprits
    finding = _finding(scene, hung, FindingKind.HANG, cause, f"{sentence} {_extent(scene, hung)}", advice, names)
    return replace(finding, workers=()) if is_whole_run else finding


def _explain(scene: _Scene, status: Status) -> tuple[Cause, str, str]:
    """A hung worker's cause, what it is doing, and the advice."""
    culprit = scene.graph.culprits.get(status.name)
    reason = culprit.reason if culprit else Reason.NOT_ISSUED
    if status.condition is Condition.SILENT:
        quiet = duration((scene.moment_ns or 0) - status.worker.counts.last_seen_ns)
        advice = "Its process is stopped, holds the GIL in native code, or is cut off. Try `py-spy dump` on its host."
        return Cause.STOPPED, f"has sent nothing for {quiet}", advice
    if status.condition is Condition.CLOSED:
        return Cause.STOPPED, "has ended in good order", "Give all ranks the same number of batches."
    if reason is Reason.NOT_FINISHED:
        return (
            Cause.UNKNOWN,
            "",
            "Its device or its link has probably failed. Look for Xid errors in dmesg on its host.",
        )
    if reason is not Reason.NOT_ISSUED:
        doing = f"is at {status.line}" if status.line and not status.is_dump else ""
        return Cause.UNKNOWN, doing, "All members of a group must issue the same collectives in the same order."
    if status.is_dump:
        return (
            Cause.UNKNOWN,
            "",
            "It is held up outside any collective. Read its log, or try `py-spy dump` on its host.",
        )

    advice = "`opcollector stacks RUN --now` shows what its other threads do."
    if status.pulse and status.pulse.still_ns >= scene.still_ns:
        doing = f"has not moved for {duration(status.pulse.still_ns)}{_place(status)}"
    else:
        doing = f"has been busy for {duration(scene.elapsed_ns(status))}{_place(status)}"
        advice = "If the job is meant to take so long between steps, raise the daemon's --hang-after."
    return _cause_of(status), doing, advice


def _stall(scene: _Scene, slow: Sequence[Status]) -> Finding:
    first = slow[0]
    is_whole_run = len(slow) == len(scene.statuses) > 1
    names = [] if is_whole_run else [status.name for status in slow]
    subject = "Every worker" if is_whole_run else listed(names)
    verb = "have" if len(names) > 1 else "has"
    sentence = f"{subject} {verb} been busy{_place(first)}. {_extent(scene, slow)}"
    limit = duration(scene.job.patience.hang_after_ns)
    advice = f"This is slow, and not hung so far. After {limit} it counts as a hang."
    return _finding(scene, slow, FindingKind.STALL, _cause_of(first), sentence, advice, names)


def _stuck_collective(scene: _Scene) -> Finding:
    waiting = [scene.statuses[name] for name in scene.graph.waits]
    wait = scene.graph.waits[waiting[0].name][0]
    sentence = f"Every member has issued {wait.describe()}, and none has finished it. {_extent(scene, waiting)}"
    advice = "Check the network between the hosts, and that all members pass tensors of the same size."
    return _finding(scene, waiting, FindingKind.HANG, Cause.LINK, sentence, advice, [])


def _finding(
    scene: _Scene,
    witnesses: Sequence[Status],
    kind: FindingKind,
    cause: Cause,
    sentence: str,
    advice: str,
    names: Sequence[str],
) -> Finding:
    """The first of `witnesses` gives the step and the line."""
    first = witnesses[0]
    goes_on = scene.having(Condition.RUNNING) and not scene.graph.waits
    elapsed_ns = scene.elapsed_ns(first)
    has_line = first.condition is Condition.OVERDUE and (not names or first.name in names)
    return Finding(
        kind,
        cause,
        sentence.strip(),
        advice,
        share=len(witnesses) / len(scene.statuses) if goes_on else 1.0,
        workers=tuple(names),
        since_step=None if first.is_dump else first.worker.counts.last_step + 1,
        line=first.line if has_line else "",
        evidence=Evidence("step_ns", elapsed_ns, scene.usual_ns, max(elapsed_ns - scene.usual_ns, 0))
        if elapsed_ns
        else Evidence(),
    )


def _cause_of(status: Status) -> Cause:
    phase = status.pulse.phase if status.pulse else ""
    if phase == "input":
        return Cause.INPUT
    return _PLANNED.get(phase, Cause.PYTHON if status.line else Cause.UNKNOWN)


def _place(status: Status) -> str:
    phase = status.pulse.phase if status.pulse else ""
    within = f" in the phase {phase}" if phase not in ("", "step") else ""
    return within + (f" at {status.line}" if status.line else "")


def _extent(scene: _Scene, witnesses: Sequence[Status]) -> str:
    """How long it has lasted, and how many it holds up."""
    sentences = []
    if elapsed_ns := scene.elapsed_ns(witnesses[0]):
        step = witnesses[0].worker.counts.last_step + 1
        what = "The start" if is_starting(witnesses[0].worker) else f"Step {step:,}"
        sentences.append(f"{what} has taken {duration(elapsed_ns)} so far.")
    if waiters := len(scene.graph.waiters):
        sentences.append(f"{workers(waiters)} {'waits' if waiters == 1 else 'wait'}.")
    return " ".join(sentences)
