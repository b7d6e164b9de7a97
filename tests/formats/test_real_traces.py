"""Traces that profilers really wrote, and small ones with the faults of public bug reports."""

import json

import pytest

from collector.model.errors import InputError
from tests.formats.trace_files import by_type, read

READABLE_QUIRKS = [
    *("bad_bytes_name", "bare_inf_args", "begin_end_unclosed", "child_outlives_parent", "cuda_graph_launch"),
    *("epoch_fraction", "gpu_annotation", "gzip_named_json", "negative_duration", "raw_quotes_name"),
    *("windows_backslash", "zero_timestamp_kernel"),
]


def expected(traces, name):
    return json.loads((traces / "expected" / f"{name}.json").read_text())


@pytest.mark.parametrize("name", READABLE_QUIRKS)
def test_quirk_is_read(traces, name):
    right = expected(traces, f"quirks/{name}")
    profile, notes = read(traces / "quirks" / f"{name}.json")
    found = by_type(profile, ("count", "self_ns"))
    assert {op_type: found.get(op_type) for op_type in right["types"]} == right["types"]
    assert profile.step_numbers.size == right["steps"]
    lost = {"negative_duration": "skipped 2 events", "zero_timestamp_kernel": "skipped 1 event "}.get(name)
    assert [lost in note for note in notes] == ([True] if lost else [])


@pytest.mark.parametrize("file", ["empty_gzip.json.gz", "truncated_mid_event.json"])
def test_quirk_is_refused_with_its_cause(traces, file):
    with pytest.raises(InputError, match=file) as refusal:
        read(traces / "quirks" / file)
    cause = str(refusal.value).partition(file)[2]
    assert any(word in cause for word in expected(traces, f"quirks/{file.partition('.')[0]}")["message_names"])


def test_self_times_and_flops_agree_with_torch_s_key_averages(traces):
    theirs = expected(traces, "pytorch/cpu_with_stacks.key_averages")
    ours = by_type(read(traces / "pytorch/cpu_with_stacks.json.gz")[0], ("self_ns", "flops"))
    names = [name for name in theirs if name.startswith("aten::")]
    assert len(names) > 40
    assert {name: ours[name]["self_ns"] for name in names} == {
        name: round(theirs[name]["self_cpu_time_total"] * 1000) for name in names
    }
    for name in ("aten::mm", "aten::addmm", "aten::bmm"):
        assert ours[name]["flops"] == theirs[name]["flops"] > 0


def test_gpu_kernels_of_both_passes_hang_under_their_module_and_line(traces):
    profile, _ = read(traces / "pytorch/mi300_resnet.json.gz")
    [gpu] = [core for core in profile.cores() if core.device.startswith("gpu:")]
    with_flops = [profile.op(op_id) for op_id in gpu.totals.op_ids[gpu.totals["flops"] > 0].tolist()]
    convolutions = [op for op in with_flops if "convolution" in op.launcher]
    assert {op.scope[-1] for op in convolutions} == {"aten::miopen_convolution", "aten::convolution_backward"}
    assert all(op.scope[-2].startswith("Conv2d_") and op.stack[-1].function == "_conv_forward" for op in convolutions)
    assert gpu.totals.sum("flops") == profile.totals().sum("flops")
    assert gpu.spec.model == "AMD Instinct MI300X"
