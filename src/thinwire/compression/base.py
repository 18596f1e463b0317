"""What every compressor offers, and the one that only chooses a float width."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numba.extending import register_jitable

from thinwire._utils.errors import InputError, MessageError
from thinwire._utils.jit import exact_kernel
from thinwire.compression.bits import get, put

FLOAT32_LIMIT, FLOAT64_LIMIT = 1e37, 1e300
NOT_FINITE = "a value is not finite"


class Compressor(ABC):
    """A contractive map C with a packed encoding of fixed length: E|C(v) - v|^2 <= (1 - delta) |v|^2.

    Calls work on one vector per row. `keys` holds each row's random stream, which the receiver knows too.
    A subclass defines `delta`, `encode` and `decode`.

    Attributes
    ----------
    full_precision : bool
        Whether values travel as float64. Methods then keep their other messages exact too.
    is_random : bool
        Whether it reads its `keys`. If it does not, it may be given none.
    """

    full_precision = False
    is_random = True

    @abstractmethod
    def delta(self, size: int) -> float:
        """The guaranteed contraction on vectors of this length."""

    @abstractmethod
    def encode(self, vectors: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """One row of uint8 per vector."""

    @abstractmethod
    def decode(self, messages: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
        """The float64 vectors C(v) that the messages carry."""

    def add_decoded(self, messages: np.ndarray, keys: np.ndarray, factor: float, out: np.ndarray) -> np.ndarray:
        """Add `factor` times each message's C(v) to its row of `out`, and return the sum of the C(v), in their order.

        `out` may have no rows, if only the sum is wanted.
        """
        vectors = self.decode(messages, out.shape[1], keys)
        if vectors.shape != (len(messages), out.shape[1]):
            raise InputError(f"{type(self).__name__}.decode must return a row of {out.shape[1]} for each message")
        return _add_rows(vectors, factor, out)

    def typical_delta(self, size: int) -> float:
        """The contraction that practical step sizes assume."""
        return self.delta(size)

    def omega(self, size: int) -> float | None:
        """The variance factor if (1 + omega) C is unbiased, else None."""
        return None

    def message_bytes(self, size: int) -> int:
        """The length of the message for a vector of this length."""
        return self.encode(np.zeros((1, size)), np.zeros(1, np.uint64)).shape[1]


@dataclass(frozen=True)
class Identity(Compressor):
    """No compression: every value as a float.

    Parameters
    ----------
    bits : {64, 32}
        Of each value.
    """

    is_random = False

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
        return _encode_floats(vectors, self.bits)

    def decode(self, messages: np.ndarray, size: int, keys: np.ndarray) -> np.ndarray:
        values, are_finite = _decode_floats(np.ascontiguousarray(messages), self.bits)
        if not are_finite:
            raise MessageError(NOT_FINITE)
        return values


@register_jitable
def saturated(value: float, limit: float) -> float:
    """Finite. A diverging run thus sends valid messages until its objective gives it away."""
    return value if abs(value) <= limit else (-limit if value < 0 else limit)


@exact_kernel
def saturate(vectors: np.ndarray, limit: float) -> np.ndarray:
    """A `saturated` copy."""
    out = np.empty(vectors.shape)
    for row in range(vectors.shape[0]):
        for j in range(vectors.shape[1]):
            out[row, j] = saturated(vectors[row, j], limit)
    return out


@exact_kernel
def write_floats(values: np.ndarray, bits: int, message: np.ndarray) -> None:
    """Write `saturated` values of 32 or 64 bits, at any address."""
    for j in range(values.size if bits == 32 else 0):
        put(message, 4 * j, np.float32(saturated(values[j], FLOAT32_LIMIT)))
    for j in range(values.size if bits == 64 else 0):
        put(message, 8 * j, saturated(values[j], FLOAT64_LIMIT))


@exact_kernel
def read_floats(message: np.ndarray, bits: int, values: np.ndarray) -> bool:
    """The reverse of `write_floats`. Returns whether all values are finite."""
    for j in range(values.size if bits == 32 else 0):
        values[j] = get(message, 4 * j, np.float32)
    for j in range(values.size if bits == 64 else 0):
        values[j] = get(message, 8 * j, np.float64)
    are_finite = True
    for j in range(values.size):
        are_finite &= abs(values[j]) < np.inf
    return are_finite


@exact_kernel
def _encode_floats(vectors: np.ndarray, bits: int) -> np.ndarray:
    messages = np.empty((vectors.shape[0], vectors.shape[1] * bits // 8), np.uint8)
    for row in range(vectors.shape[0]):
        write_floats(vectors[row], bits, messages[row])
    return messages


@exact_kernel
def _decode_floats(messages: np.ndarray, bits: int) -> tuple[np.ndarray, bool]:
    values, are_finite = np.empty((messages.shape[0], messages.shape[1] * 8 // bits)), True
    for row in range(messages.shape[0]):
        are_finite &= read_floats(messages[row], bits, values[row])
    return values, are_finite


@exact_kernel
def _add_rows(vectors: np.ndarray, factor: float, out: np.ndarray) -> np.ndarray:
    total = np.zeros(out.shape[1])
    for row in range(vectors.shape[0]):
        for j in range(total.size):
            total[j] += vectors[row, j]
        for j in range(total.size if out.shape[0] else 0):
            out[row, j] += factor * vectors[row, j]
    return total
