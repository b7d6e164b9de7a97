import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from collector.model.tracing.intervals import NONE, Innermost, covered_ns, uncovered

INTERVALS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 15)), max_size=12)


def columns(intervals):
    starts = np.array([start for start, _ in intervals], np.int64)
    return starts, starts + np.array([length for _, length in intervals], np.int64)


def moments(starts, ends):
    return [moment for start, end in zip(starts, ends, strict=True) for moment in range(start, end)]


@given(INTERVALS, INTERVALS)
def test_lengths_and_differences_agree_with_sets_of_moments(some, others):
    some, others = columns(some), columns(others)
    assert covered_ns(*some) == len(set(moments(*some)))
    assert moments(*uncovered(*some, *others)) == sorted(set(moments(*some)) - set(moments(*others)))


@given(INTERVALS)
def test_the_innermost_event_is_the_last_to_begin_of_those_that_run(intervals):
    starts, ends = columns(intervals)
    pieces = Innermost(np.arange(len(starts)), starts, ends).cut(np.array([3]), np.array([50]))
    expected = []
    for moment in range(3, 50):
        running = [row for row in range(len(starts)) if starts[row] <= moment < ends[row]]
        expected.append(max(running, key=lambda row: (starts[row], -ends[row], row), default=NONE))
    assert np.repeat(pieces.row, pieces.length_ns).tolist() == expected
