"""Variables whose features depend on all nodes' rows: centred ones, orthogonal polynomials and splines.

A node's column holds the plain values. A basis turns them into features, with constants that all nodes share.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.data import limits
from thinwire.data.formula.functions import Evaluator, arguments, check, constant, literals
from thinwire.data.formula.syntax import Expression

X = Expression("column", (), "x")
MEAN, SD = (Expression("call", (X,), name) for name in ("mean", "sd"))
SIGNATURES = {
    "bs": "x | df knots degree Boundary.knots lower_bound upper_bound",
    "ns": "x | df knots Boundary.knots lower_bound upper_bound",
    "poly": "x degree | raw",
}
OUTER_SHARE = 0.01  # of the rows lie beyond each boundary knot; R's are the extreme rows, which are private
Features = Callable[[np.ndarray], np.ndarray]  # from a variable's values to a line for each feature


class Basis:
    """Turns a variable's values into features.

    Attributes
    ----------
    width : int
        The number of features.
    moments : int
        The highest moment of the values that it needs, or 0.
    shares : sequence of float
        The levels of the quantiles that it needs.
    size : int
        The number of its constants.
    """

    width: int
    moments: int
    shares: Sequence[float] = ()
    size: int

    def constants(self, count: float, mean: float, sums: np.ndarray, quantiles: Sequence[float]) -> list[float]:
        """`sums` are those of the powers 0, 1, ... of the distances from the mean."""
        raise NotImplementedError

    def features(self, constants: Sequence[float]) -> Features:
        raise NotImplementedError

    def accepts(self, constants: Sequence[float]) -> bool:
        """For constants from a file or another node."""
        return len(constants) == self.size


@dataclass(frozen=True)
class Centred(Basis):
    """An expression of x, mean(x) and sd(x). The constants are those two."""

    expression: Expression
    width, moments, size = 1, 2, 2

    def constants(self, count: float, mean: float, sums: np.ndarray, quantiles: Sequence[float]) -> list[float]:
        return [mean, float(np.sqrt(sums[2] / max(count - 1, 1)))]

    def bound(self, constants: Sequence[float]) -> Expression:
        mean, deviation = (Expression("number", (), float(value)) for value in constants)
        return self.expression.replaced({MEAN: mean, SD: deviation})

    def features(self, constants: Sequence[float]) -> Features:
        expression = self.bound(constants)
        return lambda x: np.broadcast_to(Evaluator(x).numbers(expression), (1, len(x)))


@dataclass(frozen=True)
class Polynomial(Basis):
    """R's `poly`. The constants are a centre, a scale, and each feature's coefficients in the scaled value."""

    width: int
    raw: bool

    @property
    def moments(self) -> int:  # type: ignore[override]
        return 0 if self.raw else 2 * self.width

    @property
    def size(self) -> int:  # type: ignore[override]
        return 2 + self.width * (self.width + 1)

    def constants(self, count: float, mean: float, sums: np.ndarray, quantiles: Sequence[float]) -> list[float]:
        if self.raw:
            return [0.0, 1.0, *np.eye(self.width + 1)[1:].ravel().tolist()]
        scale, powers = float(np.sqrt(sums[2] / count)) or 1.0, np.arange(self.width + 1)
        gram = (sums / scale ** np.arange(len(sums)))[powers[:, None] + powers]
        sizes = np.sqrt(gram.diagonal())
        if not (sizes.all() and np.linalg.eigvalsh(gram / sizes / sizes[:, None])[0] > 1e-13):
            raise InputError("the degree is too high for so few different values")
        return [mean, scale, *np.linalg.inv(np.linalg.cholesky(gram))[1:].ravel().tolist()]

    def features(self, constants: Sequence[float]) -> Features:
        centre, scale, *rest = constants
        coefficients = np.tril(np.reshape(rest, (self.width, -1)), 1).T
        return lambda x: np.polynomial.polynomial.polyval((x - centre) / scale, coefficients)


@dataclass(frozen=True)
class Spline(Basis):
    """R's `bs` or, if `natural`, `ns`. The constants are the knots in order, the two boundary knots included."""

    natural: bool
    degree: int
    inner: int  # knots
    knots: tuple[float, ...]  # those given
    boundary: tuple[float, ...]

    @property
    def width(self) -> int:  # type: ignore[override]
        return self.inner + (1 if self.natural else self.degree)

    @property
    def moments(self) -> int:  # type: ignore[override]
        return 0 if self.boundary and len(self.knots) == self.inner else 2

    @property
    def shares(self) -> Sequence[float]:  # type: ignore[override]
        """The boundary does not change what `bs` can fit, so it is not worth a round."""
        if len(self.knots) == self.inner and (self.boundary or not self.natural):
            return ()
        return [OUTER_SHARE, *np.linspace(0, 1, self.inner + 2)[1:-1].tolist(), 1 - OUTER_SHARE]

    @property
    def size(self) -> int:  # type: ignore[override]
        return self.inner + 2

    def constants(self, count: float, mean: float, sums: np.ndarray, quantiles: Sequence[float]) -> list[float]:
        inner, ends = list(self.knots or quantiles[1:-1]), list(self.boundary)
        if not ends:
            deviation = float(np.sqrt(sums[2] / count))
            if not deviation > 0:
                raise InputError("all its values are the same")
            ends = [quantiles[0], quantiles[-1]] if len(quantiles) else [mean - 2 * deviation, mean + 2 * deviation]
            if inner:
                ends[0] = ends[0] if ends[0] < inner[0] else inner[0] - deviation / 2
                ends[1] = ends[1] if ends[1] > inner[-1] else inner[-1] + deviation / 2
        if not self.accepts(knots := [ends[0], *inner, ends[1]]):
            raise InputError("its quantiles give no distinct knots within the boundary; give knots=, or a lower df")
        return knots

    def accepts(self, constants: Sequence[float]) -> bool:
        return len(constants) == self.size and bool((np.diff(constants) > 0).all())

    def spline(self, knots: Sequence[float]) -> Any:
        """A `BSpline` with a column of coefficients for each feature. Beyond its ends, a natural one is not right."""
        from scipy.interpolate import BSpline

        padded = np.pad(np.array(knots, np.float64), self.degree, "edge")
        spline = BSpline(padded, np.eye(len(padded) - self.degree - 1)[:, 1:], self.degree)
        if self.natural:  # the combinations with no curvature at the ends
            free = np.linalg.qr(spline([knots[0], knots[-1]], 2).T + 0.0, "complete")[0][:, 2:]
            spline = BSpline(padded, spline.c @ free, self.degree)
        return spline

    def features(self, constants: Sequence[float]) -> Features:
        spline, low, high = self.spline(constants), constants[0], constants[-1]
        if not self.natural:
            return lambda x: spline(x).T
        below, above = spline([low, high], 1)[:, :, None]
        return lambda x: spline(x.clip(low, high)).T + below * np.minimum(x - low, 0) + above * np.maximum(x - high, 0)


def basis_of(expression: Expression) -> tuple[Expression, Basis | None]:
    """What the nodes compute for a variable, and the basis that takes it from there."""
    if not expression.calls(*SIGNATURES):
        return _centred(expression)
    given = arguments(expression, SIGNATURES[expression.value])
    check(x := given.pop("x"))
    if expression.value == "poly":
        return x, Polynomial(_count(given["degree"], limits.DEGREE), "raw" in given and bool(constant(given["raw"])))
    natural, degree = expression.value == "ns", _count(given["degree"], limits.DEGREE) if "degree" in given else 3
    knots, boundary = (
        sorted(value for name in names if name in given for value in _numbers(given[name]))
        for names in (["knots"], ["Boundary.knots", "lower_bound", "upper_bound"])
    )
    least = 1 if natural else degree
    inner = _count(given["df"], limits.KNOTS) - least if "df" in given else len(knots)
    if inner < 0 or (knots and inner != len(knots)) or inner > limits.KNOTS:
        raise InputError(f"{expression}: df is {least} more than the knots, of which there are {limits.KNOTS} at most")
    if len(boundary) not in (0, 2) or (np.diff([*boundary[:1], *knots, *boundary[1:]]) <= 0).any():
        raise InputError(f"{expression}: the knots must differ, and lie between two boundary knots")
    return x, Spline(natural, degree, inner, tuple(knots), tuple(boundary))


def _centred(expression: Expression) -> tuple[Expression, Basis | None]:
    calls = [part for part in expression.walk() if part.calls("mean", "sd", "center", "scale")]
    if not calls:
        check(expression)
        return expression, None
    check(x := arguments(calls[0], "x")["x"])
    centred = Expression("+", (X, Expression("neg", (MEAN,))))
    meanings = {"mean": MEAN, "sd": SD, "center": centred, "scale": Expression("/", (centred, SD))}
    parts = {call: meanings[call.value] for call in calls if arguments(call, "x")["x"] == x}
    rest = expression.replaced(dict.fromkeys([x, *parts], Expression("number", (), 1.0)))
    if rest.columns or len(parts) < len(set(calls)):
        raise InputError(f"{expression} may use nothing but {x}; join it to other columns with : or *")
    check(rest)
    return x, Centred(expression.replaced({x: X} | parts))


def _numbers(expression: Expression) -> list[float]:
    if not all(isinstance(value, float) and np.isfinite(value) for value in literals(expression)):
        raise InputError(f"finite numbers are needed in place of {expression}")
    return literals(expression)


def _count(expression: Expression, most: int) -> int:
    if (value := constant(expression)) not in range(1, most + 1):
        raise InputError(f"a whole number from 1 to {most} is needed in place of {expression}")
    return int(value)
