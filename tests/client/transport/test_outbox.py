import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from collector.client.transport.outbox import Outbox
from collector.proto.v1.batch_pb2 import Batch

LIMIT = 8192


def piece(step, size):
    return Batch(steps=[{"step": {"index": step}, "status_message": "x" * size}]).SerializeToString()


def drain(outbox, after=0):
    batches = []
    while found := outbox.batch_after(after, 0, threading.Event()):
        after = found[0]
        batches.append(Batch.FromString(found[1]))
    return batches


@given(st.lists(st.sampled_from(["send", "ack", "reconnect"]) | st.integers(0, 3000), max_size=80))
def test_each_step_is_either_delivered_or_counted_as_dropped(actions):
    outbox, steps, cursor = Outbox("run", "worker", LIMIT), 0, 0
    on_the_way, received = [], {}

    def send():
        nonlocal cursor
        for batch in drain(outbox, cursor):
            cursor = batch.sequence.number
            assert batch.sequence.lowest_held <= min([cursor, *on_the_way])
            assert received.setdefault(cursor, batch).steps == batch.steps
            on_the_way.append(cursor)

    for action in actions:
        if action == "send":
            send()
        elif action == "ack" and on_the_way:
            outbox.acknowledge(on_the_way.pop(0))
        elif action == "reconnect":
            cursor, on_the_way[:] = 0, []
        elif isinstance(action, int):
            outbox.put([piece(steps, action)], (steps,))
            steps += 1
    while not outbox.is_empty():
        send()
        outbox.acknowledge(on_the_way.pop(0))

    delivered = [record.step.index for batch in received.values() for record in batch.steps]
    assert delivered == sorted(set(delivered))
    reported = max((batch.dropped_steps for batch in received.values()), default=0)
    assert reported == outbox.dropped_steps == steps - len(delivered)
    assert outbox.wait_until_sent(0) == (not reported)


def test_a_step_in_several_pieces_is_dropped_as_a_whole():
    outbox = Outbox("run", "worker", LIMIT)
    for step in (0, 0, 0, 1, 1):
        outbox.put([piece(step, 1500)], (step,))
    kept = []
    while batches := drain(outbox):
        outbox.acknowledge(batches[0].sequence.number)
        kept += [record.step.index for record in batches[0].steps]
    assert (kept, outbox.dropped_steps) == ([1, 1], 1)


def test_a_step_that_never_ends_stays_within_the_bound():
    outbox = Outbox("run", "worker", LIMIT)
    for _ in range(100):
        outbox.put([piece(0, 1000)], (0,))
    assert sum(batch.ByteSize() for batch in drain(outbox)) < LIMIT
    assert outbox.dropped_steps == 1


def test_definitions_outlive_dropped_steps_and_go_first_and_once():
    outbox, definition = Outbox("run", "worker", LIMIT), Batch(ops=[{"name": "op"}]).SerializeToString()
    for step in range(20):
        outbox.define([definition])
        outbox.put([piece(step, 1000)], (step,))
    batches = drain(outbox)
    outbox.define([definition])
    assert outbox.dropped_steps
    assert [len(batch.ops) for batch in drain(outbox)] == [1] + [0] * (len(batches) - 1)


def test_while_more_is_coming_only_full_batches_go_out():
    outbox, going_on = Outbox("r", "w", 40_000), threading.Event()
    outbox.fill_batches()
    outbox.put([b"a" * 6000], (0,))
    assert outbox.batch_after(0, 0, going_on) is None
    outbox.put([b"b" * 6000], (1,))
    assert outbox.batch_after(0, 0, going_on)[1].endswith(b"a")
    assert outbox.batch_after(1, 0, going_on) is None
    outbox.wake()
    assert outbox.batch_after(1, 0, going_on)[1].endswith(b"b")


@pytest.mark.parametrize(("copies", "retried"), [(1, 2), (2, 0)])
def test_a_refused_batch_is_tried_in_pieces_unless_a_copy_may_have_been_counted(copies, retried):
    outbox = Outbox("run", "worker", LIMIT)
    for step in range(2):
        outbox.put([piece(step, 10)], (step,))
    for _ in range(copies):
        (sent,) = drain(outbox)
    outbox.acknowledge(sent.sequence.number, refused=True)
    assert len(drain(outbox)) == retried
