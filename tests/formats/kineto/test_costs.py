import json
import subprocess
from pathlib import Path

import pytest

from collector.formats.kineto.costs.cost import Cost
from collector.formats.kineto.costs.formulas import cost_of, does_the_work
from collector.formats.kineto.tensors import Inputs
from tests.analysis.device_time.made_up import call, kernel
from tests.formats.trace_files import by_type, op, read, recording_of, rows, trace_text

CONV = [[2, 3, 9, 9], [6, 3, 3, 3]]


@pytest.mark.parametrize(
    ("name", "inputs", "cost"),
    [
        ("aten::mm", Inputs([[4, 8], [8, 2]], ["float"]), Cost(128, 4 * (32 + 16 + 8))),
        ("aten::mm", Inputs([[4, 8], [8, 2]], ["unheard of"]), Cost(128, 0)),
        ("aten::addmm", Inputs([[2], [4, 8], [8, 2]], ["c10::Half"]), Cost(128, 2 * (2 + 32 + 16 + 8))),
        ("aten::addbmm", Inputs([[4, 2], [3, 4, 8], [3, 8, 2]], ["float"]), Cost(384, 4 * (8 + 96 + 48 + 8))),
        ("aten::mv", Inputs([[4, 8], [8]], ["double"]), Cost(64, 8 * (32 + 8 + 4))),
        ("aten::dot", Inputs([[8], [8]], ["float"]), Cost(16, 4 * 17)),
        (
            "aten::convolution",
            Inputs(CONV, ["float"], [None, None, None, [2, 2], [1], [1, 1], False, [0, 0], 1]),
            Cost(2 * 2 * 25 * 162, 4 * (486 + 162 + 2 * 6 * 25)),
        ),
        (
            "aten::_scaled_dot_product_flash_attention",
            Inputs([[1, 2, 5, 4], [1, 2, 7, 4], [1, 2, 7, 3]], ["c10::BFloat16"]),
            Cost(2 * 70 * 4 + 2 * 70 * 3, 2 * (40 + 56 + 42 + 30)),
        ),
    ],
)
def test_cost_follows_from_the_shapes(name, inputs, cost):
    assert cost_of(name, inputs) == cost


HALF, IMAGE = "c10::Half", [2, 3, 8, 8]


@pytest.mark.parametrize(
    ("name", "inputs", "cost"),
    [
        ("aten::add", Inputs([[4, 1], [8], []], ["float", "float", "Scalar"]), Cost(32, 4 * (4 + 8 + 32))),
        ("aten::mul", Inputs([[10], [], [10]], [HALF, "double", HALF]), Cost(10, 2 * 20)),  # the last is `out`
        ("aten::eq", Inputs([[10], []], ["long int", "Scalar"]), Cost(10, 80 + 10)),
        ("aten::copy_", Inputs([[10], [10]], [HALF, "float"]), Cost(0, 60)),
        ("aten::sum", Inputs([[4, 8]], ["float"]), Cost(32, 128)),
        ("aten::native_layer_norm", Inputs([[4, 8], [], [8]], [HALF]), Cost(160, 128)),
        ("aten::cudnn_batch_norm_backward", Inputs([IMAGE, IMAGE], [HALF]), Cost(8 * 384, 3 * 768)),
        ("aten::avg_pool2d", Inputs([IMAGE], ["float"], ["", "[2, 2]", "[]", "[0]"]), Cost(384, 4 * (384 + 96))),
        ("aten::index_select", Inputs([[999, 8], [], [5]], ["float", "", "long"], ["", "0"]), Cost(0, 40 + 2 * 160)),
        ("aten::_fused_adamw_", Inputs([[[4, 8], [8]]], ["TensorList"]), Cost(12 * 40, 0, 7 * 40)),
        ("triton_poi_fused_add_0", Inputs([[64], [64], []], [HALF, "float", "Scalar"]), Cost(64, 128 + 256)),
        (
            "flash_attn::_flash_attn_forward",
            Inputs([[1, 5, 2, 4], [1, 7, 2, 4], [1, 7, 2, 4]], [HALF]),
            Cost(4 * 70 * 4, 2 * (40 + 56 + 56 + 40)),
        ),
    ],
)
def test_ops_that_memory_bounds_have_costs_too(name, inputs, cost):
    assert cost_of(name, inputs) == cost


def launching(name, at, kernel_name, dims, types):
    arguments = {"Input Dims": dims, "Input type": types}
    return [
        op(name, at, 8, **arguments),
        call("cudaLaunchKernel", at + 1, 1, at),
        kernel(kernel_name, at + 9000, 5, at),
    ]


def bytes_by_name(*events):
    return {row["op"].name: row["bytes_accessed"] for row in rows(recording_of(trace_text(list(events))))}


def test_an_optimizer_s_kernel_tells_the_type_of_its_lists():
    name = "void multi_tensor_apply_kernel<TensorListMetadata<2>, Functor<c10::BFloat16, 2>, std::plus<float>>()"
    assert (
        bytes_by_name(*launching("aten::_foreach_add_", 10, name, [[[100]], [[100]]], ["TensorList"] * 2))[name] == 600
    )


def test_a_wrapper_s_cost_does_not_count_beside_that_of_the_op_inside():
    large, small = ({"Input Dims": [[size]], "Input type": ["float"]} for size in (100, 1))
    events = [op("aten::mean", 10, 50, **large), op("aten::sum", 11, 40, **large), op("aten::fill_", 12, 5, **small)]
    assert bytes_by_name(*events) == {"aten::mean": 0, "aten::sum": 400, "aten::fill_": 4}


@pytest.mark.parametrize(("length", "repeated"), [(40, True), (10, False)])
def test_kernels_launched_before_the_trace_take_the_costs_of_a_long_repeat(length, repeated):
    events = [kernel(f"k{place}", 100 + 10 * place, 5) for place in range(length)]
    for place in range(length):
        events += launching("aten::sum", 100 + 10 * place, f"k{place}", [[place + 1]], ["float"])
    found = [row["bytes_accessed"] for row in rows(recording_of(trace_text(events))) if row["device"] == "gpu:0"]
    own = [4 * (place + 1) for place in range(length)]
    assert found == (own if repeated else [0] * length) + own


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("aten::relu", Inputs([[4, 8]])),
        ("aten::convolution", Inputs(CONV, ["float"])),  # old traces have no strides, and they are not guessed
        ("aten::convolution", Inputs(CONV, ["float"], ["", "", "", "[0, 0]", "[1, 1]", "[1, 1]", "False"])),
        ("aten::mm", Inputs([[], []])),
        ("aten::mm", Inputs([["4", 8], [8, 2]])),
        ("aten::mm", Inputs([[2**40, 2**40], [2**40, 2]])),
    ],
)
def test_no_cost_without_what_the_formula_needs(name, inputs):
    assert cost_of(name, inputs) is None


@pytest.mark.interop
def test_flops_equal_those_of_torch_s_counter(outside, tmp_path):
    script = Path(__file__).with_name("record_costs.py")
    printed = subprocess.run([outside("torch"), script, tmp_path], check=True, capture_output=True, text=True).stdout
    expected = json.loads(printed.splitlines()[-1])
    assert min(expected.values()) > 0
    found = {}
    for name in expected:  # that counter knows only matrix products, convolutions and attention
        sums = by_type(read(tmp_path / f"{name}.json")[0], ["flops"])
        found[name] = sum(own["flops"] for op_type, own in sums.items() if does_the_work(op_type))
    assert found == expected
