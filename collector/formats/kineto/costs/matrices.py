"""Matrix products, convolutions and attention.

A multiply-add is two flops. Bias and softmax are left out, as in torch's own counters.
"""

from functools import partial
from math import prod

from collector.formats.kineto.costs.cost import Cost, Formula, aten
from collector.formats.kineto.tensors import Inputs, sizes, tensor_at, value_at

# The places of a convolution's arguments.
_STRIDE, _PADDING, _DILATION, _TRANSPOSED, _OUTPUT_PADDING, _GROUPS = range(3, 9)
_BACKWARD_TRANSPOSED, _BACKWARD_WANTED = 7, 10


def per_axis(inputs: Inputs, position: int, axes: int) -> list[int]:
    """An argument such as a stride, which may be one number for all axes."""
    values = sizes(value_at(inputs, position))
    return values * axes if len(values) == 1 else values


def _cost(inputs: Inputs, flops: int, elements: int) -> Cost:
    """All operands are taken to have the element type of the first."""
    return Cost(flops, elements * tensor_at(inputs, 0).item_bytes)


def _product(inputs: Inputs, first: int = 0, *, sums_batches: bool = False) -> Cost:
    """The product of the arguments `first` and `first + 1`, either of which may be a vector. Any before it is added."""
    left, right = sizes(inputs.dims[first]), sizes(inputs.dims[first + 1])
    rows, depth = prod(left[:-1]), left[-1]
    columns = right[-1] if len(right) > 1 else 1
    result = (prod(left[1:-1]) if sums_batches else rows) * columns
    added = prod(sizes(inputs.dims[0])) if first else 0
    return _cost(inputs, 2 * rows * depth * columns, prod(left) + prod(right) + added + result)


def _convolution(inputs: Inputs) -> Cost:
    image, weight = sizes(inputs.dims[0]), sizes(inputs.dims[1])
    batch, axes = image[0], len(weight) - 2
    strides, paddings, dilations = (per_axis(inputs, place, axes) for place in (_STRIDE, _PADDING, _DILATION))
    reaches = [dilation * (taps - 1) + 1 for dilation, taps in zip(dilations, weight[2:], strict=True)]
    geometry = list(zip(image[2:], strides, paddings, reaches, strict=True))

    if value_at(inputs, _TRANSPOSED):
        unpadded = [(size - 1) * stride - 2 * padding + reach for size, stride, padding, reach in geometry]
        extras = per_axis(inputs, _OUTPUT_PADDING, axes)
        output = [size + extra for size, extra in zip(unpadded, extras, strict=True)]
        (groups,) = sizes([value_at(inputs, _GROUPS)])
        channels = weight[1] * groups
        positions = prod(image[2:])  # the weight meets each position of the input, not of the output
    else:
        output = [(size + 2 * padding - reach) // stride + 1 for size, stride, padding, reach in geometry]
        channels = weight[0]
        positions = prod(output)
    elements = prod(image) + prod(weight) + batch * channels * prod(output)
    return _cost(inputs, 2 * batch * positions * prod(weight), elements)


def _convolution_backward(inputs: Inputs) -> Cost:
    gradient, image, weight = (sizes(dims) for dims in inputs.dims[:3])
    positions = prod(image[2:] if value_at(inputs, _BACKWARD_TRANSPOSED) else gradient[2:])
    for_image, for_weight, *_ = value_at(inputs, _BACKWARD_WANTED)
    passes = bool(for_image) + bool(for_weight)
    flops = passes * 2 * image[0] * positions * prod(weight)
    return _cost(inputs, flops, prod(gradient) + passes * (prod(image) + prod(weight)))


def _attention(inputs: Inputs, *, length_axis: int, backward: bool = False) -> Cost:
    """The last axis is a head's width. A causal mask does not lower the count."""
    first = 1 if backward else 0
    query, key, value = (sizes(dims) for dims in inputs.dims[first : first + 3])
    queries = prod(query[:-1])
    scores = queries * key[length_axis]
    elements = prod(query) + prod(key) + prod(value) + queries * value[-1]
    if backward:  # computes the scores again, and then four products for the gradients
        return _cost(inputs, 2 * scores * (3 * query[-1] + 2 * value[-1]), 2 * elements)
    return _cost(inputs, 2 * scores * (query[-1] + value[-1]), elements)


def _attention_by_token(inputs: Inputs, *, backward: bool = False) -> Cost:
    """Shapes are (batch, length, heads, width). Packed sequences have no batch axis, and no lengths in the trace."""
    if len(inputs.dims[0]) != 4:
        raise ValueError(inputs.dims[0])
    return _attention(inputs, length_axis=1, backward=backward)


_SDPA_BACKENDS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
_SDPA = " ".join(f"_scaled_dot_product_{backend}" for backend in (*_SDPA_BACKENDS, "fused_attention_overrideable"))
_SDPA_BACKWARD = " ".join(f"{name}_backward" for name in _SDPA.split())

# Wrappers such as `linear`, `matmul` and `conv2d` are absent: they call one of these.
FORMULAS: dict[str, Formula] = {
    **aten("mm bmm mv dot _int_mm _scaled_mm", _product),
    **aten("addmm _addmm_activation baddbmm addmv", partial(_product, first=1)),
    **aten("addbmm", partial(_product, first=1, sums_batches=True)),
    **aten("convolution _convolution", _convolution),
    **aten("convolution_backward", _convolution_backward),
    **aten(_SDPA, partial(_attention, length_axis=-2)),
    **aten(_SDPA_BACKWARD, partial(_attention, length_axis=-2, backward=True)),
    **aten("_flash_attention_forward _efficient_attention_forward", _attention_by_token),
    **aten("_flash_attention_backward _efficient_attention_backward", partial(_attention_by_token, backward=True)),
    "flash_attn::_flash_attn_forward": _attention_by_token,
    "flash_attn::_flash_attn_backward": partial(_attention_by_token, backward=True),
}
