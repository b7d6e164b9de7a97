from collections import Counter
from itertools import pairwise

from collector.fold.run_state import RunState
from collector.fold.worker_state import WorkerState
from collector.model.profile import StepCounts
from collector.server.background.watch.schedule import Schedule

SECOND = 10**9
START = 1_700_000_000 * SECOND


def watch(runs, live, seconds, look_ns):
    """Follows the watch's loop on a clock of its own. Returns when each look began, by run."""
    schedule, now_ns, looks = Schedule(), START, {name: [] for name in runs}
    while now_ns < START + seconds * SECOND:
        for name in live(now_ns):
            runs[name].changed_ns = runs[name].workers["w"].counts.last_step_ns = now_ns
        for name, lane in schedule.due(runs, now_ns):
            if schedule.has_budget(lane, now_ns):
                schedule.note_look(name, lane, runs[name].changed_ns, (now_ns, now_ns + look_ns), again=False)
                looks[name].append((now_ns - START) / SECOND)
                now_ns += look_ns
        now_ns += SECOND // 2
    return looks


def run_of(**counts):
    return RunState(workers={"w": WorkerState(StepCounts(finished=9, **counts))}, changed_ns=START)


def test_many_live_runs_all_get_their_turn_within_the_budget_and_one_that_stops_goes_first():
    runs = {name: run_of(connected_ns=START) for name in range(100)}
    looks = watch(runs, lambda now_ns: range(100 if now_ns < START + 200 * SECOND else 99), 300, SECOND // 10)
    assert sum(map(len, looks.values())) * 0.1 < 0.26 * 300
    assert max(later - earlier for own in looks.values() for earlier, later in pairwise(own)) < 70
    assert any(208 < moment < 212 for moment in looks[99])


def test_a_run_that_has_ended_is_soon_left_alone():
    (looks,) = watch({"r": run_of(closed=True)}, lambda _: (), 4000, SECOND // 10).values()
    by_period = Counter(moment > 910 for moment in looks)
    assert by_period[False] < 15
    assert by_period[True] == 0
