"""Inexact dual averaging, for any approximate gradient."""

from dataclasses import dataclass

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.problem.penalties import Penalty


@dataclass
class DualAverage:
    """x = argmin sum_t a_t (g_t.x + penalty(x)) + gamma |x - origin|^2 / 2, for whatever gradients g_t it is given.

    Attributes
    ----------
    origin, gradient_sum : ndarray
        The starting point, and the sum of the a_t g_t.
    weight_sum, gamma : float
        The sum of the a_t, and the last inverse step size.

    Examples
    --------
    >>> from thinwire import ElasticNetPenalty
    >>> average, x = DualAverage.at(np.zeros(2)), np.zeros(2)
    >>> for _ in range(200):
    ...     x = average.step(np.round(x - [4.0, 0.5], 3), ElasticNetPenalty(l1=1.0), gamma=2.0)
    >>> x.round(2).tolist()
    [3.0, 0.0]
    """

    origin: np.ndarray
    gradient_sum: np.ndarray
    weight_sum: float = 0.0
    gamma: float = 0.0

    @classmethod
    def at(cls, origin: np.ndarray) -> "DualAverage":
        """Before any gradient."""
        return cls(np.array(origin, np.float64), np.zeros(np.shape(origin)))

    def step(self, gradient: np.ndarray, penalty: Penalty, gamma: float, weight: float = 1.0) -> np.ndarray:
        """Add a gradient with weight a_t and return the next point. gamma, an inverse step size, must never fall."""
        if not (gamma >= self.gamma and gamma > 0 and weight > 0):
            raise InputError("dual averaging needs positive weights and a positive gamma that never falls")
        self.gradient_sum += gradient if weight == 1 else weight * gradient
        self.weight_sum += weight
        self.gamma = gamma
        return self.point(penalty)

    def point(self, penalty: Penalty) -> np.ndarray:
        """The minimiser for the gradients so far."""
        return penalty.prox(self.origin - self.gradient_sum / self.gamma, self.weight_sum / self.gamma)
