"""PG-EXTRA and NIDS. Each agent splits its term into a smooth part S and a part R with a prox, and has one step h.

S is the loss and R the penalty. For a non-smooth loss it is the other way round, and the penalty must be l2.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from thinwire._utils.jit import exact_kernel
from thinwire.methods.agents import AgentState, GraphMethod, topology_of
from thinwire.methods.base import pooled_constants
from thinwire.problem.base import LocalProx, Problem
from thinwire.protocols.run import Run


class Parts(NamedTuple):
    ridge: Any  # each agent's l2 weights if they are S, else None
    prox: LocalProx


@dataclass(kw_only=True)
class GradientState(AgentState):
    h: float
    carried: np.ndarray  # what the method adds to the prox's input
    gradients: np.ndarray  # of S at v
    parts: Parts | None = field(default=None, compare=False)


Gradients = TypeVar("Gradients", bound=GradientState)


@dataclass(frozen=True)
class GradientAgents(GraphMethod[Gradients]):
    step_settings = ("step_size",)

    step_size: float | None = None

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        if problem.is_smooth or (problem.is_piecewise_linear and problem.penalty.split_ridge()[1].is_zero):
            return None
        return "needs gradients with bounded curvature, or a non-smooth loss with no penalty but l2"

    def details(self, run: Run, state: Gradients) -> dict[str, Any]:
        return super().details(run, state) | {"step_size": state.h}

    def _first_state(self, run: Run, point: np.ndarray, reach: float) -> GradientState:
        """The default step is `reach` over the largest smoothness of an S."""
        v, h, nodes = run.zeros() + point, self.step_size, run.network.nodes
        if h is None and run.problem.is_smooth:
            h = reach * nodes / pooled_constants(run).largest
        elif h is None:  # l2 alone would allow a far longer step than suits the prox
            balanced = pooled_constants(run).trace / math.sqrt(topology_of(run).spectral_gap)
            h = nodes / max(balanced, float(np.max(run.problem.penalty.split_ridge()[0])) / reach)
        state = GradientState(v=v, previous=v, h=h * self.step_factor, carried=run.zeros(), gradients=v)
        state.gradients = self._gradients(run, state, v)
        return state

    def _parts(self, run: Run, state: GradientState) -> Parts:
        problem, nodes = run.problem, run.network.nodes
        if state.parts is None and problem.is_smooth:
            state.parts = Parts(None, problem.local_penalties(nodes))
        elif state.parts is None:
            state.parts = Parts(problem.penalty.split_ridge()[0] / nodes, problem.local_prox(state.memory))
        return state.parts

    def _gradients(self, run: Run, state: GradientState, points: np.ndarray) -> np.ndarray:
        ridge = self._parts(run, state).ridge
        return run.problem.evaluate(points)[1] if ridge is None else ridge * points


@dataclass(frozen=True)
class PGExtra(GradientAgents[GradientState]):
    """v+ = prox(h; W v - h grad S(v) - y);  y += (v - W v) / 2."""

    name = "pg-extra"

    def start(self, run: Run, point: np.ndarray) -> GradientState:
        return self._first_state(run, point, 0.9 * (1 + topology_of(run).eigenvalues[0]))

    def step(self, run: Run, state: GradientState) -> None:
        mixed = run.network.mix(state.v, "updates")
        inputs = mixed - state.h * state.gradients + state.carried
        state.carried += (mixed - state.v) / 2
        state.advance(self._parts(run, state).prox(inputs, state.h))
        state.gradients = self._gradients(run, state, state.v)


@dataclass(frozen=True)
class NIDS(GradientAgents[GradientState]):
    """v+ = prox(h; z);  z += (I + W) / 2 (2 v+ - v - h (grad S(v+) - grad S(v))) - v+,  from z = v - h grad S(v)."""

    name = "nids"

    def start(self, run: Run, point: np.ndarray) -> GradientState:
        state = self._first_state(run, point, 1.8)
        state.carried = state.v - state.h * state.gradients
        return state

    def step(self, run: Run, state: GradientState) -> None:
        state.advance(self._parts(run, state).prox(state.carried, state.h))
        before, state.gradients = state.gradients, self._gradients(run, state, state.v)
        half = _half_message(state.v, state.previous, state.gradients, before, state.h, state.carried)
        state.carried += run.network.mix(half, "updates")


@exact_kernel
def _half_message(
    v: np.ndarray, previous: np.ndarray, gradients: np.ndarray, before: np.ndarray, h: float, z: np.ndarray
) -> np.ndarray:
    """Half of the vector that NIDS mixes. Adds to z all but the neighbours' part."""
    half = np.empty(v.shape)
    for i in range(v.shape[0]):
        for j in range(v.shape[1]):
            half[i, j] = v[i, j] - 0.5 * (previous[i, j] + h * (gradients[i, j] - before[i, j]))
            z[i, j] += half[i, j] - v[i, j]
    return half
