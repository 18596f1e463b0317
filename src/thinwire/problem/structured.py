"""Penalties that couple coefficients: the group lasso, balls and the simplex.

Each adds to a `base` of l1, one l2 weight and sign constraints. Its prox is the base's with one more multiplier.
"""

import copy
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.jit import exact_kernel
from thinwire.problem.penalties import SAFETY, DiagonalProx, ElasticNetPenalty, Groups, Penalty, shrink_group


class _Coupled(DiagonalProx):
    is_nonnegative = True

    def __init__(self, strength: float, base: ElasticNetPenalty | None = None) -> None:
        self.base = base or ElasticNetPenalty()
        self.strength = strength
        if not 0 < strength < np.inf:
            raise InputError(f"a radius, total or group penalty must be positive, not {strength}")
        if self.base.l2.ndim or not np.isin([*-self.base.lower.ravel(), *self.base.upper.ravel()], (0, np.inf)).all():
            raise InputError("groups, balls and the simplex combine with l1, l2 and sign constraints, not other bounds")

    def value(self, w: np.ndarray) -> float:
        return self.base.value(w)

    def thresholds(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.base.thresholds(shape)

    def tolerances(self, shape: tuple[int, ...], share: float, budget: float) -> np.ndarray:
        return np.full(shape, budget / (self.strength * np.sqrt(np.prod(shape))))

    def split_ridge(self) -> tuple[Any, Penalty]:
        rest = copy.copy(self)
        rest.base = ElasticNetPenalty(self.base.l1, 0.0, self.base.lower, self.base.upper)
        return self.base.l2, rest

    def _shrunk(self, v: np.ndarray, step: Any) -> tuple[np.ndarray, np.ndarray]:
        """The base's prox, and how fast a further multiplier moves each entry."""
        return self.base.prox(v, step), self._rates(v, step)

    def _rates(self, v: np.ndarray, step: Any) -> np.ndarray:
        rates = step / (1 + step * float(self.base.l2))
        return rates if np.shape(rates) == v.shape else np.full(v.shape, rates)

    def _excess(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """The most by which a dual entry passes l1 in a direction that the signs allow."""
        return (np.maximum(high * (self.base.upper > 0), -low * (self.base.lower < 0)) - self.base.l1).clip(0)


class GroupLasso(_Coupled):
    """The penalty strength sum(weight |w_group|_2), over the groups. With several classes a group spans them all.

    Parameters
    ----------
    strength : float
        The factor on the sum.
    groups : sequence of int
        The number of each column's group. A negative one leaves the column out.
    weights : sequence of float, optional
        One for each group, in the order of their numbers. By default it is the square root of the group's number of
        columns (Yuan and Lin, 2006).
    base : ElasticNetPenalty, optional
        Further l1 and l2 penalties, and constraints on signs.
    """

    def __init__(
        self, strength: float, groups: Any, weights: Any = None, base: ElasticNetPenalty | None = None
    ) -> None:
        super().__init__(strength, base)
        if np.ndim(groups) != 1 or np.asarray(groups).dtype.kind not in "biuf":
            raise InputError("groups must be a sequence with a number for each column")
        labels, self._members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        self._order, self._ends = np.argsort(self._members, kind="stable"), sizes.cumsum()
        self._weights = np.zeros(len(labels))
        self._weights[labels >= 0] = np.sqrt(sizes[labels >= 0]) if weights is None else weights
        if not (self._weights >= 0).all():
            raise InputError("group weights must not be negative")

    def value(self, w: np.ndarray) -> float:
        return self.base.value(w) + self.strength * float(self._weights @ np.sqrt(self._sums(w**2)))

    def prox(self, v: np.ndarray, step: Any) -> np.ndarray:
        u, rates = self._shrunk(v, step)
        lines, pulls = u[self._order], (rates * self._each(self.strength * self._weights, v))[self._order]
        _shrink_groups(lines.reshape(-1), pulls.reshape(-1), self._ends * (v.size // len(v)))
        u[self._order] = lines
        return u

    def conjugate(self, low: np.ndarray, high: np.ndarray) -> float:
        beyond = (np.sqrt(self._sums(self._excess(low, high) ** 2)) - self.strength * self._weights).clip(0)
        if self.base.l2 == 0:
            return np.inf if beyond.any() else 0.0
        return float(beyond @ beyond / (2 * self.base.l2))

    def dual_scales(self, low: np.ndarray, high: np.ndarray) -> list[float]:
        excess, grouped = self._excess(low, high), self._weights > 0
        ratios = self.strength * self._weights[grouped] / np.sqrt(self._sums(excess**2))[grouped].clip(1e-300)
        alone = self._each(~grouped, low) & (excess > 0)
        scale = min(ratios.min(initial=1), (self.base.l1 / (self.base.l1 + excess).clip(1e-300))[alone].min(initial=1))
        return [1.0, SAFETY * scale]

    def unconstrained_duals(self, w: np.ndarray) -> np.ndarray:
        return self.base.unconstrained_duals(w) & self._each(self._weights == 0, w)

    def thresholds(self, shape: tuple[int, ...]) -> np.ndarray:
        return self.base.thresholds(shape) + self._even_shares(shape)

    def tolerances(self, shape: tuple[int, ...], share: float, budget: float) -> np.ndarray:
        grouped = share * self._even_shares(shape)
        return np.where(grouped > 0, grouped, self.base.tolerances(shape, share, budget))

    def groups(self, shape: tuple[int, ...]) -> Groups:
        whole = np.ones(shape, np.int64)
        members, weights = (whole * self._each(part, whole) for part in (np.arange(len(self._ends)), self._weights))
        return Groups(self.base, members, self.strength * weights)

    def project(self, w: np.ndarray) -> np.ndarray:
        return self.base.project(w)

    def _even_shares(self, shape: tuple[int, ...]) -> np.ndarray:
        """The size that all entries of a group's gradient would have at its threshold, if they were equal."""
        whole = np.ones(shape)
        return self._each(self.strength * self._weights / np.sqrt(self._sums(whole)), whole)

    def _sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._members, values.reshape(len(values), -1).sum(axis=1), len(self._weights))

    def _each(self, per_group: np.ndarray, like: np.ndarray) -> np.ndarray:
        return per_group[self._members].reshape(-1, *[1] * (like.ndim - 1))


class L2Ball(_Coupled):
    """The constraint |w|_2 <= radius.

    Parameters
    ----------
    strength : float
        The radius.
    base : ElasticNetPenalty, optional
        Further l1 and l2 penalties, and constraints on signs.
    """

    def prox(self, v: np.ndarray, step: Any) -> np.ndarray:
        u, rates = self._shrunk(v, step)
        return _into_ball(u.ravel(), (rates / rates.max()).ravel(), float(self.strength)).reshape(v.shape)

    def conjugate(self, low: np.ndarray, high: np.ndarray) -> float:
        pull, l2 = float(np.linalg.norm(self._excess(low, high))), float(self.base.l2)
        length = min(self.strength, pull / l2) if l2 else self.strength
        return length * (pull - 0.5 * l2 * length)


class L1Ball(_Coupled):
    """The constraint |w|_1 <= radius.

    Parameters
    ----------
    strength : float
        The radius.
    base : ElasticNetPenalty, optional
        Further l1 and l2 penalties, and constraints on signs.
    """

    def prox(self, v: np.ndarray, step: Any) -> np.ndarray:
        u, rates = self._shrunk(v, step)
        return u if np.abs(u).sum() <= self.strength else np.sign(u) * _fill(np.abs(u), rates, self.strength)

    def conjugate(self, low: np.ndarray, high: np.ndarray) -> float:
        excess = self._excess(low, high)
        if excess.sum() < self.strength * self.base.l2:
            return float(np.sum(excess**2) / (2 * self.base.l2))
        return _best_on_simplex(excess, float(self.base.l2), self.strength)


class Simplex(_Coupled):
    """The constraints w >= 0 and sum(w) = total.

    Parameters
    ----------
    total : float, default=1.0
        The sum of the coefficients.
    base : ElasticNetPenalty, optional
        Further l1 and l2 penalties.
    """

    def __init__(self, total: float = 1.0, base: ElasticNetPenalty | None = None) -> None:
        super().__init__(total, base)
        if (self.base.upper == 0).any():
            raise InputError("the simplex takes no upper bounds")

    def prox(self, v: np.ndarray, step: Any) -> np.ndarray:
        return _fill((v - step * self.base.l1) / (1 + step * self.base.l2), self._rates(v, step), self.strength)

    def conjugate(self, low: np.ndarray, high: np.ndarray) -> float:
        return _best_on_simplex(high - self.base.l1, float(self.base.l2), self.strength)

    def thresholds(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.zeros(shape)


@exact_kernel
def _shrink_groups(u: np.ndarray, pulls: np.ndarray, ends: np.ndarray) -> None:
    first = 0
    for end in ends:
        shrink_group(u[first:end], pulls[first:end])
        first = end


@exact_kernel
def _into_ball(u: np.ndarray, rates: np.ndarray, radius: float) -> np.ndarray:
    """u / (1 + m rates), for the least multiplier m that fits it in. Newton's method on 1 / |w| finds m."""
    multiplier = norm = 0.0
    for _ in range(100):
        squares = slope = 0.0
        for j in range(u.size):
            squares += (u[j] / (1 + multiplier * rates[j])) ** 2
            slope += u[j] ** 2 * rates[j] / (1 + multiplier * rates[j]) ** 3
        norm = np.sqrt(squares)
        if not norm > radius * (1 + 1e-14):
            break
        multiplier += (norm / radius - 1) * squares / slope
    w = np.empty(u.size)
    for j in range(u.size):
        w[j] = u[j] / (1 + multiplier * rates[j]) * radius / max(norm, radius)
    return w


def _fill(u: np.ndarray, rates: np.ndarray, total: float) -> np.ndarray:
    """max(u - m rates, 0), for the multiplier m that makes it sum to `total`."""
    rates = rates / rates.max()
    order = np.argsort(-(u / rates).ravel(), kind="stable")
    multiplier = np.max((np.cumsum(u.ravel()[order]) - total) / np.cumsum(rates.ravel()[order]))
    w = (u - multiplier * rates).clip(0)
    if not w.any():  # the total was lost in rounding beside huge entries
        w.flat[order[0]] = total
    return w * (total / w.sum())


def _best_on_simplex(u: np.ndarray, l2: float, total: float) -> float:
    """The largest u.w - l2 |w|^2 / 2 over w >= 0 that sum to `total`."""
    if l2 == 0:
        return float(total * u.max())
    w = _fill((u - u.max()) / l2, np.ones(u.shape), total)
    return float(np.sum(w * (u - 0.5 * l2 * w)))
