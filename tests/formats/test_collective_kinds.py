"""Which kernels of a file are collectives, and that they stay so."""

import pytest

from collector.formats.chrome.timeline import write_timeline
from collector.formats.tfprof.snapshot import write_snapshot
from collector.model.xprof.op_metrics import export
from collector.proto.v1.op_metrics_pb2 import OpMetricsDb
from tests.formats.trace_files import by_type, event, kernel, kinds, launch, op, read, save, step


@pytest.fixture
def trace(tmp_path):
    events = [
        step(1, 1000, 900),
        *(op("aten::mm", 1010, 10), launch(1012, 1), kernel("gemm", 1100, 50, 1)),
        *(op("record_param_comms", 1030, 10), launch(1032, 2), kernel("by_launcher", 1200, 50, 2)),
        *(launch(1052, 3), kernel("by_arguments", 1300, 50, 3, **{"Collective name": "allreduce"})),
        *(launch(1062, 4), kernel("ncclDevKernel_Generic", 1400, 50, 4)),
        *(op("acme::exchange", 1070, 10), launch(1072, 5), kernel("acme_kernel", 1500, 50, 5)),
        *(launch(1092, 6), kernel("shuffle_tokens_v2", 1600, 50, 6)),
        event("gpu_memcpy", "Memcpy HtoD", 1700, 50, tid=7, pid=0, device=0, stream=7),
    ]
    return save(tmp_path / "in/trace.json", events)


def collectives(profile):
    return {name for name, kind in kinds(profile).items() if kind == "collective"}


def test_arguments_and_the_launching_op_count_before_the_name(trace):
    assert collectives(read(trace)[0]) == {"by_launcher", "by_arguments", "ncclDevKernel_Generic"}


def test_users_name_kernels_or_the_ops_that_launch_them(trace, monkeypatch):
    known = collectives(read(trace)[0])
    monkeypatch.setenv("OPCOLLECTOR_COLLECTIVES", "shuffle_*_v2, acme::exchange,[(,")
    assert collectives(read(trace)[0]) - known == {"acme_kernel", "shuffle_tokens_v2"}


def test_users_name_the_rows_of_a_database(tmp_path, monkeypatch):
    rows = [{"name": name, "category": "custom-call", "occurrences": 1, "time_ps": 5} for name in ("swap.1", "dot.2")]
    path = tmp_path / "core.op_metrics.pb"
    path.write_bytes(OpMetricsDb(metrics_db=rows).SerializeToString())
    monkeypatch.setenv("OPCOLLECTOR_COLLECTIVES", "swap")
    assert kinds(read(path)[0]) == {"swap.1": "collective", "dot.2": "compute"}


def write_op_metrics(profile, out):
    out.write(export(profile)[0].SerializeToString())


@pytest.mark.parametrize(
    ("name", "write"),
    [("a.json", write_timeline), ("a.profile.pb", write_snapshot), ("a.op_metrics.pb", write_op_metrics)],
)
def test_kinds_and_times_survive_an_export_and_a_second_one(trace, tmp_path, monkeypatch, name, write):
    with monkeypatch.context() as patch:
        patch.setenv("OPCOLLECTOR_COLLECTIVES", "shuffle")
        original, _ = read(trace)
    profile = original
    for _ in range(2):
        with (tmp_path / name).open("wb") as out:
            write(profile, out)
        profile, notes = read(tmp_path / name)
        assert (kinds(profile), by_type(profile), notes) == (kinds(original), by_type(original), [])
    assert len(collectives(profile)) == 4
