"""Apply the options to one node's rows, and refuse cells that cannot be used, by file and line."""

from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from thinwire._utils.jit import in_parts, in_threads
from thinwire._utils.text import listed, shown
from thinwire.data.cells import MISSING_WORDS, as_text, factorize, is_missing, is_text, match_names
from thinwire.data.formula.frame import check_survival, select_rows, with_roles, with_variables
from thinwire.data.in_place import refill
from thinwire.data.levels import refuse_false_levels
from thinwire.data.options import DataOptions
from thinwire.data.rows import NO_MATRIX, Layout, Problems, Rows
from thinwire.data.words import feature, numbers_of, with_labels

LOSS_ADVICE = "; to predict labels, use a loss such as logistic"
FILLING = ("mean", "level", "indicator")
KEYS = {"time": "the time", "entry": "the time of entry", "strata": "the strata", "clusters": "the clusters"}


def clean(rows: Rows, options: DataOptions) -> Rows:
    """Rows with a usable target, weights and features. Only cells that are to be filled in stay missing.

    One error names all the problems. Cleaning again changes nothing.
    """
    if rows.layout is Layout.NONE or rows.cleaned_for == options:
        return rows
    by_name = (
        options.drop or options.text_columns or options.columns or options.formula or options.where or options.cluster
    )
    if rows.layout is Layout.DENSE and (by_name or options.missing in FILLING):
        rows = rows.as_table([f"x{at}" for at in range(rows.width)])
    problems = Problems(rows.problems)
    if rows.layout is Layout.TABLE:
        rows = assign_roles(select_rows(rows, options), options, problems)
        rows = replace(rows, columns={name: feature(rows, name, problems, options) for name in rows.columns})
    elif by_name or options.weights or options.offset or options.na_values:
        raise rows.error(f"--formula, --drop and the like name columns of a table, not of {rows.layout.family}")
    if rows.target is None and not problems:
        advice = f"say which column to predict with --target; the columns are {listed(rows.header, 30)}"
        raise rows.error(advice if rows.layout is Layout.TABLE else "y is needed for fitting")
    rows, keep = checked(rows, options, problems)
    for name in rows.columns if problems else ():  # what the nodes would otherwise find together, in a second run
        blamed = any(f"column {shown(name)}" in problem and "missing (NaN)" not in problem for problem in problems)
        if is_text(cells := rows.column(name)) and not blamed:
            with problems.noted():
                refuse_false_levels(name, factorize(cells)[0], len(rows), options)
    problems.refuse()
    if not keep.all():
        kept = np.flatnonzero(keep)
        held, rows = [rows.matrix], replace(rows, matrix=NO_MATRIX, dropped=rows.dropped + len(rows) - len(kept))
        rows = rows.take(kept, refill(held, [len(kept)], keep)[0] if isinstance(held[0], np.ndarray) else held[0][kept])
    check_matrix(rows)
    return replace(rows, cleaned_for=options)


def assign_roles(rows: Rows, options: DataOptions, problems: Problems) -> Rows:
    """Take the target, weights and offset out of the features. A column to drop need not be at every node."""
    found, source = dict[str, str](), rows
    if options.formula:
        rows, variables = with_variables(rows, options, problems)
    for names in list(options.roles.values()), options.columns, options.text_columns:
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
                rows = with_labels(rows, name, options)
            else:
                what = options.target_name if role == "target" else f"column {shown(name)}"
                advice, decimal = LOSS_ADVICE * (role == "target"), rows.untyped.get(name, ".")
                values: Any = np.array(numbers_of(rows, rows.column(name), what, advice, decimal))
                rows = replace(rows, **{role: values})
    if options.formula or options.cluster:
        rows = with_roles(rows, source, options, problems)
    if options.formula:
        return replace(rows, columns={name: columns[name] for name in variables if name in columns})
    cluster = [options.cluster] if options.cluster and not options.columns else []
    unused = {*roles.values(), *match_names([*options.drop, *cluster], columns).values()}
    features = [found[name] for name in options.columns if name in found] if options.columns else columns
    return replace(rows, columns={name: columns[name] for name in features if name not in unused})


def checked(rows: Rows, options: DataOptions, problems: Problems) -> tuple[Rows, np.ndarray]:
    """The rows with a target of the loss's kind, and a mask of those that missing cells do not cost.

    Only a feature can be filled in. A row without a target says nothing, so it goes.
    """
    what, target = options.target_name, rows.target
    with problems.noted():
        if target is not None and (options.target_kind != "class" or target.dtype != object):
            y = numbers_of(rows, target, what, LOSS_ADVICE)
            rows = rows if y is target else replace(rows, target=y)
            if options.target_kind == "count" and (y < 0).any():
                raise rows.error(f"{what} is negative, but this loss is for counts", y < 0)
            if options.target_kind == "survival" and not problems:
                check_survival(rows, options)
    gaps, lost = {}, np.zeros(len(rows), bool) if rows.target is None else is_missing(rows.target)
    if options.missing == "error":
        gaps[what] = lost
    for key, cells in rows.keys.items():
        lost = lost | is_missing(cells)
        gaps |= {KEYS[key]: is_missing(cells)} if options.missing == "error" else {}
    for values, least, fault in (rows.weights, 0, "a weight is negative,"), (rows.offset, -np.inf, "the offset is"):
        if values is not None:
            lost = lost | np.isnan(values) if options.missing == "drop" else lost
            if (bad := ~lost & ~(np.isfinite(values) & (values >= least))).any():
                problems.append(str(rows.error(f"{fault} missing (NaN) or infinite", bad)))
    for name, mask in rows.gaps() if options.missing not in ("mean", "indicator") else ():
        if options.missing != "level" or not (is_text(rows.column(name)) or mask.all()):
            gaps[f"column {shown(name)}"] = mask if options.missing == "error" else mask & ~lost
    if options.missing != "drop":
        advice = "use --missing " + (
            "drop or mean, or indicator to mark them" if what in gaps else "indicator for numbers"
        )
        if any(level.casefold() in MISSING_WORDS for levels in options.levels.values() for level in levels):
            advice += ", or --na-values to read a mark such as NA as a level" * (not options.fitted)
        with problems.noted():
            refuse_missing(rows, gaps, advice)
        return rows, ~lost
    if rows.layout is Layout.DENSE:
        lost = lost | np.isnan(rows.matrix).any(axis=1)
    return rows, ~reduce(np.logical_or, gaps.values(), lost)


def check_matrix(rows: Rows) -> None:
    matrix: Any = rows.matrix
    values = matrix if isinstance(matrix, np.ndarray) else matrix.data
    if rows.layout is Layout.TABLE or np.isfinite(in_threads(lambda part: np.vdot(part, part), in_parts(values))).all():
        return  # with no array of flags
    if (bad := np.flatnonzero(~np.isfinite(values))).size:
        row = matrix.indptr.searchsorted(bad[0], "right") - 1 if values is not matrix else bad[0] // rows.width
        advice = "; for NaN, missing='drop' or 'mean' says what to do" if values is matrix else ""
        raise rows.error(f"X has NaN or infinity ({len(bad):,} in all){advice}", np.arange(len(rows)) == row)


def refuse_missing(rows: Rows, masks: dict[str, np.ndarray], advice: str) -> None:
    if counts := [f"{np.count_nonzero(mask):,} in {what}" for what, mask in masks.items() if mask.any()]:
        more = f" and some in {len(counts) - 12} more columns" if len(counts) > 12 else ""
        first = np.logical_or.reduce(list(masks.values()))
        raise rows.error(f"first of the missing (NaN) cells: {', '.join(counts[:12])}{more}; {advice}", first)
