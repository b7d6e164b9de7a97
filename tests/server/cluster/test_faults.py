"""Whatever fails during ingest, the totals equal the workers' ledger. NATS has three servers here."""

import shutil
import urllib.error

import pytest

from collector.proto.v1.query_pb2 import Selector
from tests.clusters import Fleet, queries, running_cluster, start_together, whole
from tests.daemons import wait_until

pytestmark = pytest.mark.interop

PARTITIONS = 6


@pytest.fixture(scope="module")
def cluster(outside, tmp_path_factory):
    """Each test leaves it with two collectors and three servers running."""
    outside("nats-server")
    flags = ["--nats-partitions", PARTITIONS, "--checkpoint-interval", 1, "--snapshot-interval", 0]
    with running_cluster(tmp_path_factory.mktemp("cluster"), *flags, servers=3) as started:
        started.start(2)
        yield started


@pytest.fixture
def fleet(cluster, run):
    with Fleet(run, [collector.address for collector in cluster.collectors[:2]]) as started:
        started.advance()
        started.flush()
        yield started


def assert_exact(fleet, collectors):
    fleet.advance()
    ledger = fleet.finish()
    for collector in collectors:
        with queries(collector) as client:
            rows = whole(lambda: client.top(fleet.run, by="worker")).rows
        assert {row.name: (row.count, row.self_ns) for row in rows} == ledger
    counted = sum(one.metric("opcollector_op_executions_total", run=fleet.run) for one in collectors)
    assert counted == sum(count for count, _ in ledger.values())


def history_notes(fleet, collector):
    last = Selector(first_step=fleet.steps - 5)
    fleet.flush()
    with queries(collector) as client:
        notes = whole(lambda: client.top(fleet.run, by="worker", selector=last)).coverage.notes
    # The fleet goes on meanwhile, so on a slow machine the first of those steps are no longer among the retained.
    return [note for note in notes if "events of earlier steps are not retained" not in note]


def await_cuts(cluster):
    """Until no partition could be rebuilt from the journal alone."""
    streams = [f"opcollector-journal-{number}" for number in range(PARTITIONS)]
    ends = {stream: cluster.stream_info(stream).state.last_seq for stream in streams}
    wait_until(lambda: sum(cluster.stream_info(name).state.first_seq > end for name, end in ends.items()) >= 3)


def is_ready(collector):
    try:
        return collector.get("/readyz") == "ok\n"
    except urllib.error.HTTPError:
        return False


def restart_as(collectors, count):
    for index, collector in enumerate(collectors):
        collector.flags[-1] = f"{index}/{count}"
    start_together(collectors)


def test_streams_have_three_replicas(cluster):
    for stream in ("opcollector-journal-0", "KV_opcollector", "OBJ_opcollector"):
        assert cluster.stream_info(stream).config.num_replicas == 3


def test_a_killed_collector_comes_back_whole_with_its_disk_and_without(cluster, fleet):
    first, second = cluster.collectors[:2]
    await_cuts(cluster)
    second.kill()
    fleet.advance()
    second.start()
    assert history_notes(fleet, first) == []

    second.kill()
    shutil.rmtree(second.data_dir)
    fleet.advance()
    second.start()
    assert_exact(fleet, [first, second])
    assert any("lost its disk" in note for note in history_notes(fleet, first))


def test_killing_the_nats_leader_loses_nothing(cluster, fleet):
    name = cluster.stream_info("opcollector-journal-0").cluster.leader
    (leader,) = (server for server in cluster.servers if server.name == name)
    leader.process.kill()
    leader.process.wait()
    try:
        fleet.advance()
        cluster.collectors[1].kill()  # two servers are enough to recover from, too
        cluster.collectors[1].start()
        assert_exact(fleet, cluster.collectors[:2])
    finally:
        leader.start()


def test_while_all_of_nats_is_down_nothing_is_acknowledged_and_answers_say_so(cluster, fleet):
    collectors = cluster.collectors[:2]
    for server in cluster.servers:
        server.stop()
    try:
        wait_until(lambda: not any(map(is_ready, collectors)))
        fleet.advance(40)
        with queries(collectors[0]) as client:
            answer = client.top(fleet.run, by="worker")
        assert answer.coverage.partial
        assert "cannot reach NATS" in answer.coverage.notes[0]
        assert collectors[0].metric("opcollector_ready") == 0
    finally:
        for server in cluster.servers:
            server.start()
    wait_until(lambda: all(map(is_ready, collectors)))
    assert_exact(fleet, collectors)


def test_going_from_two_collectors_to_three_and_back_loses_nothing(cluster, fleet):
    three = [*cluster.collectors[:2], cluster.collector("2/3")]
    await_cuts(cluster)
    three[2].start()  # a rolling change: it takes its partitions from two that still run
    for index in (1, 0):
        fleet.advance()
        three[index].stop()
        three[index].flags[-1] = f"{index}/3"
        three[index].start()
    fleet.advance()
    assert history_notes(fleet, three[2]) == []

    for collector in three:  # and one with all down at once
        collector.stop()
    shutil.rmtree(three[2].data_dir)
    restart_as(three[:2], 2)
    assert_exact(fleet, three[:2])
    assert history_notes(fleet, three[0]) == []
