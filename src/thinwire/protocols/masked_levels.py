"""A masked sum of integers in few bits each, of which only the totals have to be small.

Masked bits cannot be entropy-coded, so each total gets the bits that it is expected to need. A long vector always has a
few that need more. They wrap around, and are then mended from an invertible Bloom table (Goodrich and Mitzenmacher,
2011), which is linear in the integers and so can be masked like them. A checksum says whether all is well.
"""

from typing import NamedTuple

import numpy as np

from thinwire._utils.jit import exact_kernel
from thinwire.network.fields import LIMB, Counts, Field, Integers
from thinwire.streams import mix

FULL_BITS = 64  # in which no total of up to 2^11 integers below 2^52 wraps around
PRIME = 2**31 - 1
CELL_BITS = 40
CELLS_PER_OUTLIER = 1.35  # a large table can be peeled from 1.23 on
SPARE_CELLS = 8  # in each third of the table, since a small one needs more
OUTLIER_BITS = 13  # how many times its own range a total may be off, as a signed number


class Room(NamedTuple):
    """The bits for each total, where more than a limb's mean `FULL_BITS`; and how many totals may exceed theirs."""

    bits: np.ndarray
    outliers: int = 0

    def fields(self, levels: np.ndarray) -> list[Field]:
        """For int64 `levels`, a row for each local node."""
        is_full, tables = self.bits > LIMB, np.array([_table(row, self._cells) for row in levels]).view(np.int64)
        return [
            Integers(levels[:, ~is_full], self.bits[~is_full]),
            Integers(levels[:, is_full], FULL_BITS),
            Integers(tables, CELL_BITS),
            Counts(np.array([[_checksum(row)] for row in levels]), PRIME),
        ]

    def read(self, short: np.ndarray, full: np.ndarray, table: np.ndarray, checksum: np.ndarray) -> np.ndarray | None:
        """The totals of the levels from those of the `fields`, or None if they did not fit."""
        totals, is_full = np.empty(len(self.bits), np.int64), self.bits > LIMB
        totals[~is_full], totals[is_full] = short, full
        if self.outliers:
            lacking = table.view(np.uint64) - _table(totals, self._cells)
            _peel(totals, np.where(is_full, CELL_BITS, self.bits).astype(np.int64), lacking)
        return totals if _checksum(totals) == checksum[0] % PRIME else None

    @property
    def _cells(self) -> int:
        return int(self.outliers * CELLS_PER_OUTLIER / 3) + SPARE_CELLS if self.outliers else 0


@exact_kernel
def _checksum(levels: np.ndarray) -> int:
    total = 0
    for j in range(levels.size):
        total += levels[j] % PRIME * np.int64(mix(np.uint64(0), j) >> np.uint64(33)) % PRIME
    return total % PRIME


@exact_kernel
def _cell(j: int, third: int, cells: int) -> int:
    return third * cells + int(np.int64(mix(np.uint64(1 + third), j) % np.uint64(cells)))


@exact_kernel
def _factors(j: int) -> tuple[np.uint64, np.uint64]:
    """An odd number, and its inverse modulo 2^48 by Newton's iteration."""
    inverse = factor = mix(np.uint64(4), j) | np.uint64(1)
    for _ in range(4):
        inverse *= np.uint64(2) - factor * inverse
    return factor, inverse


@exact_kernel
def _table(levels: np.ndarray, cells: int) -> np.ndarray:
    """Each level, times a factor of its own, is added to one cell in each third."""
    table = np.zeros(3 * cells, np.uint64)
    for j in range(levels.size if cells else 0):
        if levels[j]:
            for third in range(3):
                table[_cell(j, third, cells)] += np.uint64(levels[j]) * _factors(j)[0]
    return table


@exact_kernel
def _peel(totals: np.ndarray, bits: np.ndarray, table: np.ndarray) -> None:
    """`table` holds what `totals` lack. A cell with one such term shows it, once divided by that term's factor."""
    cells, spare = table.size // 3, 64 - CELL_BITS
    for _ in range(100):
        mended = 0
        for j in range(totals.size):
            inverse = _factors(j)[1]
            for third in range(3):
                lack = np.int64(table[_cell(j, third, cells)] * inverse) << spare >> spare
                if lack and not lack & ((1 << bits[j]) - 1) and abs(lack >> bits[j]) < 1 << OUTLIER_BITS - 1:
                    totals[j] += lack
                    mended += 1
                    for other in range(3):
                        table[_cell(j, other, cells)] -= np.uint64(lack) * _factors(j)[0]
        if not mended:
            return
