import numpy as np
import pytest

from collector.analysis.diagnosis.findings import FindingKind
from tests.analysis.diagnosis.live_runs import EXTRA_OPS, INPUT, MIB, LiveRun

STEPS = np.arange(300)


def with_growth(mib, workers=1, vital="rss_bytes"):
    run = LiveRun(4, len(STEPS))
    run.vitals[vital] = run.vitals["rss_bytes"].astype(float)
    run.vitals[vital][workers] += mib * MIB
    return run


@pytest.mark.parametrize("vital", ["rss_bytes", "device_allocated_bytes"])
def test_a_leak_is_found_within_50_steps(vital):
    run = with_growth(np.maximum(STEPS - 70, 0), vital=vital)
    for until in (120, 300):
        (found,) = run.findings(until)
        assert (found.kind, found.workers, found.share) == (FindingKind.LEAK, ("rank-1",), 0)
        assert (found.evidence.vital, found.since_step) == (vital, pytest.approx(70, abs=3))


def test_it_says_when_the_limit_will_be_reached():
    run = with_growth(2 * STEPS, slice(None))
    run.vitals["memory_limit_bytes"] = 2100 * MIB  # 500 steps of 0.1 s from now
    (found,) = run.findings()
    assert found.workers == ()
    assert float(found.sentence.removesuffix(" s.").split()[-1]) == pytest.approx(50, rel=0.1)


@pytest.mark.parametrize(
    "mib",
    [
        pytest.param(400 * (1 - np.exp(-STEPS / 20)), id="a cache fills up"),
        pytest.param(300 * (STEPS >= 100), id="one allocation"),
        pytest.param(3 * (STEPS % 20), id="it is freed again"),
        pytest.param(STEPS / 100, id="too slow to matter"),
    ],
)
def test_is_no_leak(mib):
    run = with_growth(mib)
    assert [until for until in (40, 70, 120, 200, 300) if run.findings(until)] == []


def leaking_and_slow(activity, ms, workers=1, since=70):
    run = with_growth(4 * np.maximum(STEPS - 70, 0))
    return run.add(activity, ms, workers=workers, steps=slice(since, None))


def test_the_time_that_it_takes_to_fill_the_memory_is_no_second_fault():
    (found,) = leaking_and_slow(EXTRA_OPS, 10).findings()
    assert (found.kind, found.workers, found.line) == (FindingKind.LEAK, ("rank-1",), EXTRA_OPS.line)
    assert float(found.sentence.split("Filling that memory takes ")[1].split()[0]) == pytest.approx(10, rel=0.1)


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(leaking_and_slow(EXTRA_OPS, 40), id="too slow for that"),
        pytest.param(leaking_and_slow(INPUT, 10), id="for another reason"),
        pytest.param(leaking_and_slow(EXTRA_OPS, 10, workers=2), id="another worker"),
        pytest.param(leaking_and_slow(EXTRA_OPS, 10, since=20), id="before the leak"),
    ],
)
def test_another_straggler_stays(run):
    assert [one.kind for one in run.findings()] == [FindingKind.STRAGGLER, FindingKind.LEAK]
