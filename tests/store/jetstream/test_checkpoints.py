"""Checkpoints in the object store, and the fence around them."""

import asyncio
import io
from datetime import timedelta

import pytest

from collector.demo.nats_servers import running_nats
from collector.fold.fold import State
from collector.store.checkpoints import Checkpoint
from collector.store.jetstream import objects as objects_module
from collector.store.jetstream.checkpoints import CheckpointObjects
from collector.store.jetstream.connection import connect, with_retries
from collector.store.jetstream.objects import Objects
from collector.store.jetstream.roster import FencedError, Holder, Roster
from collector.store.packing import Packed

pytestmark = pytest.mark.interop


@pytest.fixture
async def client(outside, tmp_path):
    outside("nats-server")
    with running_nats(tmp_path, 1) as (server,):
        async with connect(server.url) as connected:
            await with_retries(Objects(connected).create)
            await Roster(connected).create(8)
            yield connected


async def claimed(client, holder, partition=0):
    roster = Roster(client)
    await roster.change(lambda table: setattr(table.assignments[partition], "holder", Holder(holder, "0/1")))
    return CheckpointObjects(Objects(client), roster, partition, holder)


async def save(checkpoints, position):
    return await checkpoints.save(position, Packed(Checkpoint(position, State(folded_events=position))))


async def test_two_are_kept_and_the_journal_is_needed_from_the_older(client):
    checkpoints = await claimed(client, "a")
    assert [await save(checkpoints, position) for position in (5, 9, 14)] == [0, 5, 9]
    assert len(await Objects(client).names()) == 2
    assert (await (await claimed(client, "b")).load()).state.folded_events == 14


async def test_a_fenced_collector_can_neither_add_a_checkpoint_nor_remove_one(client):
    older = await claimed(client, "older")
    await save(older, 5)
    newer = await claimed(client, "newer")
    await newer.load()
    await save(newer, 9)
    for position in (7, 20):
        with pytest.raises(FencedError):
            await save(older, position)
    assert (await (await claimed(client, "newer")).load()).position == 9
    assert await save(newer, 12) == 9
    assert len(await Objects(client).names()) == 2


async def test_a_damaged_checkpoint_gives_way_to_the_one_before(client):
    checkpoints, objects = await claimed(client, "a"), Objects(client)
    for position in (5, 9):
        await save(checkpoints, position)
    (newest,) = await objects.names("checkpoint.0.9.")
    await objects.put(newest, io.BytesIO(b"something else"))
    successor = await claimed(client, "b")
    assert (await successor.load()).position == 5
    assert await save(successor, 12) == 5


async def test_claims_made_at_once_all_hold(client):
    await asyncio.gather(*(claimed(client, f"holder-{number}", number) for number in range(8)))
    roster = Roster(client)
    await roster.refresh()
    assert [assignment.holder.id for assignment in roster.table.assignments] == [
        f"holder-{number}" for number in range(8)
    ]


async def test_an_upload_that_never_finished_is_removed_once_it_is_old(client, monkeypatch):
    objects, stream, data = Objects(client), client.jetstream(), bytes(range(256)) * 5000
    await objects.put("whole", io.BytesIO(data))
    await stream.publish("$O.opcollector.C.unfinished", b"chunk")
    messages = (await stream.stream_info("OBJ_opcollector")).state.messages
    for age, left in ((timedelta(hours=1), messages), (timedelta(0), messages - 1)):
        monkeypatch.setattr(objects_module, "_ABANDONED_AFTER", age)
        await objects.remove_abandoned()
        assert (await stream.stream_info("OBJ_opcollector")).state.messages == left
    await objects.get("whole", out := io.BytesIO())
    assert out.getvalue() == data
