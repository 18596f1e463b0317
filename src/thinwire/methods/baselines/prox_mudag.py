"""ProxMudag: accelerated gradient tracking, with several exchanges in each Mix:

v+ = prox(h; y - h s);  y+ = Mix(v+ + momentum (v+ - v));  s+ = Mix(s + grad f(y+) - grad f(y))
"""

import math
from dataclasses import dataclass

import numpy as np

from thinwire.methods.agents import topology_of
from thinwire.methods.base import ridge_convexity
from thinwire.methods.baselines.gradient_agents import GradientAgents, GradientState
from thinwire.problem.base import Problem
from thinwire.protocols.run import Run


@dataclass(kw_only=True)
class ProxMudagState(GradientState):
    """`carried` is s, and `gradients` are at y."""

    y: np.ndarray
    most_momentum: float


@dataclass(frozen=True)
class ProxMudag(GradientAgents[ProxMudagState]):
    """Without a `momentum` it is k / (k + 3) at iteration k, up to the value for the l2 penalty."""

    name = "prox-mudag"
    exchanges = 2

    mixes: int | None = None  # exchanges in a Mix
    momentum: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("mixes")

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        return super(GradientAgents, cls).objection(problem)

    def start(self, run: Run, point: np.ndarray) -> ProxMudagState:
        shared = self._first_state(run, point, 1.0)
        shared.carried = shared.gradients
        root = math.sqrt(min(1, ridge_convexity(run.problem) * shared.h / run.network.nodes))
        return ProxMudagState(**vars(shared), y=shared.v, most_momentum=(1 - root) / (1 + root))

    def step(self, run: Run, state: ProxMudagState) -> None:
        state.advance(self._parts(run, state).prox(state.y - state.h * state.carried, state.h))
        state.y = self._mix(run, state.v + self._momentum(run, state) * (state.v - state.previous))
        before, state.gradients = state.gradients, self._gradients(run, state, state.y)
        state.carried = self._mix(run, state.carried + state.gradients - before)

    def step_rounds(self, run: Run) -> int:
        return 2 * (self.mixes or math.ceil(2 / math.sqrt(1 - _rho(run))))

    def _momentum(self, run: Run, state: ProxMudagState) -> float:
        if self.momentum is not None:
            return self.momentum
        return min((state.iterations - 1) / (state.iterations + 2), state.most_momentum)

    def _mix(self, run: Run, vectors: np.ndarray) -> np.ndarray:
        """Gossip with heavy-ball acceleration."""
        root = math.sqrt(1 - _rho(run) ** 2)
        q, previous = (1 - root) / (1 + root), vectors
        for _ in range(self.step_rounds(run) // 2):
            previous, vectors = vectors, (1 + q) * run.network.mix(vectors, "updates") - q * previous
        return vectors


def _rho(run: Run) -> float:
    """The second largest absolute eigenvalue of W."""
    return max(map(abs, topology_of(run).eigenvalues))
