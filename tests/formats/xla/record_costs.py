"""Run with JAX: prints some one-instruction programs, each with XLA's own flops and bytes for it."""

import json

import jax
import jax.numpy as jnp
from jax import lax


def strided_convolution(images, weights):
    return lax.conv_general_dilated(images, weights, (2, 1), "SAME", rhs_dilation=(1, 2), feature_group_count=2)


def transposed_convolution(images, weights):
    return lax.conv_general_dilated(images, weights, (1, 1), [(2, 1), (0, 3)], lhs_dilation=(2, 3))


PROGRAMS = [
    ("dot", lambda left, right: jnp.einsum("bmk,bkn->bmn", left, right), (3, 5, 7), (3, 7, 11)),
    ("convolution", strided_convolution, (2, 4, 9, 8), (6, 2, 3, 3)),
    ("convolution", transposed_convolution, (2, 4, 5, 4), (6, 4, 3, 2)),
    ("multiply", lax.mul, (5, 6), (5, 6)),
    ("tanh", lax.tanh, (5, 6)),
    ("slice", lambda values: values[1:3], (5, 6)),
]

for opcode, function, *shapes in PROGRAMS:
    lowered = jax.jit(function).lower(*(jnp.ones(shape, jnp.bfloat16) for shape in shapes))
    analysis = lowered.cost_analysis()
    module = lowered.compiler_ir("hlo").as_serialized_hlo_module_proto()
    print(json.dumps([opcode, module.hex(), analysis.get("flops", 0), analysis["bytes accessed"]]))
