"""Apply the options to one node's rows, and refuse cells that cannot be used, by file and line."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from thinwire.data.column import Column, from_distinct, listed, match_names, shown
from thinwire.data.options import DataOptions
from thinwire.data.rows import Layout, Rows
from thinwire.jit import in_parts, in_threads

COLUMN_ADVICE = "; correct it, or name the column in --categorical or --drop"
TRUTH = {"false": 0.0, "true": 1.0}
# 1,234.50, $12, 12%, (12), 1 200: numbers to a person, so never to be taken for levels unasked.
DRESSED_NUMBER = re.compile(r"['=\"(+\-$€£¥ ]*[.,]?\d[\d.,' ]*(?:[eE][+-]?\d+)?[%$€£¥)\" -]*")
DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T]\d\d?:.*)?")


def clean(rows: Rows, options: DataOptions) -> Rows:
    """Rows with a usable target, weights and features. Only `missing="mean"` leaves missing cells. Safe to repeat."""
    if rows.layout is Layout.NONE or rows.cleaned_for == options:
        return rows
    if rows.layout is Layout.DENSE and (options.drop or options.categorical or options.missing == "mean"):
        rows = as_table(rows, [f"x{at}" for at in range(rows.width)])
    if rows.layout is Layout.TABLE:
        rows = _assign_roles(rows, options)
    elif options.drop or options.categorical or options.weights or options.offset:
        raise rows.error(
            f"--drop, --categorical, --weights and --offset name columns, but this is {rows.layout.family}"
        )
    if rows.target is None:
        if rows.layout is Layout.TABLE:
            raise rows.error(f"say which column to predict with --target; the columns are {listed(rows.columns, 30)}")
        raise rows.error("y is needed for fitting")
    rows = replace(rows, columns={name: _feature(rows, name, column) for name, column in rows.columns.items()})
    rows = _without_missing(rows, options)
    if rows.layout is not Layout.TABLE:
        check_matrix(rows)
    if rows.weights is not None and (rows.weights < 0).any():
        raise rows.error("a weight is negative", rows.weights < 0)
    check_finite(rows, rows.weights, "the weight")
    check_finite(rows, rows.offset, "the offset")
    return replace(rows, target=_target(rows, options), cleaned_for=options)


def as_table(rows: Rows, names: Sequence[str]) -> Rows:
    matrix = rows.matrix if isinstance(rows.matrix, np.ndarray) else rows.matrix.toarray()
    return replace(rows, layout=Layout.TABLE, columns=dict(zip(names, map(Column, matrix.T), strict=True)))


def numbers_of(rows: Rows, what: str, column: Column, advice: str = "") -> np.ndarray:
    """The cells as numbers, NaN where missing. True and false are 1 and 0; any other word is an error."""
    if column.finite:
        return column.numbers
    column = truth_as_numbers(column)
    if column.has_words():
        words = column.is_word()
        raise rows.error(f"{shown(column.cell(int(words.argmax())))} in {what} is not a number{advice}", words)
    if np.isinf(column.numbers).any():
        raise rows.error(f"{what} is infinite", np.isinf(column.numbers))
    return column.numbers


def check_finite(rows: Rows, values: np.ndarray | None, what: str) -> None:
    if values is not None and not np.isfinite(values).all():
        raise rows.error(f"{what} is missing (NaN) or infinite", ~np.isfinite(values))


def check_matrix(rows: Rows) -> None:
    matrix = rows.matrix
    values = matrix if isinstance(matrix, np.ndarray) else matrix.data
    if np.isfinite(in_threads(lambda part: np.vdot(part, part), in_parts(values))).all():  # with no array of flags
        return
    if (bad := np.flatnonzero(~np.isfinite(values))).size:
        dense = isinstance(matrix, np.ndarray)
        row = (
            bad[0] // rows.width if isinstance(matrix, np.ndarray) else matrix.indptr.searchsorted(bad[0], "right") - 1
        )
        advice = "; for NaN, missing='drop' or 'mean' says what to do" if dense else ""
        raise rows.error(f"X has NaN or infinity ({len(bad):,} in all){advice}", np.arange(len(rows)) == row)


def refuse_missing(rows: Rows, masks: dict[str, np.ndarray], advice: str) -> None:
    counts = [f"{np.count_nonzero(mask):,} in {what}" for what, mask in masks.items() if mask.any()]
    if counts:
        more = f" and some in {len(counts) - 12} more columns" if len(counts) > 12 else ""
        first = np.logical_or.reduce(list(masks.values()))
        raise rows.error(f"first of the missing (NaN) cells: {', '.join(counts[:12])}{more}; {advice}", first)


def _assign_roles(rows: Rows, options: DataOptions) -> Rows:
    """Take the target, weights and offset out of the features. A column to drop need not be at every node."""
    columns = dict(rows.columns)
    for name in rows.find(options.categorical):
        columns[name] = replace(columns[name], categorical=True)
    named = {role: name for role in ("target", "weights", "offset") if (name := getattr(options, role)) is not None}
    spelled = dict(zip(named, rows.find(list(named.values())), strict=True))
    if len(set(spelled.values())) < len(spelled):
        raise rows.error("the target, the weights and the offset must be different columns")
    roles = {role: columns.pop(name) for role, name in spelled.items()}
    numbers = {
        role: numbers_of(rows, f"column {shown(spelled[role])}", roles[role]) if role in roles else getattr(rows, role)
        for role in ("weights", "offset")
    }
    dropped = match_names(options.drop, rows.columns)
    return replace(
        rows,
        columns={name: column for name, column in columns.items() if name not in dropped.values()},
        target=roles.get("target", rows.target),
        weights=numbers["weights"],
        offset=numbers["offset"],
        absent_drops=tuple(at for at, name in enumerate(options.drop) if name not in dropped),
    )


def _target_name(options: DataOptions) -> str:
    return "the target" if options.target is None else f"the target column {shown(options.target)}"


def _without_missing(rows: Rows, options: DataOptions) -> Rows:
    """A mean can stand in for a feature only; a row without a target says nothing, so it goes."""
    assert rows.target is not None
    masks = {_target_name(options): rows.target.is_missing()}
    if options.missing != "mean":
        masks |= {f"column {name!r}": mask for name, c in rows.columns.items() if (mask := c.is_missing()).any()}
        for what, values in (options.weights or "weights", rows.weights), (options.offset or "offset", rows.offset):
            if values is not None:
                masks[f"the {what!r} values"] = np.isnan(values)
    if options.missing == "error":
        refuse_missing(rows, masks, "use --missing drop or --missing mean")
        return rows
    if rows.layout is Layout.DENSE:
        masks["X"] = np.asarray(np.isnan(rows.matrix).any(axis=1))
    keep = np.flatnonzero(~np.logical_or.reduce(list(masks.values())))
    return rows if len(keep) == len(rows) else replace(rows.take(keep), dropped=rows.dropped + len(rows) - len(keep))


def truth_as_numbers(column: Column) -> Column:
    if column.codes is None or not all(word.casefold() in TRUTH for word in column.words):
        return column
    if not np.isin(column.numbers[column.is_number()], (0, 1)).all():
        return column
    truth = np.array([*(TRUTH[word.casefold()] for word in column.words), np.nan])
    return Column(np.where(column.codes < 0, column.numbers, truth[column.codes]))


def _feature(rows: Rows, name: str, column: Column) -> Column:
    """A column holds numbers or words. A mixture is refused, which gives one outcome however the rows are split."""
    what = f"column {shown(name)}"
    if column.finite:
        return column
    if column.categorical:
        numbers_of(rows, what, Column(column.numbers))
        return column
    column = truth_as_numbers(column)
    if not column.has_words():
        return Column(numbers_of(rows, what, column))
    _refuse_mixture(rows, what, column, COLUMN_ADVICE)
    for pattern, fault in (DATE, "is a date, not a number"), (DRESSED_NUMBER, "is not a plain number such as 1234.5"):
        suspects = list(filter(pattern.fullmatch, column.words))
        if suspects and (marked := column.positions(suspects) >= 0).any():
            raise rows.error(f"{shown(column.cell(int(marked.argmax())))} in {what} {fault}{COLUMN_ADVICE}", marked)
    return column


def _refuse_mixture(rows: Rows, what: str, column: Column, advice: str) -> None:
    numbers, words = column.is_number(), column.is_word()
    if numbers.any() and words.any():
        if len(column.distinct()[0]) == 1 and 4 * numbers.sum() < words.sum():
            raise rows.error(f"{column.cell(int(numbers.argmax()))} in {what} is a number among words{advice}", numbers)
        raise rows.error(f"{shown(column.cell(int(words.argmax())))} in {what} is not a number{advice}", words)


def refuse_words_beside_numbers(tables: Sequence[Rows]) -> None:
    """Before clean tables with the same columns are pooled: a column may not be numeric in one and text in another."""
    for name in tables[0].columns if len(tables) > 1 else ():
        plain = [(rows, rows.columns[name]) for rows in tables if not rows.columns[name].categorical]
        if any(column.is_number().any() for _, column in plain):
            for rows, column in plain:
                numbers_of(rows, f"column {shown(name)}", column, COLUMN_ADVICE)


def target_numbers(rows: Rows, target: Column, options: DataOptions) -> np.ndarray:
    if target.codes is not None and target.is_word().all():  # an array's text is still as given
        target = from_distinct(target.words).take(target.codes)
    return numbers_of(rows, _target_name(options), target, "; to predict labels, use a loss such as logistic")


def _target(rows: Rows, options: DataOptions) -> Column:
    target, what = rows.target, _target_name(options)
    assert target is not None
    if options.target_kind == "class":
        numbers_of(rows, what, Column(target.numbers))
        if not target.categorical and target.codes is not None:
            _refuse_mixture(rows, what, target, "; correct it, or name the column in --categorical")
        return target
    y = target_numbers(rows, target, options)
    check_finite(rows, y, what)
    if options.target_kind == "count" and (y < 0).any():
        raise rows.error(f"{what} is negative, but this loss is for counts", y < 0)
    return Column(y)
