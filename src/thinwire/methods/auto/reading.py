"""What the coordinator has learnt about a point."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from thinwire._utils.jit import exact_kernel


class Difference(NamedTuple):
    """A step and the gradient's change over it, where that is known."""

    places: np.ndarray  # empty if it is known everywhere
    step: np.ndarray
    change: np.ndarray

    def weigh(self, weights: np.ndarray) -> float:
        """The sum of the squared step times `weights`, which cover all coordinates."""
        return float((weights[self.places] if len(self.places) else weights[: len(self.step)]) @ self.step**2)


@dataclass
class Reading:
    x: np.ndarray
    gradient: np.ndarray
    active: np.ndarray
    known: np.ndarray  # where the gradient was rounded to about `precision`: the active set, or more in early rounds
    precision: float = 0.0
    sharpness: float = 0.0
    value: float = math.inf  # of the function being minimised
    objective: float = math.inf  # differs from it where a kinked loss is smoothed
    mismatch: float = 0.0  # there, the part of the duality gap that the rows' multipliers cause
    is_narrow: bool = False  # whether the gradient was renewed in the active set only
    hessian: np.ndarray | None = field(default=None, compare=False)  # the pooled one in the active set, if asked for
    curvatures: Any = field(default=None, compare=False)  # of the coordinator's own rows

    def less(self, base: "Reading") -> Difference:
        return Difference(*_differences(self.x, base.x, self.gradient, base.gradient, self.known, base.known))


@exact_kernel
def _differences(
    x: np.ndarray, x0: np.ndarray, g: np.ndarray, g0: np.ndarray, known: np.ndarray, known0: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    count = 0
    for j in range(x.size):
        count += (known[j] & known0[j]) | (x[j] != x0[j])
    places, step, change = np.empty(count * (count < x.size), np.int32), np.empty(count), np.empty(count)
    at = 0
    for j in range(x.size):
        if (known[j] & known0[j]) | (x[j] != x0[j]):
            step[at], change[at] = x[j] - x0[j], g[j] - g0[j]
            if places.size:
                places[at] = j
            at += 1
    return places, step, change
