import json
import subprocess
from pathlib import Path

import pytest

from collector.formats.kineto.costs.cost import Cost
from collector.formats.kineto.costs.formulas import cost_of
from collector.formats.kineto.tensors import Inputs
from tests.formats.trace_files import read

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
    assert {name: read(tmp_path / f"{name}.json")[0].totals().sum("flops") for name in expected} == expected
