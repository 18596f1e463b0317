"""What a formula says: its response, its variables, and its terms as R expands them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from thinwire._utils.errors import InputError
from thinwire._utils.text import shown
from thinwire.data import limits
from thinwire.data.formula.bases import Basis, basis_of
from thinwire.data.formula.functions import arguments, check, constant, is_logical, spelled, unwrapped
from thinwire.data.formula.syntax import Expression, parse

ALGEBRA = ("+", "neg", "(", "*", ":", "/", "%in%", "^")
SPECIALS = ("offset", "strata", "cluster")
FACTORS = {"factor": "x | levels", "as.factor": "x", "C": "x | contr levels", "relevel": "x ref"}
Terms = dict[frozenset[str], None]  # an ordered set of terms, each a set of variables' names


@dataclass(frozen=True)
class Variable:
    """A column that a formula takes or computes. A node evaluates `expression`; any `basis` is applied afterwards."""

    name: str
    expression: Expression
    basis: Basis | None = None
    is_factor: bool = False  # whatever its cells are
    levels: tuple[str, ...] = ()
    reference: str | None = None

    @property
    def is_column(self) -> bool:
        return self.expression.kind == "column" and self.name == self.expression.value

    @property
    def is_logical(self) -> bool:
        return not (self.is_factor or self.basis) and is_logical(self.expression)


@dataclass
class Formula:
    """A checked formula. It is shared, so never change it.

    Attributes
    ----------
    response : Variable or None
        The target: the event of `Surv`, or the successes of `cbind`.
    outcomes : dict
        What else the left side gives: "time" and "entry", or "failures".
    right : Expression
        The sum of terms, without the intercept and the special terms.
    variables : dict
        Those that `right` names, by name and in order.
    specials : dict
        The arguments of `offset()`, `strata()` and `cluster()`.
    """

    response: Variable | None = None
    outcomes: dict[str, Expression] = field(default_factory=dict)
    right: Expression = Expression("+")  # noqa: RUF009 (it is a tuple)
    intercept: bool = True
    variables: dict[str, Variable] = field(default_factory=dict)
    specials: dict[str, list[Expression]] = field(default_factory=lambda: {name: [] for name in SPECIALS})

    @cached_property
    def has_dot(self) -> bool:
        return any(part.kind == "." for part in self.right.walk())

    @cached_property
    def bases(self) -> dict[str, Basis]:
        """Of the variables in its terms that have one."""
        names = dict.fromkeys(name for term in self.terms(["."]) for name in term)
        return {name: basis for name in names if (basis := self.variable(name).basis)}

    def variable(self, name: str) -> Variable:
        """One that it names, or else the column."""
        if self.response and name == self.response.name:
            return self.response
        return self.variables.get(name) or Variable(name, Expression("column", (), name))

    def terms(self, others: Sequence[str] = ()) -> list[tuple[str, ...]]:
        """In R's order: by the number of variables, and these by their first appearance. `.` stands for `others`."""
        return self._ordered(others) if self.has_dot else self._own_terms

    @cached_property
    def _own_terms(self) -> list[tuple[str, ...]]:
        return self._ordered(())

    def _ordered(self, others: Sequence[str]) -> list[tuple[str, ...]]:
        names = (name for leaf in _leaves(self.right) for name in (others if leaf.kind == "." else [leaf.name]))
        places = {name: at for at, name in enumerate(dict.fromkeys(names))}
        terms = sorted(filter(None, _expand(self.right, others)), key=len)
        return [tuple(sorted(term, key=places.__getitem__)) for term in terms]


@contextmanager
def _reading(what: str, text: str) -> Iterator[None]:
    if not isinstance(text, str):
        raise InputError(f"{what} takes text, not {shown(text)}")
    try:
        yield
    except InputError as error:
        raise InputError(f"{what} {shown(text)}: {error}") from None


@lru_cache(maxsize=256)
def parse_condition(text: str) -> Expression:
    """The checked tree of `where`."""
    with _reading("where", text):
        check(condition := parse(text))
        inner = unwrapped(condition)
        if not ((is_logical(inner) or inner.kind == "column" or inner.calls("ifelse")) and condition.columns):
            raise InputError("it must be a condition on columns, such as age >= 18")
    return condition


@lru_cache(maxsize=256)
def parse_formula(text: str) -> Formula:
    """Raises `InputError` for any mistake that shows without the data."""
    with _reading("formula", text):
        if (tree := parse(text)).kind != "~":
            raise InputError("it needs a ~ between the target and the terms, as in y ~ age + sex")
        formula = Formula()
        if tree.args[0].kind != "nothing":
            _read_response(formula, tree.args[0])
        formula.right = _without_specials(formula, tree.args[1], added=True)
        for leaf in (leaf for leaf in _leaves(formula.right) if leaf.kind != "."):
            if formula.variables.setdefault(leaf.name, variable := _variable(leaf)) != variable:
                raise InputError(f"{shown(leaf.name)} is both a column and an expression")
        for term in formula.terms():
            if formula.response and formula.response.name in term:
                raise InputError(f"{shown(formula.response.name)} stands on both sides")
        if [each.kind for each in formula.specials["cluster"]] not in ([], ["column"]):
            raise InputError("cluster() takes one column")
        if formula.specials["strata"] and "time" not in formula.outcomes:
            raise InputError("strata() is for Cox regression, with Surv(time, event) on the left")
    return formula


def _read_response(formula: Formula, left: Expression) -> None:
    if left.calls("Surv"):
        given = arguments(left, "time time2 event" if len(left.args) > 2 else "time event")
        left, ends = given["event"], [given[name] for name in ("time2", "time") if name in given]
        formula.outcomes = dict(zip(("time", "entry"), ends, strict=False))
    elif left.calls("cbind"):
        given = arguments(left, "successes failures")
        left, formula.outcomes = given["successes"], {"failures": given["failures"]}
    formula.response = _variable(left)
    if formula.response.basis:
        raise InputError(f"{left} cannot be the target")
    for expression in formula.outcomes.values():
        check(expression)


def _without_specials(formula: Formula, part: Expression, added: bool) -> Expression:
    """Note the intercept and the special terms, which may only be added to the others."""
    if part.kind in ("+", "(", "neg"):
        args = (_without_specials(formula, arg, added != (part.kind == "neg")) for arg in part.args)
        return part._replace(args=tuple(args))
    if part.kind == "number" and part.value in (0, 1):
        formula.intercept = bool(part.value) == added
    elif part.calls(*SPECIALS) and added:
        for arg in part.args if part.value == "strata" else arguments(part, "x").values():
            arg = _variable(arg).expression if part.value == "strata" and arg.calls(*FACTORS) else arg
            check(arg)
            formula.specials[part.value] += [arg] * (arg not in formula.specials[part.value])
    else:
        return part
    return Expression("+")


def _leaves(part: Expression) -> Iterator[Expression]:
    if part.kind not in ALGEBRA:
        yield part
    else:
        for arg in part.args[:1] if part.kind == "^" else part.args:
            yield from _leaves(arg)


def _variable(expression: Expression) -> Variable:
    if expression.calls(*SPECIALS):
        raise InputError(f"{expression} can only be added to the other terms")
    if expression.kind == "|":
        raise InputError("there are no random effects; use cluster= or site_intercepts, or I(a | b) for a condition")
    if not expression.columns:
        raise InputError(f"{expression} names no column; put arithmetic in I(), as in I(2 * x)")
    if not expression.calls(*FACTORS):
        computed, basis = basis_of(expression)
        return Variable(expression.name, computed, basis, is_factor=unwrapped(expression).calls("cut"))
    given = arguments(expression, FACTORS[expression.value])
    inner, reference = _variable(given["x"]), given.get("ref")
    if inner.basis:
        raise InputError(f"{given['x']} cannot be made a factor")
    if contrast := given.get("contr"):
        if contrast.value not in ("Treatment", "contr.treatment"):
            raise InputError('C() has only treatment contrasts, as in C(arm, Treatment("placebo"))')
        reference = arguments(contrast, "reference")["reference"] if contrast.args else None
    levels = tuple(spelled(given["levels"])) if "levels" in given else inner.levels
    if len(set(levels)) < len(levels) or (reference and len(spelled(reference)) != 1):
        raise InputError(f"{expression} must name each level once, and one as the reference")
    first = spelled(reference)[0] if reference else inner.reference
    return replace(inner, name=expression.name, is_factor=True, levels=levels, reference=first)


def _expand(part: Expression, others: Sequence[str]) -> Terms:
    if part.kind not in ALGEBRA:
        return dict.fromkeys(frozenset([name]) for name in (others if part.kind == "." else [part.name]))
    terms: Terms = {}
    if part.kind in ("+", "(", "neg"):
        for arg in [part] if part.kind == "neg" else part.args:
            if arg.kind != "neg":
                terms |= _expand(arg, others)
            for term in _expand(arg.args[0], others) if arg.kind == "neg" else ():
                terms.pop(term, None)
            _check_size(len(terms))
        return terms
    left = terms = _expand(part.args[0], others)
    if part.kind == "^":
        if len(left) == 1 and part.args[0].kind != "." and not any(arg.kind == "." for arg in part.walk()):
            raise InputError(f"R reads {part} as {part.args[0]} alone; for a power write I({part})")
        if (power := constant(part.args[1])) not in range(1, limits.FORMULA_DEPTH):
            raise InputError(f"the power in {part} must be a whole number from 1 to {limits.FORMULA_DEPTH - 1}")
        for _ in range(int(power) - 1):
            terms = _crossed(left, terms)
        return terms
    right = _expand(part.args[1], others)
    if part.kind == "%in%":
        return _crossed(left, [frozenset().union(*right)])
    if part.kind == "/":
        return left | _crossed([frozenset().union(*left)], right)
    return _crossed(left, right) if part.kind == ":" else left | right | _crossed(left, right)


def _crossed(left: Iterable[frozenset[str]], right: Iterable[frozenset[str]]) -> Terms:
    terms: Terms = {}
    for done, first in enumerate(left):
        terms |= dict.fromkeys(own := [first | second for second in right])
        _check_size(max(len(terms), done * len(own) // limits.FORMULA_DEPTH))
    return terms


def _check_size(terms: int) -> None:
    if terms > limits.TERMS:
        raise InputError(f"the formula has more than {limits.TERMS:,} terms, the limit")
