"""What the descriptive parts share: named sums, and an agreement on levels that needs no model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import shown
from thinwire.data import DataOptions, Rows
from thinwire.data.cells import Cells, Label, by_value, factorize, is_missing, is_text, locate, plain
from thinwire.data.levels import pool_levels, refuse_false_levels
from thinwire.data.rows import Layout
from thinwire.data.structure import LABEL, expect, matches
from thinwire.data.words import COLUMN_ADVICE
from thinwire.network import Network, Revealed
from thinwire.results.result import jsonable

PURPOSE = "description"
MOST_ROWS = 2.0**40  # bounds a node's count; under masks its error is then far below one half
MAX_GROUPS, MAX_LEVELS = 30, 200  # more would fit no table
OTHER = "(other)"  # levels that a declaration does not list, or that no site may name
Sums = Mapping[str, Any]


def add_up(network: Network, own: Sequence[Sums], bound: float | None = None) -> dict[str, Any]:
    """The totals of each local node's named arrays, on the coordinator. Elsewhere there are none."""
    shapes = {name: np.shape(values) for name, values in own[0].items()}
    sizes = [math.prod(shape) for shape in shapes.values()]
    if not sum(sizes):
        return {}
    network.describe(*zip(shapes, sizes, strict=True))
    lines = np.array([np.concatenate(list(sums.values()), axis=None) for sums in own], np.float64)
    if (totals := network.sum(lines, PURPOSE, bound)) is None:
        return {}
    if not np.isfinite(totals).all():
        raise InputError("a sum is too large; rescale the columns")
    parts = (totals[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0)))
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def count_up(network: Network, own: Sequence[Sums]) -> dict[str, Any]:
    """`add_up` for whole numbers."""
    return {name: np.rint(total).astype(np.int64) for name, total in add_up(network, own, MOST_ROWS).items()}


def publish(network: Network, result: Any) -> Any:
    """What the function `result` gives on the coordinator, as plain values in every process."""
    return network.decide(lambda: jsonable(result()), PURPOSE)


@dataclass(frozen=True)
class Sample:
    """A node's rows that have weight, in some columns."""

    rows: Rows
    cells: list[Cells]
    weights: np.ndarray

    @classmethod
    def of(cls, rows: Rows, names: Sequence[str]) -> "Sample":
        if rows.layout is Layout.NONE:
            return cls(rows, [np.zeros(0)] * len(names), np.zeros(0))
        if rows.weights is not None and not rows.weights.all():
            rows = rows.take(np.flatnonzero(rows.weights))
        weights = np.ones(len(rows)) if rows.weights is None else rows.weights
        cells = map(rows.column, rows.find(names))
        return cls(rows, [own if is_text(own) else np.ascontiguousarray(own, np.float64) for own in cells], weights)

    def codes(self, column: int, levels: Sequence[Label]) -> np.ndarray:
        """Each cell's place among the levels. `OTHER` comes after them, and then a missing cell."""
        words, codes = factorize(self.cells[column])
        places = locate(words, levels)
        return np.append(np.where(places < 0, len(levels), places), len(levels) + 1).astype(np.intp)[codes]


@dataclass(frozen=True)
class Outline:
    """What all processes know of some columns after the first round."""

    levels: list[list[Label] | None]  # None for numbers, unless they are all 0 or 1
    is_known: list[bool]  # whether enough rows have a value for any sum of values to be taken
    counts: dict[str, int | None]  # the rows used, excluded and dropped; None if there are too few to say


def outline(
    network: Network, samples: Sequence[Sample], names: Sequence[str], by: str | None, options: DataOptions, least: int
) -> Outline:
    """Costs one round trip. The column `by` has levels even if it holds numbers.

    Where nodes are strangers, one names an undeclared level only if it has `least` rows of it.
    """
    naming = 1 if network.engine.is_trusted and not network.is_masked else least
    declared = [list(map(plain, options.levels_of(name))) for name in names]
    totals = count_up(network, [_tallies(sample) for sample in samples])

    def decide(reports: list[Any]) -> list[Any]:
        expect(matches(reports, [((bool, [LABEL], [int]),) * len(names)]), "a description of the columns")
        used, excluded, dropped = totals["rows used, excluded and dropped"].tolist()
        if used < least:
            raise InputError(f"fewer than {least} rows are left (min_cell), so nothing can be said of them")
        levels: list[Any] = []
        for at, name in enumerate(names):
            is_words, own, ranks = zip(*(report[at] for report in reports), strict=True)
            if declared[at] or not any(is_words):
                levels.append(declared[at] or (None if totals["cells other than 0 and 1"][at] else [0, 1]))
                continue
            levels.append(pool_levels(name, network.engine.names, own, ranks, options)[0])
            refuse_false_levels(name, levels[-1], used, options)
        counts = [used, *(None if 0 < count < least else count for count in (excluded, dropped))]
        return [levels, (totals["known cells"] >= least).tolist(), counts]

    reports = [
        [
            _report(cells, name == by, naming, bool(own))
            for cells, name, own in zip(s.cells, names, declared, strict=True)
        ]
        for s in samples
    ]
    levels, is_known, counts = network.agree(Revealed.COLUMNS, reports, decide, PURPOSE)
    for at, (name, own) in enumerate(zip(names, levels, strict=True)):
        if len(own or ()) > (most := MAX_GROUPS if name == by else MAX_LEVELS):
            raise InputError(f"column {shown(name)} has {len(own):,} levels; the limit here is {most}")
        for sample in samples if any(isinstance(level, str) for level in own or ()) and name != by else ():
            if not is_text(cells := sample.cells[at]) and not is_missing(cells).all():
                raise sample.rows.error(f"column {shown(name)} has numbers, but words at another node{COLUMN_ADVICE}")
    return Outline(levels, is_known, dict(zip(("rows", "excluded", "dropped"), counts, strict=True)))


def _tallies(sample: Sample) -> Sums:
    known = [np.count_nonzero(~is_missing(cells)) for cells in sample.cells]
    binary = [0 if is_text(cells) else np.count_nonzero((cells == 0) | (cells == 1)) for cells in sample.cells]
    return {
        "rows used, excluded and dropped": [len(sample.weights), sample.rows.excluded, sample.rows.dropped],
        "known cells": known,
        "cells other than 0 and 1": np.array(known) - np.array(binary),
    }


def _report(cells: Cells, is_group: bool, naming: int, is_declared: bool) -> list[Any]:
    """Whether the column has levels; those that may be named; and their places in any order that the file declares."""
    if is_declared or not (is_text(cells) or is_group):
        return [False, [], []]
    words, codes = factorize(cells)
    counts = np.bincount(codes + 1, minlength=len(words) + 1)[1:]
    named = sorted((word for word, count in zip(words, counts, strict=True) if count >= naming), key=by_value)
    named = named[: 10 * MAX_LEVELS]
    ranks = locate(named, cells.dictionary.to_pylist()).tolist() if is_text(cells) and cells.type.ordered else []
    return [bool(words), [plain(str(word)) for word in named], ranks]
