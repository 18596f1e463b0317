"""How a table's columns become features, and the matrix of those."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from thinwire._utils import memory
from thinwire._utils.errors import DataWarning
from thinwire._utils.text import shown
from thinwire.data import limits
from thinwire.data.cells import Label, factorize, is_missing, is_text, locate, mapped
from thinwire.data.cleaning import refuse_missing
from thinwire.data.in_place import drain
from thinwire.data.many_levels import NO_VALUE, buckets_of, common_places
from thinwire.data.rows import Matrix, Problems, Rows, sparse_rows
from thinwire.data.words import numbers_of

Entries = tuple[Any, Any, Any]  # distinct rows; their features and values, or one for all
HASHED, POOLED = "hashed", "pooled"


class UnseenLevels(DataWarning):
    """New rows have levels that the model never saw. `str` makes the message, so that counts can be added up."""

    def __init__(self, problem: str, example: str, rows: int, total: int, effect: str, column: str) -> None:
        super().__init__(problem, example, rows, total, effect, column)

    def __str__(self) -> str:
        return "{}, such as {}, in {:,} of {:,} rows, which {}".format(*self.args)


@dataclass(frozen=True)
class Encoding:
    """One column of a table. `means` fill a missing cell: the column's mean, or each level's share of the rows."""

    name: str
    levels: Sequence[Label]
    means: Sequence[float]
    skipped: int  # leading levels without a feature: 1 against a reference level, otherwise 0
    indicator: bool = False  # a last feature marks missing cells; a text column then takes no shares
    constants: Sequence[float] = ()  # of a formula's variable that has a basis, such as a spline's knots
    others: str | None = (
        None  # `HASHED`: the levels are the numbers of buckets; `POOLED`: the last takes any other word
    )

    @property
    def width(self) -> int:
        return (len(self.levels) - self.skipped if self.levels else 1) + self.indicator

    def features(self) -> list[str]:
        sign = "#" if self.others == HASHED else "="
        names = [f"{self.name}{sign}{level}" for level in self.levels[self.skipped :]] if self.levels else [self.name]
        return names + [f"{self.name}=(missing)"] * self.indicator


def is_mostly_levels(features: int, entries: int) -> bool:
    """Whether rows with so many entries are better held sparse."""
    return features > 4 * entries + 32


class Encoder:
    """Rows on their way into a matrix, whose numbers are freed as it fills unless the caller keeps the rows.

    The rows' columns are those of `encodings`, in order. `constants` are further features, the same in each row.
    """

    def __init__(
        self, rows: Rows, encodings: Sequence[Encoding], constants: Sequence[bool] = (), twins: bool = True
    ) -> None:
        self.encodings, self.count, self.held = encodings, len(rows), [np.asarray(rows.matrix)]
        self.starts = np.cumsum([0, *(encoding.width for encoding in encodings)]).tolist()
        self.width, self.ones = self.starts[-1] + len(constants), (self.starts[-1] + np.flatnonzero(constants)).tolist()
        self.cells: list[Any] = []  # for each column: a position in the rows' matrix, its numbers, or its codes
        self.gaps: dict[int, np.ndarray] = {}  # by column, the rows whose cell is missing
        problems, unfilled = Problems(), dict[str, np.ndarray]()
        for at, (encoding, name) in enumerate(zip(encodings, rows.columns, strict=True)):
            if not encoding.levels and rows.is_finite(name):
                self.cells.append(rows.columns[name])
                continue
            with problems.noted():
                missing = self._add(rows, name, encoding, twins)
                if missing.any():
                    self.gaps[at] = missing
                    unfilled |= {} if encoding.means else {f"column {shown(name)}": missing}
        with problems.noted():
            refuse_missing(rows, unfilled, "fill them in, or fit with --missing mean so that the model holds the means")
        problems.refuse()

    def _add(self, rows: Rows, name: str, encoding: Encoding, twins: bool) -> np.ndarray:
        cells, what = rows.column(name), f"column {shown(name)}"
        if not encoding.levels:
            numbers = numbers_of(rows, cells, what, decimal=rows.untyped.get(name, "."))
            self.cells.append(numbers if is_text(cells) else rows.columns[name])
            return is_missing(numbers)
        words, codes = factorize(cells)
        if encoding.others == HASHED:
            places = buckets_of([*words, NO_VALUE], len(encoding.levels))
            codes = np.where(codes < 0, len(words), codes.astype(np.intp))
        else:
            places = common_places(words, encoding.levels) if encoding.others else locate(words, encoding.levels, twins)
        missing = codes < 0
        self.cells.append(mapped(codes, self.codes(places, encoding)))
        if (places < 0).any():
            effect = f"count as {shown(encoding.levels[0])}" if encoding.skipped else "get no effect from the column"
            problem, example = str(rows.error(f"{what} has levels that the model never saw")), words[places.argmin()]
            unseen = int(np.append(places < 0, False)[codes].sum())
            warnings.warn(UnseenLevels(problem, shown(example), unseen, len(rows), effect, encoding.name), stacklevel=2)
        if not encoding.indicator and missing.sum() * encoding.width > max(limits.FILLED_CELLS, 32 * len(rows)):
            raise rows.error(f"{what} has too many levels to fill {missing.sum():,} cells; use --missing level")
        return missing

    def codes(self, places: np.ndarray, encoding: Encoding) -> np.ndarray:
        """For levels at these places, their features counted from 1, and 0 for none."""
        return (places + 1 - encoding.skipped).clip(0)

    def matrix(self) -> Matrix:
        """Sparse if most features are levels."""
        inside = {at: cells for at, cells in enumerate(self.cells) if isinstance(cells, int)}
        if not self.gaps and self.width == self.held[0].shape[1] and list(inside.values()) == list(range(self.width)):
            return self.held[0]
        apart = (
            not (isinstance(cells, int) or own.levels) for cells, own in zip(self.cells, self.encodings, strict=True)
        )
        self._kind = np.float64 if self.gaps or any(apart) else self.held[0].dtype  # float32 would round their numbers
        if is_mostly_levels(self.width, len(self.encodings) + (self.width > self.starts[-1])):
            return self._sparse()
        whole = {at: place for at, place in inside.items() if at not in self.gaps}
        matrix, others = (
            memory.zeros((self.count, self.width), self._kind),
            [at for at in range(len(self.cells)) if at not in whole],
        )
        neighbours = groupby(enumerate(whole), lambda pair: (self.starts[pair[1]] - pair[0], whole[pair[1]] - pair[0]))
        runs = [(self.starts[run[0]], whole[run[0]], len(run)) for run in ([at for _, at in g] for _, g in neighbours)]
        for rows, block in drain(self.held):
            for feature, place, count in runs:
                matrix[rows, feature : feature + count] = block[:, place : place + count]
            for row, feature, value in self._entries(others, rows, block):
                matrix[rows][row, feature] = value
        return matrix

    def _sparse(self) -> Matrix:
        """Count each row's entries, then write them straight to their places, so that they are held only once."""
        columns, ends = range(len(self.cells)), np.zeros(self.count + 1, np.int64)
        for row, _, _ in self._entries(columns, slice(0, self.count), None):
            ends[1:][row] += 1
        indptr = ends.cumsum(out=ends)
        data, indices = (memory.zeros((int(indptr[-1]),), kind) for kind in (self._kind, np.int32))
        for rows, block in drain(self.held):
            ends = indptr[rows].copy()
            for row, feature, value in self._entries(columns, rows, block):
                indices[ends[row]], data[ends[row]] = feature, value
                ends[row] += 1
        return sparse_rows(data, indices, indptr, self.width)

    def _entries(self, columns: Sequence[int], rows: slice, block: np.ndarray | None) -> Iterator[Entries]:
        """In the order of the features. Without the rows' `block` of numbers, only the places are right."""
        for at in columns:
            encoding, start, cells = self.encodings[at], self.starts[at], self.cells[at]
            missing = np.flatnonzero(self.gaps[at][rows]) if at in self.gaps else None
            if encoding.levels:
                known = np.flatnonzero(cells[rows] > 0)
                yield known, start - 1 + cells[rows][known].astype(np.intp), 1.0
                shares = () if missing is None or encoding.indicator else encoding.means[encoding.skipped :]
                yield from ((missing, feature, share) for feature, share in enumerate(shares, start))
            else:
                values = 0.0 if block is None else block[:, cells] if isinstance(cells, int) else cells[rows]
                filled = (
                    values if missing is None else np.where(np.isnan(values), np.float64(encoding.means[0]), values)
                )
                yield slice(None), start, filled
            if missing is not None and encoding.indicator:
                yield missing, start + encoding.width - 1, 1.0
        yield from ((slice(None), feature, 1.0) for feature in self.ones)
