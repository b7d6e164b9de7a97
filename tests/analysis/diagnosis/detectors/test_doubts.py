import pytest

from collector.analysis.diagnosis.diagnose import diagnose
from collector.analysis.diagnosis.job import Job
from tests.analysis.diagnosis.live_runs import EXTRA_OPS, RUNQUEUE, LiveRun


def notes_on(run):
    return [one.reason for one in diagnose(Job(run.profile())).not_judged]


def test_load_that_is_too_light_for_a_finding_is_no_all_clear():
    run = LiveRun(4, 150, noise=0.001).add(RUNQUEUE, 12, steps=slice(100, None))
    assert run.findings() == []
    assert notes_on(run) == ["steps have been 12% longer since step 100, which looks like load from other processes"]


def test_a_rise_is_told_before_its_fault_can_be():
    run = LiveRun(4, 115, noise=0.001)
    for worker in range(4):
        run.add(EXTRA_OPS, 30, workers=worker, steps=slice(100 + worker, None, 4))
    assert run.findings() == []
    assert notes_on(run) == ["steps have been 30% longer since step 100, and no fault explains that yet"]


@pytest.mark.parametrize(
    ("activity", "ms", "steps"), [(RUNQUEUE, 12, slice(60, 100)), (EXTRA_OPS, 30, slice(60, None))]
)
def test_a_rise_that_has_ended_or_has_a_finding_leaves_no_doubt(activity, ms, steps):
    assert notes_on(LiveRun(4, 150).add(activity, ms, steps=steps)) == []
