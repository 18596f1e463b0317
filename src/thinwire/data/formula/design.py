"""A formula's features: how each variable is coded in each term, by R's rules, and the matrix of their products."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

import numpy as np

from thinwire._utils import memory
from thinwire._utils.errors import InputError
from thinwire.data import limits
from thinwire.data.encoding import Encoder, Encoding, is_mostly_levels
from thinwire.data.formula.terms import Formula, Variable
from thinwire.data.matrices import stacked
from thinwire.data.options import DataOptions
from thinwire.data.rows import Matrix, Rows, sparse_rows

CODINGS = (CONTRASTS := "contrasts", ALL := "all", MISSING := "missing")
BLOCK_CELLS, BLOCK_ROWS = 1 << 18, 2048  # features made at a time, which stay in cache, and the fewest rows


class Part(NamedTuple):
    """A variable within a term. Its levels are coded by `contrasts` against the first, or `all` have a feature.

    The coding `missing` marks the rows whose number was filled in.
    """

    column: int
    coding: str


class Entries(NamedTuple):
    """Some rows of `width` features. A row has a column in `values`; `places` has their features, for each or all."""

    places: np.ndarray
    values: np.ndarray
    width: int

    def times(self, other: "Entries") -> "Entries":
        """All products, in which the first one's features vary fastest."""
        places, values = self.places + self.width * other.places[:, None], self.values * other.values[:, None]
        lines = len(self.values) * len(other.values)
        return Entries(
            places.reshape(lines, places.shape[2]), values.reshape(lines, values.shape[2]), self.width * other.width
        )


@dataclass(frozen=True)
class Design:
    """The terms of a formula, on the agreed `columns`."""

    formula: Formula
    columns: Sequence[Encoding]
    terms: Sequence[Sequence[Part]]

    @cached_property
    def variables(self) -> list[Variable]:
        return [self.formula.variable(column.name) for column in self.columns]

    @cached_property
    def widths(self) -> list[int]:
        return [prod(map(self._width, term)) for term in self.terms]

    @property
    def term_names(self) -> list[str]:
        return [
            ":".join(self.columns[at].name + "=(missing)" * (how == MISSING) for at, how in term) for term in self.terms
        ]

    def _width(self, part: Part) -> int:
        column = self.columns[part.column]
        is_text = column.levels and part.coding != MISSING
        return replace(column, skipped=int(part.coding == CONTRASTS)).width if is_text else len(self.names(part))

    def names(self, part: Part) -> list[str]:
        """Of a part's features."""
        column, variable = self.columns[part.column], self.variables[part.column]
        if part.coding == MISSING:
            return [f"{column.name}=(missing)"]
        if column.levels:
            return replace(column, skipped=int(part.coding == CONTRASTS)).features()
        if variable.is_logical and part.coding == ALL:
            return [f"{column.name}=FALSE", f"{column.name}=TRUE"]
        width = variable.basis.width if variable.basis else 1
        return [f"{column.name}[{at + 1}]" for at in range(width)] if width > 1 else [column.name]

    def features(self) -> list[str]:
        return [":".join(reversed(names)) for term in self.terms for names in product(*map(self.names, reversed(term)))]

    @property
    def is_plain(self) -> bool:
        """Whether the terms are just the columns, encoded as they would be without a formula."""
        alone = [[part.column for part in term] for term in self.terms] == [[at] for at in range(len(self.columns))]
        return alone and not any(v.basis for v in self.variables) and self.widths == [c.width for c in self.columns]

    @property
    def is_sound(self) -> bool:
        """For a design from a file or another node."""
        parts = [part for term in self.terms for part in term]
        if not (all(self.terms) and all(at in range(len(self.columns)) and how in CODINGS for at, how in parts)):
            return False
        pairs = zip(self.variables, self.columns, strict=True)
        fitting = all(not c.levels and v.basis.accepts(c.constants) for v, c in pairs if v.basis)
        return fitting and sum(self.widths) <= limits.COLUMNS


def make_design(options: DataOptions, columns: Sequence[Encoding]) -> Design:
    """R's rule: a factor is coded by contrasts where the rest of its term lies within an earlier term.

    Without an intercept, the first factor stands in for it. Under a penalty, all levels of text have a feature.
    """
    formula = options.parsed
    assert formula is not None
    places = {column.name: at for at, column in enumerate(columns)}
    named = formula.terms(
        [name for name in places if formula.variable(name).is_column and name not in options.not_others]
    )
    if {name for term in named for name in term} != places.keys():
        raise InputError("the nodes' columns are not the formula's variables")
    terms, holding, stands_in = [], defaultdict[str, set[int]](set), not options.has_baseline
    for number, names in enumerate(named):
        parts = []
        for name in names:
            rest, has_levels = [holding[other] for other in names if other != name], bool(columns[places[name]].levels)
            is_factor = has_levels or formula.variable(name).is_logical
            contrasts = not rest or bool(set.intersection(*rest))
            if is_factor and stands_in:
                contrasts = stands_in = False
            contrasts &= options.reference_levels or not has_levels
            parts.append(Part(places[name], CONTRASTS if contrasts and is_factor else ALL))
        terms.append(parts)
        for name in names:
            holding[name].add(number)
    # Variables of the same columns, such as x and I(x^2), are missing together.
    gaps = {
        tuple(sorted(formula.variable(c.name).expression.columns)): at
        for at, c in reversed(list(enumerate(columns)))
        if c.indicator and not c.levels
    }
    terms += [[Part(at, MISSING)] for at in sorted(gaps.values())]
    referenced = {part.column for term in terms for part in term if part.coding == CONTRASTS}
    design = Design(formula, [replace(c, skipped=int(at in referenced)) for at, c in enumerate(columns)], terms)
    if sum(design.widths) > limits.COLUMNS:
        raise InputError(f"the formula has more than {limits.COLUMNS:,} features, the limit")
    return design


class DesignEncoder(Encoder):
    """The matrix of a design, made from a block of rows at a time."""

    def __init__(self, rows: Rows, design: Design, constants: Sequence[bool] = ()) -> None:
        super().__init__(rows, design.columns)
        self.design, self.error = design, replace(rows, matrix=np.empty((0, 0)), columns={}).error
        self.starts = [0, *accumulate(design.widths)]
        self.width, self.ones = self.starts[-1] + len(constants), (self.starts[-1] + np.flatnonzero(constants)).tolist()
        pairs = enumerate(zip(design.variables, design.columns, strict=True))
        self.keeps_gaps = any(np.isnan(design.columns[at].means).any() for at in self.gaps)
        self.bases = {at: v.basis.features(column.constants) for at, (v, column) in pairs if v.basis}

    def codes(self, places: np.ndarray, encoding: Encoding) -> np.ndarray:
        """A term may need the first level too."""
        return places + 1

    def matrix(self) -> Matrix:
        lines = sum(len(entries.values) for entries in self._terms(slice(0, 0)))
        if is_mostly_levels(self.width, lines + (self.width > self.starts[-1])):
            return self._sparse_matrix(lines + len(self.ones))
        if self.count * self.width > limits.DESIGN_CELLS:
            raise self.error(
                f"the formula makes {self.count * self.width:,} cells; the limit is {limits.DESIGN_CELLS:,}"
            )
        matrix = memory.zeros((self.count, self.width))
        for rows in self._blocks(self.width):
            block, every = np.zeros((self.width, rows.stop - rows.start)), np.arange(rows.stop - rows.start)
            for places, values, _ in self._terms(rows):
                block[places[:, 0] if places.shape[1] == 1 else (places, every)] = values
            block[self.ones] = 1.0
            matrix[rows] = self._finite(block, rows).T
        return matrix

    def _sparse_matrix(self, lines: int) -> Matrix:
        if self.count * lines > limits.ENTRIES:
            raise self.error(f"the formula makes {self.count * lines:,} entries; the limit is {limits.ENTRIES:,}")
        return stacked(self._sparse_blocks(lines), self.width)

    def _sparse_blocks(self, lines: int) -> Iterator[Matrix]:
        for rows in self._blocks(lines):
            ones = Entries(np.array(self.ones, int)[:, None], np.ones((len(self.ones), rows.stop - rows.start)), 0)
            terms = [*self._terms(rows), ones]
            values = self._finite(np.vstack([entries.values for entries in terms]), rows).T
            places = np.vstack([np.broadcast_to(entries.places, entries.values.shape) for entries in terms]).T
            ends = np.append(0, (kept := values != 0).sum(axis=1).cumsum())
            yield sparse_rows(values[kept], places[kept], ends, self.width)

    def _blocks(self, lines: int) -> Iterator[slice]:
        step = max(BLOCK_ROWS, BLOCK_CELLS // (lines + 1))
        return (slice(start, min(start + step, self.count)) for start in range(0, self.count, step))

    def _finite(self, values: np.ndarray, rows: slice) -> np.ndarray:
        if not (self.keeps_gaps or np.isfinite(values).all()):
            first = np.arange(self.count) == rows.start + np.isfinite(values).all(axis=0).argmin()
            raise self.error("a term of the formula is infinite or not a number, as is scale() of a constant", first)
        return values

    def _terms(self, rows: slice) -> Iterator[Entries]:
        """Each term's entries, at their places among all features."""
        parts: dict[Part, Entries] = {}
        for term, start, width in zip(self.design.terms, self.starts, self.design.widths, strict=False):
            if width:
                with np.errstate(all="ignore"):
                    parts |= {part: self._part(part, rows) for part in term if part not in parts}
                    entries = reduce(Entries.times, map(parts.__getitem__, term))
                yield entries._replace(places=entries.places + start)

    def _part(self, part: Part, rows: slice) -> Entries:
        at, column, cells = part.column, self.encodings[part.column], self.cells[part.column]
        cells = self.held[0][rows, cells].astype(np.float64, copy=False) if isinstance(cells, int) else cells[rows]
        missing = self.gaps[at][rows] if at in self.gaps else np.zeros(len(cells), bool)
        if part.coding == MISSING:
            values = missing[None].astype(np.float64)
        elif column.levels:
            skipped = int(part.coding == CONTRASTS)
            places, width = cells.astype(np.intp) - 1 - skipped, len(column.levels) - skipped + column.indicator
            if at not in self.gaps or column.indicator:
                places[missing] = width - 1
                return Entries(places.clip(0)[None], (places >= 0)[None].astype(np.float64), width)
            values = np.where(missing, np.array(column.means[skipped:])[:, None], places == np.arange(width)[:, None])
        else:
            filled = np.where(missing, column.means[0], cells) if at in self.gaps else np.ascontiguousarray(cells)
            both = part.coding == ALL and self.design.variables[at].is_logical
            values = (
                self.bases[at](filled) if at in self.bases else np.stack([1 - filled, filled]) if both else filled[None]
            )
        return Entries(np.arange(len(values))[:, None], values, len(values))
