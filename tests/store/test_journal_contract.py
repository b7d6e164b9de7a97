"""What the fold relies on, of both implementations of the journal."""

import asyncio
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from itertools import count

import pytest

from collector.demo.nats_servers import running_nats
from collector.store.errors import DamagedError
from collector.store.journal import open_journal

LARGEST_RECORD = 512 * 1024

_partitions = count()


@pytest.fixture(scope="module")
def nats_url(outside, tmp_path_factory):
    outside("nats-server")
    with running_nats(tmp_path_factory.mktemp("nats"), 1) as (server,):
        yield server.url


@pytest.fixture(params=["files", pytest.param("nats", marks=pytest.mark.interop)])
def opened(request, tmp_path):
    """Opens the same journal each time, as a daemon would that has a checkpoint at `after`."""
    if request.param == "files":
        return lambda after=0: open_journal(tmp_path, after)
    url, partition = request.getfixturevalue("nats_url"), next(_partitions)

    @asynccontextmanager
    async def open_partition(after=0):
        from collector.store.jetstream.connection import connect, with_retries
        from collector.store.jetstream.journal import open_nats_journal

        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(connect(url))
            journal = await stack.enter_async_context(open_nats_journal(client, partition))
            await with_retries(journal.create)
            yield journal

    return open_partition


async def read_through(journal, after, through):
    records, positions = [], [after]
    async with aclosing(journal.read(after)) as entries:
        async for entry in entries:
            assert entry.position > positions[-1]
            positions.append(entry.position)
            records += entry.records
            if entry.position >= through:
                break
    return records


async def test_records_come_back_in_order_after_reopening(opened):
    async with opened() as journal:
        assert await journal.end() == 0
        positions = [await journal.append([b"a%d" % n, b"", b"b%d" % n]) for n in range(30)]
    assert positions[0] > 0
    assert positions == sorted(set(positions))
    async with opened() as journal:
        assert await journal.end() == positions[-1]
        assert await read_through(journal, 0, positions[-1]) == [
            record for n in range(30) for record in (b"a%d" % n, b"", b"b%d" % n)
        ]
        assert await read_through(journal, positions[-2], positions[-1]) == [b"a29", b"", b"b29"]


async def test_appends_at_once_keep_the_order_of_their_calls_and_share_writes(opened):
    records = [b"%d" % n * 500 for n in range(2000)]
    async with opened() as journal:
        positions = await asyncio.gather(*(journal.append([record]) for record in records))
        assert positions == sorted(positions)
        assert len(set(positions)) < 20
        assert await read_through(journal, 0, positions[-1]) == records


async def test_one_append_can_hold_many_records_of_the_largest_size(opened):
    records = [bytes([n]) * LARGEST_RECORD for n in range(6)]
    async with opened() as journal:
        assert await read_through(journal, 0, await journal.append(records)) == records


async def test_a_reader_at_the_end_waits_for_more(opened):
    async with opened() as journal, aclosing(journal.read(await journal.append([b"old"]))) as entries:
        waiting = asyncio.ensure_future(anext(entries))
        await journal.end()
        assert not waiting.done()
        position = await journal.append([b"new"])
        assert await waiting == (position, [b"new"])


async def test_a_cut_keeps_what_follows_and_positions_go_on(opened):
    async with opened() as journal:
        first, second, third = [await journal.append([record]) for record in (b"1", b"2", b"3")]
        await journal.cut(0)
        assert await read_through(journal, 0, first) == [b"1"]
        await journal.cut(first)
        assert await read_through(journal, first, third) == [b"2", b"3"]
        await journal.cut(third)
    async with opened(after=third) as journal:
        assert await journal.end() == third > second
        assert await read_through(journal, third, await journal.append([b"4"])) == [b"4"]


async def test_reading_what_was_cut_is_an_error_and_no_silent_skip(opened):
    async with opened() as journal:
        first, _, third = [await journal.append([record]) for record in (b"1", b"2", b"3")]
        await journal.cut(first)
        with pytest.raises(DamagedError):
            await read_through(journal, 0, third)


async def test_a_cancelled_append_harms_no_other(opened):
    async with opened() as journal:
        cancelled, kept = (asyncio.ensure_future(journal.append([record])) for record in (b"maybe", b"kept"))
        await asyncio.sleep(0)
        cancelled.cancel()
        assert await read_through(journal, 0, await kept) in ([b"kept"], [b"maybe", b"kept"])


async def test_its_size_grows_with_what_it_holds(opened):
    async with opened() as journal:
        await journal.append([bytes(100_000)] * 10)
        await journal.end()
        assert await journal.size_bytes() >= 1_000_000
