"""Problems made of the user's own local functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.problem.base import REACH, LocalProx, Problem, Smoothness
from thinwire.problem.evaluation import Evaluation
from thinwire.problem.penalties import Penalty

POWER_ITERATIONS = 20
SMALLEST_SCALE = 1e-14  # of the decrease since the start: the scale of an objective whose minimum is zero


@dataclass(frozen=True)
class LocalFunction:
    """One node's convex term, for `minimize`. Each callable takes a point of the start's shape.

    Parameters
    ----------
    value : callable
        The term's value at a point.
    gradient : callable, optional
        Its gradient, which may be noisy. Gradient methods need it.
    prox : callable, optional
        ``prox(v, step)`` minimises the term plus |x - v|^2 / (2 step). DS-ADMM needs it.
    smoothness : float, optional
        A bound on the gradient's Lipschitz constant. Without it, the constant is estimated at the start, which needs
        an exact gradient.
    penalty : Penalty, optional
        This node's own regulariser, for DS-ADMM.
    """

    value: Callable[[np.ndarray], float]
    gradient: Callable[[np.ndarray], np.ndarray] | None = None
    prox: Callable[[np.ndarray, float], np.ndarray] | None = None
    smoothness: float | None = None
    penalty: Penalty | None = None


class FunctionProblem(Problem):
    """The sum of local functions, plus a penalty. The set-up fills in what must hold for all nodes."""

    description = "these local functions"

    def __init__(self, functions: Sequence[LocalFunction], start: np.ndarray, penalty: Penalty) -> None:
        self.functions, self.shape, self.size = functions, start.shape, start.size
        self.penalty = self._flat(penalty)
        self.start = self.penalty.project(start.ravel())
        self.has_gradient = self.is_smooth = all(function.gradient for function in functions)
        self.has_prox = all(function.prox for function in functions)
        self.has_own_penalties = any(function.penalty for function in functions)
        self.curvature = self.gradient_scale = 1.0
        self.first_objective = 0.0

    def evaluate(self, points: np.ndarray, batch: int = 0, keys: Any = None) -> Evaluation:
        values, gradients = np.empty(len(self.functions)), np.zeros((len(self.functions), self.size))
        for node, (function, point) in enumerate(
            zip(self.functions, np.broadcast_to(points, gradients.shape), strict=True)
        ):
            values[node] = function.value(self._shaped(point))
            if function.penalty:
                values[node] += function.penalty.value(self._shaped(point))
            if function.gradient:
                gradients[node] = self._checked(function.gradient(self._shaped(point)), "gradient")
        return Evaluation(values, gradients)

    def objective_scale(self, objective: float) -> float:
        return max(abs(objective), SMALLEST_SCALE * (self.first_objective - objective))

    def smoothness(self) -> Smoothness:
        bounds = np.array([function.smoothness or self._estimate(function) for function in self.functions], np.float64)
        return Smoothness(bounds, np.zeros_like(bounds), bounds)

    def local_prox(self, memory: dict[str, np.ndarray]) -> LocalProx:
        def prox(inputs: np.ndarray, step: float) -> np.ndarray:
            results = [f.prox(self._shaped(v), step) for f, v in zip(self.functions, inputs, strict=True) if f.prox]
            return np.array([self._checked(result, "prox") for result in results])

        return prox

    def local_penalties(self, nodes: int) -> LocalProx:
        if not self.has_own_penalties:
            return super().local_penalties(nodes)
        own = [self._flat(function.penalty) if function.penalty else self.penalty for function in self.functions]
        return lambda inputs, step: np.array([penalty.prox(v, step) for penalty, v in zip(own, inputs, strict=True)])

    def _estimate(self, function: LocalFunction) -> float:
        """The largest curvature at the start, by power iteration on differences of gradients."""
        if function.gradient is None:
            return 1.0
        base = self._checked(function.gradient(self._shaped(self.start)), "gradient")
        direction, reach = 1.5 + np.cos(np.arange(self.size) ** 2), REACH * (1 + np.abs(self.start).max())
        for _ in range(POWER_ITERATIONS):
            probe = self.start + reach * direction / max(np.linalg.norm(direction), 1e-300)
            direction = (self._checked(function.gradient(self._shaped(probe)), "gradient") - base) / reach
        return float(np.linalg.norm(direction))

    def _flat(self, penalty: Penalty) -> Penalty:
        return penalty.embedded(np.arange(self.size).reshape(self.shape), np.ones(self.shape), self.size)

    def _shaped(self, point: np.ndarray) -> np.ndarray:
        return point.reshape(self.shape).copy()  # the user's function may write to its argument

    def _checked(self, result: Any, name: str) -> np.ndarray:
        if np.shape(result) != self.shape:
            raise InputError(f"a local {name} returned shape {np.shape(result)}, but the start has {self.shape}")
        return np.array(result, np.float64).ravel()
