"""Protobuf's wire format for millions of small messages, written with array calls in place of an object for each.

A `Bytes` is a piece of each of many messages. `joined` puts the pieces of each message one after another.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_VARINT, _LENGTH_DELIMITED = 0, 2


class Bytes(NamedTuple):
    """Row `i` stands for the first `sizes[i]` bytes of `data[i]`."""

    data: NDArray[np.uint8]
    sizes: NDArray[np.int64]

    @classmethod
    def of(cls, values: Sequence[bytes]) -> "Bytes":
        width = max(map(len, values), default=0)
        data = np.frombuffer(b"".join(value.ljust(width, b"\0") for value in values), np.uint8)
        return cls(data.reshape(len(values), width), np.array([len(value) for value in values], np.int64))

    def take(self, rows: NDArray[Any]) -> "Bytes":
        return Bytes(self.data.take(rows, axis=0), self.sizes[rows])

    def only(self, rows: NDArray[np.bool_]) -> "Bytes":
        """Empty in the other rows."""
        return Bytes(self.data, self.sizes * rows)


def constant(value: bytes, rows: int) -> Bytes:
    data = np.broadcast_to(np.frombuffer(value, np.uint8), (rows, len(value)))
    return Bytes(data, np.full(rows, len(value)))


def varints(values: NDArray[np.int64]) -> Bytes:
    """Of values that are not negative."""
    width = len(varint(int(values.max(initial=0))))
    data = np.empty((len(values), width), np.uint8)
    sizes = np.ones(len(values), np.int64)
    for place in range(width):
        goes_on = values > 127
        data[:, place] = values.astype(np.uint8) & 127 | goes_on.view(np.uint8) << 7
        sizes += goes_on
        values = values >> 7
    return Bytes(data, sizes)


def size_of(pieces: Sequence[Bytes]) -> NDArray[np.int64]:
    return sum((piece.sizes for piece in pieces[1:]), pieces[0].sizes)


def nested(field: int, pieces: Sequence[Bytes]) -> list[Bytes]:
    """The pieces as a field that holds a message, or a packed list of numbers."""
    sizes = size_of(pieces)
    return [constant(tag_of_bytes(field), len(sizes)), varints(sizes), *pieces]


def numbers(field: int, values: NDArray[np.int64]) -> list[Bytes]:
    """A field that holds an integer. It is left out where that is 0."""
    pieces = [constant(varint(field << 3 | _VARINT), len(values)), varints(values)]
    return [piece.only(values != 0) for piece in pieces]


def joined(pieces: Sequence[Bytes]) -> bytes:
    """All pieces of the first row, then those of the second, and so on."""
    data = np.hstack([piece.data for piece in pieces])
    is_used = np.hstack([_used(piece) for piece in pieces])
    return data[is_used].tobytes()


def varint(value: int) -> bytes:
    data = bytearray()
    while value > 127:
        data.append(value & 127 | 128)
        value >>= 7
    return bytes(data) + bytes([value])


def tag_of_bytes(field: int) -> bytes:
    return varint(field << 3 | _LENGTH_DELIMITED)


def field_of_bytes(field: int, value: bytes) -> bytes:
    return tag_of_bytes(field) + varint(len(value)) + value


def map_entry(field: int, key: int, message: bytes) -> bytes:
    """Of a map from integers to messages."""
    return field_of_bytes(field, varint(1 << 3 | _VARINT) + varint(key) + field_of_bytes(2, message))


def _used(piece: Bytes) -> NDArray[np.bool_]:
    width = piece.data.shape[1]
    if width > len(piece.sizes):
        return np.arange(width) < piece.sizes[:, None]
    by_size = np.arange(width) < np.arange(width + 1)[:, None]  # looking rows up is quicker than comparing
    return by_size.take(piece.sizes, axis=0)
