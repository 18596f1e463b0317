"""FISTA, with full gradients sent as float64:

    x+ = prox(h; y - h grad f(y));  y = x+ + (k - 1) / (k + 2) (x+ - x)

k counts steps, and starts again when a step turns against the momentum.
"""

from dataclasses import dataclass

import numpy as np

from thinwire.methods.base import TunableMethod, pooled_constants
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.compressed import exact_sum
from thinwire.protocols.run import Run


@dataclass
class FISTAState:
    x: np.ndarray
    y: np.ndarray
    h: float
    k: int = 0


@dataclass(frozen=True)
class FISTA(TunableMethod[FISTAState]):
    name = "fista"
    step_settings = ("step_size",)

    step_size: float | None = None
    restarts: bool = True

    def start(self, run: Run, point: np.ndarray) -> FISTAState:
        return FISTAState(point, point, self.step_factor * (self.step_size or 1 / pooled_constants(run).mean))

    def step(self, run: Run, state: FISTAState) -> None:
        gradient = exact_sum(run, run.problem.evaluate(state.y)[1], "updates")
        x = run.problem.penalty.prox(state.y - state.h * gradient, state.h)
        move = x - state.x
        state.k = 1 if self.restarts and np.sum((state.y - x) * move) > 0 else state.k + 1
        state.x, state.y = x, x + (state.k - 1) / (state.k + 2) * move

    def candidate(self, run: Run, state: FISTAState) -> Candidate:
        return Candidate(state.x)
