"""Runs on the shared daemon, each given as the address of its first page."""

import pytest

from tests.server.web.made_up_runs import ranks, send, send_demo, send_watched


@pytest.fixture(scope="session")
def slow(shared_daemon):
    """rank-2's matmul takes 120 ms in place of 60 from step 12 on. All events of its 24 steps are kept."""
    send(shared_daemon, "web-slow", ranks(4), range(24), slow="rank-2", since=12)
    return f"{shared_daemon.http}/runs/web-slow"


@pytest.fixture(scope="session")
def demo(shared_daemon):
    send_demo(shared_daemon, "web-demo")
    return f"{shared_daemon.http}/runs/web-demo"


@pytest.fixture(scope="session")
def watched(shared_daemon):
    """Vitals and stack samples of 200 steps. rank-1 waits 42 ms for input in place of 2 from step 120 on."""
    send_watched(shared_daemon, "web-watched", ranks(4), range(200), slow="rank-1", during=range(120, 200))
    return f"{shared_daemon.http}/runs/web-watched"


@pytest.fixture(scope="session")
def gpu(shared_daemon, traces):
    shared_daemon.cli("send", traces / "pytorch/mi300_resnet.json.gz", "--run", "web-gpu")
    return f"{shared_daemon.http}/runs/web-gpu"
