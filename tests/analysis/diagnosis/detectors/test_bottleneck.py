import numpy as np
import pytest

from collector.analysis.diagnosis.diagnose import diagnose
from collector.analysis.diagnosis.findings import Cause, FindingKind
from collector.analysis.diagnosis.job import Job
from collector.formats.files import read_profile
from tests.analysis.diagnosis.live_runs import COMPILE, GC, INPUT, PYTHON, TRANSFER, LiveRun


def findings_of(profile):
    return diagnose(Job(profile)).findings


@pytest.mark.parametrize(
    ("activity", "cause", "line"),
    [
        (INPUT, Cause.INPUT, INPUT.line),
        (PYTHON, Cause.PYTHON, PYTHON.line),
        (GC, Cause.GC, ""),
        (TRANSFER, Cause.LINK, ""),
    ],
)
def test_what_takes_much_of_every_step_on_every_worker(activity, cause, line):
    (found,) = findings_of(LiveRun(4, 40).add(activity, 100).profile())
    assert (found.kind, found.cause, found.line, found.workers) == (FindingKind.BOTTLENECK, cause, line, ())
    assert found.share == pytest.approx(0.5, abs=0.04)


def test_recompiles_below_a_tenth_of_the_time():
    run = LiveRun(2, 200).add(COMPILE, 100, steps=slice(20, None, 20))
    run.vitals["recompiles"] = np.arange(200) % 20 == 0
    assert [(one.kind, one.cause) for one in findings_of(run.profile())] == [(FindingKind.BOTTLENECK, Cause.COMPILE)]


def test_a_regression_is_not_also_the_bottleneck_that_it_makes():
    findings = findings_of(LiveRun(4, 200).add(INPUT, 100, steps=slice(30, None)).profile())
    assert [one.kind for one in findings] == [FindingKind.REGRESSION]


def test_a_lean_job_has_none():
    assert findings_of(LiveRun().profile()) == []


def test_a_real_trace_of_small_kernels_is_bound_by_their_launches(traces):
    worst = findings_of(read_profile([traces / "pytorch/h100_bert.json.gz"], note=print))[0]
    assert (worst.kind, worst.cause) == (FindingKind.BOTTLENECK, Cause.LAUNCH)
    assert "modeling_bert.py" in worst.line
