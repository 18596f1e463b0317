"""Compressors that keep a few coordinates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.jit import exact_kernel
from thinwire.compression.base import Compressor, Identity
from thinwire.compression.bits import pack_codes, unpack_codes
from thinwire.compression.quantisers import BlockQuantiser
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
        return max(1, round(self.k * size)) if isinstance(self.k, float) else min(int(self.k), size)

    def delta(self, size: int) -> float:
        return self.count(size) / size * self._values.delta(self.count(size))


class TopK(_Sparsifier):
    """The k entries of largest magnitude; ties go to the lowest index. Sends values, then packed indices."""

    def encode(self, vectors: np.ndarray, keys: np.ndarray) -> np.ndarray:
        size = vectors.shape[1]
        indices, values = _largest(np.ascontiguousarray(vectors), self.count(size))
        return np.concatenate((self._values.encode(values, keys), pack_codes(indices, size)), axis=1)

    def decode(self, messages: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
        count = self.count(size)
        start = messages.shape[1] - (count * (size - 1).bit_length() + 7) // 8
        indices = unpack_codes(messages, start, count, size)
        return _scatter(indices, self._values.decode(messages[:, :start], count, keys), size)


class RandK(_Sparsifier):
    """k distinct entries at random, unscaled. Only values are sent: the receiver repeats the draw."""

    def omega(self, size: int) -> float | None:
        return size / self.count(size) - 1 if self.value_bits >= 32 else None

    def encode(self, vectors: np.ndarray, keys: np.ndarray) -> np.ndarray:
        indices = _distinct(keys, self.count(vectors.shape[1]), vectors.shape[1])
        return self._values.encode(np.take_along_axis(vectors, indices, axis=1), keys)

    def decode(self, messages: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
        count = self.count(size)
        return _scatter(_distinct(keys, count, size), self._values.decode(messages, count, keys), size)


@exact_kernel
def _largest(vectors: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's `count` largest magnitudes, in index order.

    Magnitudes order like their bit patterns, so the cut is found by bisecting integers with vectorised counts.
    """
    rows, size = vectors.shape
    indices, values = np.empty((rows, count), np.int64), np.empty((rows, count))
    patterns, magnitudes, kept = vectors.view(np.int64), np.empty(size, np.int64), np.empty(size + 1, np.int64)
    for row in range(rows):
        high = 0
        for j in range(size):
            magnitudes[j] = patterns[row, j] & 0x7FFFFFFFFFFFFFFF
            high = max(high, magnitudes[j])
        # At least `count` entries exceed low, and `above` <= `count` exceed high. The cut is seldom far down.
        low, above, cut = -1, 0, max(high - (1 << 54), 0)
        while above < count and high - low > 1:
            exceeding = 0
            for j in range(size):
                exceeding += magnitudes[j] > cut
            if exceeding > count:
                low = cut
            else:
                high, above = cut, exceeding
            cut = 0 if low < 0 else low + (high - low) // 2
        ties, taken = count - above, 0
        for j in range(size):
            tied = (magnitudes[j] == high) & (ties > 0)
            kept[taken] = j
            ties -= tied
            taken += tied | (magnitudes[j] > high)
        for place in range(count):
            indices[row, place] = kept[place]
            values[row, place] = vectors[row, kept[place]]
    return indices, values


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
