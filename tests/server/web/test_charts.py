import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from collector.analysis.diagnosis.steps.table import StepTable
from collector.model.history.steps import StepRows, merge_steps, worker_key
from collector.model.profile import Profile, Worker
from collector.server.web.charts.heat_map import HeatMap
from collector.server.web.charts.lines import step_time, usual_top
from collector.server.web.charts.thinning import Groups
from collector.server.web.labels import distinct_labels


def table_of(durations):
    """By worker and step; 0 is a step that the worker did not report."""
    names = [f"w{place}" for place in range(len(durations))]
    worker, step = (index.ravel() for index in np.indices(durations.shape))
    keys = np.array([worker_key(name) for name in names], np.uint64)
    start_ns = step * 10**6
    columns = {"worker": keys[worker], "index": step, "step": step, "last_step": step, "start_ns": start_ns}
    columns |= {"finish_ns": start_ns + durations.ravel(), "finished": durations.ravel() > 0}
    rows = merge_steps([StepRows.of(columns, {"between_ns": np.zeros(durations.size)})])
    return StepTable.of(Profile(workers=dict.fromkeys(names, Worker()), steps=rows))


def test_thinning_a_long_run_keeps_its_range_and_its_worst_step():
    durations = np.full((3, 10_000), 100)
    durations[1, 4321] = 900
    table = table_of(durations)
    [series] = step_time(table, table.step_ns)
    assert len(series["values"]) <= 500 and set(series["values"]) == {100}
    assert (series["first"][0], series["last"][-1]) == (0, 9999)
    [place] = np.flatnonzero(np.array(series["high"]) == 900)
    assert series["first"][place] <= 4321 <= series["last"][place]


def test_the_axis_cuts_off_a_warm_up_but_not_a_level_that_lasts():
    assert usual_top([{"values": [5000] + [100] * 99}]) == 300
    assert usual_top([{"values": [5000] + [100] * 96 + [1000] * 3}]) == 1200


def test_heat_map_compares_with_workers_it_does_not_show_and_leaves_gaps_empty():
    durations = np.full((5, 240), 100)
    durations[4] = 150
    durations[2, 120:] = 0
    table = table_of(durations)
    drawn = HeatMap.of(table, table.step_ns).chart(["w4", "w2"])
    assert drawn["workers"] == ["w4", "w2"]
    assert drawn["percent"] == [[50] * 120, [0] * 60 + [None] * 60]


def test_thinned_means_weigh_windows_by_their_steps():
    steps = np.arange(1000)
    groups = Groups.of(steps, steps)
    assert groups.means(np.where(steps % 2, 10.0, 30.0), np.where(steps % 2, 1, 3)).tolist() == [25] * 500
    assert (groups.first[1], groups.last[1]) == (2, 3)


@given(st.sets(st.lists(st.sampled_from(["a" * 30, "b", "c"]), max_size=6).map("".join), max_size=12))
def test_labels_are_short_and_distinct_and_leave_short_names_alone(names):
    labels = distinct_labels(names, 20)
    assert len(set(labels.values())) == len(names)
    assert all(len(label) <= 25 and (len(name) > 20 or label == name) for name, label in labels.items())
