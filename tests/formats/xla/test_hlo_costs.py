import json
import subprocess
from pathlib import Path

import pytest

from collector.formats.xla.hlo import Program
from collector.proto.v1.hlo_pb2 import HloModuleProto, HloProto


def array(*dimensions, element_type="F32"):
    return {"element_type": element_type, "dimensions": dimensions}


def with_scratch(shape):
    return {"element_type": "TUPLE", "tuple_shapes": [shape, array(4096, element_type="U8")]}


def instruction(number, opcode, shape, *operands, **fields):
    return {"id": number, "name": f"i{number}", "opcode": opcode, "shape": shape, "operand_ids": operands, **fields}


def program(*computations):
    """Each computation is a list of instructions, of which the last is its root."""
    listed = [{"id": index, "instructions": own, "root_id": own[-1]["id"]} for index, own in enumerate(computations)]
    return Program(HloProto(hlo_module={"computations": listed}).SerializeToString())


@pytest.mark.interop
def test_costs_are_those_of_xla_s_own_analysis(outside):
    lines = subprocess.check_output([outside("jax"), Path(__file__).with_name("record_costs.py")]).splitlines()
    assert len(lines) == 6
    for opcode, serialized, flops, bytes_accessed in map(json.loads, lines):
        module = HloModuleProto.FromString(bytes.fromhex(serialized))
        [name] = [one.name for own in module.computations for one in own.instructions if one.opcode == opcode]
        assert Program(HloProto(hlo_module=module).SerializeToString()).cost(name) == (flops, bytes_accessed), opcode


def test_a_library_s_product_is_counted_from_its_configuration_without_its_scratch_space():
    config = json.dumps({"gemm_backend_config": {"dot_dimension_numbers": {"lhs_contracting_dimensions": ["1"]}}})
    call = {"custom_call_target": "__cublas$gemm", "backend_config": config.encode()}
    inputs = [instruction(1, "parameter", array(2, 3)), instruction(2, "parameter", array(3, 5))]
    product = instruction(3, "custom-call", with_scratch(array(2, 5)), 1, 2, **call)
    assert program([*inputs, product]).cost("i3") == (2 * 2 * 3 * 5, 4 * (6 + 15 + 10))


@pytest.mark.parametrize(("target", "order"), [("Forward", "iko"), ("BackwardInput", "oki"), ("BackwardFilter", "iok")])
def test_a_backward_convolution_does_the_work_of_its_forward_one(target, order):
    shapes = {"i": array(2, 3, 10), "k": array(5, 3, 4), "o": array(2, 5, 7)}
    first, second, result = (shapes[letter] for letter in order)
    numbers = {"kernel_input_feature_dimension": 1, "input_spatial_dimensions": [2], "output_spatial_dimensions": [2]}
    call = instruction(3, "custom-call", with_scratch(result), 1, 2, custom_call_target=f"__cudnn$conv{target}")
    call |= {"window": {"dimensions": [{"size": 4, "stride": 1}]}, "convolution_dimension_numbers": numbers}
    cost = program([instruction(1, "parameter", first), instruction(2, "parameter", second), call]).cost("i3")
    assert cost.flops == 2 * 2 * 3 * 5 * 4 * 7


def test_a_fusion_that_updates_one_row_moves_only_rows():
    fused = [
        instruction(1, "parameter", array(1000, 8)),
        instruction(2, "dynamic-slice", array(1, 8), 1),
        instruction(3, "add", array(1, 8), 2, 2),
        instruction(4, "dynamic-update-slice", array(1000, 8), 1, 3),
    ]
    fusion = instruction(6, "fusion", array(1000, 8), 5, called_computation_ids=[0])
    assert program(fused, [instruction(5, "parameter", array(1000, 8)), fusion]).cost("i6") == (8, 2 * 32)


def test_a_malformed_instruction_costs_nothing():
    assert program([instruction(1, "dot", array(2, 2), 8, 9)]).cost("i1") == (0, 0)
