import pytest

from collector.analysis.diagnosis.findings import FindingKind
from tests.analysis.diagnosis.live_runs import ALL, EXTRA_OPS, MICROBATCHES, MS, PYTHON, TRANSFER, LiveRun


def found_in(run):
    return [(one.kind, one.workers) for one in run.findings()]


def test_the_share_of_a_long_stage_is_what_an_even_split_gains():
    run = LiveRun(8, 40, stages=4).add(EXTRA_OPS, 60, workers=[6, 7])
    even = LiveRun(8, 40, stages=4).add(EXTRA_OPS, 15)
    gain = 1 - even.profile().steps["duration_ns"].sum() / run.profile().steps["duration_ns"].sum()
    assert found_in(run) == [(FindingKind.STAGE, ("rank-6", "rank-7"))]
    assert run.findings()[0].share == pytest.approx(gain, rel=0.1)


def test_with_known_microbatches_slow_transfers_do_not_pass_for_work_of_the_stages():
    def run_with(ms, workers):
        run = LiveRun(4, 40, stages=2).add(TRANSFER, 40).add(EXTRA_OPS, ms, workers=workers)
        run.vitals["microbatches"] = MICROBATCHES
        return run

    run, even = run_with(60, [2, 3]), run_with(30, ALL)
    gain = 1 - even.profile().steps["duration_ns"].sum() / run.profile().steps["duration_ns"].sum()
    assert run.findings()[0].share == pytest.approx(gain, rel=0.1)


def test_a_worker_is_compared_within_its_stage():
    run = LiveRun(8, 60, stages=2).add(EXTRA_OPS, 50, workers=slice(4, None)).add(PYTHON, 30, workers=1)
    assert found_in(run) == [
        (FindingKind.STAGE, ("rank-4", "rank-5", "rank-6", "rank-7")),
        (FindingKind.STRAGGLER, ("rank-1",)),
    ]


def test_a_slow_worker_does_not_make_its_stage_long():
    assert found_in(LiveRun(4, 60, stages=2).add(PYTHON, 50, workers=3)) == [(FindingKind.STRAGGLER, ("rank-3",))]


def test_the_only_worker_of_a_stage_that_turns_slow_is_a_straggler_from_the_first():
    run = LiveRun(3, 100, stages=3).add(PYTHON, 40, workers=1, steps=slice(50, None))
    found = [[(one.kind, one.workers) for one in run.findings(until)] for until in (57, 70, 100)]
    assert found == [[(FindingKind.STRAGGLER, ("rank-1",))]] * 3


def test_even_stages_are_no_finding():
    assert found_in(LiveRun(8, 100, stages=4).with_routine()) == []


def overlapping_better_than_stated(steps):
    """Its steps are shorter than a replay with the stated number of micro-batches."""
    run = LiveRun(4, steps, stages=2)
    run.vitals["microbatches"] = 2
    return run


def test_a_delay_wins_back_no_more_than_the_step_has_lost():
    run = overlapping_better_than_stated(60).add(PYTHON, 80, workers=3)
    (found,) = run.findings()
    step_ms = run.profile().steps["duration_ns"].mean() / MS
    # Without the delay, the replay has 95 ms for one stage and half of that for the other.
    assert found.share == pytest.approx(1 - 1.5 * 95 / step_ms, rel=0.1)


def test_the_end_of_a_hidden_delay_is_no_regression():
    run = LiveRun(8, 100, stages=2, noise=0.005)
    run.vitals["microbatches"] = 4
    run.add(TRANSFER, 12).add(PYTHON, 120, workers=[0, 4], steps=slice(40))
    assert FindingKind.REGRESSION not in [one.kind for one in run.findings()]
