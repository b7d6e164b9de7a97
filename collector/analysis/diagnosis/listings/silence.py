"""Workers that stopped sending steps while the others went on, or waited."""

from collections.abc import Mapping

from collector.model.profile import Profile, StepCounts

_MIN_SILENCE_NS = 5 * 10**9
_MIN_SILENCE_STEPS = 5


def silent_workers(profile: Profile, now_ns: int | None) -> dict[str, str]:
    """Each with what the others did. One that has closed without an error is done, and not silent."""
    counts = {name: worker.counts for name, worker in profile.workers.items()}
    silent = _awaited(counts, now_ns) | _left_behind(counts, now_ns)
    return {name: what for name, what in silent.items() if counts[name].error or not counts[name].closed}


def _left_behind(counts: Mapping[str, StepCounts], now_ns: int | None) -> dict[str, str]:
    if not counts:
        return {}
    front = max(one.last_step for one in counts.values())
    most_are_at_front = 2 * sum(one.last_step == front for one in counts.values()) >= len(counts)
    newest = max(counts.values(), key=lambda one: (one.last_step_ns, one.last_step))

    silent = {}
    for name, one in counts.items():
        patience_ns = _patience_ns(one)
        is_quiet = now_ns is None or now_ns - one.last_seen_ns > patience_ns
        was_outlived = now_ns is not None and newest.last_step_ns - one.last_seen_ns > patience_ns
        if is_quiet and most_are_at_front and one.last_step < front:
            silent[name] = f"went on to step {front}"
        elif was_outlived and one.last_step != newest.last_step:
            silent[name] = f"went on to step {newest.last_step}"
    return silent


def _awaited(counts: Mapping[str, StepCounts], now_ns: int | None) -> dict[str, str]:
    """The workers that have died without a word, if at least half of all say that they live and make no step."""
    waiting_since_ns = sorted(one.waiting_since_ns for one in counts.values() if one.waiting_since_ns)
    if now_ns is None or not waiting_since_ns or 2 * len(waiting_since_ns) < len(counts):
        return {}
    most_wait_since_ns = waiting_since_ns[len(waiting_since_ns) // 2]

    silent = {}
    for name, one in counts.items():
        has_spoken = one.waiting_since_ns or one.closed
        quiet_ns = now_ns - max(most_wait_since_ns, one.last_seen_ns)
        if one.finished and not has_spoken and quiet_ns > _patience_ns(one):
            silent[name] = "lived on and made no further step"
    return silent


def _patience_ns(counts: StepCounts) -> int:
    mean_step_ns = counts.duration_ns // max(counts.finished, 1)
    return max(_MIN_SILENCE_NS, _MIN_SILENCE_STEPS * mean_step_ns)
