"""One node's part: keep the rows that `where` picks, and compute a formula's variables from the columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import shown
from thinwire.data.cells import Cells, as_text, factorize, is_missing, is_text, match_names, text, whole
from thinwire.data.formula.functions import CellError, Evaluator, is_logical, passed_on
from thinwire.data.formula.syntax import Expression
from thinwire.data.formula.terms import Variable
from thinwire.data.options import DataOptions
from thinwire.data.rows import Problems, Rows
from thinwire.data.words import numbers_of


class _OfRows(Evaluator):
    """Errors name the file and the line."""

    def __init__(self, rows: Rows, options: DataOptions, names: Sequence[str]) -> None:
        self.rows, self.options, self.spelling = rows, options, dict(zip(names, rows.find(names), strict=True))
        self.count = len(rows)

    def cells(self, name: str) -> Cells:
        if self.spelling[name] not in self.rows.columns:  # refused as it was read
            Problems(self.rows.problems).refuse()
            raise self.rows.error(f"column {shown(name)} was not read")
        return self.rows.column(self.spelling[name])

    def numbers_in(self, cells: Cells, source: Expression) -> np.ndarray:
        decimal = self.rows.untyped.get(self.spelling[source.value], ".") if source.kind == "column" else "."
        what = f"column {shown(source.value)}" if source.kind == "column" else str(source)
        advice = "; correct it, or name it in --na-values. To compare a column with text, put that in quotes"
        return numbers_of(self.rows, cells, what, advice, decimal)

    def keeps_twins(self, source: Expression) -> bool:
        return source.kind == "column" and bool(match_names([source.value], self.options.categorical))

    def checked(self, expression: Expression, form: str = "column") -> Cells:
        """The cells in the `form` of an `Evaluator`'s method. Only a missing cell or NA may lead to a missing value."""
        try:
            cells = getattr(self, form)(expression)
        except CellError as error:
            raise self.rows.error(str(error), np.broadcast_to(error.rows, self.count)) from None
        if is_text(cells) and not isinstance(cells, np.floating):
            return cells
        cells = np.full(self.count, cells) if np.ndim(cells) == 0 else cells
        if (odd := ~np.isfinite(cells)).any():
            if any(part.kind == "NA" for part in expression.walk()):
                odd = np.isinf(cells)
            for name in expression.columns:
                odd &= ~is_missing(self.cells(name)) | np.isinf(cells)
            if odd.any():
                fault = "infinite" if np.isinf(cells[odd.argmax()]) else "not a number"
                advice = "; change it, or leave those rows out with --where" * (not self.options.fitted)
                raise self.rows.error(f"{expression} is {fault} in {odd.sum():,} rows{advice}", odd)
        return cells


def select_rows(rows: Rows, options: DataOptions) -> Rows:
    """The rows for which `where` is true. One for which a missing cell leaves it open is a row with a missing cell."""
    if (condition := options.condition) is None or rows.selected_by == options.where:
        return rows
    truth = _OfRows(rows, options, condition.columns).checked(condition, "truth")
    kept, unknown = np.flatnonzero(truth == 1), np.isnan(truth)
    if unknown.any() and options.missing == "error":
        advice = "use --missing drop, or say what is to happen with is.na()"
        raise rows.error(f"missing (NaN) cells leave {condition} open in {unknown.sum():,} rows; {advice}", unknown)
    counts = {"dropped": rows.dropped + int(unknown.sum()), "excluded": rows.excluded + int((truth == 0).sum())}
    return replace(rows if len(kept) == len(rows) else rows.take(kept), selected_by=options.where, **counts)  # type: ignore[arg-type]


def with_variables(rows: Rows, options: DataOptions, problems: Problems) -> tuple[Rows, list[str]]:
    """The rows with the formula's variables and response among their columns, and the features' names in order."""
    formula = options.parsed
    assert formula is not None
    values = _OfRows(rows, options, options.formula_columns)
    spelled = {own: name for name, own in values.spelling.items()}
    columns = {spelled.get(name, name): cells for name, cells in rows.columns.items()}
    untyped = {spelled.get(name, name): mark for name, mark in rows.untyped.items()}
    names = options.variables(rows.header, set(rows.header) - rows.columns.keys())
    response = [formula.response.name] if formula.response and options.target else []
    for variable in map(formula.variable, names + response):
        if not variable.is_column:
            with problems.noted():
                if variable.name in columns and formula.has_dot and not options.fitted:
                    raise rows.error(f"{shown(variable.name)} is both a column and an expression; --drop the column")
                columns[variable.name] = _cells(values, variable)
                for name in untyped.keys() & passed_on(variable.expression):
                    untyped[variable.name] = untyped[name]
    header = list(dict.fromkeys([*(spelled.get(name, name) for name in rows.header), *names, *response]))
    return replace(rows, columns=columns, header=header, untyped=untyped), names


def _cells(values: _OfRows, variable: Variable) -> Cells:
    cells = values.checked(variable.expression, "numbers" if variable.basis else "column")
    if variable.is_factor and is_logical(variable.expression):
        return text(["FALSE", "TRUE"], np.nan_to_num(cells, nan=-1).astype(np.int8))
    if variable.is_factor or is_text(cells):
        return as_text(cells)
    return cells if cells.flags.owndata else cells.copy()  # a split reorders the matrix in place


def with_roles(rows: Rows, source: Rows, options: DataOptions, problems: Problems) -> Rows:
    """Add what the formula and `cluster` take from `source`: offsets, trials, times, strata and clusters."""
    formula, keys, cluster = options.parsed, dict(rows.keys), [options.cluster] if options.cluster else []
    with problems.noted():
        values = _OfRows(source, options, list(dict.fromkeys([*options.formula_columns, *cluster])))
        if cluster:
            keys["clusters"] = _groups([values.checked(Expression("column", (), options.cluster))])
        if formula and (offsets := formula.specials["offset"]) and not options.offset_given:
            if source.offset is not None:
                raise rows.error("give the offset as an array or in the formula, not as both")
            offset: Any = sum(values.checked(each, "numbers") for each in offsets)
            rows = replace(rows, offset=offset if rows.offset is None else rows.offset + offset)
        if formula and options.target and rows.target is not None:
            keys |= {role: np.array(values.checked(each, "numbers")) for role, each in formula.outcomes.items()}
            if strata := formula.specials["strata"]:
                keys["strata"] = _groups([values.checked(each) for each in strata])
            if "failures" in keys:
                rows = _as_shares(rows, keys.pop("failures"))
    return replace(rows, keys=keys)


def _as_shares(rows: Rows, failures: np.ndarray) -> Rows:
    assert rows.target is not None
    if (negative := (rows.target < 0) | (failures < 0)).any():
        raise rows.error("the successes or the failures are negative", negative)
    trials = rows.target + failures
    weights = np.nan_to_num(trials) * (1 if rows.weights is None else rows.weights)
    return replace(rows, target=rows.target / np.where(trials == 0, 1, trials), weights=weights)


def _groups(columns: Sequence[Cells]) -> Cells:
    """A word for each combination of values, so that rows of several files can be pooled."""
    if len(columns) == 1:
        return columns[0] if is_text(columns[0]) else columns[0].copy()
    words, codes = [""], np.zeros(len(columns[0]), np.int64)
    for own, places in map(factorize, columns):
        pairs, codes = factorize(np.where((codes < 0) | (places < 0), np.nan, codes * len(own) + places))
        words = [f"{words[pair // len(own)]}\t{whole(str(own[pair % len(own)]))}" for pair in pairs]
    return text(words, codes)


def check_survival(rows: Rows, options: DataOptions) -> None:
    """R guesses from the values whether events are coded 0/1 or 1/2. A single node's rows may not show that."""
    event, time, entry = rows.target, rows.keys.get("time"), rows.keys.get("entry")
    if time is None:
        raise InputError("Cox regression needs a formula with Surv(time, event) on the left")
    if event is not None and (odd := (event != 0) & (event != 1) & ~np.isnan(event)).any():
        advice = f"say which code is the event, as in Surv(time, {options.target} == {event[odd.argmax()]:g})"
        raise rows.error(f"the event must be 1, or 0 if censored; {advice}", odd)
    if entry is not None and (late := entry >= time).any():
        raise rows.error(f"the end is not after the entry in {late.sum():,} rows; leave them out with --where", late)
