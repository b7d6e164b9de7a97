import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

from collector import Client, QueryClient
from collector.analysis.diagnosis.findings import Cause, Finding, FindingKind
from collector.fold.counters import SERIES_PER_RUN, SERIES_PER_WORKER
from collector.fold.run_state import RunState
from collector.fold.worker_state import WorkerState
from collector.model.profile import StepCounts
from collector.model.settings.run_settings import RunSettings
from collector.server.background.watch.captures import steps_to_capture
from tests.analysis.diagnosis.runs import GAP, NORM, cut_off, recordings, slow
from tests.daemons import wait_until
from tests.recordings import send


def test_findings_become_bounded_metrics_and_go_with_the_run(start_daemon):
    daemon = start_daemon("--max-series", SERIES_PER_RUN + 2 * SERIES_PER_WORKER + 12)
    made = recordings(slow({NORM: 25}, worker=0, since=12), workers=6)
    for one in [*made[:5], cut_off(made[5], 22)]:
        send(daemon, one)
    wait_until(lambda: daemon.metric("opcollector_silent_workers", run="r") == 1)

    assert daemon.metric("opcollector_stragglers", run="r") == 1
    assert daemon.metric("opcollector_open_regressions", run="r") == 1
    scores = {s.labels["worker"]: s.value for s in daemon.samples() if s.name == "opcollector_straggler_score"}
    assert scores.keys() == {"w0", "w1"}
    assert scores["w0"] > 0.15 > 0.03 > abs(scores["w1"])

    with QueryClient(daemon.address) as query:
        query.delete_run("r")
    assert not [sample for sample in daemon.samples() if sample.labels.get("run") == "r"]


def test_the_worker_that_a_run_hangs_on_is_named_and_one_that_ended_well_is_not(daemon):
    code = """if True:
        import os, sys
        from collector import Client
        client = Client(sys.argv[1], run="r", worker="dead")
        client.step_done(0, 1000)
        os._exit(not client.flush())
    """
    subprocess.run([sys.executable, "-c", code, daemon.address], check=True)
    with ExitStack() as stack:
        clients = [stack.enter_context(Client(daemon.address, run="r", worker=name)) for name in ("ended", "a", "b")]
        for client in clients:
            client.step_done(0, 1000)
            assert client.flush()
        clients[0].close()
        wait_until(lambda: daemon.metric("opcollector_silent_workers", run="r"))
        found = [row["sentence"] for row in daemon.json("stragglers", "r") if row["straggler"]]
    assert found == ["dead fell silent after step 0, while other workers lived on and made no further step."]


def test_a_slower_step_is_captured_within_a_limit(daemon):
    def fault(_, step):
        return {GAP: 30 * (step >= 30) + 60 * (step >= 130)}

    (whole,) = recordings(fault, workers=1, steps=range(160), profiled=lambda _: False)
    send(daemon, cut_off(whole, 29), "steady")
    send(daemon, cut_off(whole, 59))
    with QueryClient(daemon.address) as query:
        (captured,) = wait_until(lambda: query.settings("r").captures)
        assert 59 < captured.first < captured.last < 130

        # The watch goes through the runs in order, so a finding in a later run shows that it has seen all this.
        send(daemon, replace(whole, steps=whole.steps[60:]))
        send(daemon, cut_off(whole, 59), "later")
        wait_until(lambda: query.settings("later").captures)
        assert query.regressions("r").regressions[0].since_step == 130
        assert (list(query.settings("r").captures), list(query.settings("steady").captures)) == ([captured], [])


@pytest.mark.parametrize(
    ("after_ns", "steps", "captures", "expected"),
    [(150, 300, (), True), (120, 300, (), False), (120, 1300, (), True), (120, 1300, ((500, 511),), False)],
)
def test_a_small_rise_is_captured_only_once_the_budget_has_covered_as_much(after_ns, steps, captures, expected):
    state = RunState(
        workers={"w": WorkerState(StepCounts(finished=steps, profiled=3, last_step=steps - 1))},
        settings=RunSettings(rates=((280, 0.01),), captures=captures),
    )
    slower = Finding(FindingKind.REGRESSION, Cause.UNKNOWN, "", "", share=1 - 100 / after_ns, since_step=600)
    assert steps_to_capture(state, slower) == (12 if expected else 0)
    assert steps_to_capture(state, replace(slower, line="train.py:1:main")) == (12 if expected else 2)
