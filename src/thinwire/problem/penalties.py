"""Penalties: what all offer, and the separable one that covers l1, l2 and bounds."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.jit import exact_kernel, kernel

SAFETY = 1 - 1e-15  # keeps a scaled dual point inside its domain despite rounding


class Groups(NamedTuple):
    """The penalty `base` on a flat w, plus the length of `weights` times w in each group."""

    base: "ElasticNetPenalty"
    members: np.ndarray  # each entry's group
    weights: np.ndarray  # 0 where an entry is in no group

    def lengths(self, values: np.ndarray, where: np.ndarray | slice = slice(None)) -> np.ndarray:
        """For each of the `values`, which belong to the entries `where`, the length of those in its group."""
        members = self.members[where]
        return np.sqrt(np.bincount(members, values**2))[members]


class Penalty(ABC):
    """A convex function of the coefficients, infinite outside its constraints. Define `value` and `prox`.

    Define `conjugate` too, and fits are certified by a duality gap and not only by a residual.
    """

    is_nonnegative = False  # whether that is known, so that an objective near zero is an optimum

    @abstractmethod
    def value(self, w: np.ndarray) -> float:
        """The penalty at w. It is only asked at results of `prox`, so a constraint may simply return 0."""

    @abstractmethod
    def prox(self, v: np.ndarray, step: float) -> np.ndarray:
        """The w that minimises value(w) + |w - v|^2 / (2 step)."""

    def metric_prox(self, v: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """`prox` with one step per entry. This default iterates on `prox`; override it if there is a formula."""
        if steps.min() == steps.max():
            return self.prox(v, float(steps.max()))
        step = float(np.sqrt(steps.min() * steps.max()))  # the best one for Douglas-Rachford splitting
        z, share = v, step / (step + steps)
        for _ in range(5000):
            w = self.prox(z, step)
            change = (1 - share) * (2 * w - z) + share * v - w
            if np.sum(change**2 / steps) <= 1e-28 * np.sum((w**2 + v**2) / steps):
                break
            z = z + 1.8 * change
        return w

    def prox_rows(self, rows: np.ndarray, step: float) -> np.ndarray:
        """`prox` of each row."""
        return np.array([self.prox(row, step) for row in rows])

    def conjugate(self, low: np.ndarray, high: np.ndarray) -> float:
        """An upper bound on sup(u.w - value(w)) that holds for every u between `low` and `high`."""
        return np.inf

    def dual_scales(self, low: np.ndarray, high: np.ndarray) -> list[float]:
        """Factors in [0, 1] worth trying on that box, of which some should make `conjugate` finite."""
        return [1.0]

    def unconstrained_duals(self, w: np.ndarray) -> np.ndarray:
        """Where the penalty is flat around w, so that the dual point must cancel the gradient exactly."""
        return np.zeros(w.shape, bool)

    def always_free(self, size: int) -> np.ndarray:
        """The entries of a flat w that neither a penalty nor a bound touches."""
        return self.unconstrained_duals(np.full(size, 1e200)) & self.unconstrained_duals(np.full(size, -1e200))

    def gradient(self, w: np.ndarray, places: np.ndarray) -> np.ndarray:
        """At some places of a flat w where the penalty is smooth, its gradient, if that is known; else zero."""
        return np.zeros(len(places))

    def thresholds(self, shape: tuple[int, ...]) -> np.ndarray:
        """For each entry, a gradient size below which it stays at zero, if the rest of its group is below too."""
        return np.zeros(shape)

    def tolerances(self, shape: tuple[int, ...], share: float, budget: float) -> np.ndarray:
        """Errors in a dual point that shrink its scale by about `share`, or raise its conjugate by about `budget`."""
        return np.full(shape, np.inf)

    def split_ridge(self) -> tuple[Any, "Penalty"]:
        """The weights of an l2 term, and the penalty without it."""
        return 0.0, self

    def groups(self, shape: tuple[int, ...]) -> Groups | None:
        """The penalty as a sum over groups, if it is one. Coordinate descent can then minimise a model with it."""
        return None

    def project(self, w: np.ndarray) -> np.ndarray:
        """A point near w that meets the constraints."""
        return self.prox(w, 1e-300)

    @property
    def is_zero(self) -> bool:
        return False

    @property
    def has_conjugate(self) -> bool:
        return type(self).conjugate is not Penalty.conjugate

    def embedded(self, places: np.ndarray, factors: np.ndarray, size: int) -> "Penalty":
        """This penalty on flat points x of `size` entries, where w = factors * x[places]."""
        return Embedded(self, places, factors, size)


class DiagonalProx(Penalty):
    """A penalty whose `prox` takes one step per entry as well."""

    def metric_prox(self, v: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return self.prox(v, steps)  # type: ignore[arg-type]


class ElasticNetPenalty(DiagonalProx):
    """sum(l1 |w| + l2 w^2 / 2) with lower <= w <= upper. Each is a number or has one entry per coefficient."""

    is_nonnegative = True

    def __init__(self, l1: Any = 0.0, l2: Any = 0.0, lower: Any = -np.inf, upper: Any = np.inf) -> None:
        self.l1, self.l2, self.lower, self.upper = (np.asarray(part, np.float64) for part in (l1, l2, lower, upper))
        for name, weights in (("l1", self.l1), ("l2", self.l2)):
            if not ((weights >= 0) & (weights < np.inf)).all():
                raise InputError(f"the {name} penalty must be finite and not negative")
        if not ((self.lower <= self.upper) & (self.lower < np.inf) & (self.upper > -np.inf)).all():
            raise InputError("each lower bound must be at most its upper bound")
        self._tables: dict[tuple[int, ...], np.ndarray] = {}

    def table(self, shape: tuple[int, ...]) -> np.ndarray:
        """l1, l2 and the two bounds as four flat lines."""
        if shape not in self._tables:
            self._tables[shape] = np.empty((4, int(np.prod(shape))))
            for line, part in zip(self._tables[shape], (self.l1, self.l2, self.lower, self.upper), strict=True):
                line.reshape(shape)[...] = part
        return self._tables[shape]

    def value(self, w: np.ndarray) -> float:
        return _value(self.table(w.shape), w.ravel())

    def prox(self, v: np.ndarray, step: Any) -> np.ndarray:
        if v.ndim == 1 and isinstance(step, float):  # as in every round of the papers' methods
            _even_prox(self.table(v.shape), v, step, w := np.empty(len(v)))
            return w
        steps = step.ravel() if isinstance(step, np.ndarray) else np.array([float(step)])
        return _prox(self.table(v.shape), v.reshape(1, -1), steps).reshape(v.shape)

    def prox_rows(self, rows: np.ndarray, step: float) -> np.ndarray:
        return _prox(self.table(rows.shape[1:]), rows, np.array([float(step)]))

    def conjugate(self, low: np.ndarray, high: np.ndarray) -> float:
        return self.corrected_conjugate(low, high, np.zeros(low.shape))

    def corrected_conjugate(self, low: np.ndarray, high: np.ndarray, reference: np.ndarray) -> float:
        """`conjugate` less u.reference. Under l2, taken at the w that u calls for, it hardly grows with the box."""
        return _conjugate(self.table(low.shape), low.ravel(), high.ravel(), reference.ravel())

    def dual_scales(self, low: np.ndarray, high: np.ndarray) -> list[float]:
        return sorted(set(_dual_scales(self.table(low.shape), low.ravel(), high.ravel())))

    def unconstrained_duals(self, w: np.ndarray) -> np.ndarray:
        return self._is_unpenalised & ((self.lower < w) & (w < self.upper) if self.is_bounded else np.isfinite(w))

    @cached_property
    def _is_unpenalised(self) -> np.ndarray:
        return (self.l1 == 0) & (self.l2 == 0)

    def gradient(self, w: np.ndarray, places: np.ndarray) -> np.ndarray:
        l1, l2 = self.table(w.shape)[:2, places]
        return SAFETY * l1 * np.sign(w[places]) + l2 * w[places]

    def thresholds(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._thresholds if self._thresholds.shape == shape else np.broadcast_to(self._thresholds, shape)

    def tolerances(self, shape: tuple[int, ...], share: float, budget: float) -> np.ndarray:
        each = budget / np.prod(shape)
        harmless = np.maximum(share * self.l1, np.sqrt(each * self.l2))
        if self.is_bounded:
            harmless = np.maximum(harmless, each / (self.upper - self.lower).clip(1e-100))
        return np.broadcast_to(np.where(harmless > 0, harmless, np.inf), shape)

    def split_ridge(self) -> tuple[Any, Penalty]:
        return self.l2, self._without_ridge if self.l2.any() else self

    @cached_property
    def _without_ridge(self) -> Penalty:
        return ElasticNetPenalty(self.l1, 0.0, self.lower, self.upper)

    def project(self, w: np.ndarray) -> np.ndarray:
        return w.clip(self.lower, self.upper) if self.is_bounded else w

    @cached_property
    def _thresholds(self) -> np.ndarray:
        return self.l1 * ((self.lower <= 0) & (self.upper >= 0))

    @cached_property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.lower).any() or np.isfinite(self.upper).any())

    @cached_property
    def is_smooth(self) -> bool:
        return not (self.l1.any() or self.is_bounded)

    @cached_property
    def is_zero(self) -> bool:  # type: ignore[override]
        return self.is_smooth and not self.l2.any()

    def _compact(self, shape: tuple[int, ...]) -> np.ndarray:
        """The `table`, or only one column of it if all are the same."""
        return self.table(shape if self.l1.ndim + self.l2.ndim + self.lower.ndim + self.upper.ndim else ())

    def embedded(self, places: np.ndarray, factors: np.ndarray, size: int) -> "ElasticNetPenalty":
        lines = np.empty((4, size))
        _embed(self._compact(places.shape), places.ravel(), factors.ravel(), lines)
        penalty = ElasticNetPenalty.__new__(ElasticNetPenalty)  # checking it again would take longer than all else
        (penalty.l1, penalty.l2, penalty.lower, penalty.upper), penalty._tables = lines, {(size,): lines}
        vars(penalty)["is_bounded"] = self.is_bounded
        return penalty


class Embedded(DiagonalProx):
    """Another penalty on part of a flat, rescaled point. The rescaling becomes the metric of its prox."""

    def __init__(self, inner: Penalty, places: np.ndarray, factors: np.ndarray, size: int) -> None:
        self.inner, self.places, self.factors, self.size = inner, places, factors, size

    def value(self, w: np.ndarray) -> float:
        return self.inner.value(self.factors * w[self.places])

    def prox(self, v: np.ndarray, step: Any) -> np.ndarray:
        steps = self.factors**2 * (step if np.ndim(step) == 0 else step[self.places])
        return self._spread(self.inner.metric_prox(self.factors * v[self.places], steps) / self.factors, v)

    def conjugate(self, low: np.ndarray, high: np.ndarray) -> float:
        if self._spread(0.0, high - low).any() or self._spread(0.0, high).any():
            return np.inf
        return self.inner.conjugate(low[self.places] / self.factors, high[self.places] / self.factors)

    def dual_scales(self, low: np.ndarray, high: np.ndarray) -> list[float]:
        return self.inner.dual_scales(low[self.places] / self.factors, high[self.places] / self.factors)

    def unconstrained_duals(self, w: np.ndarray) -> np.ndarray:
        return self._spread(self.inner.unconstrained_duals(self.factors * w[self.places]), np.ones(self.size, bool))

    def gradient(self, w: np.ndarray, places: np.ndarray) -> np.ndarray:
        if self._groups is None:
            return np.zeros(len(places))
        base, _, weights = self._groups
        lengths = self._groups.lengths(weights * w)[places]
        return base.gradient(w, places) + SAFETY * weights[places] ** 2 * w[places] / lengths.clip(1e-300)

    def thresholds(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._spread(self.inner.thresholds(self.places.shape) * self.factors, np.zeros(shape))

    def tolerances(self, shape: tuple[int, ...], share: float, budget: float) -> np.ndarray:
        inner = self.inner.tolerances(self.places.shape, share, budget)
        return self._spread(inner * self.factors, np.full(shape, np.inf))

    def split_ridge(self) -> tuple[Any, Penalty]:
        l2, rest = self.inner.split_ridge()
        return self._spread(l2 * self.factors**2, np.zeros(self.size)), rest.embedded(
            self.places, self.factors, self.size
        )

    def groups(self, shape: tuple[int, ...]) -> Groups | None:
        return self._groups

    def project(self, w: np.ndarray) -> np.ndarray:
        return self.prox(w, 1e-200) if self._groups is None else self._groups.base.project(w)

    @cached_property
    def _groups(self) -> Groups | None:
        if (inner := self.inner.groups(self.places.shape)) is None:
            return None
        base = inner.base.embedded(self.places, self.factors, self.size)
        members = self._spread(inner.members + 1, np.zeros(self.size, np.int64))
        return Groups(base, members, self._spread(inner.weights * self.factors, np.zeros(self.size)))

    @property
    def has_conjugate(self) -> bool:
        return self.inner.has_conjugate

    def _spread(self, values: Any, background: np.ndarray) -> np.ndarray:
        whole = background.copy()
        whole[self.places] = values
        return whole


@exact_kernel
def shrink(v: float, step: float, l1: float, l2: float, lower: float, upper: float) -> float:
    """The prox in one coordinate."""
    return min(max((v - min(max(v, -step * l1), step * l1)) / (1 + step * l2), lower), upper)


@exact_kernel
def shrink_group(u: np.ndarray, pulls: np.ndarray) -> None:
    """The prox of a group's length, in place: w = u r / (r + pull), where sum((u / (r + pull))^2) = 1, or else r = 0.

    Newton's method on the reciprocal root of that sum rises to r without overshooting.
    """
    radius = 0.0
    for _ in range(100):
        total = slope = 0.0
        for j in range(u.size):
            if u[j] != 0:
                reach = radius + max(pulls[j], 1e-60 * abs(u[j]))
                total += (u[j] / reach) ** 2
                slope += (u[j] / reach) ** 2 / reach
        if not total > 1 + 2e-15:
            break
        radius += total * (np.sqrt(total) - 1) / slope
    for j in range(u.size):
        u[j] *= radius / (radius + pulls[j]) if pulls[j] > 0 else 1.0


@exact_kernel
def _embed(table: np.ndarray, places: np.ndarray, factors: np.ndarray, out: np.ndarray) -> None:
    for j in range(out.shape[1]):
        out[0, j], out[1, j], out[2, j], out[3, j] = 0.0, 0.0, -np.inf, np.inf
    for i, j in enumerate(places):
        own, factor = i * (table.shape[1] > 1), factors[i]
        out[0, j], out[1, j] = table[0, own] * factor, table[1, own] * factor**2
        out[2, j], out[3, j] = table[2, own] / factor, table[3, own] / factor


@exact_kernel
def _prox(table: np.ndarray, v: np.ndarray, steps: np.ndarray) -> np.ndarray:
    w = np.empty(v.shape)
    for row in range(v.shape[0]):
        for j in range(v.shape[1]):
            step = steps[j] if steps.size > 1 else steps[0]
            w[row, j] = shrink(v[row, j], step, table[0, j], table[1, j], table[2, j], table[3, j])
    return w


@exact_kernel
def _even_prox(table: np.ndarray, v: np.ndarray, step: float, w: np.ndarray) -> None:
    for j in range(v.size):
        w[j] = shrink(v[j], step, table[0, j], table[1, j], table[2, j], table[3, j])


@kernel
def _value(table: np.ndarray, w: np.ndarray) -> float:
    total = 0.0
    for j in range(w.size):
        total += abs(w[j]) * (table[0, j] + 0.5 * table[1, j] * abs(w[j]))
    return total


@exact_kernel
def _one_conjugate(u: float, l1: float, l2: float, lower: float, upper: float, reference: float) -> float:
    excess = u - min(max(u, -l1), l1)
    w = min(max(excess / l2 if excess != 0 else 0.0, lower), upper)
    return u * (w - reference) - abs(w) * (l1 + 0.5 * l2 * abs(w)) if abs(w) < np.inf else np.inf


@kernel
def _conjugate(table: np.ndarray, low: np.ndarray, high: np.ndarray, reference: np.ndarray) -> float:
    """Each coordinate's conjugate is convex, so it peaks at an end of its interval."""
    total = 0.0
    for j in range(low.size):
        l1, l2, lower, upper = table[0, j], table[1, j], table[2, j], table[3, j]
        total += max(
            _one_conjugate(low[j], l1, l2, lower, upper, reference[j]),
            _one_conjugate(high[j], l1, l2, lower, upper, reference[j]),
        )
    return total


@exact_kernel
def _dual_scales(table: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[float, float, float]:
    """The scale that a finite conjugate needs; the one that would serve if l2 were absent wherever l1 is not; and one
    that also spares the entries that barely pass l1 from paying for their far bounds."""
    needed = wanted = near = 1.0
    for j in range(low.size):
        size = max(high[j] if table[3, j] > 0 else 0.0, -low[j] if table[2, j] < 0 else 0.0)
        if table[0, j] < size < 1.001 * table[0, j]:
            near = min(near, SAFETY * table[0, j] / size)
        l1, is_rigid = table[0, j], table[1, j] == 0
        if l1 > 0 or is_rigid:
            outward = max(high[j] if table[3, j] == np.inf else 0.0, -low[j] if table[2, j] == -np.inf else 0.0)
            if outward > l1:
                wanted = min(wanted, SAFETY * l1 / outward)
                needed = min(needed, SAFETY * l1 / outward if is_rigid else 1.0)
    return needed, wanted, min(needed, near)
