"""The agreement on columns under masks, in which a node's report holds no number that describes its rows.

Its counts go into a masked sum instead, in the order of its `Outline`. That sum can be read in the same round if all
nodes have the same outline, as they do where levels are declared. Otherwise it is sent again, for the outlines' union.
A node does not name a level that few of its rows have, and takes part only if another node names it.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from thinwire._utils.text import listed, shown
from thinwire.data.cells import factorize, is_missing, is_text, locate, name_key, plain, whole
from thinwire.data.columns import EMPTY
from thinwire.data.counts import TALLIES
from thinwire.data.levels import RareValueError
from thinwire.data.options import DataOptions
from thinwire.data.rows import Layout, Rows
from thinwire.data.structure import expect, matches

Report = list[Any]  # see `agreement`; here it always ends with its object


class Outline(NamedTuple):
    """What a node's counts are counts of. It does not depend on the order, or the letter case, of its columns."""

    width: int  # of an array, or a LIBSVM file's last index
    labels: list[str]
    columns: dict[str, list[str]]  # each one's levels

    @classmethod
    def of(cls, report: Report) -> "Outline":
        layout, width, _, labels, extra = report
        names = [name for name, _, _ in extra.get("columns", [])]
        columns = {key: _tokens(own[1]) for key, own in zip(column_keys(names), extra.get("columns", []), strict=True)}
        return cls(width + (layout == Layout.LIBSVM_FROM_1), _tokens(labels), dict(sorted(columns.items())))

    @classmethod
    def union(cls, outlines: Sequence["Outline"]) -> "Outline":
        keys = sorted({key for each in outlines for key in each.columns})
        columns = {key: sorted({level for each in outlines for level in each.columns.get(key, ())}) for key in keys}
        labels = sorted({label for each in outlines for label in each.labels})
        return cls(max(each.width for each in outlines), labels, columns)

    @classmethod
    def decode(cls, value: Any, most: int) -> "Outline":
        is_sound = matches(value, (range(most + 2), [str], dict)) and matches(list(value[2].values()), [[str]])
        expect(is_sound and sum(map(len, value[2].values())) <= most, "the coordinator's list of levels")
        return cls(*value)

    def places(self, options: DataOptions) -> list[tuple[str, ...]]:
        """What each count is of. Only declared levels need counting, to learn which of them occur."""
        places: list[tuple[str, ...]] = [("rows", label) for label in self.labels or [""]]
        places += [(tally,) for tally in _tallies_of(options)]
        for key, levels in self.columns.items():
            places += [("level", key, level) for level in levels if options.levels or options.formula]
            places += [("gap", key)] * (options.missing in ("level", "indicator"))
        return places


def column_keys(names: Sequence[str]) -> list[str]:
    keys = Counter(map(name_key, names))
    return [name_key(name) if keys[name_key(name)] == 1 else name for name in names]


def token(level: Any) -> str:
    return whole(str(level))


def _tokens(levels: Sequence[Any]) -> list[str]:
    return sorted(set(map(token, levels)))


def _tallies_of(options: DataOptions) -> list[str]:
    """Those that these options can make other than zero."""
    is_filled = options.missing not in ("error", "drop")
    needed = {"dropped": options.missing != "error", "excluded": bool(options.where), "filled_rows": is_filled}
    needed |= {"filled_cells": is_filled, "events": options.target_kind == "survival"}
    return [tally for tally in TALLIES if needed.get(tally, True)]


class SplitReport:
    """A node's report, as the `bare` one that the coordinator may read, and the `counts` that it may not."""

    def __init__(self, rows: Rows, report: Report, options: DataOptions, min_rows: int) -> None:
        self._rows, self._options, self._min_rows = rows, options, min_rows
        self._withheld: list[tuple[str | None, str, str]] = []  # the column's key and name, and the level
        layout, width, sizes, labels, extra = report
        self.counts: Counter[tuple[str, ...]] = Counter({(tally,): extra.get(tally, 0) for tally in TALLIES})
        extra = {key: value for key, value in extra.items() if key not in (*TALLIES, "gaps")}
        if options.target_kind == "class" and layout != Layout.NONE:
            labels, kept, spelled = self._name(None, options.target, labels, sizes)
            for label, size in zip(spelled, sizes, strict=False):
                self.counts["rows", label] += size
            extra |= {"order": [extra["order"][at] for at in kept]} if "order" in extra else {}
        else:
            self.counts["rows", ""] = sizes[0]
        if "columns" in extra:
            ranks = dict(extra.get("ranks", []))
            keys = column_keys([name for name, _, _ in extra["columns"]])
            extra["columns"] = [self._column(at, keys[at], own, ranks) for at, own in enumerate(extra["columns"])]
            extra["ranks"] = [list(pair) for pair in ranks.items()]
            self.counts.update(("gap", keys[at]) for at in report[4].get("gaps", []))
        self.bare = [layout, width, [0] * (len(labels) or 1), labels, {key: own for key, own in extra.items() if own}]

    def in_order(self, outline: Outline) -> list[int]:
        return [self.counts[place] for place in outline.places(self._options)]

    def check_covered(self, outline: Outline) -> None:
        """Raise `RareValueError` unless the `outline` has every level that this node has kept to itself."""
        for key, name, level in self._withheld:
            if level not in (outline.labels if key is None else outline.columns.get(key, ())):
                raise self._rows.error(
                    f"fewer than {self._min_rows} rows have one of the values of {name}, and no other site names it, "
                    "so it stays private; if it is common overall, declare it in --levels; else drop the column or "
                    "those rows, or lower --min-level-rows at this site",
                    kind=RareValueError,
                )

    def _column(self, at: int, key: str, column: list[Any], ranks: dict[int, Any]) -> list[Any]:
        name, levels, sums = column
        if not (levels or self._options.levels_of(name)):
            return [name, [], EMPTY if sums == EMPTY and is_missing(self._rows.column(name)).all() else []]
        sizes = np.zeros(len(levels) + 1, np.intp)
        if levels:
            words, codes = factorize(self._rows.column(name))
            codes = np.append(locate(words, levels), -1)[codes]
            sizes = np.bincount(codes[self._rows.weighted] + 1, minlength=len(levels) + 1)
        named, kept, spelled = self._name(key, name, levels, sizes[1:].tolist())
        self.counts.update(("level", key, level) for level in set(spelled))
        if at in ranks:
            ranks[at] = [ranks[at][place] for place in kept]
        return [name, named, [] if named else EMPTY]

    def _name(
        self, key: str | None, column: str | None, levels: list[Any], sizes: list[int]
    ) -> tuple[list[Any], list[int], list[str]]:
        """The levels to name; the places of those among the node's own, unless declared; and all its own as tokens."""
        what = self._options.target_name if key is None else f"column {shown(column)}"
        if given := list(map(plain, self._options.levels_of(column))):
            places = locate(levels, given)
            if others := [level for level, at in zip(levels, places, strict=True) if at < 0]:
                raise self._rows.error(f"{what} has {listed(others)}, which --levels does not list")
            return given, [], [token(given[at]) for at in places]
        kept = [at for at, size in zip(range(len(levels)), sizes, strict=False) if size >= self._min_rows]
        self._withheld += [(key, what, token(levels[at])) for at in set(range(len(levels))) - set(kept)]
        return [levels[at] for at in kept], kept, list(map(token, levels))


def with_totals(reports: list[Report], outline: Outline, totals: Sequence[int], options: DataOptions) -> list[Report]:
    """Bare reports as if one node had all the rows behind each total, and no node a declared level that none has."""
    left = dict(zip(outline.places(options), totals, strict=True))
    filled = []
    for layout, width, _, labels, extra in reports:
        extra = dict(extra)
        if layout != Layout.NONE:
            extra |= {tally: left.pop((tally,), 0) for tally in TALLIES}
        filled.append([layout, width, [0], labels, extra])
        if options.levels_of(options.target):
            labels = filled[-1][3] = [each for each in labels if totals[outline.labels.index(token(each))]]
        if labels or (layout != Layout.NONE and not outline.labels):
            filled[-1][2] = [left.pop(("rows", token(label)), 0) for label in labels or [""]]
        columns = extra.get("columns", [])
        keyed = zip(column_keys([name for name, _, _ in columns]), columns, strict=True)
        extra["columns"] = [_occurring(key, column, left, options) for key, column in keyed]
    return filled


def _occurring(key: str, column: list[Any], totals: dict, options: DataOptions) -> list[Any]:
    name, levels, sums = column
    if not options.levels_of(name):
        return [name, levels, sums]
    levels = [level for level in levels if totals.get(("level", key, token(level)))]
    return [name, levels, [] if levels else EMPTY]


def find_gaps(columns: Sequence[Any], outline: Outline, totals: Sequence[int], options: DataOptions) -> list[int]:
    """The positions of the agreed `columns` in which any node has a missing cell that needs an indicator."""
    counts = dict(zip(outline.places(options), totals, strict=True))
    return [at for at, key in enumerate(column_keys([name for name, _, _ in columns])) if counts.get(("gap", key))]


def without_sums(options: DataOptions) -> DataOptions:
    """The options under which bare reports are judged."""
    return options if options.missing == "error" else replace(options, missing="error")


def with_means(
    columns: Sequence[Any], local: Sequence[Rows], options: DataOptions, add: Callable[[np.ndarray], np.ndarray]
) -> list[Any]:
    """The agreed `columns`, with the means that fill missing cells. They cost a round, so only filling gets any."""
    if options.missing in ("error", "drop") or not columns:
        return list(columns)
    if hashed := [at for at, (name, _, _) in enumerate(columns) if options.buckets_of(name)]:  # they need none
        rest = iter(with_means([own for at, own in enumerate(columns) if at not in hashed], local, options, add))
        return [own if at in hashed else next(rest) for at, own in enumerate(columns)]
    keys = column_keys([name for name, _, _ in columns])
    sums = [[_sums(rows, key, levels) for key, (_, levels, _) in zip(keys, columns, strict=True)] for rows in local]
    totals = np.split(add(np.array(list(map(np.concatenate, sums)))), np.cumsum(list(map(len, sums[0])))[:-1])
    filled = list[Any]()
    for (name, levels, _), own in zip(columns, totals, strict=True):
        weight, own = (own.sum(), own) if levels else (own[0], own[1:])
        if not (0 < weight < np.inf and np.isfinite(own).all()):
            raise local[0].error(f"column {shown(name)} has no mean; leave it out with --drop")
        filled.append([name, levels, [] if options.missing == "level" and not levels else (own / weight).tolist()])
    return filled


def _sums(rows: Rows, key: str, levels: Sequence[Any]) -> np.ndarray:
    """The weight of each level; or that of the known numbers, and their weighted sum."""
    name = dict(zip(column_keys(list(rows.columns)), rows.columns, strict=True)).get(key)
    if name is None or is_missing(cells := rows.column(name)).all():
        return np.zeros(len(levels) or 2)
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    if is_text(cells):
        words, codes = factorize(cells)
        return np.bincount(np.append(locate(words, levels), -1)[codes] + 1, weights, len(levels) + 1)[1:]
    known = ~is_missing(cells)
    return np.array([weights[known].sum(), weights[known] @ cells[known]])
