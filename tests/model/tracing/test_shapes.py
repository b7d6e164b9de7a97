"""An op that ran with several shapes shows those of the selection, whichever kind of file it came from."""

import pytest

from collector.model.selection import select
from collector.model.tiers import Tier
from collector.proto.v1.graph_pb2 import GraphDef
from collector.proto.v1.query_pb2 import Selector
from collector.proto.v1.step_stats_pb2 import RunMetadata
from tests.formats.trace_files import event, op, read, step, trace_text


def write_trace(path, rank, rows_by_step):
    events = []
    for number, rows in rows_by_step.items():
        at = 1000 * number
        events += [
            step(number, at, 900),
            op("aten::mm", at + 10, 50, **{"Input Dims": [[rows, 8], [8, 2]], "Input type": ["float"] * 2}),
            event("cuda_runtime", "cudaLaunchKernel", at + 20, 5, correlation=number),
            event("kernel", "gemm", at + 30, 100, tid=7, pid=0, correlation=number, device=0, stream=7),
        ]
    (path / f"rank-{rank}.json").write_text(trace_text(events, distributedInfo={"rank": rank}))


def first_shape(profile, name, **selector):
    (found,) = [one for one in select(profile, Selector(**selector), 0, Tier.SHAPES).ops.values() if one.name == name]
    return found.input_shapes[0].dims


@pytest.mark.parametrize("name", ["aten::mm", "gemm"])
def test_a_pytorch_op_and_its_kernel(tmp_path, name):
    write_trace(tmp_path, 0, {1: 4, 2: 16})
    write_trace(tmp_path, 1, {1: 64, 2: 64})  # within this file its shapes do not vary
    profile, _ = read(tmp_path)
    assert first_shape(profile, name, workers=["rank-1"]) == (64, 8)
    assert first_shape(profile, name, workers=["rank-0"], last_step=1) == (4, 8)
    assert first_shape(profile, name, workers=["rank-0"], first_step=2) == (16, 8)


def test_a_daemon_shows_them_in_a_view(tmp_path, daemon):
    (folder := tmp_path / "traces").mkdir()
    write_trace(folder, 0, {1: 4, 2: 16})
    daemon.cli("send", folder, "--run", "r")
    for number, rows in ((1, 4), (2, 16)):
        shown = daemon.cli("view", "op", "r", "--select", "input_shapes", "--steps", number).stdout
        assert {size for size in (4, 16) if f"{size}x8" in shown} == {rows}


def test_tensorflow_workers_whose_graphs_differ(tmp_path):
    for worker, rows in (("small", 4), ("large", 64)):
        shape = {"dim": [{"size": rows}, {"size": 8}]}
        x = {"name": "x", "op": "Const", "attr": {"_output_shapes": {"list": {"shape": [shape]}}}}
        graph = GraphDef(node=[x, {"name": "y", "op": "Relu", "input": ["x"]}])
        times = {"all_start_micros": 1000, "op_end_rel_micros": 5}
        nodes = [
            {"node_name": "x", "output": [{"tensor_description": {"shape": shape}}], **times},
            {"node_name": "y", "timeline_label": "y = Relu(x)", **times},
        ]
        ran = RunMetadata(step_stats={"dev_stats": [{"device": "/device:CPU:0", "node_stats": nodes}]})
        (tmp_path / worker).mkdir()
        (tmp_path / worker / "graph.pb").write_bytes(graph.SerializeToString())
        (tmp_path / worker / "run_meta_1").write_bytes(ran.SerializeToString())
    profile, _ = read(tmp_path / "small", tmp_path / "large")
    assert first_shape(profile, "y", workers=["small"]) == (4, 8)
    assert first_shape(profile, "y", workers=["large"]) == (64, 8)
