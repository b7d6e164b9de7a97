import numpy as np

from collector.analysis.diagnosis.step_times import StepTimes
from collector.model.history.steps import StepRows
from collector.server.web.step_charts import heat_map, op_history, step_time


def times_of(durations):
    """By worker and step; 0 is a step that the worker did not report."""
    worker, step = (index.ravel() for index in np.indices(durations.shape))
    columns = {"worker": worker, "step": step, "start_ns": step, "duration_ns": durations.ravel()}
    return StepTimes.of(StepRows.of(columns | {"finished": durations.ravel() > 0}))


def test_thinning_a_long_run_keeps_its_range_and_its_worst_step():
    durations = np.full((3, 10_000), 100)
    durations[1, 4321] = 900
    [series] = step_time(times_of(durations))
    assert len(series["ns"]) <= 500 and set(series["ns"]) == {100}
    assert (series["first"][0], series["last"][-1]) == (0, 9999)
    [place] = np.flatnonzero(np.array(series["high_ns"]) == 900)
    assert series["first"][place] <= 4321 <= series["last"][place]


def test_heat_map_compares_with_workers_it_does_not_show_and_leaves_gaps_empty():
    durations = np.full((5, 240), 100)
    durations[4] = 150
    durations[2, 120:] = 0
    drawn = heat_map(times_of(durations), False, {4: "slow", 2: "gone"})
    assert drawn["workers"] == ["slow", "gone"]
    assert drawn["percent"] == [[50] * 120, [0] * 60 + [None] * 60]


def test_thinned_op_history_weighs_windows_by_their_steps():
    drawn = op_history([(step, step, 10, 1) if step % 2 else (step, step, 90, 3) for step in range(1000)])
    assert drawn["ns"] == [25] * 500
    assert (drawn["first"][1], drawn["last"][1]) == (2, 3)
