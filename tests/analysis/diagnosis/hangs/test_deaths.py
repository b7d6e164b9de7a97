import pytest

from tests.analysis.diagnosis.hangs.scenes import Scene, pending, waiting

LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"


def ending(*ends):
    """Each end is a rank and its error, which is None if it vanishes."""
    scene = Scene().steps(range(20), vitals=lambda *_: {"rss_bytes": 99 << 20, "memory_limit_bytes": 100 << 20})
    for rank, error in ends:
        scene.now += 0.1
        scene.vanish(rank) if error is None else scene.close(rank, error)
    return scene


def test_a_killed_rank_is_named_with_its_memory_while_the_others_wait():
    (died,) = ending((2, None)).hold(4, waiting([0, 1, 3], pending("0", 21))).findings()
    assert (died.kind.value, died.workers, died.since_step, died.share) == ("died", ("rank-2",), 20, 1)
    assert "99.0 MiB of its 100 MiB" in died.sentence
    assert "want of memory" in died.advice


@pytest.mark.parametrize(
    ("ends", "at_fault"),
    [
        ([(2, None), (0, None), (1, None), (3, None)], [2]),
        ([(2, None), (0, LOST_PEER), (1, LOST_PEER), (3, None)], [2]),
        ([(0, LOST_PEER), (2, "ValueError: bad shape"), (1, None), (3, None)], [2]),
        ([(1, "ValueError: nan"), (2, "ValueError: nan"), (0, None), (3, LOST_PEER)], [1, 2]),
    ],
)
def test_those_that_end_because_another_has_are_not_accused(ends, at_fault):
    assert ending(*ends).hold(5, {}).verdicts() == [("died", at_fault)]


def test_a_peer_that_lost_its_connection_is_not_accused_while_the_killed_rank_is_still_unknown():
    scene = ending((2, LOST_PEER))
    assert scene.hold(1, {}).verdicts() == []
    scene.vanish(0)
    assert scene.hold(1, {}).verdicts() == []
    assert scene.hold(3, {}).verdicts() == [("died", [0])]


def test_a_lost_connection_is_the_finding_where_no_other_end_explains_it():
    assert ending((2, LOST_PEER)).hold(10, waiting([0, 1, 3], pending("0", 21))).verdicts() == [("died", [2])]


def test_the_exception_is_in_the_sentence():
    (died,) = ending((2, "ValueError: bad\nshape")).findings()
    assert "rank-2 ended after step 19 with ValueError: bad shape." in died.sentence


def test_two_ranks_that_vanish_beside_survivors_are_both_named():
    scene = ending((2, None), (3, None)).hold(6, waiting([0, 1], pending("0", 21)))
    assert scene.verdicts() == [("died", [2, 3])]


def test_of_ends_that_a_busy_daemon_sees_at_once_the_first_is_named_with_a_doubt():
    scene = Scene().steps(range(20))
    for rank in (2, 0, 1, 3):
        scene.now += 0.0001
        scene.vanish(rank)
    (died,) = scene.hold(5, {}).findings()
    assert died.workers == ("rank-2",)
    assert "cancelled" in died.advice


def test_a_job_that_the_user_interrupts_is_nothing():
    assert ending(*((rank, "KeyboardInterrupt") for rank in range(4))).hold(5, {}).verdicts() == []


def test_a_connection_that_ends_for_a_fork_is_no_death():
    scene = ending((2, None)).hold(2, {})
    assert scene.verdicts() == []
    scene.connect(2)
    assert scene.steps(range(20, 40)).verdicts() == []


def test_a_death_is_kept_though_the_job_is_back_before_anyone_asks():
    scene = ending((2, None), (0, None), (1, LOST_PEER), (3, None))
    for rank in scene.ranks:
        scene.start(rank)
    (died,) = scene.steps(range(15, 30)).findings()
    assert (died.workers, died.since_step, died.until_step) == (("rank-2",), 20, 20)
