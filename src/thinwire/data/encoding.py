"""A table's columns: what each node says of them, the encoding that all nodes share, and the encoded matrix."""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire.data import limits
from thinwire.data.alignment import common_columns
from thinwire.data.cleaning import COLUMN_ADVICE, numbers_of, refuse_missing
from thinwire.data.column import Column, Label, shown, sorted_labels
from thinwire.data.in_place import side_by_side
from thinwire.data.labels import refuse_rare, refuse_twins, respelled
from thinwire.data.options import DataOptions
from thinwire.data.rows import Matrix, Rows, sparse_rows, too_many_levels
from thinwire.data.structure import LABEL, expect
from thinwire.errors import DataWarning, InputError

# A name, levels (none for numbers) and figures: sums in a node's report, means in the agreed encoding.
COLUMNS = [(str, [LABEL], [float])]
Entries = tuple[np.ndarray | slice, Any, Any]  # distinct rows; their features and values, or one for all
MEASUREMENT = re.compile(r"[+-]?\d[\d.,]*\s*(\D+)")
MEASUREMENT_LEVELS = 10  # this many levels like '12 kg', all with one unit, are taken for mistyped numbers


@dataclass(frozen=True)
class Encoding:
    """One column of a table. `means` fill a missing cell: the column's mean, or each level's share of the rows."""

    name: str
    levels: Sequence[Label]
    means: Sequence[float]
    skipped: int  # leading levels without a feature: 1 against a reference level, otherwise 0

    @property
    def width(self) -> int:
        return len(self.levels) - self.skipped if self.levels else 1

    def features(self) -> list[str]:
        return [f"{self.name}={level}" for level in self.levels[self.skipped :]] if self.levels else [self.name]


def encodings(columns: Sequence[Any], options: DataOptions) -> list[Encoding]:
    """From their JSON form. As in R, the first text column stands in for an intercept that the model lacks."""
    has_constant = options.intercept or options.site_intercepts
    whole = None if has_constant else next((name for name, levels, _ in columns if levels), None)
    return [Encoding(*column, skipped=int(options.reference_levels and column[0] != whole)) for column in columns]  # type: ignore[misc]


def report_columns(rows: Rows, options: DataOptions, min_rows: int) -> list[Any]:
    """Sums are sent only if cells may be missing: the weight of each level, or the total weight and weighted sum."""
    weights = np.ones(len(rows)) if rows.weights is None else rows.weights
    report = []
    for name, column in rows.columns.items():
        levels = column.labels(limits.LEVELS) if column.categorical or column.has_words() else []
        if levels is None:
            raise too_many_levels(rows.name, name)
        known, advice = ~column.is_missing(), "leave the column out with --drop"
        if levels and min_rows:
            counts = np.bincount(column.positions(levels)[known & (weights > 0)], minlength=len(levels))
            refuse_rare(rows, counts, min_rows, f"one of the values of column {shown(name)}", advice)
        elif min_rows and options.missing != "error" and known.any():
            cells = int(np.count_nonzero(weights[known]))
            refuse_rare(rows, [cells], min_rows, f"a value in column {shown(name)}", advice)
        if not known.any():
            report.append([name, [], [0, 0]])
        else:
            report.append([name, levels, [] if options.missing == "error" else _sums(column, levels, weights, known)])
    return report


def _sums(column: Column, levels: Sequence[Label], weights: np.ndarray, known: np.ndarray) -> list[float]:
    if levels:
        return np.bincount(column.positions(levels)[known], weights[known], len(levels)).tolist()
    return [float(weights[known].sum()), float((weights[known] * column.numbers[known]).sum())]


def agree_columns(names: Sequence[str], reports: Sequence[Any], rows: int, options: DataOptions) -> list[Any]:
    """The JSON form of the encodings, in the first node's column order."""
    for node, report in zip(names, reports, strict=True):
        sizes = all(
            len(sums) == (len(levels) or 2) or (not sums and options.missing == "error") for _, levels, sums in report
        )
        expect(sizes, f"the description of {node}'s columns")
    spellings = common_columns(names, [[column[0] for column in report] for report in reports])
    by_name = [{column[0]: column[1:] for column in report} for report in reports]
    agreed = []
    for spelled in zip(*spellings, strict=True):
        parts = [(node, *report[name]) for node, report, name in zip(names, by_name, spelled, strict=True)]
        agreed.append(
            _agree_column(spelled[0], [part for part in parts if part[1] or part[2] != [0, 0]], rows, options)
        )
    return agreed


def _agree_column(name: str, parts: Sequence[Any], rows: int, options: DataOptions) -> list[Any]:
    """`parts` has the name, levels and sums of each node at which the column has any value."""
    levels = sorted_labels(level for part in parts for level in part[1])
    if levels and (numeric := [part[0] for part in parts if not part[1]]):
        node, words, _ = next(part for part in parts if part[1])
        raise InputError(
            f"{node}: {shown(words[-1])} in column {shown(name)} is not a number, but {numeric[0]} has numbers there"
            + COLUMN_ADVICE
        )
    if len(levels) > limits.LEVELS:
        raise too_many_levels("", name)
    if levels and not options.is_categorical(name):
        _refuse_false_levels(name, levels, rows)
    refuse_twins(name, levels, options)
    if options.missing == "error":
        return [name, levels, []]
    totals = dict.fromkeys(levels or (0, 1), 0.0)
    for _, own, sums in parts:
        for key, value in zip(own or (0, 1), sums, strict=True):
            totals[key] += value
    weight = sum(totals.values()) if levels else totals.pop(0)
    if not weight > 0:
        raise InputError(f"column {shown(name)} has no value at any node; leave it out with --drop")
    return [name, levels, [total / weight for total in totals.values()]]


def _refuse_false_levels(name: str, levels: Sequence[Label], rows: int) -> None:
    advice = "name the column in --drop, or in --categorical to keep it"
    units = {match and match[1] for match in map(MEASUREMENT.fullmatch, map(str, levels))}
    if len(levels) >= MEASUREMENT_LEVELS and len(units) == 1 and None not in units:
        raise InputError(
            f"column {shown(name)} has numbers with a unit, as in {shown(levels[0])}; remove it, or {advice}"
        )
    if limits.is_like_an_id(len(levels), rows):
        raise InputError(f"column {shown(name)} has {len(levels):,} values in {rows:,} rows, like an ID; {advice}")


def encode(rows: Rows, encodings: Sequence[Encoding], match_twins: bool = True) -> Matrix:
    """One-hot encode text columns; an unseen level sets no feature. Sparse if most features are levels."""
    width = sum(encoding.width for encoding in encodings)
    if len(rows) == 0:
        columns = [Column(np.empty(0))] * len(encodings)
    else:
        columns = [rows.columns[name] for name in rows.find([encoding.name for encoding in encodings])]
    pairs = [(e, respelled(c, e.levels) if match_twins else c) for e, c in zip(encodings, columns, strict=True)]
    for encoding, column in pairs:
        if encoding.levels and (unseen := (column.positions(encoding.levels) < 0) & ~column.is_missing()).any():
            effect = f"count as {shown(encoding.levels[0])}" if encoding.skipped else "get no effect from the column"
            problem = (
                f"column {shown(encoding.name)} has levels that the model never saw, such as "
                f"{shown(column.cell(int(unseen.argmax())))}, in {unseen.sum():,} of {len(rows):,} rows, which {effect}"
            )
            warnings.warn(str(rows.error(problem)), DataWarning, stacklevel=2)
    unfilled = {f"column {e.name!r}": mask for e, c in pairs if not e.means and (mask := c.is_missing()).any()}
    refuse_missing(rows, unfilled, "fill them in, or fit with --missing mean so that the model holds the means")
    starts = np.cumsum([0, *(encoding.width for encoding in encodings)])[:-1]
    numeric = {start: _filled(rows, e, c) for start, (e, c) in zip(starts, pairs, strict=True) if not e.levels}

    def entries(with_numbers: bool = True) -> Iterator[Entries]:
        for start, (encoding, column) in zip(starts, pairs, strict=True):
            if encoding.levels:
                yield from _level_entries(encoding, column, start)
            elif with_numbers:
                yield slice(None), start, numeric[start]

    if width > 4 * len(encodings) + 32:
        return _sparse(entries, len(rows), width)
    if len(numeric) == width and (shared := side_by_side(list(numeric.values()))) is not None:
        return shared
    matrix = np.zeros((len(rows), width))
    for first in range(0, len(rows), 4096):  # a band of rows stays in cache while its columns are written
        for start, values in numeric.items():
            matrix[first : first + 4096, start] = values[first : first + 4096]
    for row, feature, value in entries(with_numbers=False):
        matrix[row, feature] = value
    return matrix


def _sparse(entries: Callable[[], Iterator[Entries]], rows: int, width: int) -> Matrix:
    """Count each row's entries, then write them straight to their places, so that they are held only once."""
    lengths = np.zeros(rows, np.int64)
    for row, _, _ in entries():
        lengths[row] += 1
    indptr = np.append(0, np.cumsum(lengths))
    data, indices, ends = np.empty(indptr[-1]), np.empty(indptr[-1], np.int32), indptr[:-1].copy()
    for row, feature, value in entries():
        places = ends[row]
        indices[places], data[places] = feature, value
        ends[row] += 1
    return sparse_rows(data, indices, indptr, width)


def _filled(rows: Rows, encoding: Encoding, column: Column) -> np.ndarray:
    numbers = numbers_of(rows, f"column {shown(encoding.name)}", column)
    missing = column.is_missing()
    return np.where(missing, encoding.means[0], numbers) if missing.any() else numbers


def _level_entries(encoding: Encoding, column: Column, start: int) -> Iterator[Entries]:
    """A one for each known level, and every level's share for a missing cell."""
    positions = column.positions(encoding.levels[encoding.skipped :])
    known, missing = np.flatnonzero(positions >= 0), np.flatnonzero(column.is_missing())
    if len(missing) * encoding.width > max(limits.FILLED_CELLS, 32 * len(positions)):
        raise InputError(
            f"column {shown(encoding.name)} has too many levels to fill {len(missing):,} missing cells with their "
            "shares; write a word such as 'unknown' in those cells"
        )
    yield known, start + positions[known], 1.0
    for level, share in enumerate(encoding.means[encoding.skipped :] if len(missing) else ()):
        yield missing, start + level, share
