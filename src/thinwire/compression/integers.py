"""Messages of variable length: Rice-coded integers and plain scalars.

A run of integers starts with one byte: the Rice parameter, plus 64 if only the non-zeros follow, each after its gap;
255 says that all are zero. Runs end on a byte boundary, and the reader must know their length.
"""

import math
import struct
from typing import Any

import numpy as np
from numba.core import cgutils
from numba.extending import register_jitable

from thinwire._utils.errors import MessageError
from thinwire._utils.jit import exact_kernel, intrinsic

INTEGER_LIMIT = 2**52
EXPONENT_LIMIT = 4000  # of a scale, in quarter octaves
_SPARSE, _ALL_ZERO = 64, 255
_ESCAPE = 6  # from this quotient on, the unary part grows with the logarithm, so outliers stay cheap
_EXPONENT = struct.Struct("<h")
_QUARTER_OCTAVES = (1.0, 1.1875, 1.40625, 1.6875)


def pack_integers(values: np.ndarray) -> bytes:
    """Encode int64 values of magnitude up to INTEGER_LIMIT."""
    words = np.empty(room_for(len(values)), np.uint64)
    return words.data.cast("B")[: write_integers(words, 0, values)].tobytes()


@register_jitable
def room_for(count: int) -> int:
    """The words that `write_integers` may need."""
    return 2 * count + 8


def padded(message: bytes) -> np.ndarray:
    """A message as the words that `read_integers` takes."""
    return np.frombuffer(message + bytes(48 - len(message) % 8), np.uint64)


def pack_scale(scale: float) -> tuple[bytes, float]:
    """A positive number in two bytes, rounded down to a quarter octave, and what the receiver reads."""
    exponent = scale_exponent(scale)
    return _EXPONENT.pack(exponent), scale_of(exponent)


@register_jitable
def scale_exponent(scale: float) -> int:
    """The number that `pack_scale` sends."""
    fraction, octave = math.frexp(scale if 1e-290 < scale < 1e290 else (1e290 if scale > 1 else 1e-290))
    _, first, second, third = _QUARTER_OCTAVES
    return 4 * (octave - 1) + (2 * fraction >= first) + (2 * fraction >= second) + (2 * fraction >= third)


@register_jitable
def scale_of(exponent: int) -> float:
    return math.ldexp(_QUARTER_OCTAVES[exponent & 3], exponent >> 2)


def power(exponent: Any) -> Any:
    """About 2^(exponent / 4), in arithmetic that is exact on every machine."""
    return np.ldexp(np.take(_QUARTER_OCTAVES, exponent & 3), exponent >> 2)


class Reader:
    """Takes the parts of a message in order, checking each."""

    def __init__(self, message: bytes) -> None:
        self._message = message
        self._at = 0

    def take(self, count: int) -> bytes:
        self._at += count
        if self._at > len(self._message):
            raise MessageError("it ends early")
        return self._message[self._at - count : self._at]

    def byte(self) -> int:
        return self.take(1)[0]

    def floats(self, count: int) -> np.ndarray:
        """Finite float64 values."""
        values = np.frombuffer(self.take(8 * count))
        if not np.isfinite(values).all():
            raise MessageError("a value is not finite")
        return values

    def scale(self) -> float:
        (exponent,) = _EXPONENT.unpack(self.take(2))
        if abs(exponent) > EXPONENT_LIMIT:
            raise MessageError("a scale is out of range")
        return scale_of(exponent)

    def integers(self, count: int) -> np.ndarray:
        values, self._at = read_integers(padded(self._message), self._at, len(self._message), count)
        if self._at < 0:
            raise MessageError("its integers are cut short or out of range")
        return values

    def rest(self) -> bytes:
        return self.take(len(self._message) - self._at)

    @property
    def is_spent(self) -> bool:
        return self._at == len(self._message)

    def finish(self) -> None:
        if not self.is_spent:
            raise MessageError("it is too long")


@intrinsic
def _leading_zeros(typing_context: Any, value: Any) -> Any:
    return value(value), lambda context, builder, _, args: builder.ctlz(args[0], cgutils.false_bit)


@intrinsic
def trailing_zeros(typing_context: Any, value: Any) -> Any:
    return value(value), lambda context, builder, _, args: builder.cttz(args[0], cgutils.false_bit)


@exact_kernel
def _bit_length(value: int) -> int:
    return 64 - _leading_zeros(value)


@exact_kernel
def _write(words: np.ndarray, at: int, bits: int) -> None:
    word, shift = np.uint64(at >> 6), np.uint64(at & 63)
    words[word] |= np.uint64(bits) << shift
    words[word + np.uint64(1)] = np.uint64(bits) >> np.uint64(1) >> (np.uint64(63) - shift)


@exact_kernel
def _peek(words: np.ndarray, at: int) -> Any:
    word, shift = np.uint64(at >> 6), np.uint64(at & 63)
    return np.int64(words[word] >> shift | words[word + np.uint64(1)] << np.uint64(1) << (np.uint64(63) - shift))


@exact_kernel
def _write_run(words: np.ndarray, at: int, values: np.ndarray, count: int, rice: int) -> int:
    low = (1 << rice) - 1
    for index in range(count):
        value = values[index]
        quotient = value >> rice
        if quotient < _ESCAPE:
            _write(words, at, (2 * (value & low) + 1) << quotient)
            at += quotient + 1 + rice
        else:
            rest = value - ((_ESCAPE - 1) << rice)
            width = _bit_length(rest) - 1
            _write(words, at, 1 << (_ESCAPE + width - rice))
            at += _ESCAPE + width - rice + 1
            _write(words, at, rest - (1 << width))
            at += width
    return at


@exact_kernel
def _read_run(words: np.ndarray, at: int, end: int, values: np.ndarray, rice: int) -> int:
    """Returns a position past `end` if the run is malformed."""
    low, window, held = (1 << rice) - 1, 0, 0
    for index in range(values.size):
        if held < _ESCAPE + rice:
            if at > end:
                return at
            window, held = _peek(words, at), 63
        quotient = trailing_zeros(window)
        if quotient < _ESCAPE:
            values[index] = quotient << rice | (window >> (quotient + 1)) & low
            used = quotient + 1 + rice
            window, held, at = window >> used, held - used, at + used
        else:
            quotient = trailing_zeros(_peek(words, at))
            width = quotient - _ESCAPE + rice
            if width > 54:
                return end + 1
            rest = _peek(words, at + quotient + 1) & ((1 << width) - 1)
            values[index] = rest + (1 << width) + ((_ESCAPE - 1) << rice)
            held, at = 0, at + quotient + 1 + width
    return at


@exact_kernel
def _best_rice(values: np.ndarray, count: int) -> int:
    """The parameter with the shortest code for a sample of the values."""
    stride, lengths = 1 + count // 1024, 0
    samples = (count + stride - 1) // stride
    for index in range(samples):
        lengths += _bit_length(values[index * stride])
    typical, best, fewest = lengths // samples, 0, 1 << 62
    for rice in range(max(typical - 2, 0), min(typical + 2, 55)):
        bits = 0
        for index in range(samples):
            quotient = values[index * stride] >> rice
            bits += 1 + rice + min(quotient, _ESCAPE - 2 + 2 * _bit_length(max(quotient - _ESCAPE + 1, 1)))
        if bits < fewest:
            best, fewest = rice, bits
    return best


@exact_kernel
def write_integers(words: np.ndarray, start: int, values: np.ndarray) -> int:
    """Append a run to the `start` bytes that `words` holds, and return their new number."""
    size, nonzeros, folded = values.size, 0, np.empty(values.size + 1, np.int64)
    for index in range(size):
        nonzeros += values[index] != 0
    if start % 8 == 0:
        words[start >> 3] = 0
    _write(words, 8 * start, 0 if nonzeros else _ALL_ZERO)
    if nonzeros == 0:
        return start + 1
    count, at, header = size, 8 * start + 8, 0
    if 5 * nonzeros < 2 * size:
        gaps, count = np.empty(size + 1, np.int64), 0
        for index in range(size):
            gaps[count] = index
            count += values[index] != 0
        for index in range(count - 1, -1, -1):
            value = values[gaps[index]]
            folded[index] = ((value << 1) ^ (value >> 63)) - 1
            gaps[index] -= gaps[index - 1] + 1 if index else 0
        _write(words, at, count)
        at, header = _write_run(words, at + _bit_length(size), gaps, count, _gap_rice(size, count)), _SPARSE
    else:
        for index in range(size):
            folded[index] = (values[index] << 1) ^ (values[index] >> 63)
    rice = _best_rice(folded, count)
    at = _write_run(words, at, folded, count, rice)
    words[start >> 3] |= np.uint64(header + rice) << np.uint64(8 * (start & 7))
    return (at + 7) // 8


@exact_kernel
def _gap_rice(size: int, count: int) -> int:
    return max(_bit_length(7 * size // (10 * count)) - 1, 0)


@exact_kernel
def read_integers(words: np.ndarray, start: int, length: int, size: int) -> tuple[np.ndarray, int]:
    """The run at byte `start` of a `padded` message of `length` bytes, and where it ends; -1 if it is malformed."""
    values, header, at, end = np.zeros(size, np.int64), _peek(words, 8 * start) & 255, 8 * start + 8, 8 * length
    rice = header & 63
    if header == _ALL_ZERO:
        return values, start + 1
    if end < at or header >= 2 * _SPARSE or rice > 54:
        return values, -1
    if header < _SPARSE:
        at = _read_run(words, at, end, values, rice)
        for index in range(size):
            values[index] = (values[index] >> 1) ^ -(values[index] & 1)
    else:
        count = _peek(words, at) & ((1 << _bit_length(size)) - 1)
        if not 0 < count <= size:
            return values, -1
        gaps, folded, place = np.zeros(count, np.int64), np.zeros(count, np.int64), -1
        at = _read_run(words, at + _bit_length(size), end, gaps, _gap_rice(size, count))
        at = _read_run(words, at, end, folded, rice)
        for index in range(count):
            place += gaps[index] + 1
            if place >= size:
                return values, -1
            values[place] = ((folded[index] + 1) >> 1) ^ -((folded[index] + 1) & 1)
    return values, (at + 7) // 8 if at <= end else -1
