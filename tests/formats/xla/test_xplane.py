import json
import random
import subprocess
from pathlib import Path

import pytest

from collector.formats.xla.xplane import read_xspace, read_xspace_file
from collector.model.errors import InputError
from collector.model.tracing.ops import Kind
from collector.model.xprof.op_metrics import export
from collector.proto.v1.op_metrics_pb2 import OpMetricsDb
from collector.proto.v1.xplane_pb2 import XSpace
from tests.formats.trace_files import by_name, by_type, kinds, read, rows


def add_line(space, plane_name, line_id, *events, name=""):
    """Each event is a name, a start and a duration in picoseconds, and its stats."""
    plane = next((one for one in space.planes if one.name == plane_name), None) or space.planes.add(name=plane_name)
    line = plane.lines.add(id=line_id, name=name or f"line {line_id}", timestamp_ns=1000)
    for name, offset_ps, duration_ps, stats in events:
        key = len(plane.event_metadata) + 1
        plane.event_metadata[key].name = name
        event = line.events.add(metadata_id=key, offset_ps=offset_ps, duration_ps=duration_ps)
        for stat, value in stats.items():
            key = len(plane.stat_metadata) + 1
            plane.stat_metadata[key].name = stat
            event.stats.add(metadata_id=key, **{"str_value" if isinstance(value, str) else "int64_value": value})


def gpu_job():
    space = XSpace()
    add_line(
        space,
        "/host:CPU",
        1,
        ("train", 0, 100_000, {"step_num": 4}),
        ("train", 100_000, 100_000, {"step_num": "5"}),
        ("dense/MatMul:MatMul", 10_000, 20_500, {}),
        ("cuLaunchKernel", 12_000, 2700, {"correlation_id": 8, "tf_op": "dense/MatMul:MatMul"}),
        ("ExecutorState::Process", 9000, 50_000, {}),
    )
    kernels = [
        ("sgemm", 150_000, 30_001, {"correlation_id": 8, "tf_op": "dense/MatMul:MatMul"}),
        ("ncclDevKernel", 181_000, 5000, {"hlo_op": "all-reduce-start.2", "hlo_module": "jit_f", "program_id": 3}),
        ("MemcpyH2D", 190_000, 1000, {}),
    ]
    add_line(space, "/device:GPU:1", 7, *kernels)
    add_line(space, "/device:GPU:1", 0xDEADBEEF + 5, *kernels)
    return space


def test_real_gpu_trace_gives_xprof_s_occurrences_times_and_cores(traces):
    expected = json.loads((traces / "expected/xplane/mi300_conv_8gpu.json").read_text())["ops"]
    del expected["IDLE"]
    profile, _ = read(traces / "xplane")
    ours = {row.name: row for row in export(profile)[0].metrics_db}
    fields = ("occurrences", "time_ps", "self_time_ps", "num_cores")
    assert {name: [getattr(ours[name], field) for field in fields] for name in expected} == {
        name: [row[field] for field in fields] for name, row in expected.items()
    }
    assert {core.spec.clock_ghz for core in profile.cores() if core.device != "cpu:0"} == {2.1}
    [conv] = [op for op in profile.ops.values() if op.name == "cudnn-conv.1"]
    assert (conv.type, conv.scope[-1], conv.stack[-1].function) == (
        "cudnn-conv",
        "conv_general_dilated",
        "forward_3d_conv",
    )


def test_kernels_count_once_for_their_op_in_the_step_that_launched_them():
    found = rows(read_xspace(gpu_job().SerializeToString()))
    assert [(row["device"], row["op"].path, row["op"].kind, row["step"]) for row in found] == [
        ("cpu:0", "dense/MatMul", Kind.COMPUTE, 4),
        ("cpu:0", "cuLaunchKernel", Kind.RUNTIME, 4),
        ("gpu:1", "dense/MatMul", Kind.COMPUTE, 4),
        ("gpu:1", "jit_f/all-reduce-start.2", Kind.COLLECTIVE, 5),
        ("gpu:1", "MemcpyH2D", Kind.COPY, 5),
    ]
    assert [row["self_ns"] * 1000 + row["self_ps"] for row in found[:3]] == [20_500 - 2700, 2700, 30_001]
    assert found[1]["flow"] == found[2]["flow"] != 0


def test_one_step_ignores_the_markers():
    recording = read_xspace(gpu_job().SerializeToString(), one_step=True)
    assert {row["step"] for row in rows(recording)} == {0}
    assert [(step.start_ns, step.finish_ns) for step in recording.steps] == [(1010, 1191)]


def test_an_eager_op_that_the_executor_reports_too_counts_once():
    space = XSpace()
    add_line(space, "/host:CPU", 1, ("EagerExecute", 0, 9000, {"eager_op": "Relu"}), ("Relu:Relu", 1000, 5000, {}))
    assert by_name(read_xspace(space.SerializeToString()))["Relu"]["self_ns"] == 9


def test_real_tpu_trace_gives_xprof_s_counts_times_flops_and_bytes(traces):
    def figures(db):
        fields = ("occurrences", "time_ps", "self_time_ps", "flops", "bytes_accessed", "num_cores")
        ops = [row for row in db.metrics_db if row.name != "IDLE"]
        return {(row.hlo_module_id, row.name): [getattr(row, field) for field in fields] for row in ops}

    theirs = OpMetricsDb.FromString((traces / "expected/devices/tpu_v6e.op_metrics.pb").read_bytes())
    profile, [note] = read(traces / "devices/tpu_v6e.xplane.pb")
    assert figures(export(profile)[0]) == figures(theirs)
    assert {core.device: core.spec.peak_flops_per_second for core in profile.cores()} == {
        f"tpu:{number}": 918e12 for number in range(4)
    }
    assert kinds(profile)["all-reduce"] == "collective"
    assert "600 of 'Async XLA Ops'" in note


def test_each_execution_on_a_gpu_has_xprof_s_flops_and_bytes(traces):
    """XProf counts an op's cost again for each of its kernels, and this convolution has two."""
    theirs = OpMetricsDb.FromString((traces / "expected/xplane/mi300_conv_8gpu.op_metrics.pb").read_bytes())
    ours = {row.name: row for row in export(read(traces / "xplane")[0])[0].metrics_db}
    for row in theirs.metrics_db[:-1]:
        executions = 40 if row.name == "cudnn-conv.1" else row.occurrences
        assert ours[row.name].flops == row.flops // row.occurrences * executions
        assert ours[row.name].bytes_accessed == row.bytes_accessed // row.occurrences * executions > 0


def test_a_tpu_s_loop_spans_its_body_and_counts_in_the_step_that_launched_it():
    space = XSpace()
    add_line(space, "/host:CPU", 1, ("train", 0, 9000, {"step_num": 4}), ("Enqueue", 2000, 1000, {"run_id": 6}))
    add_line(space, "/device:TPU:0", 2, ("jit_f(1)", 20_000, 50_000, {"run_id": 6}), name="XLA Modules")
    ops = [("%while.1 = f32[] while()", 21_000, 40_000, {}), ("%fusion.2 = f32[] fusion()", 22_000, 30_000, {})]
    add_line(space, "/device:TPU:0", 3, *ops, name="XLA Ops")
    found = rows(read_xspace(space.SerializeToString()))
    assert [(row["op"].name, row["self_ns"], row["step"]) for row in found] == [("while.1", 10, 4), ("fusion.2", 30, 4)]


def test_a_command_buffer_s_kernel_is_the_op_that_it_is_outside_one(traces):
    space = XSpace.FromString((traces / "xplane/mi300_conv_8gpu.xplane.pb").read_bytes())
    stats = {"hlo_op": "command_buffer_2", "hlo_module": "jit_forward_3d_conv", "program_id": 15}
    add_line(space, "/device:GPU:9", 1, ("input_transpose_fusion_1", 0, 5000, stats))
    found = rows(read_xspace_file(space.SerializeToString()).recording)
    [inside] = [row for row in found if row["device"] == "gpu:9"]
    outside = next(row for row in found if row["op"].name == "input_transpose_fusion.1" and row is not inside)
    assert (inside["op"], inside["bytes_accessed"]) == (outside["op"], outside["bytes_accessed"])


@pytest.mark.parametrize(("offset_ps", "duration_ps"), [(-(2**62), 5), (2**62, 5), (0, -5), (160_000, 2**62)])
def test_an_impossible_time_costs_its_event_and_a_warning(offset_ps, duration_ps):
    space = gpu_job()
    add_line(space, "/device:GPU:1", 8, ("bad", offset_ps, duration_ps, {}))
    recording, warnings, _ = read_xspace_file(space.SerializeToString())
    assert rows(recording) == rows(read_xspace(gpu_job().SerializeToString()))
    assert "skipped 1 event " in warnings[0]


def test_a_kernel_that_overruns_its_stream_is_cut():
    space = XSpace()
    add_line(space, "/host:CPU", 1, *(("launch", 1000 * n, 500, {"correlation_id": n}) for n in (1, 2)))
    kernels = [("long", 10_000, 10**12, {"correlation_id": 1}), ("next", 30_000, 5000, {"correlation_id": 2})]
    add_line(space, "/device:GPU:0", 1, *kernels)
    recording, [warning], _ = read_xspace_file(space.SerializeToString())
    assert [row["duration_ns"] for row in rows(recording)[2:]] == [20, 5]
    assert "'long'" in warning


def test_any_values_in_a_well_formed_file_give_an_answer_or_a_clear_error(tmp_path):
    chance, path, outcomes = random.Random(4), tmp_path / "host.xplane.pb", set()
    numbers = [0, 1, -1, 2**52, 2**63 - 1, -(2**63)]
    for _ in range(300):
        space = gpu_job()
        line = chance.choice(chance.choice(space.planes).lines)
        event = chance.choice(line.events)
        stat = chance.choice(event.stats or [event.stats.add()])
        targets = [(line, "timestamp_ns"), (event, "offset_ps"), (event, "duration_ps"), (event, "metadata_id")]
        targets += [(stat, "int64_value"), (stat, "double_value"), (stat, "metadata_id")]
        for message, field in chance.sample(targets, 2):
            setattr(message, field, chance.choice(numbers))
        path.write_bytes(space.SerializeToString())
        try:
            outcomes.add(bool(read(path)[0].ops))
        except InputError:
            outcomes.add("refused")
    assert outcomes - {"refused"} == {True}


def record(outside, framework, log_dir):
    """The count of each op in a TensorBoard log folder that the framework wrote."""
    script = Path(__file__).with_name("record_xplane.py")
    subprocess.run([outside(framework), script, framework, log_dir], check=True, capture_output=True)
    profile, _ = read(log_dir)
    assert {events.batch.step.number for events in profile.events} == {10, 11, 12}
    totals = profile.totals()
    return dict(zip(map(profile.op, totals.op_ids.tolist()), totals["count"].tolist(), strict=True))


@pytest.mark.interop
def test_a_log_folder_of_jax_is_read_with_scopes_and_lines(outside, tmp_path):
    [(op, count)] = record(outside, "jax", tmp_path).items()
    assert (op.scope, op.stack[-1].function.rpartition(".")[2], count) == (
        ("jit(encode)", "encoder", "sin"),
        "encode",
        3,
    )

    [for_perfetto] = tmp_path.rglob("perfetto_trace.json.gz")
    profile, _ = read(for_perfetto)
    assert by_type(profile, ("count",)) == {op.type: {"count": 3}}
    assert profile.step_numbers.size == 3


@pytest.mark.interop
def test_a_log_folder_of_tensorflow_is_read_with_eager_and_input_ops(outside, tmp_path):
    found = {op.path: (op.type, op.kind, count) for op, count in record(outside, "tensorflow", tmp_path).items()}
    assert found["encoder/Sin"] == ("Sin", Kind.COMPUTE, 3)
    assert found["eager/Cos"] == ("Cos", Kind.COMPUTE, 3)
    assert found["eager/IteratorGetNext"] == ("IteratorGetNext", Kind.INPUT, 3)
