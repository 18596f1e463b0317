"""What every compressor offers, and the one that only chooses a float width."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from thinwire._utils.errors import InputError, MessageError
from thinwire._utils.jit import exact_kernel

FLOAT32_LIMIT = 1e37


class Compressor(ABC):
    """A contractive map C with a packed encoding of fixed length: E|C(v) - v|^2 <= (1 - delta) |v|^2.

    Calls work on one vector per row. `keys` holds each row's random stream, which the receiver knows too.
    """

    full_precision = False  # whether values travel as float64; methods then keep their other messages exact too

    @abstractmethod
    def delta(self, size: int) -> float:
        """The guaranteed contraction on vectors of this length."""

    @abstractmethod
    def encode(self, vectors: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """One row of uint8 per vector."""

    @abstractmethod
    def decode(self, messages: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
        """The float64 vectors C(v) that the messages carry."""

    def typical_delta(self, size: int) -> float:
        """The contraction that practical step sizes assume."""
        return self.delta(size)

    def omega(self, size: int) -> float | None:
        """The variance factor if (1 + omega) C is unbiased, else None."""
        return None

    def message_bytes(self, size: int) -> int:
        return self.encode(np.zeros((1, size)), np.zeros(1, np.uint64)).shape[1]


@dataclass(frozen=True)
class Identity(Compressor):
    """No compression: every value as a float of 64 bits, or rounded to 32."""

    bits: int = 64

    def __post_init__(self) -> None:
        if self.bits not in (32, 64):
            raise InputError(f"uncompressed values have 32 or 64 bits, not {self.bits}")

    @property
    def full_precision(self) -> bool:  # type: ignore[override]
        return self.bits == 64

    def delta(self, size: int) -> float:
        return 1.0

    def omega(self, size: int) -> float:
        return 0.0

    def encode(self, vectors: np.ndarray, keys: np.ndarray) -> np.ndarray:
        if self.bits == 32:
            return saturate(vectors, FLOAT32_LIMIT).astype(np.float32).view(np.uint8)
        return saturate(vectors, 1e300).view(np.uint8)

    def decode(self, messages: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
        values = np.ascontiguousarray(messages).view(np.float32 if self.bits == 32 else np.float64).astype(np.float64)
        if not _all_finite(values):
            raise MessageError("a value is not finite")
        return values


@exact_kernel
def saturate(vectors: np.ndarray, limit: float) -> np.ndarray:
    """A finite copy. A diverging run thus sends valid messages until its objective gives it away."""
    out = np.empty(vectors.shape)
    for row in range(vectors.shape[0]):
        for j in range(vectors.shape[1]):
            value = vectors[row, j]
            out[row, j] = value if abs(value) <= limit else (-limit if value < 0 else limit)
    return out


@exact_kernel
def _all_finite(values: np.ndarray) -> bool:
    finite = True
    for row in range(values.shape[0]):
        for j in range(values.shape[1]):
            finite &= abs(values[row, j]) < np.inf
    return finite
