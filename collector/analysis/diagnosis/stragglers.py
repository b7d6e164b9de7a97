"""Workers that are slower than their peers or have fallen silent, each with its cause."""

from collections.abc import Mapping

from collector.analysis.diagnosis.old_causes import Cause, Causes
from collector.analysis.diagnosis.peer_scores import PeerScore, PeerScores, score_workers
from collector.model.profile import Profile, StepCounts
from collector.model.units import duration
from collector.proto.v1.diagnosis_pb2 import StragglersResponse, WorkerScore
from collector.proto.v1.query_pb2 import Coverage

_PEERS = 5
_EXAMINED = 8
MIN_SILENCE_NS = 5 * 10**9
_MIN_SILENCE_STEPS = 5


def find_stragglers(profile: Profile, now_ns: int | None = None) -> StragglersResponse:
    """`now_ns` is the daemon's clock. Without it the profile is of files, whose times of arrival mean nothing."""
    return explain(profile, score_workers(profile), now_ns)


def workers_to_examine(scores: PeerScores) -> list[str]:
    """The few workers whose retained events `explain` wants. For other stragglers it makes do with the totals."""
    slow = [name for name, score in scores.workers.items() if score.slowness]
    if not slow or not scores.profiled:
        return []
    return sorted(slow, key=lambda name: (-scores.workers[name].score, name))[:_EXAMINED] + _typical_peers(scores)


def explain(profile: Profile, scores: PeerScores, now_ns: int | None) -> StragglersResponse:
    counts = {name: worker.counts for name, worker in profile.workers.items()}
    silent = _awaited(counts, now_ns) | _left_behind(counts, now_ns)
    causes = Causes(profile, _typical_peers(scores)) if workers_to_examine(scores) else None
    rows = []
    for name, worker in profile.workers.items():
        score, last_step = scores.workers.get(name, PeerScore(0, 0)), worker.counts.last_step
        row = WorkerScore(worker=name, score=round(score.score, 4), excess_ns=round(score.excess_ns))
        if last_step >= 0:
            row.last_step = last_step
        if name in silent:
            row.straggler, row.cause = True, "silent"
            when = f"after step {last_step}" if last_step >= 0 else "before it finished a step"
            row.sentence = f"{name} fell silent {when}, while other workers {silent[name]}."
        elif score.slowness:
            cause = causes.of(name, score.excess_ns, score.slowness) if causes else Cause("unknown", score.excess_ns)
            row.score = round(score.score * cause.excess_ns / max(score.excess_ns, 1), 4)
            row.excess_ns = round(cause.excess_ns)
            row.straggler, row.since_step = True, score.slowness.since_step
            row.cause, row.op, row.op_excess_ns, row.line = cause.name, cause.op, round(cause.op_excess_ns), cause.line
            row.sentence = _sentence(row)
        rows.append(row)
    rows.sort(key=lambda row: (not row.straggler, -row.score, row.worker))
    return StragglersResponse(workers=rows, judged=scores.judged, coverage=_coverage(profile, scores))


def _typical_peers(scores: PeerScores) -> list[str]:
    def distance(name: str) -> tuple[bool, float, str]:
        return scores.workers[name].slowness is not None, abs(scores.workers[name].score), name

    ranked = sorted(scores.workers, key=distance)[:_PEERS]
    return [name for name in ranked if not scores.workers[name].slowness] or ranked


def _left_behind(counts: Mapping[str, StepCounts], now_ns: int | None) -> dict[str, str]:
    """The workers that stopped while others went on, each with what those did."""
    if not counts:
        return {}
    front = max(one.last_step for one in counts.values())
    most_are_at_front = 2 * sum(one.last_step == front for one in counts.values()) >= len(counts)
    newest = max(counts.values(), key=lambda one: (one.last_step_ns, one.last_step))
    silent = {}
    for name, one in counts.items():
        patience_ns = _patience_ns(one)
        quiet = now_ns is None or now_ns - one.last_seen_ns > patience_ns
        outlived = now_ns is not None and newest.last_step_ns - one.last_seen_ns > patience_ns
        if quiet and most_are_at_front and one.last_step < front:
            silent[name] = f"went on to step {front}"
        elif outlived and one.last_step != newest.last_step:
            silent[name] = f"went on to step {newest.last_step}"
    return silent


def _awaited(counts: Mapping[str, StepCounts], now_ns: int | None) -> dict[str, str]:
    """The workers that have died without a word, if at least half of all say that they live and make no step."""
    waiting = sorted(one.waiting_since_ns for one in counts.values() if one.waiting_since_ns)
    if now_ns is None or not waiting or 2 * len(waiting) < len(counts):
        return {}
    return {
        name: "lived on and made no further step"
        for name, one in counts.items()
        if one.finished
        and not (one.waiting_since_ns or one.closed)
        and now_ns - max(waiting[len(waiting) // 2], one.last_seen_ns) > _patience_ns(one)
    }


def _patience_ns(counts: StepCounts) -> int:
    return max(MIN_SILENCE_NS, _MIN_SILENCE_STEPS * counts.duration_ns // max(counts.finished, 1))


def _sentence(row: WorkerScore) -> str:
    where = f" at {row.line}" if row.line else ""
    # The op's figure is of the retained steps alone, and so can be the larger.
    share = (
        f"takes {duration(row.op_excess_ns)} more" if row.op_excess_ns < row.excess_ns else "accounts for all of that"
    )
    op = f"{row.op}{where} {share}"
    reason = {
        "op": op if row.op else "its ops take longer",
        "input": "it waits for input" + (f"; {op}" if row.op else ""),
        "outside_ops": "the time is spent outside any op",
        "unknown": "capture some steps to see why",
    }[row.cause]
    return (
        f"{row.worker} has taken {duration(row.excess_ns)} a step longer than its peers ({row.score:.0%} of the step) "
        f"since step {row.since_step}: {reason}."
    )


def _coverage(profile: Profile, scores: PeerScores) -> Coverage:
    coverage = profile.noting(*scores.notes).coverage()
    if scores.steps:
        coverage.first_step, coverage.last_step, coverage.steps = scores.steps[0], scores.steps[-1], len(scores.steps)
        coverage.profiled_steps = coverage.steps * scores.profiled
    return coverage
