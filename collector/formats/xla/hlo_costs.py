"""The flops and bytes of an XLA instruction, worked out from its shapes by the rules of XLA's own cost analysis."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from collector.proto.v1.hlo_pb2 import (
    HloComputationProto,
    HloInstructionProto,
    PrimitiveType,
    ShapeProto,
    WindowDimension,
)

Instructions = Mapping[int, HloInstructionProto]  # those of one computation, by id
Computations = Mapping[int, HloComputationProto]

_BITS = {number: int(bits[0]) for name, number in PrimitiveType.items() if (bits := re.search(r"[0-9]+", name))}
_BITS[PrimitiveType.PRED] = 8
_MAX_COST = 2**60
_MAX_POSITIONS = 1 << 20  # of a window along one dimension, above which its padding is not worked out

# One flop for each element of the result. Transcendental functions, such as `tanh`, are not flops.
_ELEMENTWISE = re.compile(
    r"abs|add|all-reduce(-start)?|and|ceil|clamp|compare|convert|divide|floor|is-finite|maximum|minimum|multiply"
    r"|negate|not|or|popcnt|remainder|round-nearest-\w+|select|shift-[\w-]+|sign|subtract|xor"
)
# These only name data, or run instructions that are ops themselves.
_NO_WORK = re.compile(r"bitcast|call|conditional|constant|get-tuple-element|parameter|tuple|while|.*-done")
_READS_A_PART = ("slice", "dynamic-slice", "gather")
_UPDATES_IN_PLACE = "dynamic-update-slice"


class Cost(NamedTuple):
    flops: int = 0
    bytes_accessed: int = 0


def cost_of(instruction: HloInstructionProto, beside: Instructions, computations: Computations) -> Cost:
    """`beside` has the instructions of its own computation. A malformed instruction costs nothing."""
    if _NO_WORK.fullmatch(instruction.opcode):
        return Cost()
    try:
        if instruction.opcode == "fusion":
            cost = _fusion_cost(computations[instruction.called_computation_ids[0]])
        else:
            read = sum(_bytes_read(instruction, slot, beside) for slot in range(len(instruction.operand_ids)))
            cost = Cost(_flops(instruction, beside), read + _bytes_written(instruction, beside))
    except (LookupError, ValueError, TypeError, ArithmeticError, RecursionError):
        return Cost()
    return cost if min(cost) >= 0 and max(cost) < _MAX_COST else Cost()


def _fusion_cost(fused: HloComputationProto) -> Cost:
    """Only a fusion's parameters and results touch memory, and each parameter is read at most once."""
    inside = {one.id: one for one in fused.instructions}
    read = {one.id: 0 for one in fused.instructions if one.opcode == "parameter"}
    for user in fused.instructions:
        if user.opcode == "bitcast":
            continue
        for slot, operand_id in enumerate(user.operand_ids):
            source = _without_bitcasts(inside[operand_id], inside)
            if source.id in read:
                read[source.id] = min(read[source.id] + _bytes_read(user, slot, inside), _bytes(source.shape))

    root = inside[fused.root_id]
    results = [inside[one] for one in root.operand_ids] if root.opcode == "tuple" else [root]
    written = sum(_bytes_written(_without_bitcasts(result, inside), inside) for result in results)
    return Cost(sum(_flops(one, inside) for one in fused.instructions), sum(read.values()) + written)


def _without_bitcasts(instruction: HloInstructionProto, beside: Instructions) -> HloInstructionProto:
    if instruction.opcode == "bitcast":
        return _without_bitcasts(beside[instruction.operand_ids[0]], beside)
    return instruction


def _bytes_read(user: HloInstructionProto, slot: int, beside: Instructions) -> int:
    if slot == 0 and user.opcode in _READS_A_PART:
        return _bytes(user.shape)
    if slot == 0 and user.opcode == _UPDATES_IN_PLACE:
        return 0
    return _bytes(beside[user.operand_ids[slot]].shape)


def _bytes_written(instruction: HloInstructionProto, beside: Instructions) -> int:
    if instruction.opcode == _UPDATES_IN_PLACE:
        return _bytes(beside[instruction.operand_ids[1]].shape)
    results = instruction.shape.tuple_shapes
    if len(results) > 1 and instruction.custom_call_target.startswith(("__cublas", "__cudnn")):
        return sum(map(_bytes, results[:-1]))  # the last is the library's scratch space
    return _bytes(instruction.shape)


def _flops(instruction: HloInstructionProto, beside: Instructions) -> int:
    opcode, target = instruction.opcode, instruction.custom_call_target
    operands = [beside[one].shape for one in instruction.operand_ids]
    result = instruction.shape.tuple_shapes[0] if instruction.shape.tuple_shapes else instruction.shape

    if _ELEMENTWISE.fullmatch(opcode):
        return _elements(instruction.shape)
    if opcode == "reduce":
        return max(_elements(operands[0]) - _elements(result), 0)
    if opcode == "reduce-window":
        return _elements(result) * (math.prod(one.size for one in instruction.window.dimensions) - 1)
    if opcode == "dot":
        return _product_flops(operands[0], instruction.dot_dimension_numbers.lhs_contracting_dimensions, result)
    if target.startswith(("__cublas$gemm", "__cublas$lt$matmul")):
        return _product_flops(operands[0], _contracted_by_library(instruction.backend_config), result)
    # A backward convolution states the window and dimensions of its forward one, and does as much work.
    if target == "__cudnn$convBackwardInput":
        return _convolution_flops(instruction, inputs=result, kernel=operands[1], outputs=operands[0])
    if target == "__cudnn$convBackwardFilter":
        return _convolution_flops(instruction, inputs=operands[0], kernel=result, outputs=operands[1])
    if opcode == "convolution" or target.startswith("__cudnn$conv"):
        return _convolution_flops(instruction, inputs=operands[0], kernel=operands[1], outputs=result)
    return 0


def _product_flops(left: ShapeProto, contracted: Sequence[int], result: ShapeProto) -> int:
    return 2 * _elements(result) * math.prod(left.dimensions[dimension] for dimension in contracted)


def _contracted_by_library(backend_config: bytes) -> list[int]:
    config = json.loads(backend_config)
    if "gemm_backend_config" in config:  # older versions have its fields at the top
        config = config["gemm_backend_config"]
    return [int(dimension) for dimension in config["dot_dimension_numbers"]["lhs_contracting_dimensions"]]


def _convolution_flops(
    instruction: HloInstructionProto, *, inputs: ShapeProto, kernel: ShapeProto, outputs: ShapeProto
) -> int:
    numbers = instruction.convolution_dimension_numbers
    products = inputs.dimensions[numbers.input_batch_dimension] // max(instruction.batch_group_count, 1)
    products *= kernel.dimensions[numbers.kernel_input_feature_dimension]
    products *= kernel.dimensions[numbers.kernel_output_feature_dimension]
    for axis, window in enumerate(instruction.window.dimensions):
        input_size = inputs.dimensions[numbers.input_spatial_dimensions[axis]]
        output_size = outputs.dimensions[numbers.output_spatial_dimensions[axis]]
        products *= _positions_on_input(window, input_size, output_size)
    return 2 * products


def _positions_on_input(window: WindowDimension, input_size: int, output_size: int) -> int:
    """How often a weight meets an element of the input, rather than padding, as the window slides along one axis."""
    if max(window.size, 1) * max(output_size, 1) > _MAX_POSITIONS:
        return window.size * output_size
    window_starts = np.arange(output_size) * window.stride - window.padding_low
    positions = np.add.outer(window_starts, np.arange(window.size) * max(window.window_dilation, 1))
    index, between = np.divmod(positions, max(window.base_dilation, 1))
    return int(((between == 0) & (index >= 0) & (index < input_size)).sum())


def _elements(shape: ShapeProto) -> int:
    if shape.element_type == PrimitiveType.TUPLE:
        return sum(map(_elements, shape.tuple_shapes))
    return math.prod(shape.dimensions)


def _bytes(shape: ShapeProto) -> int:
    if shape.element_type == PrimitiveType.TUPLE:
        return sum(map(_bytes, shape.tuple_shapes))
    return (_elements(shape) * _BITS.get(shape.element_type, 0) + 7) // 8
