import pytest

from collector.model.tracing.ops import Kind, Op
from collector.proto.v1.batch_pb2 import Batch
from tests.recordings import batch, send, steps, stream


def test_series_show_what_was_sent(shared_daemon, run):
    odd = 'a"b\\c\nd'
    durations = {Op("m", odd): 2 * 10**9, Op("sync", "AllReduce", kind=Kind.COLLECTIVE): 5 * 10**8}
    sent = batch(steps([0, 1, 2], durations, step_ns=4 * 10**9), run)
    sent.dropped_steps = 7
    stream(shared_daemon, [sent])

    def metric(name, **labels):
        return shared_daemon.metric(f"opcollector_{name}", run=run, **labels)

    assert metric("op_self_seconds_total", op_type=odd) == 6
    assert metric("op_executions_total", op_type="AllReduce") == 3
    assert metric("worker_op_self_seconds_total", worker="w", kind="collective") == 1.5
    assert [metric("step_duration_seconds_bucket", le=bound) for bound in ("2.5", "5.0")] == [0, 3]
    assert metric("profiled_step_duration_seconds_sum") == 12
    assert metric("dropped_steps_total") == 7
    assert metric("worker_last_seen_timestamp_seconds", worker="w") > 1.7e9


def test_series_are_bounded_and_no_counter_falls_after_a_crash_with_other_limits(start_daemon):
    daemon = start_daemon("--max-series", 100)
    for worker in range(30):
        send(daemon, steps([0], {Op("op", f"T{worker}-{i}"): 10**9 for i in range(10)}, worker=f"w{worker}"))

    def counters():
        own = [sample for sample in daemon.samples() if sample.name.startswith("opcollector")]
        assert len([sample for sample in own if "run" in sample.labels]) <= 100
        return {(s.name, *s.labels.values()): s.value for s in own if s.name.endswith(("_total", "_bucket"))}

    before = counters()
    assert daemon.metric("opcollector_op_self_seconds_total") == pytest.approx(300)
    assert daemon.metric("opcollector_worker_op_self_seconds_total") == pytest.approx(300)
    assert before["opcollector_op_self_seconds_total", "other", "r"] > 200
    daemon.kill()
    daemon.flags = ["--max-series", "1000"]
    daemon.start()
    after = counters()
    assert after.keys() == before.keys()
    assert all(after[key] >= before[key] for key in before)


def test_daemons_own_health_is_shown(daemon):
    send(daemon, steps([0]))
    stream(daemon, [Batch(run="bad name", worker="w", dropped_steps=1)] * 12)
    daemon.cli("snapshot", "take", "r")
    assert daemon.metric("opcollector_refusals_total", reason="invalid") == 12
    assert [entry["count"] for entry in daemon.events("refused data")] == [1, 10]
    assert daemon.metric("opcollector_ingested_events_total") == 2
    for name in ("journal_size_bytes", "fold_lag_seconds", "snapshot_age_seconds", "ingested_bytes_total", "ready"):
        assert daemon.metric(f"opcollector_{name}") > 0
    assert (daemon.get("/healthz"), daemon.get("/readyz")) == ("ok\n", "ok\n")
