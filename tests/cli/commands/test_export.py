"""The exports of real traces, through a daemon and from files."""

import gzip
import json
import re
import subprocess
from collections import Counter

import pytest

from collector import Client
from collector.client.query import QueryClient
from collector.proto.v1.op_metrics_pb2 import OpMetricsDb
from collector.proto.v1.pprof_pb2 import PprofProfile
from collector.proto.v1.query_pb2 import Selector
from collector.proto.v1.tfprof_pb2 import ProfileProto
from tests.formats.chrome_trace import read_trace
from tests.model.xprof.op_metrics_samples import by_name, eight_cores


def test_eight_cores_handed_in_twice_double_and_stay_eight_cores(traces, shared_daemon, run, tmp_path):
    with Client(shared_daemon.address, run=run, worker="host") as client:
        for device, db in eight_cores(traces) * 2:
            client.add_op_metrics(device, db)
        assert client.flush(timeout=60)
    shared_daemon.cli("export", "op-metrics", run, "-o", tmp_path / "db")
    twice = OpMetricsDb.FromString((tmp_path / "db").read_bytes())

    expected = OpMetricsDb.FromString((traces / "expected/xplane/mi300_conv_8gpu.op_metrics.pb").read_bytes())
    sums = re.compile(r".*time_ps|occurrences|.*flops.*|.*bytes_accessed")
    for row in expected.metrics_db:
        for message in (row, *row.memory_accessed_breakdown):
            for field, value in message.ListFields():
                if sums.fullmatch(field.name):
                    setattr(message, field.name, 2 * value)
    assert by_name(twice) == by_name(expected)
    assert [row.num_cores for row in twice.metrics_db] == [8, 8, 8, 8, 0]
    assert (twice.total_time_ps, twice.total_op_time_ps) == (2 * expected.total_time_ps, 2 * expected.total_op_time_ps)

    with QueryClient(shared_daemon.address) as queries:
        one = queries.op_metrics(run, selector=Selector(devices=["gpu:3"])).db
    assert {name: row.time_ps for name, row in by_name(one).items()} == {
        name: 2 * row.time_ps for name, row in by_name(eight_cores(traces)[3][1]).items()
    }


def test_each_export_is_the_same_from_a_daemon_and_from_files(traces, shared_daemon, run, cli, tmp_path):
    folder = traces / "tensorflow/convnet"
    shared_daemon.cli("send", folder, "--run", run)
    parsers = {
        "profile": ProfileProto.FromString,
        "op-metrics": OpMetricsDb.FromString,
        "pprof": lambda data: PprofProfile.FromString(gzip.decompress(data)),
        "timeline": read_trace,
    }
    for kind, parse in parsers.items():
        shared_daemon.cli("export", kind, run, "-o", tmp_path / "live")
        cli("export", kind, "--from", folder, "-o", tmp_path / "files")
        live = (tmp_path / "live").read_bytes()
        assert len(live) > 1000
        assert parse(live) == parse((tmp_path / "files").read_bytes()), kind
    assert {name for name, _, _ in read_trace(live).flows} == {"input"}


def test_the_timeline_of_a_gpu_trace_holds_every_event(traces, cli, tmp_path):
    path = traces / "pytorch/h100_bert.json.gz"
    cli("export", "timeline", "--from", path, "-o", tmp_path / "t.json.gz")
    trace = read_trace(gzip.decompress((tmp_path / "t.json.gz").read_bytes()))

    found = Counter()
    for one in trace.ops:
        found[one.name, "count"] += 1
        found[one.name, "total_ns"] += one.duration_ns
    expected = json.loads((traces / "expected/pytorch/h100_bert.json").read_text())["types"]
    assert found == {(name, key): sums[key] for name, sums in expected.items() for key in ("count", "total_ns")}
    kernels = [one for one in trace.ops if one.process.endswith("gpu:0")]
    launches = [(source, target) for name, source, target in trace.flows if name == "launch"]
    assert sorted(target.start_ns for _, target in launches) == [one.start_ns for one in kernels]
    assert {source.category for source, _ in launches} == {"runtime"}


def test_a_failed_export_leaves_an_earlier_file_alone(traces, cli, tmp_path):
    (tmp_path / "t.json").write_text("earlier")
    done = cli("export", "timeline", "--from", traces / "op_metrics", "-o", tmp_path / "t.json", check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "no retained events" in done.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.interop
@pytest.mark.parametrize("source", ["tensorflow/convnet", "pytorch/cpu_with_stacks.json.gz"])
def test_go_tool_pprof_gives_the_views_totals(source, traces, cli, outside, tmp_path):
    def total(path, sample_type, unit):
        command = [outside("go"), "tool", "pprof", "-top", f"-sample_index={sample_type}", f"-unit={unit}", path]
        return int(re.search(r"% of (\d+)\w* total", subprocess.check_output(command, text=True))[1])

    cli("export", "pprof", "--from", traces / source, "-o", tmp_path / "export.gz")
    cli("view", "code", "--from", traces / source, "--output", f"pprof:outfile={tmp_path / 'view.gz'}")
    # The export holds all ops, as the scope view does. The code view leaves out those without a stack.
    for path, view in ((tmp_path / "export.gz", "scope"), (tmp_path / "view.gz", "code")):
        root = json.loads(cli("view", view, "--from", traces / source, "--format", "json").stdout)
        assert total(path, "time", "us") == int(root["total_exec_micros"])
        assert total(path, "bytes", "B") == int(root["total_requested_bytes"])
        assert total(path, "flops", "count") == int(root["total_float_ops"])
