"""How files and arrays become features and a target."""

import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

from thinwire._utils.errors import InputError
from thinwire._utils.text import shown
from thinwire.data import limits
from thinwire.data.cells import match_names, name_key
from thinwire.data.formula.functions import compared_to_words
from thinwire.data.formula.syntax import Expression
from thinwire.data.formula.terms import Formula, parse_condition, parse_formula
from thinwire.data.structure import NOTHING, matches

READING = ("delimiter", "decimal", "na_values", "encoding", "sheet")  # these belong to the process that has the file
DELIMITERS = (None, *"\t !#$%&*+,/:;<=>?@\\^_`|~\x01\x1f")
CHOICES = {
    "target_kind": ("number", "count", "class", "survival"),
    "missing": ("error", "drop", "mean", "level", "indicator"),
}


@dataclass(frozen=True)
class DataOptions:
    """Plain values only. The fields without a comment are the `Settings` of the same names."""

    target_kind: Literal["number", "count", "class", "survival"] = "number"  # what the loss takes
    target: str | None = None
    weights: str | None = None
    offset: str | None = None
    formula: str | None = None
    where: str | None = None
    cluster: str | None = None
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()
    missing: str = "error"
    site_intercepts: bool = False
    reference_levels: bool = False  # leave out the first level of each text column
    intercept: bool = True
    many_classes: bool = False  # labels that no node holds together are different classes all the same
    fitted: bool = False  # `levels` are a model's, so the other `columns` hold numbers
    offset_given: bool = False  # new rows came with an array, which takes the place of the formula's offsets
    columns: tuple[str, ...] = ()
    levels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    hashed: Mapping[str, int] = field(default_factory=dict)
    min_frequency: Mapping[str, float] = field(default_factory=dict)
    keep: tuple[str, ...] = ()  # columns whose cells are also wanted as they are, beside predictions
    delimiter: str | None = None
    decimal: str | None = None
    na_values: tuple[str, ...] | None = None
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name in ("drop", "categorical", "positive", "columns", *["na_values"] * (self.na_values is not None)):
            object.__setattr__(self, name, _words(name, getattr(self, name)))
        levels = {str(name): _words(f"the levels of {name!r}", own) for name, own in self.levels.items()}
        object.__setattr__(self, "levels", levels)
        if not all(0 < len(own) == len(set(own)) for own in levels.values()):
            raise InputError("levels must give each column one level or more, each once")
        if self.hashed or self.min_frequency:
            self._check_many_levels()
        if not matches([self.target, self.weights, self.offset, self.cluster, self.sheet], [{str, NOTHING}]):
            raise InputError("target, weights, offset, cluster and sheet must be names")
        if not matches([self.formula, self.where], [{str, NOTHING}]):
            raise InputError("formula and where must be text")
        self.condition  # noqa: B018 (checks it)
        if (formula := self.parsed) and not self.fitted:
            self._follow(formula)
        if not all(isinstance(flag, bool) for flag in (self.site_intercepts, self.reference_levels)):
            raise InputError("site_intercepts and reference_levels must be true or false")
        if self.positive and self.target_kind != "class":
            raise InputError("--positive is for classification; choose a loss such as logistic")
        if self.delimiter not in DELIMITERS or self.decimal not in (None, ".", ","):
            raise InputError("the delimiter must be one character, such as ';' or a tab, and the decimal mark . or ,")
        try:
            self.encoding is None or io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, TypeError, ValueError):
            raise InputError(f"{self.encoding!r} is not an encoding, such as cp1252 or utf-16") from None

    def _check_many_levels(self) -> None:
        for name, buckets in self.hashed.items():
            if not (isinstance(name, str) and isinstance(buckets, Integral) and 2 <= buckets <= limits.BUCKETS):
                raise InputError(f"hashed takes for each column from 2 to {limits.BUCKETS:,} buckets, not {buckets!r}")
        for name, least in self.min_frequency.items():
            if not (isinstance(name, str) and isinstance(least, Real) and 0 < least < 2**63):
                raise InputError(f"min_frequency takes for each column a number of rows or a share, not {least!r}")
        names = [*self.hashed, *self.min_frequency]
        for name in names:
            if list(map(name_key, [*names, *self.levels, *self.roles.values()])).count(name_key(name)) > 1:
                raise InputError(f"column {shown(name)} can be hashed or pooled only as a feature with no other levels")

    def _follow(self, formula: Formula) -> None:
        """Take from the formula what other options would say."""
        if self.columns:
            raise InputError("a formula chooses its own columns, so leave out --columns")
        if ("time" in formula.outcomes) != (self.target_kind == "survival"):
            raise InputError("Surv(time, event) on the left of a formula goes with --loss cox, and with no other")
        if "failures" in formula.outcomes and self.target_kind == "class":
            raise InputError("cbind(successes, failures) goes with --loss binomial")
        clusters = [each.value for each in formula.specials["cluster"]]
        for option, names in ("target", [formula.response.name] if formula.response else []), ("cluster", clusters):
            for name in names:
                if getattr(self, option) not in (None, name):
                    raise InputError(f"the formula's {option} is {shown(name)}, so leave out --{option}")
                object.__setattr__(self, option, name)
        object.__setattr__(self, "intercept", self.intercept and formula.intercept)

    @property
    def parsed(self) -> Formula | None:
        return None if self.formula is None else parse_formula(self.formula)

    @property
    def condition(self) -> Expression | None:
        return None if self.where is None else parse_condition(self.where)

    @property
    def has_baseline(self) -> bool:
        """Whether the model has a constant of some kind, so that one level of each text column needs no feature."""
        return self.intercept or self.site_intercepts or self.target_kind == "survival"

    @property
    def reads_offset(self) -> bool:
        """Whether the offset comes from columns."""
        return self.offset is not None or bool(self.parsed and self.parsed.specials["offset"])

    @property
    def _computed_roles(self) -> list[Expression]:
        """New rows need no response, and may bring their offset."""
        if (formula := self.parsed) is None:
            return []
        response = [formula.response.expression] if formula.response else []
        labels = [*response, *formula.outcomes.values(), *formula.specials["strata"]]
        return labels * (self.target is not None) + formula.specials["offset"] * (not self.offset_given)

    @property
    def formula_columns(self) -> list[str]:
        """The columns that the formula needs a table to have, as it spells them."""
        if (formula := self.parsed) is None:
            return []
        variables = map(formula.variable, self.columns if self.fitted else formula.variables)
        return _columns_in([*(variable.expression for variable in variables), *self._computed_roles])

    @property
    def named_columns(self) -> list[str]:
        """Those that any option but `drop` names."""
        where, cluster = self.condition.columns if self.condition else [], [self.cluster] if self.cluster else []
        return [*self.roles.values(), *self.columns, *self.text_columns, *self.formula_columns, *where, *cluster]

    @property
    def not_others(self) -> set[str]:
        """The columns for which `.` in a formula does not stand."""
        return {*self.roles.values(), *self.drop, *filter(None, [self.cluster]), *_columns_in(self._computed_roles)}

    def variables(self, header: Sequence[str], hidden: Collection[str] = ()) -> list[str]:
        """The names of the formula's variables in a table, in the order of their terms. `.` skips the `hidden`."""
        if (formula := self.parsed) is None or self.fitted:
            return list(self.columns)
        spelled = {own: name for name, own in match_names(self.formula_columns, header).items()}
        skipped = {*hidden, *match_names(self.not_others, header).values()}
        others = [spelled.get(name, name) for name in header if name not in skipped]
        return list(dict.fromkeys(name for term in formula.terms(others) for name in term))

    def columns_used(self, header: Sequence[str], hidden: Collection[str] = ()) -> list[str]:
        """Those of a table's columns that these options read. The `hidden` are read only if they are named."""

        def spelled(names: Iterable[str]) -> set[str]:
            return set(match_names(names, header).values())

        if formula := self.parsed:
            variables = [formula.variable(name).expression for name in self.variables(header, hidden)]
            used = spelled(_columns_in(variables + self._computed_roles))
        else:
            used = (spelled(self.columns) if self.columns else set(header) - set(hidden)) - spelled(self.drop)
        for names in (
            self.roles.values(),
            self.condition.columns if self.condition else (),
            filter(None, [self.cluster]),
        ):
            used |= spelled(names)
        return [name for name in header if name in used]

    def code_columns(self, header: Sequence[str]) -> set[str]:
        """The columns that only group or pick rows, or become factors. Read as text, 038 and 38 stay apart."""
        formula, codes = self.parsed, [self.cluster] if self.cluster else []
        variables = list(map(formula.variable, self.variables(header))) if formula else []
        groups = [v.expression for v in variables if v.is_factor] + (formula.specials["strata"] if formula else [])
        codes += [each.value for each in groups if each.kind == "column"]
        for expression in [v.expression for v in variables] + self._computed_roles + [*filter(None, [self.condition])]:
            codes += compared_to_words(expression)
        if not codes:
            return set()
        others = self.columns or set(header) - set(match_names(self.not_others, header).values())
        plain = [variable.name for variable in variables if variable.is_column] if formula else others
        return set(match_names(codes, header).values()) - set(match_names(plain, header).values())

    @property
    def roles(self) -> dict[str, str]:
        """The columns of the target, the weights and the offset."""
        return {role: name for role in ("target", "weights", "offset") if (name := getattr(self, role)) is not None}

    @property
    def target_name(self) -> str:
        """As messages call it."""
        return "the target" if self.target is None else f"the target column {shown(self.target)}"

    @property
    def text_columns(self) -> list[str]:
        return [*self.categorical, *self.levels, *self.hashed, *self.min_frequency]

    def is_categorical(self, column: str | None) -> bool:
        if column is None:
            return False
        is_factor = self.parsed is not None and self.parsed.variable(column).is_factor
        return is_factor or name_key(column) in map(name_key, self.text_columns)

    def levels_of(self, column: str | None) -> tuple[str, ...]:
        own = self.parsed.variable(column).levels if self.parsed and column and not self.fitted else ()
        return own or self._given_for(column, self.levels) or ()

    def buckets_of(self, column: str) -> int:
        """0 for a column that is not hashed."""
        return int(self._given_for(column, self.hashed) or 0)

    def is_pooled(self, column: str) -> bool:
        return bool(self._given_for(column, self.min_frequency))

    def variable_of(self, column: str, features: Iterable[str]) -> str | None:
        """The feature that holds a column's levels."""
        return next((name for name in features if self._given_for(name, {column: True})), None)

    def _given_for(self, column: str | None, given: Mapping[str, Any]) -> Any:
        """What an option says of a column x holds for a formula's `factor(x)` too."""
        if column is None or not given:
            return None
        names, variable = [column], self.parsed and self.parsed.variable(column)
        if variable and variable.is_factor and variable.expression.kind == "column":
            names.append(variable.expression.value)
        return next((given[own] for name in names for own in match_names([name], given).values()), None)


def _columns_in(expressions: Iterable[Expression]) -> list[str]:
    return list(dict.fromkeys(name for expression in expressions for name in expression.columns))


def check_reading(keywords: Mapping[str, Any]) -> None:
    """Refuse keywords that are not valid options for reading a file."""
    for name in keywords.keys() - READING:
        raise InputError(f"unknown option {name!r}; those for reading a file are {', '.join(READING)}")
    DataOptions(**keywords)


def _words(name: str, given: Any) -> tuple[str, ...]:
    if type(given) is not tuple and (isinstance(given, str | set | Mapping) or not isinstance(given, Iterable)):
        raise InputError(f"{name} must be a list, not {given!r}")
    return tuple(map(str, given))
