"""Compressors that keep a few coordinates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from thinwire._utils.errors import InputError, MessageError
from thinwire._utils.jit import exact_kernel
from thinwire.compression.base import NOT_FINITE, Compressor, Identity, read_floats, write_floats
from thinwire.compression.bits import (
    OUT_OF_RANGE,
    WRONG_LENGTH,
    pack_codes,
    packed_bytes,
    read_codes,
    unpack_codes,
    write_codes,
)
from thinwire.compression.quantisers import BlockQuantiser
from thinwire.compression.selection import largest
from thinwire.streams import uniform


@dataclass(frozen=True)
class _Sparsifier(Compressor):
    """Keeps `k` coordinates, a count if it is an int and else a fraction, each in `value_bits` bits."""

    k: int | float
    value_bits: int = 32

    def __post_init__(self) -> None:
        if not (self.k >= 1 if isinstance(self.k, int | np.integer) else 0 < self.k <= 1):
            raise InputError(f"k is a fraction in (0, 1] or a whole count of at least 1, not {self.k}")
        self._values  # noqa: B018 (checks value_bits)

    @cached_property
    def _values(self) -> Compressor:
        return Identity(self.value_bits) if self.value_bits in (32, 64) else BlockQuantiser(self.value_bits)

    @property
    def full_precision(self) -> bool:  # type: ignore[override]
        return self.value_bits == 64

    def count(self, size: int) -> int:
        """How many entries it keeps of a vector of this length."""
        return max(1, round(self.k * size)) if isinstance(self.k, float) else min(int(self.k), size)

    def delta(self, size: int) -> float:
        return self.count(size) / size * self._values.delta(self.count(size))


class TopK(_Sparsifier):
    """The k entries of largest magnitude; ties go to the lowest index. Sends values, then packed indices.

    Parameters
    ----------
    k : int or float
        A count if it is an int, and else a fraction of the entries.
    value_bits : int
        32 or 64 for floats, or 2 to 24 for `BlockQuantiser`'s levels.
    """

    @cached_property
    def is_random(self) -> bool:  # type: ignore[override]
        return type(self) is not TopK

    @cached_property
    def _layouts(self) -> dict[int, tuple[int, int, int] | None]:
        return {}

    def _layout(self, size: int) -> tuple[int, int, int] | None:
        """The count, and a value's and an index's bits, if kernels know the messages. A subclass may have others."""
        if size not in self._layouts:
            is_known = self.value_bits >= 32 and type(self) is TopK
            self._layouts[size] = (self.count(size), self.value_bits, (size - 1).bit_length()) if is_known else None
        return self._layouts[size]

    def encode(self, vectors: np.ndarray, keys: np.ndarray) -> np.ndarray:
        vectors, size = np.ascontiguousarray(vectors, np.float64), vectors.shape[1]
        if layout := self._layout(size):
            return _encode_largest(vectors, *layout)
        indices, values = largest(vectors, self.count(size))
        return np.concatenate((self._values.encode(values, keys), pack_codes(indices, size)), axis=1)

    def add_decoded(self, messages: np.ndarray, keys: np.ndarray, factor: float, out: np.ndarray) -> np.ndarray:
        if not (layout := self._layout(out.shape[1])):
            return super().add_decoded(messages, keys, factor, out)
        if fault := _add_entries(messages, *layout, factor, out, total := np.zeros(out.shape[1])):
            raise MessageError((WRONG_LENGTH, OUT_OF_RANGE, NOT_FINITE)[fault - 1])
        return total

    def decode(self, messages: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
        count = self.count(size)
        start = messages.shape[1] - packed_bytes(count, (size - 1).bit_length())
        indices = unpack_codes(messages, start, count, size)
        return _scatter(indices, self._values.decode(messages[:, :start], count, keys), size)


class RandK(_Sparsifier):
    """k distinct entries at random, unscaled. Only values are sent: the receiver repeats the draw.

    Parameters
    ----------
    k, value_bits
        As for `TopK`.
    """

    def omega(self, size: int) -> float | None:
        return size / self.count(size) - 1 if self.value_bits >= 32 else None

    def encode(self, vectors: np.ndarray, keys: np.ndarray) -> np.ndarray:
        indices = _distinct(keys, self.count(vectors.shape[1]), vectors.shape[1])
        return self._values.encode(np.take_along_axis(vectors, indices, axis=1), keys)

    def decode(self, messages: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
        count = self.count(size)
        return _scatter(_distinct(keys, count, size), self._values.decode(messages, count, keys), size)


@exact_kernel
def _encode_largest(vectors: np.ndarray, count: int, bits: int, width: int) -> np.ndarray:
    (indices, values), widths, start = largest(vectors, count), np.full(count, width, np.uint8), count * bits // 8
    messages = np.empty((vectors.shape[0], start + packed_bytes(count, width)), np.uint8)
    for row in range(vectors.shape[0]):
        write_floats(values[row], bits, messages[row])
        write_codes(indices[row], widths, messages[row, start:])
    return messages


@exact_kernel
def _add_entries(
    messages: np.ndarray, count: int, bits: int, width: int, factor: float, out: np.ndarray, total: np.ndarray
) -> int:
    """Returns 0, or the number of a message's fault."""
    indices, values, widths, start = (
        np.empty(count, np.int64),
        np.empty(count),
        np.full(count, width, np.uint8),
        count * bits // 8,
    )
    if messages.shape[1] != start + packed_bytes(count, width):
        return 1
    for row in range(messages.shape[0]):
        read_codes(messages[row, start:], widths, indices)
        if not read_floats(messages[row], bits, values):
            return 3
        for place in range(count):
            if indices[place] >= total.size:
                return 2
            total[np.uint64(indices[place])] += values[place]
            if out.shape[0]:
                out[row, np.uint64(indices[place])] += factor * values[place]
    return 0


@exact_kernel
def _distinct(keys: np.ndarray, count: int, size: int) -> np.ndarray:
    """Floyd's sampling without replacement."""
    indices, taken_by = np.empty((keys.size, count), np.int64), np.zeros(size, np.int64)
    for row in range(keys.size):
        for place in range(count):
            last = size - count + place
            index = int(uniform(keys[row], place) * (last + 1))
            indices[row, place] = last if taken_by[index] == row + 1 else index
            taken_by[indices[row, place]] = row + 1
    return indices


@exact_kernel
def _scatter(indices: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    vectors = np.zeros((indices.shape[0], size))
    for row in range(indices.shape[0]):
        for place in range(indices.shape[1]):
            vectors[row, indices[row, place]] = values[row, place]
    return vectors
