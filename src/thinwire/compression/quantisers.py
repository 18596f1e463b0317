"""Compressors that keep every coordinate, in few bits."""

import math
from dataclasses import dataclass

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.compression.base import FLOAT32_LIMIT, Compressor, Identity, saturate
from thinwire.compression.bits import pack_codes, unpack_codes
from thinwire.streams import uniforms

_FLOAT32 = Identity(32)


@dataclass(frozen=True)
class Dithering(Compressor):
    """sign(v) |v| floor(s |v_j| / |v| + U) / (s (1 + omega)) with s levels: QSGD (Alistarh et al., 2017), scaled.

    Parameters
    ----------
    levels : int
        s, on each side of zero.
    """

    levels: int = 11

    def __post_init__(self) -> None:
        if not (isinstance(self.levels, int) and 1 <= self.levels < 2**30):
            raise InputError(f"dithering needs a positive whole number of levels, not {self.levels}")

    def omega(self, size: int) -> float:
        return min(size / self.levels**2, math.sqrt(size) / self.levels)

    def delta(self, size: int) -> float:
        return 1 / (1 + self.omega(size))

    def encode(self, vectors: np.ndarray, keys: np.ndarray) -> np.ndarray:
        vectors = saturate(vectors, FLOAT32_LIMIT)
        head, units = _scales(np.linalg.norm(vectors, axis=1, keepdims=True) / self.levels, keys)
        levels = np.floor(vectors / units + uniforms(keys, vectors.shape[1]))
        return _with_levels(head, levels, self.levels)

    def decode(self, messages: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
        units = _FLOAT32.decode(messages[:, :4], 1, keys)
        return _levels(messages, 4, size, self.levels) * (units * self.delta(size))


@dataclass(frozen=True)
class Natural(Compressor):
    """Unbiased rounding to powers of two, in 9 bits (Horvath et al., 2019), divided by 1 + omega."""

    def omega(self, size: int) -> float:
        return 1 / 8

    def delta(self, size: int) -> float:
        return 8 / 9

    def encode(self, vectors: np.ndarray, keys: np.ndarray) -> np.ndarray:
        fractions, exponents = np.frexp(saturate(vectors, FLOAT32_LIMIT))
        exponents += uniforms(keys, vectors.shape[1]) < 2 * np.abs(fractions) - 1
        return _with_levels(np.empty((len(vectors), 0), np.uint8), np.sign(fractions) * (exponents + 128).clip(0), 255)

    def decode(self, messages: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
        levels = _levels(messages, 0, size, 255)
        return np.ldexp(np.sign(levels) * self.delta(size), np.abs(levels) - 129)


@dataclass(frozen=True)
class ScaledSign(Compressor):
    """mean(|v|) sign(v), one bit a coordinate (Karimireddy et al., 2019)."""

    def delta(self, size: int) -> float:
        return 1 / size

    def typical_delta(self, size: int) -> float:
        return 1 / math.sqrt(size)  # between the worst case and the 2 / pi of Gaussian vectors

    def encode(self, vectors: np.ndarray, keys: np.ndarray) -> np.ndarray:
        head = _FLOAT32.encode(np.abs(vectors).mean(axis=1, keepdims=True), keys)
        return np.hstack([head, pack_codes((vectors >= 0).astype(np.int64), 2)])

    def decode(self, messages: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
        return (2 * unpack_codes(messages, 4, size, 2) - 1) * _FLOAT32.decode(messages[:, :4], 1, keys)


@dataclass(frozen=True)
class BlockQuantiser(Compressor):
    """Rounding to the nearest of 2^bits - 1 levels, under one float32 scale per block.

    Parameters
    ----------
    bits : int
        Of each entry, from 2 to 24.
    block : int
        The entries that share a scale.
    """

    bits: int = 8
    block: int = 64

    def __post_init__(self) -> None:
        if not (self.bits in range(2, 25) and isinstance(self.bits + self.block, int) and self.block >= 1):
            raise InputError(f"quantisation needs 2 to 24 bits and a whole block size, not {self.bits}:{self.block}")

    @property
    def _top(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def delta(self, size: int) -> float:
        # A block's largest entry is exact; each other one errs by at most half a level and at most itself.
        return 1 / (1 + (min(self.block, size) - 1) / (4 * self._top**2))

    def encode(self, vectors: np.ndarray, keys: np.ndarray) -> np.ndarray:
        vectors, positions = saturate(vectors, FLOAT32_LIMIT), np.arange(vectors.shape[1])
        head, units = _scales(np.maximum.reduceat(np.abs(vectors), positions[:: self.block], axis=1) / self._top, keys)
        return _with_levels(head, np.rint(vectors / units[:, positions // self.block]), self._top)

    def decode(self, messages: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
        blocks = -(-size // self.block)
        units = _FLOAT32.decode(messages[:, : 4 * blocks], blocks, keys)
        return _levels(messages, 4 * blocks, size, self._top) * units[:, np.arange(size) // self.block]


def _scales(units: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The units as float32 bytes, and as the receiver reads them but safe to divide by."""
    head = _FLOAT32.encode(units, keys)
    received = _FLOAT32.decode(head, units.shape[1], keys)
    return head, np.where(received > 0, received, np.inf)


def _with_levels(head: np.ndarray, levels: np.ndarray, top: int) -> np.ndarray:
    return np.hstack([head, pack_codes(levels.clip(-top, top).astype(np.int64, order="C") + top, 2 * top + 1)])


def _levels(messages: np.ndarray, start: int, size: int, top: int) -> np.ndarray:
    return unpack_codes(messages, start, size, 2 * top + 1) - top
