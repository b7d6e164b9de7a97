"""Ops that do a little work on each element: elementwise, reductions, normalization, pooling, indexing, optimizers.

Memory bounds all of them, so their bytes matter. Their flops are round figures: one for each arithmetic step on an
element, be it an addition or an exponential.
"""

from functools import partial
from itertools import zip_longest
from math import prod

from collector.formats.kineto.costs.cost import Cost, Formula, aten
from collector.formats.kineto.costs.matrices import per_axis
from collector.formats.kineto.tensors import Inputs, sizes, tensor_at, tensors_in, value_at

_INDEX_BYTES = 8


def _elementwise(inputs: Inputs, *, operands: int, flops: int = 1, result_bytes: int = 0) -> Cost:
    """Any tensor after the operands is where the result goes."""
    tensors = [tensor_at(inputs, place) for place in range(min(operands, len(inputs.dims)))]
    axes = zip_longest(*(reversed(tensor.dims) for tensor in tensors), fillvalue=1)
    elements = prod(0 if 0 in lengths else max(lengths) for lengths in axes)
    # A number does not widen the result, though Kineto lists it as a tensor of doubles.
    with_axes = [tensor for tensor in tensors if tensor.dims] or tensors[:1]
    result_bytes = result_bytes or max(tensor.item_bytes for tensor in with_axes)
    return Cost(flops * elements, sum(tensor.nbytes for tensor in with_axes) + elements * result_bytes)


def _passes(inputs: Inputs, *, passes: int, flops: int) -> Cost:
    """Tensors of the size of the first are read or written so many times. Weights and statistics are small."""
    first = tensor_at(inputs, 0)
    return Cost(flops * first.elements, passes * first.nbytes)


def _all_tensors(inputs: Inputs) -> Cost:
    """An op that is handed the tensors for its results too."""
    tensors = tensors_in(inputs)
    return Cost(max(tensor.elements for tensor in tensors), sum(tensor.nbytes for tensor in tensors))


def _copy(inputs: Inputs) -> Cost:
    return Cost(0, tensor_at(inputs, 0).nbytes + tensor_at(inputs, 1).nbytes)


def _dropout(inputs: Inputs) -> Cost:
    values = tensor_at(inputs, 0)
    return Cost(2 * values.elements, 2 * values.nbytes + values.elements)  # the mask has a byte for each


def _pool(inputs: Inputs, *, axes: int, keeps_indices: bool = False) -> Cost:
    image = tensor_at(inputs, 0)
    window = per_axis(inputs, 1, axes)
    strides = per_axis(inputs, 2, axes) or window
    geometry = zip(image.dims[-axes:], window, strides, per_axis(inputs, 3, axes), strict=True)
    positions = prod((size + 2 * padding - taps) // stride + 1 for size, taps, stride, padding in geometry)
    results = prod(image.dims[:-axes]) * positions
    result_bytes = image.item_bytes + (_INDEX_BYTES if keeps_indices else 0)
    return Cost(results * prod(window), image.nbytes + results * result_bytes)


def _adaptive_pool(inputs: Inputs) -> Cost:
    image, output = tensor_at(inputs, 0), sizes(value_at(inputs, 1))
    results = prod(image.dims[: -len(output)]) * prod(output)
    return Cost(image.elements, image.nbytes + results * image.item_bytes)


def _pool_backward(inputs: Inputs, *, reads_indices: bool = False) -> Cost:
    gradient, image = tensor_at(inputs, 0), tensor_at(inputs, 1)
    index_bytes = gradient.elements * _INDEX_BYTES if reads_indices else 0
    return Cost(image.elements, gradient.nbytes + index_bytes + image.nbytes)


def _index_select(inputs: Inputs) -> Cost:
    """Only the selected rows of the table are read."""
    table, index = tensor_at(inputs, 0), tensor_at(inputs, 2)
    row_bytes = table.nbytes // table.dims[value_at(inputs, 1)]
    return Cost(0, index.nbytes + 2 * index.elements * row_bytes)


def _by_index(inputs: Inputs, *, passes: int, flops: int) -> Cost:
    """`gather` and `scatter` touch one element for each of the index."""
    values, index = tensor_at(inputs, 0), tensor_at(inputs, 2)
    return Cost(flops * index.elements, index.nbytes + passes * index.elements * values.item_bytes)


def _embedding_backward(inputs: Inputs) -> Cost:
    gradient, (rows,) = tensor_at(inputs, 0), sizes([value_at(inputs, 2)])
    table_bytes = rows * gradient.dims[-1] * gradient.item_bytes
    return Cost(gradient.elements, gradient.nbytes + tensor_at(inputs, 1).nbytes + table_bytes)


def _converts(inputs: Inputs, *, result_bytes: int) -> Cost:
    values = tensor_at(inputs, 0)
    return Cost(values.elements, values.nbytes + values.elements * result_bytes)


def _lists(inputs: Inputs, *, passes: int, flops: int) -> Cost:
    """Like `_passes`, for a list of tensors. Kineto leaves out the shapes of a list of more than 30."""
    elements = sum(prod(sizes(dims)) for dims in inputs.dims[0])
    return Cost(flops * elements, 0, passes * elements)


def _foreach(inputs: Inputs, *, flops: int) -> Cost:
    """Every list is read, and one is written."""
    return _lists(inputs, passes=list(inputs.types).count("TensorList") + 1, flops=flops)


def _in_place_too(names: str) -> str:
    return " ".join(f"{name} {name}_" for name in names.split())


def _foreach_names(names: str) -> str:
    return _in_place_too(" ".join(f"_foreach_{name}" for name in names.split()))


_UNARY = """abs neg sign sgn reciprocal sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tanh erf floor ceil round clamp
    clamp_min clamp_max hardtanh leaky_relu threshold nan_to_num bitwise_not tril triu cumsum"""
_ACTIVATIONS = "sigmoid silu gelu elu mish softplus hardswish hardsigmoid"
_BINARY = """add sub mul div pow remainder fmod floor_divide maximum minimum bitwise_and bitwise_or bitwise_xor
    masked_fill"""
_GRADIENTS = " ".join(f"{name}_backward" for name in f"{_ACTIVATIONS} tanh threshold hardtanh leaky_relu".split())
_TESTS = "eq ne lt le gt ge logical_and logical_or logical_not isnan isinf isneginf"
_REDUCTIONS = "sum mean prod amax amin argmax argmin all any nansum"
_NORMS = """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm
    miopen_batch_norm batch_norm_elemt native_layer_norm native_group_norm _fused_rms_norm"""
_NORM_GRADIENTS = """native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward
    batch_norm_backward_elemt native_layer_norm_backward native_group_norm_backward _fused_rms_norm_backward"""

# Wrappers such as `relu`, `layer_norm`, `softmax` and `zero_` are absent: they call one of these.
FORMULAS: dict[str, Formula] = {
    **aten(_in_place_too(_UNARY), partial(_elementwise, operands=1)),
    **aten(_in_place_too(_ACTIVATIONS), partial(_elementwise, operands=1, flops=4)),
    **aten(_in_place_too(_BINARY), partial(_elementwise, operands=2)),
    **aten(f"{_GRADIENTS} native_dropout_backward mse_loss", partial(_elementwise, operands=2, flops=2)),
    **aten(_in_place_too("addcmul addcdiv lerp where"), partial(_elementwise, operands=3, flops=2)),
    **aten("mse_loss_backward", partial(_elementwise, operands=3, flops=2)),
    **aten(_TESTS, partial(_elementwise, operands=2, result_bytes=1)),
    **aten("copy_", _copy),
    **aten("fill_", partial(_passes, passes=1, flops=0)),
    **aten("bernoulli_ uniform_ normal_ random_ exponential_", partial(_passes, passes=1, flops=1)),
    **aten("native_dropout _fused_dropout", _dropout),
    # Reductions and normalization.
    **aten(_REDUCTIONS, partial(_passes, passes=1, flops=1)),
    **aten("linalg_vector_norm var std var_mean batch_norm_stats", partial(_passes, passes=1, flops=2)),
    **aten("_softmax _log_softmax", partial(_passes, passes=2, flops=5)),
    **aten("_softmax_backward_data _log_softmax_backward_data", partial(_passes, passes=3, flops=4)),
    **aten(_NORMS, partial(_passes, passes=2, flops=5)),
    **aten(_NORM_GRADIENTS, partial(_passes, passes=3, flops=8)),
    **aten("batch_norm_backward_reduce", partial(_passes, passes=2, flops=4)),
    # Pooling.
    **aten("max_pool2d_with_indices", partial(_pool, axes=2, keeps_indices=True)),
    **aten("max_pool3d_with_indices", partial(_pool, axes=3, keeps_indices=True)),
    **aten("avg_pool2d", partial(_pool, axes=2)),
    **aten("avg_pool3d", partial(_pool, axes=3)),
    **aten("_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d", _adaptive_pool),
    **aten("max_pool2d_with_indices_backward", partial(_pool_backward, reads_indices=True)),
    **aten("max_pool3d_with_indices_backward", partial(_pool_backward, reads_indices=True)),
    **aten("avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward", _pool_backward),
    # Indexing.
    **aten("index_select", _index_select),
    **aten("gather scatter_", partial(_by_index, passes=2, flops=0)),
    **aten("scatter_add_", partial(_by_index, passes=3, flops=1)),
    **aten("embedding_dense_backward", _embedding_backward),
    **aten("cat", partial(_lists, passes=2, flops=0)),
    # Optimizers. Adam reads the parameters, the gradients and two moments, and writes all but the gradients.
    **aten(_foreach_names("add sub mul div sqrt neg reciprocal maximum pow"), partial(_foreach, flops=1)),
    **aten(_foreach_names("addcmul addcdiv lerp"), partial(_foreach, flops=2)),
    **aten("_foreach_copy_", partial(_lists, passes=2, flops=0)),
    **aten("_foreach_zero_", partial(_lists, passes=1, flops=0)),
    **aten("_foreach_norm", partial(_lists, passes=1, flops=2)),
    **aten("_fused_adam_ _fused_adamw_", partial(_lists, passes=7, flops=12)),
    **aten("_fused_adagrad_", partial(_lists, passes=5, flops=6)),
    **aten("_fused_sgd_", partial(_lists, passes=3, flops=2)),
    # vLLM and FBGEMM.
    **dict.fromkeys(("_C::rms_norm", "_C::silu_and_mul", "_C::gelu_and_mul"), _all_tensors),
    "_C::fused_add_rms_norm": partial(_passes, passes=4, flops=5),
    "fbgemm::permute_pooled_embs_auto_grad": partial(_passes, passes=2, flops=0),
    "fbgemm::FloatToFP8RowwiseQuantized": partial(_converts, result_bytes=1),
    "fbgemm::FloatToHFP8Quantized": partial(_converts, result_bytes=1),
    "fbgemm::FP8RowwiseQuantizedToFloat": partial(_converts, result_bytes=4),
    "fbgemm::HFP8QuantizedToFloat": partial(_converts, result_bytes=4),
}

# The kernels that `torch.compile` writes: pointwise ones, and two sorts of reductions.
FORMULAS_BY_PREFIX: dict[str, Formula] = dict.fromkeys(("triton_poi_", "triton_red_", "triton_per_"), _all_tensors)
