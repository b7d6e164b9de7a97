"""A death is seen, and its finding kept, whichever collector the worker and the asker talk to."""

import subprocess
import sys

import pytest

from collector import Client
from tests.clusters import queries, start_together, whole
from tests.daemons import environment, wait_until

pytestmark = pytest.mark.interop

DIES = """if True:
    import os, sys
    from collector import Client
    client = Client(sys.argv[1], run="r", worker="w")
    with client.step(7):
        pass
    os._exit(not client.flush(120))
"""


def test_a_finding_is_logged_once_and_outlasts_the_collectors(start_cluster):
    pair = start_cluster().start(2)

    def told(event):
        return [line for collector in pair for line in collector.events(event)]

    def runs(collector):
        with queries(collector) as query:
            return query.list_runs().runs

    subprocess.run([sys.executable, "-c", DIES, pair[0].address], check=True, env=environment())
    (opened,) = wait_until(lambda: told("finding opened"))
    assert (opened["kind"], opened["workers"], opened["since_step"]) == ("died", ["w"], 8)
    for collector in pair:
        wait_until(
            lambda one=collector: [(run.state, run.open_findings) for run in runs(one)] == [("finished", ["died"])]
        )

    # Two further lives, so that only the log still knows of the first death.
    with pytest.raises(KeyboardInterrupt), Client(pair[1].address, run="r", worker="w") as client:
        client.report_step(20, 0, 1000)
        assert client.flush(120)
        wait_until(lambda: told("finding ended"))
        raise KeyboardInterrupt
    with Client(pair[1].address, run="r", worker="w") as client:
        client.report_step(21, 2000, 3000)
        assert client.flush(120)

    for collector in pair:
        collector.stop()
    assert (len(told("finding opened")), len(told("finding ended"))) == (1, 1)
    start_together(pair)
    for collector in pair:
        with queries(collector) as query:
            (died,) = whole(lambda query=query: query.diagnose("r")).findings
        assert (died.kind, died.since_step, died.until_step) == ("died", 8, 8)
