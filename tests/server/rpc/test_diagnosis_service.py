import json
from dataclasses import replace

import pytest

from collector import CollectorError, QueryClient
from collector.analysis.breakdown import break_down
from collector.fold.builder import profile_of
from collector.formats.files import read_profile
from collector.proto.v1.diagnosis_pb2 import DiffSide
from collector.proto.v1.query_pb2 import Selector
from tests.analysis.diagnosis.asking import regressions_of, stragglers_of
from tests.analysis.diagnosis.runs import HEAD, MS, NORM, recordings, slow
from tests.recordings import send

CAUSES = {"slow_compute": "op", "slow_input": "input", "slow_gap": "outside_ops"}


@pytest.fixture
def query(shared_daemon):
    with QueryClient(shared_daemon.address) as client:
        yield client


@pytest.mark.parametrize("name", ["healthy", "regression", *CAUSES])
def test_finds_the_injected_fault_and_nothing_else(name, traces, shared_daemon, query, run):
    injected = json.loads((traces / f"expected/ddp/{name}.json").read_text())
    op, step = injected["op"] or "", injected["first_affected_step"]
    shared_daemon.cli("send", traces / "ddp" / name, "--run", run)
    stragglers, regressions = query.stragglers(run), query.regressions(run)

    assert stragglers.judged and regressions.judged
    assert [(row.worker, row.cause, row.op, row.since_step) for row in stragglers.workers if row.straggler] == (
        [(f"rank-{injected['rank']}", CAUSES[name], op, step)] if name in CAUSES else []
    )
    found = [(one.name, one.since_step) for one in regressions.regressions]
    assert found == ([(op, step)] if name == "regression" else [])

    of_files = read_profile([traces / "ddp" / name], note=pytest.fail)
    assert (stragglers_of(of_files), regressions_of(of_files)) == (stragglers, regressions)


def test_answers_reach_back_beyond_the_retained_events(shared_daemon, query, run):
    for one in recordings(slow({HEAD: 20}, worker=2, since=15, until=70), workers=3, steps=range(120), noise=0):
        send(shared_daemon, one, run)
    assert not any(row.straggler for row in query.stragglers(run).workers)

    then = Selector(last_step=69)
    worst = query.stragglers(run, selector=then).workers[0]
    assert (worst.worker, worst.straggler, worst.cause, worst.since_step) == ("w2", True, "op", 15)
    assert [(one.name, one.since_step) for one in query.regressions(run, selector=then).regressions] == [("matmul", 15)]
    sides = (DiffSide(run=run, selector=Selector(first_step=a, last_step=b)) for a, b in ((0, 14), (15, 69)))
    assert query.diff(*sides).step.change_ns == 20 * MS


def test_selected_workers_are_each_others_peers(shared_daemon, query, run):
    for place, one in enumerate(
        recordings(lambda worker, _: {NORM: 30 * (worker >= 4) + 30 * (worker == 7)}, workers=8)
    ):
        send(shared_daemon, replace(one, worker=f"stage{place // 4}-{one.worker}"), run)
    rows = query.stragglers(run, selector=Selector(workers=["stage1-*"], devices=["cpu:0"])).workers
    assert [(row.worker, row.op) for row in rows if row.straggler] == [("stage1-w7", "norm")]
    assert len(rows) == 4


def test_a_breakdown_loaded_in_groups_equals_the_whole(shared_daemon, query, run):
    made = recordings(workers=35, steps=range(2))
    for one in made:
        send(shared_daemon, one, run)
    assert query.breakdown(run) == break_down(profile_of(made))


def test_an_unknown_run_is_named(query):
    with pytest.raises(CollectorError, match="no run 'nowhere'"):
        query.diff("nowhere", "nowhere")
