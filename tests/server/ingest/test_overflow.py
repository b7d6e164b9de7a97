"""What is past a limit counts under "other", and never together with something that the user has called that."""

from collector import QueryClient
from collector.fold.counters import SERIES_PER_RUN, SERIES_PER_TYPE, SERIES_PER_WORKER
from collector.model.tracing.ops import Op
from tests.recordings import send, steps

OWN = Op("other", "other")


def series(daemon, metric, label):
    samples = [sample for sample in daemon.samples() if sample.name == metric]
    return {sample.labels[label]: round(sample.value * 1e9) for sample in samples}


def test_a_users_own_other_has_its_own_row_and_series(start_daemon):
    daemon = start_daemon("--max-ops-per-run", 1, "--max-series", SERIES_PER_RUN + SERIES_PER_WORKER + SERIES_PER_TYPE)
    send(daemon, steps([0], {OWN: 5}, worker="other"))
    with QueryClient(daemon.address) as client:
        assert not client.top("r").coverage.notes
        send(daemon, steps([0], {Op("a", "A"): 300, Op("b", "B"): 4000}, worker="late"))
        for by in ("type", "op"):
            top = client.top("r", by=by)
            assert {row.name: row.self_ns for row in top.rows} == {"other": 5, "(other)": 4300}
    assert top.coverage.notes == ["the run has more ops than max_ops_per_run; the rest count under '(other)'"]
    assert series(daemon, "opcollector_op_self_seconds_total", "op_type") == {"other": 5, "(other)": 4300}
    assert series(daemon, "opcollector_worker_op_self_seconds_total", "worker") == {"other": 5, "(other)": 4300}

    snapshot = daemon.data_dir / "exported.profile.pb"
    daemon.cli("export", "profile", "r", "-o", snapshot)
    assert {row["name"]: row["self_ns"] for row in daemon.json("top", "--from", snapshot)} == {
        "other": 5,
        "(other)": 4300,
    }
