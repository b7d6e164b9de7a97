import pytest

from tests.clusters import queries, running_cluster, whole
from tests.server.web.made_up_runs import ranks, send
from tests.server.web.reading import PAGES, get

pytestmark = pytest.mark.interop


def test_every_collector_shows_the_whole_run_and_with_one_down_every_page_says_so(
    outside, tmp_path, shared_daemon, run
):
    def page_of(daemon, page):
        return get(f"{daemon.http}/runs/{run}{page}")

    def content(daemon, page):
        return page_of(daemon, page).markup.partition("<section id=")[2]

    outside("nats-server")
    pages = (*PAGES, "/op?type=matmul")
    with running_cluster(tmp_path, "--nats-partitions", 6) as cluster:
        first, second = cluster.start(2)
        for daemon in (first, shared_daemon):
            send(daemon, run, ranks(8), range(24), slow="rank-5", since=12)
        assert "rank-5" in page_of(shared_daemon, "").section("findings").text
        send(first, f"{run}-well", ranks(8), range(100))
        for collector in (first, second):
            with queries(collector) as client:
                whole(lambda client=client: client.top(run))
            for page in pages:
                assert content(collector, page) == content(shared_daemon, page), page

        second.kill()
        for page in pages:
            assert "This page may lack data" in page_of(first, page).section("incomplete").text, page
        assert "This page may lack data" in get(first.http).text
        assert all("partial" in page_of(first, "").section(name).text for name in ("findings", "steps", "table"))
        assert ".partial." in page_of(first, "/downloads/pprof").headers.get_filename()
        findings = get(f"{first.http}/runs/{run}-well").section("findings")
        assert "tag good" not in findings.markup
