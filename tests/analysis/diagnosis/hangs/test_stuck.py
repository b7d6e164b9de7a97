from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from collector.analysis.diagnosis.findings import Verdict
from collector.analysis.diagnosis.hangs.stuck import find_hangs
from collector.model.selection import select
from collector.model.tiers import Tier
from collector.model.watching.pulses import GroupProgress
from collector.proto.v1.query_pb2 import Selector
from tests.analysis.diagnosis.hangs.scenes import EPOCH, SECOND, Scene, done, pending, waiting

OTHERS_WAIT = waiting([0, 1, 3], pending("0", 21))


def held_up_by_rank_2(seconds, **options):
    return Scene().steps(range(20)).hold(seconds, OTHERS_WAIT | waiting([2], done("0", 20), line=77, **options))


def test_a_rank_blocked_on_a_lock_is_named_with_its_line():
    (hang,) = held_up_by_rank_2(8).findings()
    assert (hang.kind.value, hang.workers, hang.line) == ("hang", ("rank-2",), "train.py:77:train")
    assert (hang.since_step, hang.until_step, hang.share) == (20, None, 1)
    assert "all_reduce #21 of group 0" in hang.sentence
    assert "3 workers wait" in hang.sentence


@pytest.mark.parametrize("step_seconds", [0.01, 0.5, 0.99])
def test_a_stopped_rank_is_named_within_ten_seconds(step_seconds):
    scene = Scene().steps(range(20), step_seconds)
    assert scene.hold(4, OTHERS_WAIT).verdicts() == []
    (hang,) = scene.hold(5, OTHERS_WAIT).findings()
    assert (hang.kind.value, hang.cause.value, hang.workers) == ("hang", "stopped", ("rank-2",))


def test_earlier_steps_of_a_run_that_hangs_have_no_hang():
    job = held_up_by_rank_2(60).job()
    earlier = select(job.profile, Selector(last_step=10), job.now_ns, Tier.NO_OPS)
    assert find_hangs(replace(job, profile=earlier), ()) == Verdict(not_judged=[])


def test_long_steps_are_no_silence():
    assert Scene().steps(range(20), 30).hold(80, {}).verdicts() == []


@pytest.mark.parametrize(
    ("options", "cause"), [({"moves": True}, "python"), ({"phase": "checkpoint"}, "checkpoint")], ids=str
)
def test_slow_is_a_stall_and_a_hang_only_after_the_limit(options, cause):
    (stall,) = held_up_by_rank_2(590, **options).findings()
    assert (stall.kind.value, stall.cause.value, stall.workers) == ("stall", cause, ("rank-2",))
    assert held_up_by_rank_2(610, **options).verdicts() == [("hang", [2])]
    assert held_up_by_rank_2(40, **options).verdicts(hang_after_ns=30 * SECOND) == [("hang", [2])]


def test_planned_work_below_a_tenth_of_the_wall_time_is_no_finding():
    scene = Scene(2).steps(range(500)).hold(20, waiting([0, 1], done("0", 500), phase="evaluation"))
    assert scene.verdicts() == []


def test_an_evaluation_with_collectives_is_no_hang_though_its_pulses_show_different_counters():
    scene = Scene(2).steps(range(20))
    for second in range(4, 60, 2):
        scene.now += 2
        scene.pulse(0, pending("0", 10 * second), moves=True)
        scene.pulse(1, pending("0", 10 * second + 5), moves=True)
        assert not [kind for kind, _ in scene.verdicts() if kind == "hang"]


@given(st.integers(2, 5), st.integers(2, 4), st.data())
def test_waits_are_followed_across_stages_and_replicas_to_the_one_rank_at_fault(stages, replicas, data):
    ranks = range(stages * replicas)
    culprit = data.draw(st.sampled_from(ranks))
    groups = {f"dp{stage}": tuple(ranks[stage * replicas : (stage + 1) * replicas]) for stage in range(stages)}
    pulses = {}
    for rank in ranks:
        stage, own_group = rank // replicas, f"dp{rank // replicas}"
        towards_culprit = rank + replicas * (1 if stage < culprit // replicas else -1)
        if rank == culprit:
            progress = [done(own_group, 5)]
        elif stage == culprit // replicas:
            progress = [pending(own_group, 6)]
        else:
            progress = [done(own_group, 5), GroupProgress("pp", 3, 3, "recv", (towards_culprit,))]
        pulses[rank] = (progress, {})
    scene = Scene(len(ranks), groups).steps(range(3)).hold(8, pulses)
    assert scene.verdicts() == [("hang", [culprit])]


def test_a_rank_that_has_not_finished_what_its_peers_have_is_at_fault_though_it_spins():
    pulses = waiting([0, 1, 3], pending("0", 22), moves=True) | waiting(
        [2], GroupProgress("0", 22, 20, "all_reduce"), moves=True
    )
    assert Scene().steps(range(20)).hold(12, pulses).verdicts() == [("hang", [2])]


def test_a_rank_that_issues_another_collective_is_at_fault():
    pulses = OTHERS_WAIT | waiting([2], pending("0", 21, "broadcast"))
    assert Scene().steps(range(20)).hold(12, pulses).verdicts() == [("hang", [2])]


def test_in_a_deadlock_the_rank_that_holds_up_the_most_is_at_fault():
    groups = {"a": (0, 1, 2, 3), "b": (0, 1, 2, 3)}
    pulses = waiting([0, 1, 3], pending("a", 5), done("b", 4)) | waiting([2], done("a", 4), pending("b", 5))
    assert Scene(groups=groups).steps(range(20)).hold(12, pulses).verdicts() == [("hang", [2])]


def test_a_collective_that_all_have_issued_accuses_nobody():
    (hang,) = Scene().steps(range(20)).hold(16, waiting(range(4), pending("0", 21))).findings()
    assert (hang.kind.value, hang.cause.value, hang.workers) == ("hang", "link", ())


def test_without_counters_the_phase_or_else_the_line_tells_who_waits():
    by_phase = waiting([0, 1, 3], phase="wait") | waiting([2])
    by_line = waiting([0, 1, 3], line=5) | waiting([2], line=77)
    for pulses in (by_phase, by_line):
        assert Scene(groups={}).steps(range(20)).hold(8, pulses).verdicts() == [("hang", [2])]


def test_a_worker_that_closes_a_step_before_the_others_is_nothing_unless_they_wait_for_it():
    scene = Scene().steps(range(20))
    scene.close(2)
    scene.steps([20], ranks=[0, 1, 3])
    assert scene.verdicts() == []
    assert scene.hold(12, OTHERS_WAIT).verdicts() == [("hang", [2])]
    for rank in (0, 1, 3):
        scene.close(rank)
    assert scene.hold(100, {}).verdicts() == []


def test_a_server_between_requests_is_not_judged_and_a_trainer_between_steps_hangs():
    server = Scene(1).steps(range(20)).hold(30, waiting([0], phase=""))
    verdict = find_hangs(server.job(), ())
    assert (list(verdict.findings), len(verdict.not_judged)) == ([], 1)
    trainer = Scene(1).steps(range(20), vitals=lambda *_: {"optimizer_ns": 1}).hold(8, waiting([0], phase=""))
    assert trainer.verdicts() == [("hang", [0])]


def test_a_worker_that_hangs_while_the_others_go_on_costs_its_own_share():
    scene = Scene(groups={}).steps(range(20)).steps(range(20, 40), ranks=[0, 1, 3])
    scene.pulse(2)
    (hang,) = scene.findings()
    assert (hang.workers, hang.share) == (("rank-2",), 0.25)


def test_silence_from_before_the_daemon_started_is_no_hang():
    verdict = find_hangs(Scene().steps(range(20)).hold(60, {}).job(listening_since_ns=EPOCH + 65 * SECOND), ())
    assert not verdict.findings
    assert "has not heard from" in verdict.not_judged[0].reason


def test_a_hang_stays_the_finding_after_the_waiters_have_timed_out():
    scene = held_up_by_rank_2(60)
    scene.close(1, "RuntimeError: Timed out waiting 60000ms for recv operation to complete")
    for rank in (0, 2, 3):
        scene.now += 0.1
        scene.vanish(rank)
    assert scene.hold(3600, {}).verdicts() == [("hang", [2])]
