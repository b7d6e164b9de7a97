"""An operator's arguments, as Kineto records them: sizes, element types and the values of what is not a tensor."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from collector.model.tracing.ops import Shape

_MAX_SIZE = 2**62
_MAX_RANK = 64
_MAX_SHAPES = 64

# By the name of the C++ type, which ops have, or of the scalar type, which collectives have.
_TYPES_BY_BYTES = {
    16: ("c10::complex<double>", "complexdouble"),
    8: ("double", "long", "long int", "__int64", "long long", "c10::complex<float>", "complexfloat"),
    4: ("float", "int", "unsigned int"),
    2: ("c10::half", "half", "c10::bfloat16", "bfloat16", "short", "short int"),
    1: ("bool", "signed char", "unsigned char", "char", "byte"),
}
_ITEM_BYTES = {name: size for size, names in _TYPES_BY_BYTES.items() for name in names}
_DTYPES = {"double": "float64", "float": "float32", "c10::Half": "float16", "signed char": "int8"}


@dataclass(frozen=True, slots=True, eq=False)
class Inputs:
    """An op's arguments, with one entry for each in every list. Events that share one object share the work on it."""

    dims: Sequence[Any]
    types: Sequence[Any] = ()
    values: Sequence[Any] = ()  # of the arguments that are not tensors; as Python values, or as Kineto prints them


class Tensor(NamedTuple):
    dims: list[int]
    item_bytes: int  # 0 if unknown

    @property
    def elements(self) -> int:
        return prod(self.dims)

    @property
    def nbytes(self) -> int:
        return self.elements * self.item_bytes


def item_bytes(dtype: Any) -> int:
    """The size of one element, or 0 for what is not a known element type."""
    name = str(dtype).lower()
    return 1 if "float8" in name else _ITEM_BYTES.get(name, 0)


def sizes(values: Any) -> list[int]:
    """Raises ValueError or TypeError unless this is a list of sizes."""
    if len(values) > _MAX_RANK or not all(type(value) is int and 0 <= value < _MAX_SIZE for value in values):
        raise ValueError(values)
    return list(values)


def tensor_at(inputs: Inputs, position: int) -> Tensor:
    dtype = inputs.types[position] if position < len(inputs.types) else ""
    return Tensor(sizes(inputs.dims[position]), item_bytes(dtype))


def tensors_in(inputs: Inputs) -> list[Tensor]:
    """The arguments that are single tensors of a known element type."""
    found = []
    for dims, dtype in zip(inputs.dims, inputs.types, strict=False):
        if item_bytes(dtype) and _is_shape(dims) and min(dims, default=0) >= 0:
            found.append(Tensor(list(dims), item_bytes(dtype)))
    return found


def value_at(inputs: Inputs, position: int) -> Any:
    """Raises ValueError or IndexError where the trace lacks it."""
    value = inputs.values[position]
    return json.loads(value.lower()) if isinstance(value, str) else value


@lru_cache(maxsize=4096)
def shapes_of(inputs: Inputs) -> tuple[Shape, ...]:
    """Of the arguments that are single tensors with at least one dimension."""
    arguments = enumerate(inputs.dims[:_MAX_SHAPES])
    return tuple(Shape(slot, tuple(dims)) for slot, dims in arguments if _is_shape(dims) and dims)


def dtype_of(inputs: Inputs) -> str:
    """The first argument's element type, if it is one that accelerators state a peak rate for."""
    name = str(inputs.types[0]) if inputs.types else ""
    if name.startswith(("c10::BFloat", "c10::Float")):
        return name.removeprefix("c10::").lower()
    return _DTYPES.get(name, "")


def _is_shape(dims: Any) -> bool:
    if not isinstance(dims, list | tuple) or len(dims) > _MAX_RANK:
        return False
    return all(type(size) is int and -1 <= size < 2**63 for size in dims)
