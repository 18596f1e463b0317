"""What every export needs of a model: its terms with their coefficients, and what each cell of a column stands for."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.special import expit

from thinwire._utils.errors import InputError
from thinwire.data import Schema, Shard, no_rows
from thinwire.data.cells import number
from thinwire.data.encoding import POOLED, Encoding
from thinwire.data.formula.design import ALL, CONTRASTS, MISSING, Part
from thinwire.data.formula.syntax import Expression
from thinwire.data.formula.terms import Variable
from thinwire.data.rows import Layout
from thinwire.problem.losses import Loss

IDENTITY, LOG, LOGIT = "identity", "log", "logit"
# How a level begins that may have been a date or a time.
MOMENT = re.compile(r"\d{4}-\d\d-\d\d($|[ T]\d)|\d\d:\d\d:\d\d")


class Fitted(Protocol):
    """A `Model`."""

    @property
    def coef(self) -> np.ndarray: ...
    @property
    def intercept(self) -> Any: ...
    @property
    def loss(self) -> Loss: ...
    @property
    def schema(self) -> Schema: ...
    @property
    def has_probabilities(self) -> bool: ...

    def scores(self, shard: Shard) -> np.ndarray: ...
    def outcomes(self, scores: np.ndarray) -> np.ndarray: ...
    def probabilities(self, scores: np.ndarray) -> np.ndarray: ...


class Factor(NamedTuple):
    """A variable within a term."""

    variable: Variable
    column: Encoding
    coding: str

    @property
    def has_levels(self) -> bool:
        return bool(self.column.levels)

    @property
    def is_two_sided(self) -> bool:
        """Whether a condition has a feature for false as well as for true."""
        return self.variable.is_logical and self.coding == ALL and not self.has_levels

    @property
    def width(self) -> int:
        if self.has_levels:
            return len(self.column.levels) - (self.coding == CONTRASTS) + self.column.indicator
        return self.variable.basis.width if self.variable.basis and self.coding != MISSING else 1 + self.is_two_sided

    def by_level(self, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
        """From a line for each feature: those of the levels, of a missing cell if any, and of other words."""
        column, skipped = self.column, int(self.coding == CONTRASTS)
        levels = np.concatenate([np.zeros((skipped, *coef.shape[1:])), coef[: len(column.levels) - skipped]])
        filled = np.tensordot(column.means, levels, 1) if column.means else None
        return levels, coef[-1] if column.indicator else filled, levels[-1] * (column.others == POOLED)

    def numeric_levels(self) -> list[float] | None:
        """The levels as numbers, if they are codes that another program would read so, and still tell apart."""
        levels = self.column.levels[: -1 if self.column.others == POOLED else None]
        values: list[Any] = [number(str(level)) for level in levels]
        return values if values and None not in values and len(set(values)) == len(values) else None


def terms_of(model: Fitted) -> Iterator[tuple[list[Factor], np.ndarray]]:
    """Each term's factors, and its coefficients with an axis for each factor and a last one for the outputs."""
    schema, coef, start = model.schema, np.atleast_2d(model.coef).T, 0
    columns: Sequence[Encoding] = schema.columns
    if schema.layout is not Layout.TABLE:
        columns = [Encoding(name, (), (), 0) for name in schema.features[: schema.inputs]]
    formula = schema.options.parsed
    variables = [
        formula.variable(c.name) if formula else Variable(c.name, Expression("column", (), c.name)) for c in columns
    ]
    for term in schema.design.terms if schema.design else _plain_terms(columns):
        factors = [Factor(variables[at], columns[at], coding) for at, coding in term]
        shape = [factor.width for factor in factors]
        own, start = coef[start : start + int(np.prod(shape))], start + int(np.prod(shape))
        if len(own):
            yield factors, own.reshape((*shape, -1), order="F")


def _plain_terms(columns: Sequence[Encoding]) -> Iterator[list[Part]]:
    for at, column in enumerate(columns):
        yield [Part(at, CONTRASTS if column.skipped or not column.levels else ALL)]
        if column.indicator and not column.levels:
            yield [Part(at, MISSING)]


def intercepts(model: Fitted, site: str | None) -> np.ndarray:
    """For each output, with the site's own added."""
    schema, own = model.schema, np.atleast_1d(model.intercept).astype(np.float64)
    at = (schema.site_number(no_rows(), site) if len(schema.sites) > 1 else 0) - schema.skipped_sites
    return own + np.atleast_2d(model.coef)[:, schema.free_columns[at]] if schema.sites and at >= 0 else own


def offsets(model: Fitted) -> list[Expression]:
    options = model.schema.options
    if model.schema.has_offset and not options.reads_offset:
        raise InputError("a model whose offset was an array cannot be exported; fit it with the offset as a column")
    named = [] if options.offset is None else [Expression("column", (), options.offset)]
    return named + (options.parsed.specials["offset"] if options.parsed else [])


def link_of(loss: Loss) -> str:
    """How predictions follow from scores. It is found by trying, so that it holds for a user's own loss too."""
    z = np.array([-30.0, -2.5, -0.3, 0.0, 0.7, 3.0, 30.0])
    for link, mean in (IDENTITY, z), (LOG, np.exp(z)), (LOGIT, expit(z)):
        if np.allclose(loss.mean(z), mean, rtol=1e-9, atol=1e-12):
            return link
    raise InputError(f"the predictions of the {loss.name} loss cannot be exported")
