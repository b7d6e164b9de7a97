import pytest

from collector.analysis.diagnosis.findings import Cause, FindingKind
from collector.model.tracing.ops import Frame
from tests.analysis.diagnosis.live_runs import CHECKPOINT, COMPILE, EVALUATION, GC, INPUT, MS, SLEEP, Activity, LiveRun


def every(period, first=None, stop=None):
    return slice(first or period, stop, period)


@pytest.mark.parametrize(
    ("activity", "cause"), [(CHECKPOINT, Cause.CHECKPOINT), (SLEEP, Cause.PYTHON), (GC, Cause.GC), (INPUT, Cause.INPUT)]
)
@pytest.mark.parametrize(("period", "ms"), [(5, 100), (23, 700)])
def test_a_worker_that_stops_all_every_so_often_is_named_with_its_line(activity, cause, period, ms):
    (found,) = LiveRun(4, 120).add(activity, ms, workers=2, steps=every(period, 30)).findings()
    assert (found.kind, found.cause, found.workers) == (FindingKind.STALL, cause, ("rank-2",))
    assert (found.line, found.since_step, found.until_step) == (activity.line, 30, None)
    assert found.share == pytest.approx(ms / (100 * period + ms), rel=0.1)
    assert found.evidence.excess_ns == pytest.approx(ms * MS, rel=0.1)
    assert set(found.evidence.steps) <= set(range(30, 120, period))


@pytest.mark.parametrize(("ms", "causes"), [(400, []), (800, [Cause.EVALUATION])])
def test_planned_work_is_a_stall_only_above_a_tenth_of_the_time(ms, causes):
    run = LiveRun(2, 300).add(EVALUATION, ms, steps=every(50))
    assert sorted({one.cause for until in (52, 102, 300) for one in run.findings(until)}, key=str) == causes


def test_collections_on_one_worker_after_another_are_one_finding():
    run = LiveRun(8, 200)
    for worker in range(8):
        run.add(GC, 150, workers=worker, steps=every(80, 10 + 10 * worker))
    assert [(one.kind, one.cause, one.workers) for one in run.findings()] == [(FindingKind.STALL, Cause.GC, ())]


def test_stalls_that_have_ceased_have_ended():
    (found,) = LiveRun(2, 400).add(SLEEP, 300, workers=0, steps=every(10, stop=101)).findings()
    assert (found.since_step, found.until_step) == (10, 100)


@pytest.mark.parametrize(("ms", "found"), [(900, []), (9000, [(("rank-1",), 77, 77)])])
def test_a_single_pause_counts_if_it_is_costly(ms, found):
    findings = LiveRun().add(SLEEP, ms, workers=1, steps=77).findings()
    assert [(one.workers, one.since_step, one.until_step) for one in findings] == found


def test_the_first_compile_is_no_stall():
    assert LiveRun().add(COMPILE, 90_000, steps=0).add(SLEEP, 9000, steps=1).findings() == []


def test_checkpoints_from_the_first_step_on_are_a_stall_since_then():
    (found,) = LiveRun(2, 50).add(CHECKPOINT, 600, workers=1, steps=slice(0, None, 10)).findings()
    assert (found.cause, found.since_step) == (Cause.CHECKPOINT, 0)


def test_checkpoints_are_found_where_only_windows_hold_them():
    (found,) = LiveRun(8, 1090).add(CHECKPOINT, 3000, workers=0, steps=every(100)).findings(budget=1200)
    assert (found.cause, found.workers, found.is_open) == (Cause.CHECKPOINT, ("rank-0",), True)
    assert found.share == pytest.approx(30 / 130, rel=0.1)


@pytest.mark.parametrize(("ms", "causes"), [(80, []), (300, [Cause.CHECKPOINT])])
def test_a_checkpoint_that_no_phase_marks_is_known_by_its_stack(ms, causes):
    saving = Activity((*SLEEP.frames, Frame("torch/serialization.py", 9, "_save")))
    assert [one.cause for one in LiveRun(2, 100).add(saving, ms, workers=0, steps=every(10)).findings()] == causes


@pytest.mark.parametrize(("ms", "kinds"), [(1, []), (20, [FindingKind.STALL])])
def test_the_jitter_of_very_short_steps_is_no_stall(ms, kinds):
    run = LiveRun(1, 120)
    run.ms = {activity: times_ms / 1000 for activity, times_ms in run.ms.items()}
    run.transfer_ms /= 1000
    assert [one.kind for one in run.add(SLEEP, ms, steps=every(12)).findings()] == kinds


@pytest.mark.parametrize("profiled", [62, 63])
def test_a_checkpoint_in_or_beside_a_profiled_step_counts(profiled):
    run = LiveRun(4, 97).add(CHECKPOINT, 200, workers=3, steps=slice(47, None, 15))
    run.profiled = [profiled]
    (found,) = run.findings()
    assert (found.kind, found.evidence.steps) == (FindingKind.STALL, (47, 62, 77, 92))
    assert found.share == pytest.approx(200 / 1700, rel=0.1)
