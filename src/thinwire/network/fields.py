"""Numbers as integers modulo powers of two, which is the only form in which masks can hide them.

A message is a row of limbs of up to 32 bits. A longer number has several, the lowest first, and each carries into the
next, so that their total shows the numbers' total and nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from thinwire._utils.jit import exact_kernel
from thinwire.compression.bits import read_codes, write_codes

LIMB = 32
WIDE_BITS, WIDE_UNIT = 384, -204  # 48 bytes, in which all of float64's digits last from 1e-46 to 1e48
BOUNDED_BITS, BOUND_SLACK = 64, 4  # a node's entry may be 2^4 times the bound that a caller gives


class Field(Protocol):
    """Some numbers of each local node."""

    def limbs(self, nodes: int) -> tuple[np.ndarray, np.ndarray]:
        """For a sum over so many nodes: the int64 limbs, shaped (local nodes, numbers, limbs), and the bits of each,
        shaped (numbers, limbs). A limb may exceed its bits."""

    def read(self, digits: np.ndarray, bits: np.ndarray, nodes: int) -> Any:
        """The total, from its limbs, each of which lies within its bits as a signed number."""


@dataclass
class Integers:
    """int64 `values`, a row for each local node. Only the totals need fit in `bits`, as signed numbers; else they wrap.

    `bits` is one number up to 64, or one up to 32 for each value.
    """

    values: np.ndarray
    bits: int | np.ndarray

    def limbs(self, nodes: int) -> tuple[np.ndarray, np.ndarray]:
        count = self.values.shape[1]
        if np.ndim(self.bits) or self.bits <= LIMB:
            return self.values[..., None], np.broadcast_to(self.bits, count)[:, None]
        halves = np.stack([self.values & (1 << LIMB) - 1, self.values >> LIMB], axis=-1)
        return halves, np.broadcast_to([LIMB, self.bits - LIMB], (count, 2))

    def read(self, digits: np.ndarray, bits: np.ndarray, nodes: int) -> np.ndarray:
        if digits.shape[1] == 1:
            return digits[:, 0]
        spare = 64 - int(self.bits)
        return (digits[:, 0] + (digits[:, 1] << LIMB)) << spare >> spare


@dataclass
class Counts:
    """Whole numbers from 0 to `most` at each node, such as flags."""

    values: np.ndarray
    most: int = 1

    def limbs(self, nodes: int) -> tuple[np.ndarray, np.ndarray]:
        return self._as_integers(nodes).limbs(nodes)

    def read(self, digits: np.ndarray, bits: np.ndarray, nodes: int) -> np.ndarray:
        integers = self._as_integers(nodes)
        return integers.read(digits, bits, nodes) & (1 << int(integers.bits)) - 1

    def _as_integers(self, nodes: int) -> Integers:
        return Integers(self.values.astype(np.int64), (self.most * nodes).bit_length())


@dataclass
class FixedPoint:
    """Finite floats, as multiples of 2^`unit` in `bits` bits. `values` has the shape (local nodes, terms, numbers), and
    a node's terms are added without rounding. The total is read as two floats, of which the second is what the first
    leaves over."""

    values: np.ndarray
    unit: int | np.ndarray
    bits: int

    def fits(self, nodes: int) -> np.ndarray:
        """Which of each node's numbers are so small that no total can wrap around."""
        return np.abs(self.values).sum(axis=1) < np.ldexp(1.0, self.unit + self.bits - 1 - (nodes - 1).bit_length())

    def limbs(self, nodes: int) -> tuple[np.ndarray, np.ndarray]:
        bits = np.diff([*range(0, self.bits, LIMB), self.bits])
        return self._split(self.values).sum(axis=1), np.broadcast_to(bits, (self.values.shape[2], len(bits)))

    def read(self, digits: np.ndarray, bits: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
        first = self._join(digits)
        return first, self._join(_settled(digits - self._split(first), bits))

    def _split(self, values: np.ndarray) -> np.ndarray:
        rest, places = np.rint(np.ldexp(values, -self.unit)), range(0, self.bits, LIMB)
        limbs = np.empty((*values.shape, len(places)), np.int64)
        for at, place in reversed(list(enumerate(places))):
            limbs[..., at] = digit = np.trunc(np.ldexp(rest, -place))
            rest -= np.ldexp(digit, place)
        return limbs

    def _join(self, digits: np.ndarray) -> np.ndarray:
        return np.ldexp(sum(np.ldexp(limb.astype(float), LIMB * at) for at, limb in enumerate(digits.T)), self.unit)


class Message:
    """The fields of one sum over so many `nodes`, laid end to end."""

    def __init__(self, fields: Sequence[Field], nodes: int) -> None:
        self._fields, self._nodes = fields, nodes
        limbs, self._bits = zip(*(field.limbs(nodes) for field in fields), strict=True)
        self.limbs = np.hstack([part.reshape(len(part), -1) for part in limbs])
        self.bits = np.concatenate([bits.ravel() for bits in self._bits]).astype(np.uint8)
        self._carries = np.concatenate([_carries(bits) for bits in self._bits])
        self.size = (int(self.bits.sum(dtype=np.int64)) + 7) // 8

    def pack(self, limbs: np.ndarray) -> np.ndarray:
        """A uint8 row for each row of `limbs`."""
        return _pack(limbs, self.bits, self._carries, self.size)

    def totals(self, rows: np.ndarray) -> list[Any]:
        """Add up packed rows, and read each field."""
        ends = np.cumsum([bits.size for bits in self._bits])[:-1]
        parts = zip(self._fields, np.split(_add_rows(rows, self.bits), ends), self._bits, strict=True)
        return [field.read(_settled(sums.reshape(bits.shape), bits), bits, self._nodes) for field, sums, bits in parts]


def _carries(bits: np.ndarray) -> np.ndarray:
    """Which limbs carry into the next: all but each number's last."""
    return np.tile(np.arange(bits.shape[1]) < bits.shape[1] - 1, len(bits))


def _settled(limbs: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """The same numbers, modulo their bits, with each limb in the signed range of its own."""
    digits, carry = np.empty_like(limbs), 0
    for at, width in enumerate(bits.T.astype(np.int64)):
        half = (1 << width) >> 1
        value = limbs[:, at] + carry + half
        digits[:, at], carry = (value & (1 << width) - 1) - half, value >> width
    return digits


@exact_kernel
def _pack(limbs: np.ndarray, bits: np.ndarray, carries: np.ndarray, size: int) -> np.ndarray:
    rows, carried = np.empty((limbs.shape[0], size), np.uint8), np.empty(bits.size, np.int64)
    for row in range(limbs.shape[0]):
        carry = 0
        for j in range(bits.size):
            carried[j] = value = limbs[row, j] + carry
            carry = value >> np.int64(bits[j]) & -int(carries[j])
        write_codes(carried, bits, rows[row])
    return rows


@exact_kernel
def _add_rows(rows: np.ndarray, bits: np.ndarray) -> np.ndarray:
    sums, limbs = np.zeros(bits.size, np.int64), np.empty(bits.size, np.int64)
    for row in range(rows.shape[0]):
        read_codes(rows[row], bits, limbs)
        for j in range(bits.size):
            sums[j] += limbs[j]
    return sums
