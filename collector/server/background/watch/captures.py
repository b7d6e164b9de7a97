"""When a finding is worth the cost of profiling some steps."""

from collector.analysis.diagnosis.findings import Finding
from collector.fold.run_state import RunState
from collector.model.sampling import rate_at

CAPTURED_STEPS = 12  # enough for a verdict on a straggler, even if a few are lost
CAPTURE_GAP_SECONDS = 600

_URGENT_SHARE = 1 / 3  # steps that take half as long again


def is_worth_capturing(state: RunState, finding: Finding) -> bool:
    settings, since_step = state.settings, finding.since_step or 0
    has_been_captured = any(first >= since_step for first, _ in settings.captures)
    all_are_profiled = settings.profile_every == 1 or rate_at(settings.rates, since_step) == 1
    return not has_been_captured and not all_are_profiled and _is_affordable(state, finding)


def _is_affordable(state: RunState, finding: Finding) -> bool:
    """A costly finding always is. A small one waits until sampling has had as many steps as a capture takes.

    Captures for small findings, which a drifting machine causes often, then cost at most what the budget does.
    """
    _, rate = state.settings.rates[-1] if state.settings.rates else (0, 0.0)
    counts = [worker.counts for worker in state.workers.values()]
    cost_is_known = rate and any(own.profiled for own in counts)
    if finding.share >= _URGENT_SHARE or not cost_is_known:
        return True

    steps = max((own.finished for own in counts), default=0)
    if state.settings.captures:
        _, last_captured = state.settings.captures[-1]
        last_step = max((own.last_step for own in counts), default=0)
        steps = min(steps, last_step - last_captured)
    return steps * rate >= CAPTURED_STEPS
