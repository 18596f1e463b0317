"""A model as one expression of standard SQL. Names and levels are always quoted."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from math import factorial
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import listed, shown
from thinwire.data.cells import Label, locate, number, short_time, whole
from thinwire.data.encoding import HASHED, POOLED
from thinwire.data.formula.bases import Centred, Polynomial, Spline
from thinwire.data.formula.design import MISSING
from thinwire.data.formula.functions import ISO_DATE, SIGNATURES, arguments, intervals, is_logical, literals, unwrapped
from thinwire.data.formula.syntax import COMPARISONS, Expression
from thinwire.results.export.coding import (
    IDENTITY,
    LOG,
    LOGIT,
    MOMENT,
    Factor,
    Fitted,
    intercepts,
    link_of,
    offsets,
    terms_of,
)

OUTPUTS = ("prediction", "probability", "score")
DOUBLE = "DOUBLE PRECISION"
FUNCTIONS = {
    **{name: name.upper() + "({0})" for name in ("abs", "sqrt", "exp", "sin", "cos", "sign", "floor", "ceiling")},
    "expm1": "(EXP({0}) - 1)",
    "log": "LN({0})",
    "log2": "(LN({0}) / LN(2e0))",
    "log10": "(LN({0}) / LN(10e0))",
    "log1p": "LN(1 + {0})",
    "as.numeric": "{0}",
    "neg": "(-{0})",
}
OPERATORS = {
    "*": "({0} * {1})",
    "/": "({0} / {1})",
    "^": "POWER({0}, {1})",
    "%%": "({0} - {1} * FLOOR({0} / {1}))",
    "%/%": "FLOOR({0} / {1})",
    "pmin": "(CASE WHEN {0} < {1} THEN {0} WHEN {0} >= {1} THEN {1} END)",  # LEAST would skip a NULL
    "pmax": "(CASE WHEN {0} > {1} THEN {0} WHEN {0} <= {1} THEN {1} END)",
}
MAX_LENGTH = 100_000_000  # characters; some operators repeat their arguments, so nesting them doubles it
RUN = 8  # terms added in a row; databases limit the depth of an expression


def to_sql(model: Fitted, output: str, label: Label | None, site: str | None) -> str:
    """See `Model.to_sql`."""
    classes = model.schema.classes or []
    if output not in OUTPUTS:
        raise InputError(f"the output is one of {', '.join(OUTPUTS)}, not {shown(output)}")
    if output == "probability" and not model.has_probabilities:
        raise InputError(f"the {model.loss.name} loss gives no probabilities")
    if label is not None and (output == "prediction" or not classes):
        raise InputError("a label chooses the class of a classifier's probability or score")
    marks = tuple(Expression("text", (), mark) for mark in model.schema.options.na_values or () if mark)

    def marked(expression: Expression) -> Expression:
        """Each column holds the fit's marks of a missing cell as its arguments."""
        return expression.replaced(
            {part: part._replace(args=marks) for part in expression.walk() if part.kind == "column"}
        )

    terms = [
        (
            [
                own._replace(variable=replace(own.variable, expression=marked(own.variable.expression)))
                for own in factors
            ],
            coef,
        )
        for factors, coef in terms_of(model)
    ]
    shifts = [_number(marked(each)) for each in offsets(model)]
    scores = [
        _sum([_constant(intercept), *(_term(factors, coef[..., at]) for factors, coef in terms), *shifts])
        for at, intercept in enumerate(intercepts(model, site))
    ]
    if not classes:
        link = IDENTITY if output == "score" else link_of(model.loss)
        return {IDENTITY: "{}", LOG: "EXP({})", LOGIT: "(1 / (1 + EXP(-{})))"}[link].format(scores[0])
    if output == "prediction":
        labels = [_text(each) if any(isinstance(c, str) for c in classes) else f"({each!r})" for each in classes]
        if len(scores) == 1:
            return (
                f"CASE SIGN({scores[0]}) WHEN 1 THEN {labels[1]} WHEN 0 THEN {labels[0]} WHEN -1 THEN {labels[0]} END"
            )
        return _case(f"GREATEST({', '.join(scores)}) + 0 * {_sum(scores)}", list(zip(scores, labels, strict=True)))
    if (at := 1 if label is None and len(scores) == 1 else locate([label or str(label)], classes)[0]) < 0:
        raise InputError(f"give the label of one of the classes: {listed(classes)}")
    if len(scores) == 1:
        if output == "probability" and link_of(model.loss) != LOGIT:
            raise InputError(f"the probabilities of the {model.loss.name} loss cannot be exported")
        scores = ["0", scores[0]] if output == "probability" else [f"(-{scores[0]})", scores[0]]
    if output == "score":
        return scores[at]
    return f"(1 / {_sum(['1', *(f'EXP({each} - {scores[at]})' for own, each in enumerate(scores) if own != at)])})"


def _name(name: str) -> str:
    return _quoted(name, '"')


def _text(word: Any) -> str:
    return _quoted(str(word), "'")


def _quoted(text: str, mark: str) -> str:
    if "\0" in text:
        raise InputError(f"SQL cannot hold the null character in {shown(text)}")
    return mark + text.replace(mark, 2 * mark) + mark


def _constant(value: float) -> str:
    """With an exponent it is a double, not a decimal."""
    if np.isinf(value):
        return f"CAST('{'-' * bool(value < 0)}Infinity' AS {DOUBLE})"
    text = text if "e" in (text := repr(float(value))) else f"{text}e0"
    return f"({text})" if text[0] == "-" else text


def _sum(terms: Sequence[str]) -> str:
    terms = [term for term in terms if term != "0"]
    while len(terms) > RUN:
        terms = [f"({' + '.join(terms[at : at + RUN])})" for at in range(0, len(terms), RUN)]
    return f"({' + '.join(terms)})" if len(terms) > 1 else terms[0] if terms else "0"


def _case(subject: str, branches: Sequence[tuple[str, str]], otherwise: str | None = None) -> str:
    if not branches:
        return otherwise or "NULL"
    listing = " ".join(f"WHEN {test} THEN {value}" for test, value in branches)
    return f"CASE {subject}{' ' * bool(subject)}{listing}{f' ELSE {otherwise}' if otherwise else ''} END"


def _term(factors: Sequence[Factor], coef: np.ndarray) -> str:
    """The first factor picks or weighs the coefficients of the others."""
    if not coef.any():
        return "0"
    if not factors:
        return _constant(float(coef))
    (factor, *rest), column, basis = factors, factors[0].column, factors[0].variable.basis
    if factor.has_levels:
        return _by_level(factor, rest, coef)
    x = _number(factor.variable.expression)
    if factor.coding == MISSING:
        return _case("", [(f"{x} IS NULL", _term(rest, coef[0]))], "0")
    x = f"COALESCE({x}, {_constant(column.means[0])})" if column.means else x

    def powers(of: str, lines: Any) -> str:
        return reduce(lambda high, low: f"({low} + {of} * {high})", (_term(rest, line) for line in reversed(lines)))

    if isinstance(basis, Polynomial):
        centre, scale, *weights = column.constants
        lines = np.tensordot(np.reshape(weights, (basis.width, -1)).T, coef, 1)
        return powers(f"(({x} - {_constant(centre)}) / {_constant(scale)})", lines)
    if isinstance(basis, Spline):  # a Taylor series from each knot; beyond the boundary, a natural spline's first terms
        spline, knots = basis.spline(column.constants), list(column.constants)
        pieces = [(knot, basis.degree) for knot in knots[:-1]]
        pieces, ends = ([(knots[0], 1), *pieces, (knots[-1], 1)], knots) if basis.natural else (pieces, knots[1:-1])
        values = [
            powers(
                f"({x} - {_constant(knot)})",
                [np.tensordot(spline(knot, k), coef, 1) / factorial(k) for k in range(degree + 1)],
            )
            for knot, degree in pieces
        ]
        return _case("", [(f"{x} < {_constant(end)}", own) for end, own in zip(ends, values, strict=False)], values[-1])
    if isinstance(basis, Centred):
        x = _number(basis.bound(column.constants).replaced({Expression("column", (), "x"): Expression("sql", (), x)}))
    return powers(x, [coef[0], coef[1] - coef[0]]) if factor.is_two_sided else f"{x} * {_term(rest, coef[0])}"


def _by_level(factor: Factor, rest: Sequence[Factor], coef: np.ndarray) -> str:
    column, source = factor.column, factor.variable.expression
    if column.others == HASHED:
        raise InputError(
            f"column {shown(column.name)} is hashed, which SQL cannot repeat; pool its rare levels instead"
        )
    (lines, missing, other), codes = factor.by_level(coef), factor.numeric_levels()
    if is_logical(source):
        subject, keys = _number(source), [str(int(level in (1, "TRUE"))) for level in column.levels]
    elif codes and max(map(abs, codes)) < 2**53:
        subject, keys = _number(source), list(map(_constant, codes))
    elif any(MOMENT.match(str(level)) for level in column.levels):  # each database spells them in its own way
        words = [short_time(str(level)) for level in column.levels[: -1 if column.others == POOLED else None]]
        if not all(map(ISO_DATE.fullmatch, words)) or any(len(word.partition(".")[2]) > 6 for word in words):
            raise InputError(f"column {shown(column.name)} has times that SQL cannot match exactly; make them words")
        subject, keys = f"CAST({_words(source)} AS TIMESTAMP)", [f"TIMESTAMP {_text(word)}" for word in words]
    else:  # thinwire matches levels in any letter case, if that is unambiguous
        subject, words = _words(source), [whole(str(level)) for level in column.levels]
        loose = [word.lower().strip(" ") for word in words]
        if len(set(loose)) == len(words) and column.others != POOLED and "".join(words).isascii():
            subject, words = f"LOWER(TRIM({subject}))", loose
        keys = list(map(_text, words))
    branches = [(key, _term(rest, line)) for key, line in zip(keys, lines, strict=False) if (line != other).any()]
    known = _case(subject, branches, _term(rest, other))
    return _case("", [(f"{subject} IS NULL", "NULL" if missing is None else _term(rest, missing))], known)


def _is_text(expression: Expression) -> bool:
    inner = unwrapped(expression)
    return (
        inner.kind == "text" or inner.calls("cut") or (inner.calls("ifelse") and any(map(_is_text, _branches(inner))))
    )


def _branches(call: Expression) -> list[Expression]:
    return [arguments(call)[name] for name in ("yes", "no")]


def _words(expression: Expression) -> str:
    expression = unwrapped(expression)
    if expression.kind in ("text", "number"):
        return _text(expression.value if expression.kind == "text" else expression)
    if expression.calls("ifelse"):
        return _choice(expression, _words)
    if expression.kind == "column":
        word, marks = f"CAST({_name(expression.value)} AS VARCHAR)", [mark.value for mark in expression.args]
        marks += [f"{value!r}" for value in map(number, marks) if value is not None]  # as a double is spelled
        return _case("", [(f"{word} IN ({', '.join(map(_text, ['', *marks]))})", "NULL")], word)
    if not expression.calls("cut"):
        return f"NULLIF(CAST({_as_it_is(expression)} AS VARCHAR), '')"
    x, (breaks, labels, right, closed) = _number(arguments(expression)["x"]), intervals(expression)
    tests = [
        f"{x} {'>=' if not right or (closed and at == 0) else '>'} {_constant(breaks[at])} AND "
        f"{x} {'<=' if right or (closed and at == len(labels) - 1) else '<'} {_constant(breaks[at + 1])}"
        for at in range(len(labels))
    ]
    return _case("", list(zip(tests, map(_text, labels), strict=True)))


def _as_it_is(expression: Expression) -> str:
    inner = unwrapped(expression)
    if inner.kind != "column":
        return _words(inner) if _is_text(inner) else _number(inner)
    return _case("", [(f"{_words(inner)} IS NOT NULL", _name(inner.value))])


def _cell(column: Expression) -> str:
    """NaN is found by its spelling, since DuckDB trusts a Parquet file's statistics, which leave it out."""
    name, marks = _name(column.value), [mark.value for mark in column.args]
    words = dict.fromkeys(["", "nan", "-nan", *(mark.lower() for mark in marks)], "NULL") | {"true": "1", "false": "0"}
    value = f"CAST({name} AS {DOUBLE})"
    for mark in (mark for mark in map(number, marks) if mark is not None):
        value = f"NULLIF({value}, {_constant(mark)})"
    return _case(f"LOWER(CAST({name} AS VARCHAR))", [(_text(word), own) for word, own in words.items()], value)


def _choice(call: Expression, form: Any) -> str:
    return _case(
        _condition(arguments(call)["test"]), list(zip(("TRUE", "FALSE"), map(form, _branches(call)), strict=True))
    )


def _number(expression: Expression) -> str:
    expression = unwrapped(expression)
    kind, args = expression.value if expression.kind == "call" else expression.kind, expression.args
    if kind == "column":
        return _cell(expression)
    if not args:
        return "NULL" if kind == "NA" else expression.value if kind == "sql" else _constant(expression.value)
    if is_logical(expression):
        return _case(_condition(expression), [("TRUE", "1e0"), ("FALSE", "0e0")])
    if _is_text(expression):
        return f"CAST({_words(expression)} AS {DOUBLE})"
    if kind == "ifelse":
        return _choice(expression, _number)
    if kind == "+":
        return _sum(list(map(_number, args)))
    if kind in OPERATORS:
        return reduce(lambda *pair: _bounded(OPERATORS[kind].format(*pair)), map(_number, args))
    given = arguments(expression) if kind in SIGNATURES else {"x": args[0]}
    value = FUNCTIONS[kind].format(_number(given["x"]))
    return f"({value} / LN({_number(given['base'])}))" if "base" in given else value


def _bounded(text: str) -> str:
    if len(text) > MAX_LENGTH:
        raise InputError(f"the SQL would have more than {MAX_LENGTH:,} characters, the limit")
    return text


def _condition(expression: Expression) -> str:
    expression = unwrapped(expression)
    kind, args = expression.kind, expression.args
    if kind in ("&", "|"):
        return f"({(' AND ' if kind == '&' else ' OR ').join(map(_condition, args))})"
    if kind == "not":
        return f"(NOT {_condition(args[0])})"
    if expression.calls("is.na"):
        return f"COALESCE({_words(arguments(expression)['x'])} IN ('nan', '-nan', 'NaN'), TRUE)"
    if kind == "%in%":
        values = literals(args[1])
        form: Any
        subject, form = (_words, _text) if any(isinstance(each, str) for each in values) else (_number, _constant)
        listing = ", ".join(form(whole(each) if isinstance(each, str) else each) for each in values)
        return f"COALESCE({subject(args[0])} IN ({listing}), FALSE)"
    if kind not in COMPARISONS:
        return f"({_number(expression)} = 1)"
    sides, operator = list(map(unwrapped, args)), {"==": "=", "!=": "<>"}.get(kind, kind)
    if all(side.kind == "column" for side in sides):
        left, right = map(_as_it_is, sides)
    elif not any(map(_is_text, sides)):
        left, right = map(_number, sides)
    elif kind in ("==", "!="):
        left, right = map(_words, sides)
    else:
        is_date = any(side.kind == "text" and ISO_DATE.fullmatch(side.value) for side in sides)
        left, right = (f"CAST({_as_it_is(side)} AS {'TIMESTAMP' if is_date else DOUBLE})" for side in sides)
    return f"({left} {operator} {right})"
