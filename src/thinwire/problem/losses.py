"""Losses of one row's prediction z and target y. Class targets are -1 and 1, or class numbers for the multinomial."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache, cached_property
from numbers import Real
from typing import Any, ClassVar, Literal

import numba
import numpy as np
from numba.extending import register_jitable

from thinwire._utils.errors import InputError
from thinwire.problem.elementary import ORDERED, exp, log, log1p

Triple = tuple[Any, Any, Any]
TILE = 256  # the rows that a compiled pass hands to a loss at once
# The lines of a tile. From Z on: each output's prediction, then each derivative, then each curvature.
Y, VALUE, Z = range(3)
WITH_PARAMETERS = "huber:DELTA; quantile:LEVEL; negative-binomial:THETA; tweedie:POWER"
NOT_BY_ROW = "the partial likelihood is no sum over rows"
_GROWTH_TERMS = tuple(1 / math.factorial(k) for k in range(15, 0, -1))  # of (exp(x) - 1) / x, for |x| < 1 / 2

LOSSES: dict[str, type["Loss"]] = {}  # by name; defining a loss registers it


class Loss(ABC):
    """A convex function of one row's prediction z and target y, bounded below.

    A new loss is a frozen dataclass with a `name` of its own, which defines `row`, `slope_range` and `conjugate`. Its
    fields are its parameters, written as in `huber:1.35`. Defining the class is all that it takes for `loss=NAME`,
    model files and sites to know it, in every process that has imported it.

    Attributes
    ----------
    name : str
        In lower case, with hyphens.
    target_kind : {"number", "count", "class", "survival"}
        How targets are read. Counts may not be negative, and two classes become -1 and 1. See also `accepts`.
    dispersion : {None, "fixed", "estimated"}
        For standard errors: None if the loss is no negative log-likelihood and has none, "fixed" if the dispersion is
        1, and "estimated" for Pearson's estimate, with t tests.
    ratio_name : str or None
        What exp(coefficient) is called, if it means anything.
    has_probabilities : bool
        Whether `mean` gives those of classes.
    max_curvature : float
        A bound on the second derivative, without which only `auto` and the ADMM methods can fit it.
    typical_curvature : float
        It only guides preconditioning.
    is_of_residual : bool
        Whether it depends on z - y alone, so that targets can be centred.
    has_straight_tails : bool
        Whether it is linear far from its minimum.
    is_exponential : bool
        Whether the curvature changes exponentially with z. Then long steps mislead, and rows can be separated.
    has_zero_minimum : bool
        Whether every row's infimum is known to be 0, as for a deviance. Otherwise it is found from the conjugate.
    self_concordance : float
        An M for which the third derivative is at most M times the second in size. A finite one lets Newton's method
        prove its result from the Hessian alone. For classes and risk sets it holds for differences of predictions.
    weight_kind : str or None
        What the rows' weights mean for standard errors, if the loss settles that.
    """

    name: ClassVar[str]
    target_kind: ClassVar[Literal["number", "count", "class", "survival"]] = "number"
    dispersion: ClassVar[Literal["fixed", "estimated"] | None] = None
    ratio_name: ClassVar[str | None] = None
    has_probabilities: ClassVar[bool] = False
    max_curvature: ClassVar[float] = math.inf
    typical_curvature: ClassVar[float] = 1.0
    is_of_residual: ClassVar[bool] = False
    has_straight_tails: ClassVar[bool] = False
    is_exponential: ClassVar[bool] = False
    has_zero_minimum: ClassVar[bool] = False
    self_concordance: ClassVar[float] = math.inf
    weight_kind: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        """A later class takes over a name, as when a notebook's cell is run again, but never a built-in one's."""
        if "row" in vars(cls) and cls.__module__ != __name__:  # what held for the parent's formula may not now
            cls.has_zero_minimum = vars(cls).get("has_zero_minimum", False)
            cls.self_concordance = vars(cls).get("self_concordance", math.inf)
            cls.log_likelihood = vars(cls).get("log_likelihood", Loss.log_likelihood)  # type: ignore[method-assign]
        if "name" in vars(cls) and getattr(LOSSES.get(cls.name), "__module__", None) != __name__:
            LOSSES[cls.name] = cls

    @staticmethod
    @abstractmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        """The value and the first two derivatives in z, given the `parameters` p and q. Numba compiles it."""

    @abstractmethod
    def slope_range(self, y: np.ndarray) -> tuple[Any, Any]:
        """The interval in which the derivative lies, which is the conjugate's domain."""

    @abstractmethod
    def conjugate(self, a: np.ndarray, y: np.ndarray) -> np.ndarray:
        """sup over z of a z - loss(z, y), for dual variables a within their range."""

    @cached_property
    def parameters(self) -> tuple[float, float]:
        """The p and q of `row`: its first two fields, or else zeros."""
        values: Any = [getattr(self, own.name) for own in fields(self)] if is_dataclass(self) else vars(self).values()
        p, q, *_ = *(float(value) for value in values if isinstance(value, Real)), 0.0, 0.0
        return p, q

    @property
    def spec(self) -> str:
        """The text from which `make_loss` builds it again."""
        if LOSSES.get(self.name) is not type(self):
            raise InputError(f"the loss {type(self).__name__} needs a name of its own, not {self.name!r}")
        values: Any = [getattr(self, own.name) for own in fields(self) if own.init] if is_dataclass(self) else ()
        return ":".join([self.name, *(repr(float(value)) for value in values if value is not None)])

    def accepts(self, y: np.ndarray) -> np.ndarray | None:
        """Which targets lie in its domain, if that is narrower than those of its `target_kind`."""
        return None

    def information(self, z: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
        """Each row's Fisher information, for classical errors. For a canonical link it is the second derivative."""
        return curvatures

    def saturated(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each row's part of the log-likelihood that depends on no parameter. `weights` are precisions or trials."""
        return np.zeros(len(y))

    def log_likelihood(self, deviance: float, saturated: float, rows: float, weight: float) -> float:
        """From the sums over all rows, at the best dispersion. NaN if it is not known, which leaves the AIC out."""
        return math.nan

    def link(self, mean: np.ndarray) -> np.ndarray:
        """A good constant prediction for targets with this mean."""
        return mean

    def scales(self, mean: np.ndarray, spread: float) -> tuple[float, float]:
        """A typical curvature and slope for targets with this mean and spread. They guide rounding and first steps."""
        return self.typical_curvature, spread

    def mean(self, z: np.ndarray) -> np.ndarray:
        """The expected target of a prediction; for classes, the probability of the positive one."""
        return z

    @property
    def address(self) -> int:
        """Where compiled passes call this loss."""
        return _compile(self.row).address


class UnitDispersion(Loss):
    """Half the deviance of a distribution that has no dispersion to estimate."""

    dispersion = "fixed"
    has_zero_minimum = is_exponential = True
    self_concordance = 1.0

    def log_likelihood(self, deviance: float, saturated: float, rows: float, weight: float) -> float:
        return saturated - deviance / 2


@dataclass(frozen=True)
class Squared(Loss):
    """(z - y)^2 / 2."""

    name = "squared"
    dispersion: ClassVar[Any] = "estimated"
    has_zero_minimum = True
    is_of_residual = True
    max_curvature = 1.0
    self_concordance = 0.0

    @staticmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        return 0.5 * (z - y) ** 2, z - y, 1.0

    def slope_range(self, y: np.ndarray) -> tuple[Any, Any]:
        return -np.inf, np.inf

    def conjugate(self, a: np.ndarray, y: np.ndarray) -> np.ndarray:
        return a * (y + 0.5 * a)

    def saturated(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.log(weights) / 2

    def log_likelihood(self, deviance: float, saturated: float, rows: float, weight: float) -> float:
        return saturated - rows / 2 * (math.log(2 * math.pi * deviance / rows) + 1) if deviance > 0 else math.nan


@dataclass(frozen=True)
class Huber(Squared):
    """(z - y)^2 / 2 while |z - y| <= delta, and linear beyond."""

    name = "huber"
    dispersion = None
    has_straight_tails = True
    self_concordance = math.inf
    delta: float = 1.35

    def __post_init__(self) -> None:
        if not 0 < self.delta < math.inf:
            raise InputError(f"the Huber threshold must be positive, not {self.delta}")

    @staticmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        slope = min(max(z - y, -p), p)
        return slope * (z - y - 0.5 * slope), slope, 1.0 if abs(z - y) <= p else 0.0

    def slope_range(self, y: np.ndarray) -> tuple[Any, Any]:
        return -self.delta, self.delta

    def scales(self, mean: np.ndarray, spread: float) -> tuple[float, float]:
        return min(1.0, self.delta / spread), min(spread, self.delta)


@dataclass(frozen=True)
class Logistic(UnitDispersion):
    """log(1 + exp(-y z))."""

    name = "logistic"
    ratio_name = "odds ratio"
    has_probabilities = True
    target_kind = "class"
    max_curvature = 0.25
    typical_curvature = 0.125

    @staticmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        odds = exp(-abs(z))
        likelier = 1 / (1 + odds)
        wrong = odds * likelier if y * z > 0 else likelier
        return max(-y * z, 0.0) + log1p(odds), -y * wrong, odds * likelier * likelier

    def slope_range(self, y: np.ndarray) -> tuple[Any, Any]:
        return np.minimum(-y, 0), np.maximum(-y, 0)

    def conjugate(self, a: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _xlogx(-y * a) + _xlogx(1 + y * a)

    def link(self, mean: np.ndarray) -> np.ndarray:
        return 2 * np.arctanh(mean.clip(-1 + 1e-12, 1 - 1e-12))

    def mean(self, z: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-z))


@dataclass(frozen=True)
class SquaredHinge(Squared):
    """max(0, 1 - y z)^2."""

    name = "squared-hinge"
    dispersion = None
    is_of_residual = False
    target_kind = "class"
    max_curvature = 2.0
    self_concordance = math.inf

    @staticmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        shortfall = max(1 - y * z, 0.0)
        return shortfall**2, -2 * y * shortfall, 2.0 if shortfall > 0 else 0.0

    def slope_range(self, y: np.ndarray) -> tuple[Any, Any]:
        return np.where(y > 0, -np.inf, 0), np.where(y > 0, 0, np.inf)

    def conjugate(self, a: np.ndarray, y: np.ndarray) -> np.ndarray:
        return a * (y + 0.25 * a)


@dataclass(frozen=True)
class Poisson(UnitDispersion):
    """Half the deviance with a log link: exp(z) - y z + y log(y) - y."""

    name = "poisson"
    ratio_name = "rate ratio"
    target_kind = "count"

    @staticmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        rate = exp(z)
        return rate - y + y * (log(max(y, 1e-300)) - z), rate - y, rate

    def slope_range(self, y: np.ndarray) -> tuple[Any, Any]:
        return -y, np.inf

    def conjugate(self, a: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _xlogx(a + y) - a - _xlogx(y)

    def saturated(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights * (_xlogx(y) - y - _log_gamma(y + 1))

    def link(self, mean: np.ndarray) -> np.ndarray:
        return np.log(mean.clip(1e-12))

    def scales(self, mean: np.ndarray, spread: float) -> tuple[float, float]:
        return max(float(mean[0]), 1e-12), spread

    def mean(self, z: np.ndarray) -> np.ndarray:
        return np.exp(z)


@dataclass(frozen=True)
class NegativeBinomial(Poisson):
    """Half the deviance of counts with mean m = exp(z) and variance m + m^2 / theta.

    Without a `theta`, a fit estimates it, and its model has this loss with the estimate.
    """

    name = "negative-binomial"
    theta: float | None = None

    def __post_init__(self) -> None:
        if not (self.theta is None or 0 < self.theta < math.inf):
            raise ValueError("theta must be positive; leave it out to have it estimated")

    @property
    def parameters(self) -> tuple[float, float]:
        return float(self.theta or 1.0), 0.0

    @staticmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        rate = exp(z)
        excess = min(abs(rate - y) / (min(rate, y) + p), 1e308)
        spread = math.copysign(log1p(excess) if excess < 1 else log(1 + excess), rate - y)  # log((rate + p) / (y + p))
        share = p / (rate + p)
        value = y * (log(max(y, 1e-300)) - z) + (y + p) * spread
        return value, (rate - y) * share, (y + p) * share * (rate / (rate + p))

    def slope_range(self, y: np.ndarray) -> tuple[Any, Any]:
        return -y, self.parameters[0]

    def conjugate(self, a: np.ndarray, y: np.ndarray) -> np.ndarray:
        theta = self.parameters[0]
        return _xlogx(a + y) - _xlogx(y) + (theta - a) * np.log1p(np.maximum(-a / theta, 2.0**-53 - 1))

    def information(self, z: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
        return 1 / (np.exp(-z) + 1 / self.parameters[0])

    def saturated(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        from scipy.special import betaln

        theta = self.parameters[0]
        ways = -betaln(theta, y + 1) - np.log(y + theta)
        return weights * (ways + _xlogx(y) - y * np.log(y + theta) - theta * np.log1p(y / theta))

    def scales(self, mean: np.ndarray, spread: float) -> tuple[float, float]:
        shrunk = 1 / (1 + float(mean[0]) / self.parameters[0])
        return max(float(mean[0]) * shrunk, 1e-12), spread * shrunk


@dataclass(frozen=True)
class Binomial(UnitDispersion):
    """Half the deviance of a share y of successes: log(1 + exp(z)) - y z, less its least. Weights are the trials."""

    name = "binomial"
    ratio_name = "odds ratio"
    weight_kind = "precision"
    max_curvature = 0.25
    typical_curvature = 0.125

    @staticmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        odds = exp(-abs(z))
        likelier, against = 1 / (1 + odds), 1 - y if z > 0 else y
        least = y * log(max(y, 1e-300)) + (1 - y) * log(max(1 - y, 1e-300))
        slope = against - odds * likelier
        return against * abs(z) + log1p(odds) + least, slope if z > 0 else -slope, odds * likelier * likelier

    def slope_range(self, y: np.ndarray) -> tuple[Any, Any]:
        return -y, 1 - y

    def conjugate(self, a: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _xlogx(y + a) + _xlogx(1 - y - a) - _xlogx(y) - _xlogx(1 - y)

    def accepts(self, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y <= 1)

    def saturated(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        ways = _log_gamma(weights + 1) - _log_gamma(weights * y + 1) - _log_gamma(weights * (1 - y) + 1)
        return ways + weights * (_xlogx(y) + _xlogx(1 - y))

    def link(self, mean: np.ndarray) -> np.ndarray:
        return Logistic().link(2 * mean - 1)

    def scales(self, mean: np.ndarray, spread: float) -> tuple[float, float]:
        return min(max(float(mean[0] * (1 - mean[0])), 1e-12), self.typical_curvature), spread

    mean = Logistic.mean  # type: ignore[assignment]


@dataclass(frozen=True)
class Tweedie(Loss):
    """Half the deviance of targets with mean m = exp(z) and a variance in proportion to m^power.

    Outside the powers from 1 to 2 it is not convex. At 1 it is the Poisson loss with an estimated dispersion.
    """

    name = "tweedie"
    target_kind = "count"
    dispersion = "estimated"
    ratio_name = "mean ratio"
    has_zero_minimum = is_exponential = True
    self_concordance = 1.0
    power: float = 1.5

    def __post_init__(self) -> None:
        if not 1 <= self.power <= 2:
            raise ValueError("the power must lie between 1 and 2, where the loss is convex")

    @staticmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        logarithm = log(max(y, 1e-300))
        rising, falling, excess = exp((2 - p) * z), y * exp((1 - p) * z), z - logarithm
        level = exp((2 - p) * logarithm)
        deviance = _area(2 - p, excess, level, rising) - _area(1 - p, excess, level, falling)
        return deviance if y > 0 else rising / (2 - p), rising - falling, (2 - p) * rising + (p - 1) * falling

    def slope_range(self, y: np.ndarray) -> tuple[Any, Any]:
        return -y if self.power == 1 else np.where(y > 0, -np.inf, 0.0), 1.0 if self.power == 2 else np.inf

    def conjugate(self, a: np.ndarray, y: np.ndarray) -> np.ndarray:
        if self.power in (1, 2):
            return (Poisson() if self.power == 1 else Gamma()).conjugate(a, y)
        up, down, positive = 2 - self.power, 1 - self.power, np.where(y > 0, y, 1.0)
        unit = positive**up
        excess = _solve_slope(a / unit, up, down)
        deviance = unit * (np.expm1(up * excess) / up - np.expm1(down * excess) / down)
        return np.where(y > 0, a * (excess + np.log(positive)) - deviance, (_xlogx(a) - a) / up)

    def accepts(self, y: np.ndarray) -> np.ndarray | None:
        return y > 0 if self.power == 2 else None

    def information(self, z: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
        return np.exp((2 - self.power) * z)

    def link(self, mean: np.ndarray) -> np.ndarray:
        return np.log(np.where(mean > 0, mean, 1e-12))

    def scales(self, mean: np.ndarray, spread: float) -> tuple[float, float]:
        level = float(mean[0]) or 1e-12
        return level ** (2 - self.power), spread * level ** (1 - self.power)

    def mean(self, z: np.ndarray) -> np.ndarray:
        return np.exp(z)


@register_jitable(forceinline=True, **ORDERED)
def _area(rate: float, x: float, first: float, last: float) -> float:
    """The integral from 0 to x of `first` times exp(rate t), which ends at `last`. A series keeps a small one exact."""
    mean = 0.0
    for term in _GROWTH_TERMS:
        mean = mean * (rate * x) + term
    return first * x * mean if abs(rate * x) < 0.5 else (last - first) / rate


def _solve_slope(slope: np.ndarray, up: float, down: float) -> np.ndarray:
    """The t at which exp(up t) - exp(down t) is the `slope`, for up > 0 > down and up - down = 1.

    In logarithms the equation is monotone and concave, so Newton's method converges from anywhere.
    """
    rate, logarithm = np.where(slope > 0, up, -down), np.log(np.abs(slope).clip(1e-300))
    size = np.zeros(len(slope))
    for _ in range(100):
        other = np.logaddexp(logarithm, (rate - 1) * size)
        step = (rate * size - other) / (rate + (1 - rate) * np.exp((rate - 1) * size - other))
        size -= step
        if not (np.abs(step) > 1e-8 * (1 + size)).any():
            break
    return np.copysign(size, slope)


@dataclass(frozen=True)
class Gamma(Tweedie):
    """Half the deviance of positive targets with mean exp(z): y exp(-z) + z - log(y) - 1."""

    name = "gamma"
    target_kind: ClassVar[Any] = "number"
    power: float = field(default=2.0, init=False, repr=False)

    @staticmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        excess = z - log(y)
        ratio = exp(-excess)
        return ratio - 1 + excess, 1 - ratio, ratio

    def conjugate(self, a: np.ndarray, y: np.ndarray) -> np.ndarray:
        return a * np.log(y) + _xlogx(1 - a) + a

    def saturated(self, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return -weights * np.log(y)

    def log_likelihood(self, deviance: float, saturated: float, rows: float, weight: float) -> float:
        """As R has it, with the mean deviance for the dispersion."""
        shape = weight / deviance if deviance > 0 else math.nan
        return saturated + weight * (shape * (math.log(shape) - 1) - math.lgamma(shape) - 0.5)


@dataclass(frozen=True)
class Cox(UnitDispersion):
    """Cox's partial likelihood, whose target is whether a row ends in an event. See `problem.cox`."""

    name = "cox"
    target_kind = "survival"
    ratio_name = "hazard ratio"
    typical_curvature = 0.25

    @staticmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        raise TypeError(NOT_BY_ROW)

    @property
    def address(self) -> int:
        raise TypeError(NOT_BY_ROW)

    def slope_range(self, y: np.ndarray) -> tuple[Any, Any]:
        raise TypeError(NOT_BY_ROW)

    def conjugate(self, a: np.ndarray, y: np.ndarray) -> np.ndarray:
        raise TypeError(NOT_BY_ROW)

    def scales(self, mean: np.ndarray, spread: float) -> tuple[float, float]:
        share = max(float(mean[0]), 1e-12)
        return share, math.sqrt(share)


class PiecewiseLinear(Loss):
    """The largest a (z - y) over slopes a in their range: two straight pieces that meet at z = y.

    `row` is its Moreau envelope, with curvature p around the kink.
    """

    has_straight_tails = has_zero_minimum = True

    @property
    def parameters(self) -> tuple[float, float]:
        return math.inf, 0.0

    def conjugate(self, a: np.ndarray, y: np.ndarray) -> np.ndarray:
        return a * y


@register_jitable(forceinline=True, **ORDERED)
def _envelope(residual: float, low: float, high: float, sharpness: float) -> Triple:
    steep = sharpness * residual if residual != 0 else 0.0
    slope = min(max(steep, low), high)
    return slope * (residual - 0.5 * slope / sharpness), slope, sharpness if low < steep < high else 0.0


@dataclass(frozen=True)
class Hinge(PiecewiseLinear):
    """max(0, 1 - y z)."""

    name = "hinge"
    target_kind = "class"
    typical_curvature = 0.5

    @staticmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        return _envelope(z - y, min(-y, 0.0), max(-y, 0.0), p)

    slope_range = Logistic.slope_range  # type: ignore[assignment]


@dataclass(frozen=True)
class Quantile(PiecewiseLinear):
    """The pinball loss: level (y - z) above the prediction, (1 - level) (z - y) below it."""

    name = "quantile"
    is_of_residual = True
    level: float = 0.5

    def __post_init__(self) -> None:
        if not 0 < self.level < 1:
            raise InputError(f"the quantile must lie between 0 and 1, not {self.level}")

    @staticmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        return _envelope(z - y, -q, 1 - q, p)

    @property
    def parameters(self) -> tuple[float, float]:
        return math.inf, self.level

    def slope_range(self, y: np.ndarray) -> tuple[Any, Any]:
        return -self.level, 1 - self.level

    def scales(self, mean: np.ndarray, spread: float) -> tuple[float, float]:
        return 0.5 / spread, 0.5


@dataclass(frozen=True)
class Multinomial(UnitDispersion):
    """log(sum(exp(z))) - z[y], with a z for each class. A row's curvature is diag(c) - c c', for probabilities c."""

    name = "multinomial"
    ratio_name = "odds ratio"
    has_probabilities = True
    target_kind = "class"
    max_curvature = 0.5
    typical_curvature = 0.05

    @staticmethod
    def row(z: float, y: float, p: float, q: float) -> Triple:
        raise TypeError("the multinomial loss takes all of a row's predictions at once")

    @property
    def address(self) -> int:
        return _compile_tile(_softmax_tile, cache=True).address

    def slope_range(self, y: np.ndarray) -> tuple[Any, Any]:
        """Takes one-hot targets, as `conjugate` does. A row's derivatives also sum to zero."""
        return -y, 1 - y

    def conjugate(self, a: np.ndarray, y: np.ndarray) -> np.ndarray:
        return _xlogx(a + y)

    def link(self, mean: np.ndarray) -> np.ndarray:
        logs = np.log(mean.clip(1e-12))
        return logs - logs.mean()

    def mean(self, z: np.ndarray) -> np.ndarray:
        odds = np.exp(z - z.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)


def make_loss(spec: str | Loss) -> Loss:
    """Build a loss from its name; some take a parameter, as in `huber:1.35`."""
    if isinstance(spec, Loss):
        return spec
    name, *words = str(spec).strip().lower().replace("_", "-").split(":")
    try:
        return LOSSES[name](*map(float, words))
    except (KeyError, TypeError):
        raise InputError(f"unknown loss {spec!r}: use {', '.join(LOSSES)}; {WITH_PARAMETERS}") from None
    except ValueError as error:
        raise InputError(f"the loss {spec!r}: {error}") from None


def estimates_theta(loss: Loss) -> bool:
    """Whether it is the negative binomial loss with its dispersion left open."""
    return isinstance(loss, NegativeBinomial) and loss.theta is None


def _xlogx(x: np.ndarray) -> np.ndarray:
    return x * np.log(np.maximum(x, 1e-300))


def _log_gamma(x: Any) -> Any:
    from scipy.special import gammaln  # slow to import, and only standard errors need it

    return gammaln(x)


@cache
def _compile(row: Callable[..., Triple]) -> Any:
    """A C function that applies `row` to a tile. Numba's cache follows only this file, so others' losses skip it."""
    register_jitable(forceinline=True, **ORDERED)(row)

    def apply(pointer: Any, count: int, outputs: int, p: float, q: float) -> None:
        tile = numba.carray(pointer, (Z + 3, TILE))
        for i in range(count):
            tile[VALUE, i], tile[Z + 1, i], tile[Z + 2, i] = row(tile[Z, i], tile[Y, i], p, q)

    apply.__qualname__ = row.__qualname__
    return _compile_tile(apply, cache=row.__module__ == __name__)


@cache
def _compile_tile(apply: Callable[..., None], cache: bool) -> Any:
    return numba.cfunc("void(CPointer(float64), int64, int64, float64, float64)", cache=cache, **ORDERED)(apply)


def _softmax_tile(pointer: Any, count: int, outputs: int, p: float, q: float) -> None:
    tile = numba.carray(pointer, (Z + 3 * outputs, TILE))
    z, slopes, chances = tile[Z:], tile[Z + outputs :], tile[Z + 2 * outputs :]
    peaks, totals = slopes[0], slopes[1]  # borrowed until the slopes are written
    for i in range(count):
        peaks[i], totals[i] = z[0, i], 0.0
    for k in range(outputs):
        for i in range(count):
            peaks[i] = max(peaks[i], z[k, i])
    for k in range(outputs):
        for i in range(count):
            chances[k, i] = exp(z[k, i] - peaks[i])
            totals[i] += chances[k, i]
    for i in range(count):
        tile[VALUE, i] = log(totals[i])
    for i in range(count):
        tile[VALUE, i] += peaks[i] - z[int(tile[Y, i]), i]
    for k in range(outputs):
        for i in range(count):
            chances[k, i] /= totals[i]
    for k in range(outputs):
        for i in range(count):
            slopes[k, i] = chances[k, i] - (tile[Y, i] == k)
