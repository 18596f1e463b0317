"""A model as a fitted pipeline of scikit-learn's own classes, chosen so that skl2onnx converts them.

Each factor of a term becomes a transformer, and `PolynomialFeatures` multiplies them. The transformers need not give
thinwire's features, only ones that span them; the coefficients are changed to match.
"""

from collections.abc import Sequence
from math import comb
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.polynomial import Polynomial as Series
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, SGDClassifier
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler

from thinwire._utils.errors import InputError
from thinwire._utils.text import shown
from thinwire.data import limits
from thinwire.data.cells import number
from thinwire.data.encoding import HASHED, Encoding
from thinwire.data.formula.bases import Centred, Polynomial
from thinwire.data.formula.design import CONTRASTS, MISSING
from thinwire.data.formula.functions import constant, unwrapped
from thinwire.data.formula.syntax import Expression
from thinwire.data.formula.terms import Variable
from thinwire.data.rows import Layout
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

MAX_PRODUCTS = 20_000  # that `PolynomialFeatures` makes for one term


class Step(NamedTuple):
    """A fitted transformer's raw column, a cell that it accepts, and coefficients: for 1, then for each output."""

    column: str
    example: Any
    transformer: Any
    coef: np.ndarray


def to_sklearn(model: Fitted, site: str | None) -> Pipeline:
    """See `Model.to_sklearn`."""
    intercept, shifts = intercepts(model, site), offsets(model)
    if model.schema.layout is not Layout.TABLE:
        return Pipeline([("model", _estimator(model, np.atleast_2d(model.coef)[:, : model.schema.inputs], intercept))])
    terms, marks = list(terms_of(model)), model.schema.options.na_values or ()
    for mark in (mark for mark in marks if number(mark) is not None):
        advice = "use to_sql(), or make those cells NaN and fit without na_values"
        raise InputError(f"scikit-learn's classes cannot take {mark} for a missing cell beside NaN; {advice}")
    for shift in shifts:
        factor = Factor(Variable(f"offset({shift})", shift), Encoding(shift.name, (), (), 0), CONTRASTS)
        terms.append(([factor], np.ones((1, len(intercept)))))
    if not terms:
        raise InputError("a model without columns cannot be exported to scikit-learn")
    transformers, lines, examples = [], [], dict[str, Any]()
    for at, (factors, coef) in enumerate(terms):
        steps = []
        for axis, factor in enumerate(factors):
            steps.append(_step(factor, np.moveaxis(coef, axis, 0), marks))
            coef = np.moveaxis(steps[-1].coef, 0, axis)
            examples.setdefault(steps[-1].column, steps[-1].example)
        intercept = intercept + coef[(0,) * len(factors)]
        transformer, own = (steps[0].transformer, coef[1:]) if len(steps) == 1 else _product(steps, coef, factors)
        transformers.append((f"term{at}", transformer, list(dict.fromkeys(step.column for step in steps))))
        lines.append(own)
    columns = _side_by_side(transformers, examples)
    return Pipeline([("columns", columns), ("model", _estimator(model, np.concatenate(lines).T, intercept))])


def _side_by_side(transformers: list[Any], examples: dict[str, Any], sparse: float = 0.3) -> ColumnTransformer:
    """Fitting sets up its columns, but would also fit the transformers again."""
    columns = ColumnTransformer(transformers, sparse_threshold=sparse).fit(_frame(examples))
    columns.transformers_[: len(transformers)] = transformers
    return columns


def _frame(examples: dict[str, Any]) -> pd.DataFrame:
    return pd.DataFrame({name: [cell] for name, cell in examples.items()})


def _product(steps: Sequence[Step], coef: np.ndarray, factors: Sequence[Factor]) -> tuple[Pipeline, np.ndarray]:
    widths, examples = [size - 1 for size in coef.shape[:-1]], {step.column: step.example for step in steps}
    if sum(comb(sum(widths), degree + 1) for degree in range(len(steps))) > MAX_PRODUCTS:
        raise _refusal(":".join(factor.column.name for factor in factors), "has too many levels")
    named = [(f"factor{at}", step.transformer, [step.column]) for at, step in enumerate(steps)]
    products = PolynomialFeatures(len(steps), interaction_only=True, include_bias=False).fit(np.zeros((1, sum(widths))))
    by_factor = np.split(products.powers_, np.cumsum(widths)[:-1], axis=1)
    places = tuple((own.argmax(axis=1) + 1) * own.any(axis=1) for own in by_factor)
    is_wanted = np.all([own.sum(axis=1) <= 1 for own in by_factor], axis=0)
    return make_pipeline(_side_by_side(named, examples, 0), products), coef[places] * is_wanted[:, None]


def _refusal(term: str, why: str) -> InputError:
    advice = "use to_sql(), or make it a column and fit again"
    return InputError(f"the term {shown(term)} {why}, so it cannot be exported to scikit-learn; {advice}")


def _step(factor: Factor, coef: np.ndarray, marks: Sequence[str]) -> Step:
    """`coef` has a line for each of the factor's features. The `marks` stand for a missing word."""
    source = unwrapped(factor.variable.expression)
    if len(source.columns) != 1 or ((factor.has_levels or factor.variable.basis) and source.kind != "column"):
        raise _refusal(factor.column.name, "is computed from its columns")
    name = source.columns[0]
    return _of_levels(factor, name, coef, marks) if factor.has_levels else _of_numbers(factor, name, coef)


def _of_levels(factor: Factor, name: str, coef: np.ndarray, marks: Sequence[str]) -> Step:
    column, (lines, missing, other) = factor.column, factor.by_level(coef)
    missing, example = other if missing is None else missing, str(column.levels[0])
    if column.others == HASHED:
        problem = "is hashed, which scikit-learn repeats only for strings that are never missing"
        raise InputError(f"column {shown(column.name)} {problem}; pool its rare levels instead")
    if any(MOMENT.match(str(level)) for level in column.levels):
        raise _refusal(column.name, "has dates or times as levels")
    if any(isinstance(level, int) and abs(level) >= 2**53 for level in column.levels):
        raise _refusal(column.name, "has codes with more digits than a float holds")
    if codes := factor.numeric_levels():
        example, order = float(np.floor(min(codes)) - 1), np.argsort(codes)  # type: ignore[assignment]
        lines = np.concatenate([[missing], lines[order]])  # the imputer gives a missing cell the example's code
        steps = [SimpleImputer(), OneHotEncoder(categories=[[example, *sorted(codes)]], handle_unknown="ignore")]
    else:
        words = np.array([None, "\0", *map(str, column.levels), *sorted({"", *marks}), np.nan], object)
        lines = np.concatenate([[missing, missing], lines, [missing] * (len(words) - len(lines) - 2)])
        encoder = OneHotEncoder(categories=[words], handle_unknown="ignore").fit(_frame({name: example}))
        encoder.categories_[0][1] = pd.NA  # `fit` cannot sort it among words
        return Step(name, example, encoder, np.concatenate([[other], lines - other]))
    return Step(
        name, example, make_pipeline(*steps).fit(_frame({name: example})), np.concatenate([[other], lines - other])
    )


def _of_numbers(factor: Factor, name: str, coef: np.ndarray) -> Step:
    column, basis = factor.column, factor.variable.basis
    centre, scale = (
        (column.constants[0], column.constants[1] or 1.0) if isinstance(basis, Polynomial | Centred) else (0.0, 1.0)
    )

    def scaled(*rest: Any) -> Pipeline:
        """The scaler also makes floats of integers, which ONNX needs."""
        scaler = StandardScaler().fit(_frame({name: 0.0}))
        scaler.mean_[:], scaler.scale_[:], scaler.var_[:] = centre, scale, scale**2
        return make_pipeline(scaler, *(step.fit(np.zeros((1, 1))) for step in rest))

    def filler(value: Any) -> SimpleImputer:
        return SimpleImputer(strategy="constant", fill_value=float(value))

    if factor.coding == MISSING:  # the difference of two fillings, since ONNX lacks `MissingIndicator`
        scale = max(abs(column.means[0]), 1.0)
        fillings = FeatureUnion([(f"filled{value}", scaled(filler(value))) for value in (0, 1)])
        return Step(name, 0.0, fillings, np.tensordot([[0.0], [-1.0], [1.0]], coef, 1))
    x = Series([centre, scale])
    if isinstance(basis, Polynomial):
        features = list(map(Series, np.reshape(column.constants[2:], (basis.width, -1))))
    elif basis is None or isinstance(basis, Centred):
        features = [_polynomial(basis.bound(column.constants) if basis else factor.variable.expression, x, column.name)]
    else:
        raise _refusal(column.name, "is a spline")
    steps, degree = list[Any](), max(1, *(feature.degree() for feature in features))
    if column.means:  # the variable's mean is filled in, so the column gets a value that leads to it
        roots = [root.real for root in ((x if basis else features[0]) - column.means[0]).roots() if not root.imag]
        if not roots:
            raise _refusal(column.name, "has a mean that no cell gives")
        steps.append(filler(roots[-1]))
    steps += [PolynomialFeatures(degree, include_bias=False)] * (degree > 1)
    powers = np.array([np.pad(feature.coef, (0, degree - feature.degree())) for feature in features])
    return Step(name, 0.0, scaled(*steps), np.tensordot(powers.T, coef, 1))


def _polynomial(expression: Expression, x: Series, term: str) -> Series:
    kind, args = (inner := unwrapped(expression)).kind, inner.args
    if not inner.columns or kind == "column":
        return x if kind == "column" else Series([constant(inner)])
    parts = [_polynomial(arg, x, term) for arg in args] if kind in ("+", "neg", "*", "/", "^") else []
    value: Any = parts[1].coef[0] if len(parts) == 2 and parts[1].degree() == 0 else None
    if kind in ("+", "neg", "*"):
        result = sum(parts[1:], parts[0]) if kind == "+" else -parts[0] if kind == "neg" else parts[0] * parts[1]
    elif (kind == "/" and value) or (kind == "^" and value in range(limits.DEGREE + 1)):
        result = parts[0] / value if kind == "/" else parts[0] ** int(value)
    else:
        raise _refusal(term, "is no polynomial")
    if result.degree() > limits.DEGREE:
        raise _refusal(term, "has too high a degree")
    return result


def _estimator(model: Fitted, coef: np.ndarray, intercept: np.ndarray) -> Any:
    """`coef` has a line for each output."""
    if classes := model.schema.classes:
        if model.has_probabilities and len(coef) == 1 and link_of(model.loss) != LOGIT:
            raise InputError(f"the probabilities of the {model.loss.name} loss cannot be exported")
        estimator = LogisticRegression() if model.has_probabilities else SGDClassifier()
        estimator.classes_, estimator.coef_, estimator.intercept_ = np.array(classes), coef.copy(), intercept
    else:
        if (link := link_of(model.loss)) not in (IDENTITY, LOG):
            raise InputError(f"scikit-learn has no regressor for the {model.loss.name} loss; use to_sql()")
        estimator = LinearRegression() if link == IDENTITY else PoissonRegressor().fit([[0.0]], [1.0])  # sets its link
        estimator.coef_, estimator.intercept_ = coef[0].copy(), intercept[0]
    estimator.n_features_in_ = coef.shape[1]
    return estimator
