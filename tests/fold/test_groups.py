"""Folding many steps with one set of array calls gives what folding them one by one gives."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from collector.fold.fold import Fold
from collector.model.errors import InputError
from collector.model.history.steps import COLUMNS
from collector.model.recording import Recording, Step
from collector.model.tracing.events import EventBatch, StepId
from collector.model.tracing.ops import Kind, Op
from collector.proto.v1.batch_pb2 import Batch
from collector.proto.v1.journal_pb2 import Record
from collector.wire.contents import Contents
from collector.wire.limits import Limits
from collector.wire.validation import check_batch
from tests.recordings import MATMUL, batch, steps

OPS = [Op("compute"), Op("reduce", kind=Kind.COLLECTIVE), Op("read", kind=Kind.INPUT)]

# step or None, device, and each event's op and duration
parts = st.tuples(
    st.sampled_from([None, 0, 1, 2, 3]),
    st.sampled_from(["cpu:0", "gpu:0"]),
    st.lists(st.tuples(st.sampled_from(OPS), st.sampled_from([3, 200, 2**52])), min_size=1, max_size=3),
)
# step, start, duration, expected events, status code and vitals
ends = st.tuples(
    st.integers(0, 3),
    st.integers(0, 9),
    st.integers(0, 9),
    st.integers(0, 4),
    st.sampled_from([0, 0, 10]),
    st.sampled_from([{}, {"wait_ns": 5}, {"wait_ns": 7, "rss_bytes": 9}]),
)


def events_of(step, device, events):
    step_id = None if step is None else StepId(step, 2 * step)
    return EventBatch.of(device, step_id, [op.id for op, _ in events], range(len(events)), [ns for _, ns in events])


def step_of(step, start_ns, duration_ns, expected, code, vitals):
    return Step(StepId(step, 2 * step), start_ns, start_ns + duration_ns, 0, expected, code, vitals=vitals)


def outcome(recordings):
    fold = Fold()
    for recording in [Recording("w", ops=OPS), *recordings]:
        one = batch(recording, stream=0)
        fold.apply(Record(batch=one, arrival_ns=1), contents=check_batch(one, Limits()))
    run, recent = fold.runs["r"], fold.take_changes().recent["r"]
    worker, rows = run.workers["w"], recent.steps.merged()
    counts = worker.counts
    return {
        "totals": worker.totals,
        "counts": (counts.finished, counts.profiled, counts.failed, counts.incomplete),
        "time": (counts.duration_ns, counts.profiled_ns),
        "numbers": (run.step_numbers, worker.step_numbers),
        "rows": {name: rows[name].tolist() for name in COLUMNS},
        "vitals": {name: column.values.tolist() for name, column in rows.vitals.items()},
        "windows": sorted(recent.windows(), key=lambda window: window.first_step),
        "events": Counter((one.batch.step, *one.batch.column("duration_ns").tolist()) for one in recent.events()),
    }


@given(st.lists(parts, max_size=12), st.lists(ends, max_size=6))
def test_one_batch_gives_what_a_batch_for_each_part_gives(given_parts, given_ends):
    events = [events_of(*part) for part in given_parts * 2]  # so that groups have several members
    records = [step_of(*end) for end in given_ends]
    one_by_one = [*(Recording("w", events=[one]) for one in events), *(Recording("w", steps=[one]) for one in records)]
    assert outcome([Recording("w", events=events, steps=records)]) == outcome(one_by_one)


def test_steps_that_run_the_same_ops_are_one_group():
    (group,) = Contents.of_batch(batch(steps(range(100)))).events
    assert (len(group), len(group.joined), group.member(7).step) == (100, 200, (7, 7))


def test_a_sum_over_many_steps_does_not_wrap():
    fold = Fold()
    fold.apply(Record(batch=batch(steps(range(3000), {MATMUL: 2**52}))))
    assert fold.runs["r"].profile().totals().sum("total_ns") == 3000 * 2**52


def test_only_what_the_budgets_keep_is_worked_out_and_the_sums_stay():
    fold = Fold()
    fold.apply(Record(batch=batch(steps(range(1000), {MATMUL: 7}))))
    recent = fold.take_changes().recent["r"]
    assert [one.batch.step.number for one in recent.events(3)] == [997, 998, 999]
    spans = [(window.first_step, window.last_step, window.totals.sum("total_ns")) for window in recent.windows(4)]
    assert spans == [(0, 511, 512 * 7), (512, 995, 484 * 7), *((step, step, 7) for step in range(996, 1000))]


def member(ops, durations):
    zeros = {"width": 1, "data": bytes(len(ops))}
    columns = {"op": {"width": 1, "data": bytes(ops)}, "duration_ns": {"width": 1, "data": bytes(durations)}}
    return {"device": "d", "op_ids": np.array([1, 2], "<u8").tobytes(), "start_ns": zeros, **columns}


@pytest.mark.parametrize(
    ("later_members", "cause"),
    [
        ([member([0, 1], [1]), member([0, 1], [1, 1, 1])], "equal length"),
        ([member([0, 0], [1, 1])], "no event uses"),
        ([member([0, 2], [1, 1])], "column op"),
        ([member([], [])], "not empty"),
    ],
)
def test_each_member_of_a_group_is_validated(later_members, cause):
    with pytest.raises(InputError, match=cause):
        check_batch(Batch(run="r", worker="w", events=[member([0, 1], [1, 1]), *later_members]), Limits())
