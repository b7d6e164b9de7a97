"""NATS loses the end of its streams, as in a power cut, and gives those sequence numbers to later messages."""

import asyncio
import shutil
import signal

import pytest

from collector.proto.v1.journal_pb2 import Record
from collector.proto.v1.query_pb2 import Selector
from collector.server import clock
from collector.store.jetstream.connection import connect, with_retries
from collector.store.jetstream.journal import NatsJournal
from tests.clusters import queries, running_cluster, whole
from tests.daemons import wait_until
from tests.recordings import batch, send, steps

pytestmark = pytest.mark.interop

STREAM = "opcollector-journal-0"


def publish(urls, numbers):
    """As another collector would, which may be back before the one that folds the partition."""

    async def work():
        async with connect(urls) as client:
            journal = NatsJournal(client, 0)
            for number in numbers:
                record = Record(arrival_ns=clock.now_ns(), batch=batch(steps([number]), number=number))
                await with_retries(lambda record=record: journal.publish([record.SerializeToString()]))

    asyncio.run(work())


def counted(collector, **selector):
    with queries(collector) as client:
        rows = whole(lambda: client.top("r", selector=Selector(**selector))).rows
    return rows[0].count if rows else 0


@pytest.mark.parametrize(("later", "restarts"), [(3, False), (15, False), (3, True), (10, True)])
def test_data_under_reused_numbers_counts(outside, tmp_path, later, restarts):
    """Ten messages are lost, and fewer, as many or more have come by the time that the collector looks."""
    outside("nats-server")
    with running_cluster(tmp_path, "--nats-partitions", 1, "--snapshot-interval", 0) as cluster:
        (server,) = cluster.servers
        (collector,) = cluster.start(1)
        process = collector.process
        publish(cluster.urls, range(5))
        (folder,) = tmp_path.glob(f"nats-0/jetstream/*/streams/{STREAM}")
        server.stop()
        synced = shutil.copytree(folder, tmp_path / "synced")
        server.start()

        publish(cluster.urls, range(5, 15))
        wait_until(lambda: counted(collector) == 15)
        if restarts:
            collector.stop()
        else:
            process.send_signal(signal.SIGSTOP)
        server.stop()
        shutil.rmtree(folder)
        shutil.copytree(synced, folder)
        server.start()
        publish(cluster.urls, range(100, 100 + later))
        if restarts:
            collector.start()
        else:
            process.send_signal(signal.SIGCONT)

        assert counted(collector) == 15 + later
        assert collector.events("NATS has used sequence numbers again")[0]["messages"] == 10
        wait_until(lambda: collector.metric("opcollector_ready"))
        send(collector, steps([200]))
        assert counted(collector, first_step=100) == later + 1
        collector.kill()
        expected = 16 + later if restarts else 6 + later  # without a checkpoint, what NATS has lost is gone
        assert counted(collector.start()) == expected
