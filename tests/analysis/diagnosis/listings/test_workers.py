from dataclasses import replace

import numpy as np
import pytest

from collector.fold.builder import profile_of
from collector.model.profile import Profile
from collector.model.selection import select
from collector.model.tracing.events import EventBatch
from collector.model.tracing.ops import Op
from collector.proto.v1.query_pb2 import Selector
from tests.analysis.diagnosis.asking import stragglers_of
from tests.analysis.diagnosis.noise import crowded
from tests.analysis.diagnosis.runs import ALL_REDUCE, GAP, HEAD, LOAD, MS, NORM, cut_off, recordings, run_with, slow
from tests.analysis.diagnosis.simulation import simulate

SECOND = 1000 * MS


def flagged(profile, now_ns=None):
    return [row for row in stragglers_of(profile, now_ns).workers if row.straggler]


@pytest.mark.parametrize("workers", [2, 3, 9])
@pytest.mark.parametrize(
    ("where", "cause", "op", "line"),
    [(HEAD, "op", "matmul", "model.py:30:classify"), (LOAD, "input", "load", ""), (GAP, "outside_ops", "", "")],
)
def test_names_the_worker_the_cause_and_the_first_step(workers, where, cause, op, line):
    (found,) = flagged(run_with(slow({where: 20}, worker=1, since=10), workers=workers))
    assert (found.worker, found.cause, found.op, found.line, found.since_step) == ("w1", cause, op, line, 10)
    assert found.excess_ns == pytest.approx(20 * MS, rel=0.1)
    assert found.op_excess_ns == pytest.approx(20 * MS if op else 0, rel=0.1)
    assert found.score == pytest.approx(20 / 120, rel=0.1)
    assert all(part in found.sentence for part in ("w1", "step 10", op, line))


def test_without_events_the_op_comes_from_the_totals():
    (found,) = flagged(replace(run_with(slow({NORM: 20}, worker=2, since=12)), events=()))
    assert found.op == "norm"
    assert found.op_excess_ns == pytest.approx(20 * MS, rel=0.1)


def test_the_peers_of_a_straggler_score_about_zero():
    scores = [row.score for row in stragglers_of(run_with(slow({GAP: 90}, worker=0), workers=3)).workers]
    assert scores == pytest.approx([90 / 190, 0, 0], abs=0.02)


def test_several_stragglers_each_get_their_own_cause():
    faults = {2: {NORM: 30}, 5: {LOAD: 20}, 11: {GAP: 12}}
    found = flagged(run_with(lambda worker, _: faults.get(worker), workers=12))
    assert [(row.worker, row.cause) for row in found] == [("w2", "op"), ("w5", "input"), ("w11", "outside_ops")]


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(None, id="healthy"),
        pytest.param(slow({GAP: 5000}, worker=1, since=23), id="one pause"),
        pytest.param(slow({GAP: 50}, worker=1, until=16), id="recovered"),
        pytest.param(slow({NORM: 50}, since=12), id="all slower"),
        pytest.param(slow({NORM: 3}, worker=1), id="too small to matter"),
    ],
)
@pytest.mark.parametrize("noise", [0, 0.02])
def test_is_no_straggler(fault, noise):
    response = stragglers_of(run_with(fault, noise=noise))
    assert response.judged
    assert [row.straggler for row in response.workers] == [False] * 4


def test_one_pause_inside_an_op_does_not_take_the_blame():
    def fault(worker, step):
        return {GAP: 20, NORM: 3000 * (step == 20)} if worker == 1 else None

    assert [row.cause for row in flagged(run_with(fault))] == ["outside_ops"]


def test_says_when_there_are_too_few_steps():
    response = stragglers_of(run_with(slow({GAP: 50}, worker=1), steps=range(7)))
    assert not response.judged
    assert "too few steps" in response.coverage.notes[0]
    assert (response.workers[0].worker, response.workers[0].straggler) == ("w1", False)


@pytest.mark.parametrize("profile", [Profile(), run_with(workers=1)])
def test_no_peers_at_all(profile):
    assert "too few workers" in stragglers_of(profile).coverage.notes[0]


def test_a_synchronous_run_is_judged_on_its_profiled_steps():
    profile = run_with(slow({NORM: 20}, worker=3, since=42), steps=range(100), profiled=lambda step: step % 5 == 0)
    response = stragglers_of(profile)
    assert [(row.worker, row.since_step) for row in response.workers if row.straggler] == [("w3", 45)]
    assert response.coverage.steps == 20


def test_workers_that_count_steps_on_their_own_are_compared_too():
    quick = recordings(workers=3, steps=range(500, 530), synchronous=False, profiled=lambda _: False)
    (laggard,) = recordings(slow({GAP: 40}), workers=1, synchronous=False, profiled=lambda _: False)
    profile = heard(profile_of([*quick, replace(laggard, worker="late")]), {})
    assert [(row.worker, row.cause) for row in flagged(profile, 100 * SECOND)] == [("late", "unknown")]


def test_steps_that_a_restart_undid_do_not_count():
    first_life = recordings(slow({GAP: 50}, worker=0), steps=range(60))
    second_life = recordings(slow({GAP: 30}, worker=2, since=10), steps=range(10, 26), start_ns=10**11)
    assert [row.worker for row in flagged(profile_of([*first_life, *second_life]))] == ["w2"]


def test_waiting_in_two_collectives_at_once_counts_once():
    def twice(batch):
        rows = np.r_[np.arange(len(batch)), np.flatnonzero(batch.op_id == np.uint64(ALL_REDUCE.id))]
        return batch.take(rows)

    made = recordings(slow({NORM: 20}, worker=1))
    (found,) = flagged(profile_of(replace(one, events=[twice(batch) for batch in one.events]) for one in made))
    assert (found.cause, found.op) == ("op", "norm")
    assert found.excess_ns == pytest.approx(20 * MS, rel=0.1)


def test_an_annotation_in_which_peers_wait_does_not_hide_the_op():
    backward = Op("backward", "backward")

    def wrapped(batch):
        (last,) = np.flatnonzero(batch.op_id == np.uint64(ALL_REDUCE.id))
        times = (batch.column(name)[[last]] for name in ("start_ns", "duration_ns"))
        return EventBatch.of(batch.device, batch.step, [backward.id], *times)

    made = recordings(slow({NORM: 20}, worker=1))
    made = [replace(one, ops=[*one.ops, backward], events=[*one.events, *map(wrapped, one.events)]) for one in made]
    assert [(row.cause, row.op) for row in flagged(profile_of(made))] == [("op", "norm")]


def heard(profile, seconds):
    """As on a daemon that last heard from each worker at some second, by default the hundredth."""
    for name, worker in profile.workers.items():
        worker.counts.last_seen_ns = worker.counts.last_step_ns = seconds.get(name, 100) * SECOND
    return profile


def test_a_file_that_ends_early_is_a_silent_worker():
    made = recordings()
    (found,) = flagged(profile_of([cut_off(made[0], 17), *made[1:]]))
    assert (found.worker, found.cause, found.last_step) == ("w0", "silent", 17)


@pytest.mark.parametrize(("error", "silent"), [("", []), ("ValueError: nan", ["w0"])])
def test_a_worker_that_closed_early_is_silent_only_if_it_failed(error, silent):
    made = recordings()
    profile = heard(profile_of([cut_off(made[0], 17), *made[1:]]), {"w0": 1})
    profile.workers["w0"].counts.closed, profile.workers["w0"].counts.error = True, error
    assert [row.worker for row in flagged(profile, 200 * SECOND)] == silent


def test_a_live_worker_is_silent_only_after_a_while():
    made = recordings()
    profile = heard(profile_of([cut_off(made[0], 22), *made[1:]]), {})
    assert flagged(profile, 102 * SECOND) == []
    assert [row.worker for row in flagged(profile, 110 * SECOND)] == ["w0"]


def test_a_worker_is_not_silent_in_steps_before_it_stopped():
    made = recordings()
    profile = heard(profile_of([cut_off(made[0], 17), *made[1:]]), {"w0": 1})
    found = [flagged(select(profile, Selector(last_step=last), 0), 200 * SECOND) for last in (15, 20)]
    assert [[row.worker for row in rows] for rows in found] == [[], ["w0"]]


def test_most_workers_can_be_silent():
    made = recordings()
    profile = heard(profile_of([made[0], *(cut_off(one, 9) for one in made[1:])]), {"w0": 200})
    assert sorted(row.worker for row in flagged(profile, 200 * SECOND)) == ["w1", "w2", "w3"]


def test_a_run_that_ended_has_no_silent_worker_however_its_files_came_in():
    assert flagged(heard(run_with(), {"w0": 1, "w1": 500}), 10_000 * SECOND) == []


@pytest.mark.parametrize(
    ("waiting", "closed", "now", "silent"),
    [
        ("w1 w2 w3", "", 120, ["w0"]),
        ("w1 w2 w3", "", 107, []),  # its word may be on the way
        ("w1 w2 w3", "w0", 120, []),
        ("w0", "", 120, []),  # the first rank saves the model
        ("w0 w1 w2 w3", "", 120, []),
    ],
)
def test_of_a_run_that_hangs_the_worker_that_says_nothing_is_silent(waiting, closed, now, silent):
    profile = heard(run_with(), {})
    for name, worker in profile.workers.items():
        worker.counts.waiting_since_ns, worker.counts.closed = 105 * SECOND * (name in waiting), name in closed
    assert [row.worker for row in flagged(profile, now * SECOND)] == silent


def test_finds_one_slow_worker_in_a_thousand_amid_real_noise():
    rng = np.random.default_rng(0)
    assert flagged(simulate(rng, crowded(), 1000, 0.05)[0]) == []
    profile, _ = simulate(rng, crowded(), 1000, 0.05, since=36, slow_worker=0.15)
    assert [row.worker for row in flagged(profile)] == ["w0"]
