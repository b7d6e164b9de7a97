import numpy as np
import pytest

from collector.analysis.diagnosis.findings import Cause, FindingKind
from tests.analysis.diagnosis.live_runs import INPUT, PYTHON, LiveRun


@pytest.mark.parametrize(("workers", "since", "steps"), [(1, 0, 100), (4, 60, 150), (2, 500, 1500)])
def test_a_creep_is_a_drift_whenever_it_is_asked(workers, since, steps):
    run = LiveRun(workers, since + steps).with_routine()
    run.add(PYTHON, np.linspace(0, 40, steps), steps=slice(since, None))
    kinds = {one.kind for until in range(since + 10, since + steps, steps // 7) for one in run.findings(until)}
    assert kinds == {FindingKind.DRIFT}

    (found,) = run.findings()
    assert (found.cause, found.line, found.is_open) == (Cause.PYTHON, PYTHON.line, True)
    assert found.since_step == pytest.approx(since, abs=steps / 20)
    assert found.share == pytest.approx(40 / 140, rel=0.2)


def test_a_jump_within_a_drift_is_a_finding_of_its_own():
    run = LiveRun(2, 800).add(PYTHON, np.linspace(0, 30, 800)).add(INPUT, 40, steps=slice(300, None))
    assert {one.kind for one in run.findings()} == {FindingKind.DRIFT, FindingKind.REGRESSION}


def test_a_drift_that_was_mended_has_ended():
    (found,) = LiveRun(2, 400).add(PYTHON, np.linspace(0, 40, 300), steps=slice(300)).findings()
    assert (found.kind, found.until_step) == (FindingKind.DRIFT, 299)
