"""A run with a backlog has only a little of it ahead of other runs."""

import asyncio

from collector.server.ingest.turns import Turns, work_us
from tests.recordings import batch, steps

BACKLOG = batch(steps(range(3000)))
HEAVY, LIGHT = (work_us(one, one.ByteSize()) for one in (BACKLOG, batch(steps([0]))))


async def granted(turns, wishes):
    tasks = [asyncio.create_task(turns.take(run, work)) for run, work in wishes]
    await asyncio.sleep(0)
    return tasks, [task.done() for task in tasks]


async def test_a_quiet_run_passes_any_number_of_backlogs():
    turns = Turns()
    wishes = [("a", HEAVY), ("a", HEAVY), ("b", HEAVY), ("c", HEAVY), ("d", HEAVY), ("quiet", LIGHT)]
    tasks, done = await granted(turns, wishes)
    assert done == [True, False, True, True, False, True]

    tasks[0].result()()
    await tasks[4]  # it has waited longer than the second batch of "a"
    assert not tasks[1].done()
    tasks[2].result()()
    await tasks[1]


async def test_a_cancelled_wait_takes_nothing_with_it():
    turns = Turns()
    (first, cancelled, last), _ = await granted(turns, [("a", HEAVY)] * 3)
    first.result()()
    cancelled.cancel()  # its turn has come, but it has not run yet
    await last
