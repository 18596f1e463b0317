"""The fixed list of operators and functions, and the value of an expression in each row.

A value is a number, a word or a column's cells. Truth is 1 or 0, and NaN where it is unknown, as with R's NA.
"""

import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import listed, shown
from thinwire.data.cells import Cells, as_text, factorize, is_missing, number, text, twin_key, whole
from thinwire.data.formula.syntax import COMPARISONS, Expression

OF_ONE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "exp", "expm1", "log2", "log10", "log1p")},
    **{name: getattr(np, name) for name in ("sin", "cos", "sign", "floor")},
    "ceiling": np.ceil,
    "as.numeric": np.positive,
    "neg": np.negative,
}
OF_MANY: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "*": np.multiply,
    "/": np.true_divide,
    "^": np.power,
    "%%": np.mod,
    "%/%": np.floor_divide,
    "pmin": np.minimum,
    "pmax": np.maximum,
}
COMPARE = dict(
    zip(COMPARISONS, (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal), strict=True)
)
# Each function's parameters, in R's order. Those after "|" may be left out.
SIGNATURES = {
    **dict.fromkeys([*OF_ONE.keys() - {"neg"}, "I", "is.na"], "x"),
    "log": "x | base",
    "ifelse": "test yes no",
    "cut": "x breaks | labels include.lowest right",
}
WHOLE_TERMS = "bs ns poly factor as.factor C relevel offset strata cluster Surv cbind".split()  # noqa: SIM905
POOLED = ("mean", "sd", "center", "scale")
LOGICAL = ("&", "|", "not", "%in%", *COMPARISONS)
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?")


def arguments(call: Expression, signature: str = "") -> dict[str, Expression]:
    """A call's arguments by name, matched as in R: first the named ones, then the others in order."""
    signature = signature or SIGNATURES[call.value]
    names, required = signature.replace("|", "").split(), signature.partition("|")[0].split()
    named = [(arg.value, arg.args[0]) for arg in call.args if arg.kind == "="]
    free = [name for name in names if name not in dict(named)]
    found = dict(named) | dict(zip(free, (arg for arg in call.args if arg.kind != "="), strict=False))
    if len(found) != len(call.args) or not set(required) <= found.keys() <= set(names):
        optional = f", and may take {', '.join(names[len(required) :])}" * (len(names) > len(required))
        raise InputError(f"{call.value}() takes {', '.join(required)}{optional}")
    return found


def literals(expression: Expression) -> list[Any]:
    """The numbers or words of `3`, `"a"`, `c(1, 2)` or `1:4`."""
    if expression.kind == "(" or expression.calls("c"):
        return [value for arg in expression.args for value in literals(arg)]
    if expression.kind == ":":
        first, last = (constant(arg) for arg in expression.args)
        if not 0 <= last - first <= 10_000:
            raise InputError(f"{expression} must rise, by 10,000 at most")
        return np.arange(first, last + 1e-10).tolist()
    return [expression.value if expression.kind == "text" else constant(expression)]


def constant(expression: Expression) -> float:
    check(expression)
    is_fixed = not any(part.kind in ("column", "text") or part.calls("cut") for part in expression.walk())
    if is_fixed and not np.isnan(value := np.asarray(Evaluator(np.zeros(1)).numbers(expression)).item()):
        return value
    raise InputError(f"a number is needed in place of {expression}")


def check(expression: Expression) -> None:
    """Refuse anything but columns, literals, and the listed operators and functions."""
    kind, name, args = expression.kind, expression.value, expression.args
    if kind == "%in%":
        args, _ = args[:1], literals(args[1])
    elif expression.calls("cut"):
        args, _ = (arguments(expression)["x"],), intervals(expression)
    elif kind == "call" and name in SIGNATURES:
        args = tuple(arguments(expression).values())
    elif expression.calls(*WHOLE_TERMS, *POOLED, "c"):
        raise InputError(f"{name}() cannot stand there")
    elif kind == "call" and name not in OF_MANY:
        known = sorted([*SIGNATURES, "pmin", "pmax", *WHOLE_TERMS, *POOLED], key=str.casefold)
        raise InputError(f"there is no function {shown(name)}; the functions are {', '.join(known)}")
    elif kind not in ("column", "number", "truth", "text", "NA", "call", "(", "neg", *OF_MANY, *LOGICAL):
        raise InputError("write == to compare" if kind == "=" else f"{shown(kind)} cannot stand there")
    for arg in args:
        check(arg)


def unwrapped(expression: Expression) -> Expression:
    while expression.kind == "(" or (expression.calls("I") and len(expression.args) == 1):
        expression = expression.args[0]
    return expression


def passed_on(expression: Expression) -> list[str]:
    """The columns whose cells can be its value, as they are."""
    if (inner := unwrapped(expression)).calls("ifelse"):
        return [name for branch in ("yes", "no") for name in passed_on(arguments(inner)[branch])]
    return [inner.value] * (inner.kind == "column")


def is_logical(expression: Expression) -> bool:
    return (inner := unwrapped(expression)).kind in LOGICAL or inner.calls("is.na")


def compared_to_words(expression: Expression) -> list[str]:
    """The columns that are best read as text, such as dates and codes like 038."""
    found = (part for part in expression.walk() if part.kind in ("%in%", *COMPARISONS))
    worded = (part for part in found if any(leaf.kind == "text" for arg in part.args for leaf in (arg, *arg.args)))
    return [arg.value for part in worded for arg in part.args if arg.kind == "column"]


def intervals(call: Expression) -> tuple[list[float], list[str], bool, bool]:
    """Of `cut`: the breaks, the labels, whether intervals are closed on the right, and whether the ends are closed."""
    given = arguments(call)
    breaks = literals(given["breaks"])
    if len(breaks) < 2 or any(isinstance(each, str) for each in breaks) or len(set(breaks)) < len(breaks):
        raise InputError("cut() needs two or more different breaks, as in cut(age, c(0, 40, 65, Inf))")
    breaks.sort()
    right = "right" not in given or bool(constant(given["right"]))
    closed = "include.lowest" in given and bool(constant(given["include.lowest"]))
    ends, last = [str(Expression("number", (), each)) for each in breaks], len(breaks) - 2
    labels = [
        "(["[not right or (closed and at == 0)] + f"{ends[at]},{ends[at + 1]}" + ")]"[right or (closed and at == last)]
        for at in range(last + 1)
    ]
    if "labels" in given and not len(labels := spelled(given["labels"])) == len(set(labels)) == last + 1:
        raise InputError("cut() needs a label for each interval, each once")
    return breaks, labels, right, closed


def spelled(expression: Expression) -> list[str]:
    """Literals as levels are spelled."""
    return [each if isinstance(each, str) else str(Expression("number", (), each)) for each in literals(expression)]


class CellError(InputError):
    """A cell that an expression cannot use. `rows` marks those that have it."""

    def __init__(self, message: str, rows: np.ndarray) -> None:
        super().__init__(message)
        self.rows = rows


class Evaluator:
    """Values of expressions in which every column stands for `x`. A subclass gives the columns of a table."""

    def __init__(self, x: np.ndarray) -> None:
        self.x, self.count = x, len(x)

    def cells(self, name: str) -> Cells:
        return self.x

    def numbers_in(self, cells: Cells, source: Expression) -> np.ndarray:
        raise InputError(f"{source} is text, where a number is needed")

    def keeps_twins(self, source: Expression) -> bool:
        """Whether 'a' and 'A' are known to be different values of it."""
        return False

    def column(self, expression: Expression) -> Cells:
        """The value as one cell for each row."""
        value = self.value(expression)
        if isinstance(value, str):
            return text([value], np.zeros(self.count, np.int8))
        return np.full(self.count, value, np.float64) if _is_number(value) and np.ndim(value) == 0 else value

    def numbers(self, expression: Expression) -> Any:
        if isinstance(value := self.value(expression), str):
            raise InputError(f"{expression} is text, where a number is needed")
        return value if _is_number(value) else self.numbers_in(value, unwrapped(expression))

    def truth(self, expression: Expression) -> Any:
        values = self.numbers(expression)
        if not is_logical(expression) and (odd := (values != 0) & (values != 1) & ~np.isnan(values)).any():
            raise CellError(f"{expression} is neither true nor false; compare it, as in {expression} > 0", odd)
        return values

    @np.errstate(all="ignore")
    def value(self, expression: Expression) -> Any:
        kind, args = expression.value if expression.kind == "call" else expression.kind, expression.args
        given = arguments(expression) if expression.kind == "call" and kind in SIGNATURES else {}
        if not args:
            value: Any = np.nan if kind == "NA" else expression.value
            return self.cells(value) if kind == "column" else value if kind == "text" else np.float64(value)
        x = given.get("x", args[0])
        if kind in ("(", "I"):
            return self.value(x)
        if kind in OF_ONE:
            return OF_ONE[kind](self.numbers(x))
        if kind in OF_MANY:
            return reduce(OF_MANY[kind], map(self.numbers, args))
        if kind == "log":
            logarithm = np.log(self.numbers(x))
            return logarithm / np.log(self.numbers(given["base"])) if "base" in given else logarithm
        if kind == "not":
            return 1 - self.truth(x)
        if kind in ("&", "|"):  # one false part decides &, and one true part |, whatever is unknown
            decisive = float(kind == "|")
            parts = map(self.truth, args)
            return reduce(lambda a, b: np.where((a == decisive) | (b == decisive), decisive, a * b), parts)
        if kind == "is.na":
            return is_missing(self.column(x)).astype(np.float64)
        if kind == "ifelse":
            return self._choose(given["test"], given["yes"], given["no"])
        if kind == "cut":
            return self._cut(x, *intervals(expression))
        return self._among(x, literals(args[1])) if kind == "%in%" else self._compare(kind, *args)

    def _compare(self, operator: str, *sides: Expression) -> Any:
        values = [self.value(side) for side in sides]
        is_word = [isinstance(value, str) for value in values]
        if operator in ("==", "!=") and is_word.count(True) == 1:
            side, cells, word = sides[is_word[0]], values[is_word[0]], values[is_word[1]]
            equal = self._among(side, [word], cells)
            return np.where(
                np.isnan(cells) if _is_number(cells) else is_missing(cells), np.nan, equal == (operator == "==")
            )
        if any(map(_is_number, values)) and not any(is_word):
            pairs = zip(values, sides, strict=True)
            left, right = (value if _is_number(value) else self.numbers_in(value, unwrapped(s)) for value, s in pairs)
        else:
            left, right = self._ranks(values, sides, operator not in ("==", "!="))
        return np.where(np.isnan(left) | np.isnan(right), np.nan, COMPARE[operator](left, right))

    def _ranks(self, values: Sequence[Any], sides: Sequence[Expression], ordered: bool) -> list[np.ndarray]:
        """Two sides' text as numbers that compare alike. Only dates and numerals have an order."""
        found = [
            ([value], np.zeros(1, int))
            if isinstance(value, str)
            else factorize(as_text(np.atleast_1d(value) if _is_number(value) else value))
            for value in values
        ]
        words = list(dict.fromkeys(whole(word) for own, _ in found for word in own))
        ranks: dict[str, Any] = {word: number(word) if ordered else at for at, word in enumerate(words)}
        if ordered and any(map(ISO_DATE.fullmatch, words)):
            ranks = {word: _date(word) for word in words}
        for side, (own, codes) in zip(sides, found, strict=True):
            for at in (at for at, word in enumerate(own) if ranks[whole(word)] is None):
                advice = 'only numbers and dates such as "2020-12-31" have one; list values with %in%'
                raise CellError(f"{shown(own[at])} in {side} has no order; {advice}", codes == at)
        return [np.array([*(ranks[whole(word)] for word in own), np.nan])[codes] for own, codes in found]

    def _among(self, source: Expression, values: list[Any], cells: Cells = None) -> np.ndarray:
        """As in R, a missing cell is in no list."""
        cells = self.column(source) if cells is None else cells
        if not any(isinstance(value, str) for value in values):
            cells = cells if _is_number(cells) else self.numbers_in(cells, unwrapped(source))
        elif not _is_number(cells):
            words, codes = factorize(cells)
            wanted = {whole(str(value)) for value in values}
            twins = {} if self.keeps_twins(source) else {twin_key(word): word for word in wanted}
            for at, word in enumerate(words):
                if whole(word) not in wanted and twin_key(word) in twins:
                    advice = "spell them alike, or name the column in --categorical to keep them apart"
                    problem = f"{source} has {shown(word)}, but is compared to {shown(twins[twin_key(word)])}"
                    raise CellError(f"{problem}; {advice}", codes == at)
            return np.array([*(whole(word) in wanted for word in words), 0], np.float64)[codes]
        numbers = [number(value) if isinstance(value, str) else value for value in values]
        if None in numbers and (known := ~np.isnan(cells)).any():
            raise CellError(f"{source} has numbers, but is compared to {listed(values)}", known)
        return np.isin(cells, [each for each in numbers if each is not None]).astype(np.float64)

    def _choose(self, test: Expression, *branches: Expression) -> Cells:
        chosen, (yes, no) = self.truth(test), (self.column(branch) for branch in branches)
        kinds = [unwrapped(branch).kind for branch in branches]
        if "text" not in kinds and any(
            _is_number(cells)
            for cells, kind in zip((yes, no), kinds, strict=True)
            if kind != "NA" or kinds == ["NA"] * 2
        ):
            pairs = zip((yes, no), branches, strict=True)
            yes, no = (cells if _is_number(cells) else self.numbers_in(cells, unwrapped(b)) for cells, b in pairs)
            return np.where(np.isnan(chosen), np.nan, np.where(chosen == 1, yes, no))
        (first, yes), (second, no) = (factorize(as_text(cells)) for cells in (yes, no))
        codes = np.where(chosen == 1, yes, np.where((no < 0) | np.isnan(chosen), -1, no.astype(np.intp) + len(first)))
        return text(first + second, codes)

    def _cut(self, x: Expression, breaks: list[float], labels: list[str], right: bool, closed: bool) -> Cells:
        values = np.broadcast_to(self.numbers(x), self.count)
        codes = np.searchsorted(breaks, values, "left" if right else "right") - 1
        if closed:
            codes[values == breaks[0 if right else -1]] = 0 if right else len(labels) - 1
        if (outside := ((codes < 0) | (codes == len(labels))) & ~np.isnan(values)).any():
            raise CellError(f"{x} lies in no interval of cut(); end the breaks with -Inf and Inf", outside)
        return text(labels, np.where(np.isnan(values), -1, codes), ordered=True)


def _is_number(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.floating)


def _date(word: str) -> float | None:
    try:
        return float(np.datetime64(word, "ms").astype(np.int64)) if ISO_DATE.fullmatch(word) else None
    except ValueError:
        return None
