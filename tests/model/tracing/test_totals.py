import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from collector.model.ranges import Ranges
from collector.model.tracing.events import EventBatch
from collector.model.tracing.totals import Totals, merge_totals

events = st.lists(
    st.tuples(
        st.sampled_from([1, 5, 2**63, 2**64 - 1]), st.integers(0, 2**52), st.integers(0, 999), st.integers(0, 2**63 - 2)
    ),
    min_size=1,
    max_size=8,
)


def totals_of(rows):
    op_id, duration_ns, rest_ps, flops = zip(*rows, strict=True)
    batch = EventBatch.of("cpu:0", None, op_id, [0] * len(rows), duration_ns, duration_ps=rest_ps, flops=flops)
    return Totals.of_events(batch)


@given(events, events, events)
def test_merge_is_associative_and_commutative(a, b, c):
    a, b, c = map(totals_of, (a, b, c))
    assert a.merge(b) == b.merge(a)
    assert a.merge(b).merge(c) == a.merge(b.merge(c))


@given(st.lists(events, min_size=1, max_size=7))
def test_sums_are_exact_beyond_64_bits_and_below_a_nanosecond(parts):
    merged = merge_totals(map(totals_of, parts))
    for place, op_id in enumerate(merged.op_ids.tolist()):
        own = [row for part in parts for row in part if row[0] == op_id]
        times_ps = [ns * 1000 + ps for _, ns, ps, _ in own]
        assert (merged["total_ns"][place], merged["total_ps"][place]) == divmod(sum(times_ps), 1000)
        assert merged["min_ps"][place] == min(times_ps)
        assert merged["flops"][place] == sum(row[3] for row in own)
        assert merged["count"][place] == len(own)
    assert merged.sum("flops") == sum(row[3] for part in parts for row in part)


def test_merging_leaves_its_inputs_alone():
    one = Totals(np.array([1], np.uint64), {"count": np.array([2])})
    assert one.merge(one)["count"].tolist() == [4]
    assert one["count"].tolist() == [2]


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30))))
def test_ranges_behave_as_a_set(spans):
    ranges, plain = Ranges(), set()
    for first, last in spans:
        ranges.add(first, last)
        plain |= set(range(first, last + 1))
    assert {number for number in range(-1, 33) if number in ranges} == plain
    assert ranges.size == len(plain)
    for first, last in ((0, 0), (5, 17), (12, 40)):
        clipped = [n for low, high in ranges.within(first, last).spans() for n in range(low, high + 1)]
        assert clipped == sorted(plain & set(range(first, last + 1)))
    assert len(ranges.spans()) == len([number for number in plain if number - 1 not in plain])
