"""Kineto's devices other than NVIDIA's and AMD's, and Ascend's."""

import gzip
import json

import pytest

from tests.formats.trace_files import by_type, event, kernel, kinds, op, read, save, step


def test_an_mtia_is_a_device_of_its_own_with_all_its_events(traces):
    path = traces / "devices/mtia.json.gz"
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    stated = [one for one in events if one.get("cat") == "mtia_ccp_events"]
    [mtia] = [core for core in read(path)[0].cores() if core.device != "cpu:0"]
    assert mtia.device.startswith("mtia:")
    assert mtia.totals.sum("count") == len(stated) > 0
    assert mtia.totals.sum("total_ns") == sum(round(one["dur"] * 1000) for one in stated)


def test_the_ranges_of_cupti_are_left_out_with_a_warning(traces):
    profile, [note] = read(traces / "devices/cupti_ranges.json.gz")
    assert "77 of 'cuda_profiler_range'" in note
    assert [core.device for core in profile.cores()] == ["cpu:0"]


@pytest.mark.parametrize(
    "category",
    ["cuda_driver", "xpu_runtime", "xpu_driver", "mtia_runtime", "hpu_op", "privateuse1_runtime", "privateuse1_driver"],
)
def test_any_vendor_s_launch_ties_a_kernel_to_its_operator(tmp_path, category):
    events = [op("aten::mm", 10, 20), event(category, "launch", 12, 2, correlation=5), kernel("gemm", 90, 7, 5)]
    profile, notes = read(save(tmp_path / "t.json", events))
    assert "aten::mm/gemm" in {one.path for one in profile.ops.values()}
    assert notes == []


def test_whatever_is_left_out_is_counted_by_category(tmp_path):
    events = [
        op("aten::mm", 10, 20),
        *(event("future_device", "work", 12 + index, 1) for index in range(3)),
        {"ph": "B", "cat": "paired", "name": "work", "pid": 1, "tid": 1, "ts": 5},
        {"ph": "E", "pid": 1, "tid": 1, "ts": 6},
        {"ph": "E", "pid": 1, "tid": 1, "ts": 7},
        {"ph": "b", "cat": "request", "name": "work", "id": 1, "ts": 5},
    ]
    _, [lost, left_out] = read(save(tmp_path / "t.json", events))
    assert "skipped 1 event " in lost
    assert left_out.endswith("3 of 'future_device', 1 of 'paired', 1 of 'request (asynchronous)'")


def ascend_events():
    """Laid out as torch_npu does it: no categories on the device, times in quotes, and arrows for launches."""
    names = {100: "Python", 102403: "Ascend Hardware", 102435: "CANN", 102467: "Communication"}
    names[102499] = "Overlap Analysis"
    events = [{"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}} for pid, name in names.items()]

    def task(pid, name, ts, dur, task_type=None):
        return {"ph": "X", "name": name, "pid": pid, "tid": 2, "ts": ts, "dur": dur, "args": {"Task Type": task_type}}

    arrow = {"cat": "async_npu", "name": "torch_to_npu", "id": 7}
    return [
        *events,
        {**step(3, "1000.000", 100), "cat": "cpu_op"},
        op("aten::matmul", "1010.000", 20, **{"Input Dims": "4,4;4,4"}),
        {**arrow, "ph": "s", "pid": 100, "tid": 1, "ts": "1010.000"},
        {**arrow, "ph": "f", "pid": 102403, "tid": 2, "ts": "1200.500"},
        task(102435, "AscendCL@aclnnMatmul", "1035.000", 5),
        task(102403, "aclnnMatmul_MatMulV2", "1200.500", 30.25, "AI_CORE"),
        task(102403, "MEMCPY_ASYNC", "1240.000", 4, "PCIE_DMA_SQE"),
        task(102403, "EVENT_WAIT", "1250.000", 60, "EVENT_WAIT_SQE"),
        task(102403, "hcom_allReduce__503_0_1", "1250.000", 60, "COMMUNICATION"),
        task(102467, "hcom_allReduce__503_0_1", "1250.000", 60),
        task(102499, "Computing", "1200.500", 30.25),
    ]


def test_ascend_s_folder_gives_its_rank_device_tasks_and_collectives(tmp_path):
    folder = tmp_path / "node_100_20250101120000123_ascend_pt"
    (folder / "ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
    (folder / "ASCEND_PROFILER_OUTPUT/trace_view.json").write_text(json.dumps(ascend_events()))
    (folder / "profiler_info_5.json").write_text("{}")
    save(folder / "PROF_000001/mindstudio_profiler_output/msprof_1.json", ascend_events()[1:])
    profile, notes = read(tmp_path)

    assert [(core.worker, core.device) for core in profile.cores()] == [("rank-5", "cpu:0"), ("rank-5", "npu:3")]
    found = by_type(profile, ("count", "self_ns"))
    assert found["aclnnMatmul_MatMulV2"] == {"count": 1, "self_ns": 30_250}
    assert found["hcom_allReduce"] == {"count": 1, "self_ns": 60_000}
    wanted = {"MEMCPY_ASYNC": "copy", "hcom_allReduce": "collective", "AscendCL@aclnnMatmul": "runtime"}
    assert wanted.items() <= kinds(profile).items()
    [in_step] = [one.batch for one in profile.events if one.batch.device == "npu:3" and one.batch.step]
    assert [profile.op(op_id).path for op_id in in_step.op_id.tolist()] == ["aten::matmul/aclnnMatmul_MatMulV2"]
    assert any("1 of 'EVENT_WAIT_SQE'" in note for note in notes)
