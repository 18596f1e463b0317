"""Apply the options to one node's rows, and refuse cells that cannot be used, by file and line."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from thinwire._utils.jit import in_parts, in_threads
from thinwire._utils.text import listed, shown
from thinwire.data import limits
from thinwire.data.cells import (
    MISSING_WORDS,
    TRUTH,
    WHOLE,
    Cells,
    Label,
    as_label,
    as_text,
    factorize,
    is_missing,
    is_text,
    match_names,
    number,
    plain,
    whole,
)
from thinwire.data.in_place import drain, refill
from thinwire.data.levels import refuse_false_levels, too_many_levels
from thinwire.data.options import DataOptions
from thinwire.data.rows import NO_MATRIX, Layout, Problems, Rows

COLUMN_ADVICE = "; correct it, or name it in --na-values, or the column in --categorical or --drop"
LOSS_ADVICE = "; to predict labels, use a loss such as logistic"
FILLING = ("mean", "level", "indicator")
# 1,234.50, $12, 12%, (12), 1 200: numbers to a person, so never to be taken for levels unasked.
DRESSED_NUMBER = re.compile(r"['=\"(+\-$€£¥ ]*[.,]?\d[\d.,' ]*(?:[eE][+-]?\d+)?[%$€£¥)\" -]*")
DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T]\d\d?:.*)?")


def clean(rows: Rows, options: DataOptions) -> Rows:
    """Rows with a usable target, weights and features. Only cells that are to be filled in stay missing.

    One error names all the problems. Cleaning again changes nothing.
    """
    if rows.layout is Layout.NONE or rows.cleaned_for == options:
        return rows
    by_name = options.drop or options.text_columns or options.columns
    if rows.layout is Layout.DENSE and (by_name or options.missing in FILLING):
        rows = rows.as_table([f"x{at}" for at in range(rows.width)])
    problems = Problems(rows.problems)
    if rows.layout is Layout.TABLE:
        rows = assign_roles(rows, options, problems)
        rows = replace(rows, columns={name: _feature(rows, name, problems, options) for name in rows.columns})
    elif by_name or options.weights or options.offset or options.na_values:
        raise rows.error(
            f"--drop, --na-values and the like are for tables, which name columns, not for {rows.layout.family}"
        )
    if rows.target is None and not problems:
        advice = f"say which column to predict with --target; the columns are {listed(rows.header, 30)}"
        raise rows.error(advice if rows.layout is Layout.TABLE else "y is needed for fitting")
    rows, keep = checked(rows, options, problems)
    if problems:  # what the nodes would otherwise find together, in a second run
        for name, cells in rows.columns.items():
            if (
                not isinstance(cells, int)
                and is_text(cells)
                and not any(f"column {shown(name)}" in p and "missing (NaN)" not in p for p in problems)
            ):
                with problems.noted():
                    refuse_false_levels(name, factorize(cells)[0], len(rows), options)
    problems.refuse()
    if not keep.all():
        dropped, kept = rows.dropped + len(rows) - int(keep.sum()), np.flatnonzero(keep)
        if isinstance(rows.matrix, np.ndarray):
            held, width, rows = [rows.matrix], rows.matrix.shape[1], replace(rows, matrix=NO_MATRIX)
            rows = rows.take(kept, *refill((block[keep[at]] for at, block in drain(held)), [len(kept)], width))
        else:
            rows = rows.take(kept)
        rows = replace(rows, dropped=dropped)
    check_matrix(rows)
    return replace(rows, cleaned_for=options)


def assign_roles(rows: Rows, options: DataOptions, problems: Problems) -> Rows:
    """Take the target, weights and offset out of the features. A column to drop need not be at every node."""
    found: dict[str, str] = {}
    for names in list(options.roles.values()), options.columns, options.categorical, list(options.levels):
        found |= match_names(names, rows.columns)
        with problems.noted():
            rows.find(names)
    coded = [found[name] for name in options.text_columns if name in found and not is_text(rows.column(found[name]))]
    columns = rows.columns | {name: as_text(rows.column(name)) for name in coded}
    rows = replace(rows, columns=columns, untyped={**rows.untyped, **dict.fromkeys(coded, ".")})
    roles = {role: found[name] for role, name in options.roles.items() if name in found}
    if len(set(roles.values())) < len(roles):
        raise rows.error("the target, the weights and the offset must be different columns")
    for role, name in roles.items():
        with problems.noted():
            if role == "target" and options.target_kind == "class":
                rows = _with_labels(rows, name, options)
            else:
                what = target_name(options) if role == "target" else f"column {shown(name)}"
                advice, decimal = LOSS_ADVICE * (role == "target"), rows.untyped.get(name, ".")
                values: Any = np.array(numbers_of(rows, rows.column(name), what, advice, decimal))
                rows = replace(rows, **{role: values})
    unused = {*roles.values(), *match_names(options.drop, columns).values()}
    features = [found[name] for name in options.columns if name in found] if options.columns else columns
    return replace(rows, columns={name: columns[name] for name in features if name not in unused})


def checked(rows: Rows, options: DataOptions, problems: Problems) -> tuple[Rows, np.ndarray]:
    """The rows with a target of the loss's kind, and a mask of those that missing cells do not cost.

    Only a feature can be filled in. A row without a target says nothing, so it goes.
    """
    what, target = target_name(options), rows.target
    with problems.noted():
        if target is not None and (options.target_kind != "class" or target.dtype != object):
            y = numbers_of(rows, target, what, LOSS_ADVICE)
            rows = rows if y is target else replace(rows, target=y)
            if options.target_kind == "count" and (y < 0).any():
                raise rows.error(f"{what} is negative, but this loss is for counts", y < 0)
    gaps, lost = {}, np.zeros(len(rows), bool) if rows.target is None else is_missing(rows.target)
    if options.missing == "error":
        gaps[what] = lost
    for values, least, fault in (rows.weights, 0, "a weight is negative,"), (rows.offset, -np.inf, "the offset is"):
        if values is not None:
            lost = lost | np.isnan(values) if options.missing == "drop" else lost
            if (bad := ~lost & ~(np.isfinite(values) & (values >= least))).any():
                problems.append(str(rows.error(f"{fault} missing (NaN) or infinite", bad)))
    for name, mask in rows.gaps() if options.missing not in ("mean", "indicator") else ():
        if options.missing != "level" or not (is_text(rows.column(name)) or mask.all()):
            gaps[f"column {shown(name)}"] = mask if options.missing == "error" else mask & ~lost
    if options.missing != "drop":
        with problems.noted():
            refuse_missing(rows, gaps, "use --missing " + ("drop or mean" if what in gaps else "indicator for numbers"))
        return rows, ~lost
    if rows.layout is Layout.DENSE:
        gaps["X"] = np.asarray(np.isnan(rows.matrix).any(axis=1))
    for mask in gaps.values():
        lost = lost | mask
    return rows, ~lost


def target_name(options: DataOptions) -> str:
    return "the target" if options.target is None else f"the target column {shown(options.target)}"


def numbers_of(rows: Rows, cells: Cells, what: str, advice: str = "", decimal: str = ".") -> np.ndarray:
    """The cells as numbers, NaN where missing. True and false are 1 and 0; any other word is an error."""
    if is_text(cells) or cells.dtype == object:
        labels, codes = factorize(cells)
        values = _values(["" if str(w).strip().casefold() in MISSING_WORDS else str(w) for w in labels], decimal)
        if (words := np.array([*(value is None for value in values), False])[codes]).any():
            raise rows.error(f"{shown(labels[codes[words.argmax()]])} in {what} is not a number{advice}", words)
        return np.array([*values, np.nan])[codes]
    if np.isinf(cells).any():
        raise rows.error(f"{what} is infinite", np.isinf(cells))
    return cells


def _values(words: list[str], decimal: str) -> list[float | None]:
    """None for a word, but for true and false with no numbers beside them other than 0 and 1."""
    values = [number(word, decimal) if word else np.nan for word in words]
    if all(
        value in (0, 1) or not word or word.strip().casefold() in TRUTH
        for word, value in zip(words, values, strict=True)
    ):
        return [
            float(TRUTH[word.strip().casefold()]) if value is None else value
            for word, value in zip(words, values, strict=True)
        ]
    return values


def check_matrix(rows: Rows) -> None:
    matrix = rows.matrix
    values = matrix if isinstance(matrix, np.ndarray) else matrix.data
    if rows.layout is Layout.TABLE or np.isfinite(in_threads(lambda part: np.vdot(part, part), in_parts(values))).all():
        return  # with no array of flags
    if (bad := np.flatnonzero(~np.isfinite(values))).size:
        row = (
            bad[0] // rows.width if isinstance(matrix, np.ndarray) else matrix.indptr.searchsorted(bad[0], "right") - 1
        )
        advice = "; for NaN, missing='drop' or 'mean' says what to do" if values is matrix else ""
        raise rows.error(f"X has NaN or infinity ({len(bad):,} in all){advice}", np.arange(len(rows)) == row)


def refuse_missing(rows: Rows, masks: dict[str, np.ndarray], advice: str) -> None:
    if counts := [f"{np.count_nonzero(mask):,} in {what}" for what, mask in masks.items() if mask.any()]:
        more = f" and some in {len(counts) - 12} more columns" if len(counts) > 12 else ""
        first = np.logical_or.reduce(list(masks.values()))
        raise rows.error(f"first of the missing (NaN) cells: {', '.join(counts[:12])}{more}; {advice}", first)


def _feature(rows: Rows, name: str, problems: Problems, options: DataOptions) -> int | Cells:
    """Untyped text holds numbers or words. A mixture is refused, which gives one outcome however rows are split."""
    if rows.is_finite(name):
        return rows.columns[name]
    cells, what, decimal = rows.column(name), f"column {shown(name)}", rows.untyped.get(name)
    with problems.noted():
        if not is_text(cells):
            numbers_of(rows, cells, what)
        elif decimal and not options.is_categorical(name):
            words, codes = factorize(cells)
            if None not in _values(words, decimal):
                return numbers_of(rows, cells, what, decimal=decimal)
            _refuse_mixture(rows, what, words, codes, decimal, COLUMN_ADVICE)
            dressed = "is not a plain number such as 1234.5, or with --decimal 1234,5"
            for pattern, fault in (DATE, "is a date, not a number"), (DRESSED_NUMBER, dressed):
                if suspects := [at for at, word in enumerate(words) if pattern.fullmatch(word)]:
                    raise rows.error(
                        f"{shown(words[suspects[0]])} in {what} {fault}{COLUMN_ADVICE}", codes == suspects[0]
                    )
        if is_text(cells) and len(cells.dictionary) > limits.LEVELS and len(factorize(cells)[0]) > limits.LEVELS:
            raise rows.error(too_many_levels(name))
    return rows.columns[name]


def _refuse_mixture(rows: Rows, what: str, words: list[str], codes: np.ndarray, decimal: str, advice: str) -> None:
    values = [number(word, decimal) for word in words]
    numbers = np.array([*(value is not None for value in values), False])[codes]
    if numbers.any() and (others := ~numbers & (codes >= 0)).any():
        lone = len(set(values)) == 2 and 4 * numbers.sum() < others.sum()
        marked, fault = (numbers, "is a number among words") if lone else (others, "is not a number")
        raise rows.error(f"{shown(words[codes[marked.argmax()]])} in {what} {fault}{advice}", marked)


def _with_labels(rows: Rows, name: str, options: DataOptions) -> Rows:
    """Untyped labels such as +1 and 1.0 are numbers. Codes such as 038, and all in a categorical target, are kept."""
    cells, decimal, declared = rows.column(name), rows.untyped.get(name), options.is_categorical(name)
    if not is_text(cells):
        return replace(rows, target=cells.copy())
    words, codes = factorize(cells)

    def label(word: str) -> Label:
        if not decimal:
            return word
        if declared or re.match(r"0\d", word) or (value := number(word, decimal)) is None:
            return plain(word)
        return int(whole(word)) if WHOLE.fullmatch(word) else as_label(value)

    if decimal and not declared:
        _refuse_mixture(rows, target_name(options), words, codes, decimal, COLUMN_ADVICE.removesuffix(" or --drop"))
    order = cells.dictionary.to_pylist() if cells.type.ordered else ()
    return replace(rows, target=np.array([*map(label, words), None], object)[codes], class_order=order)
