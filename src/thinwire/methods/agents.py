"""What methods on a graph share: a point per agent, the check of one of them, and ADMM's choice of beta."""

import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from thinwire.certificate.verdict import PURPOSE
from thinwire.methods.base import TunableMethod, pooled_constants
from thinwire.network.topology import Topology
from thinwire.problem.base import LocalProx
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.run import Run

FIRST_ADAPTATION = 10  # beta changes after iterations 10, 20, 40, ...


@dataclass(kw_only=True)
class AgentState:
    """Arrays have a row per local agent."""

    v: np.ndarray  # each agent's answer
    previous: np.ndarray  # and the one before
    iterations: int = 0
    disagreement: float = 0.0
    memory: dict[str, np.ndarray] = field(default_factory=dict)  # the local prox's warm starts

    def advance(self, v: np.ndarray) -> None:
        self.previous, self.v, self.iterations = self.v, v, self.iterations + 1

    def unsettled(self) -> np.ndarray:
        """Per agent, a squared distance that vanishes at a fixed point."""
        return _squares(self.v - self.previous)


Agents = TypeVar("Agents", bound=AgentState)


@dataclass(frozen=True)
class GraphMethod(TunableMethod[Agents]):
    network_kind = "graph"

    def candidate(self, run: Run, state: Agents) -> Candidate:
        """Agent 0's answer. Where no gradient can judge it, the agents' movement and disagreement do."""
        problem, network = run.problem, run.network
        point = network.share(state.v[0] if network.is_coordinator else None, problem.size, PURPOSE)
        own = np.column_stack([_squares(state.v - point), state.unsettled(), _squares(state.v - problem.start)])
        apart, moved, travelled = network.all_sum(own, PURPOSE)
        state.disagreement = math.sqrt(apart / network.nodes) / (float(np.linalg.norm(point)) or 1)
        if problem.is_piecewise_linear or (problem.has_gradient and not problem.has_own_penalties):
            return Candidate(point, state.memory.get("duals"))
        return Candidate(point, residual=math.sqrt(max(moved, apart) / (travelled or 1)))

    def details(self, run: Run, state: Agents) -> dict[str, Any]:
        return {"iterations": state.iterations, "disagreement": state.disagreement}


@dataclass(kw_only=True)
class ADMMState(AgentState):
    u: np.ndarray  # the result of the prox of f, as v is of g
    beta: float
    marks: np.ndarray  # v and the two multipliers when beta last changed
    proxes: tuple[LocalProx, LocalProx] | None = field(default=None, compare=False)

    def unsettled(self) -> np.ndarray:
        return super().unsettled() + _squares(self.u - self.v)


Splitting = TypeVar("Splitting", bound=ADMMState)


@dataclass(frozen=True)
class ADMM(GraphMethod[Splitting]):
    """Without `beta`, it starts from the data's curvature and the spectral gap. It is balanced at most `adaptations`
    times, so that the theory for a fixed beta holds in the end.
    """

    needs = "prox"
    step_settings = ("beta",)

    beta: float | None = None
    adaptations: int | None = None  # 12 by default; none by default if beta is given

    def step_rounds(self, run: Run) -> int:
        return self.exchanges + run.network.round_trip

    def details(self, run: Run, state: Splitting) -> dict[str, Any]:
        return super().details(run, state) | {"beta": state.beta}

    def _first_state(self, run: Run, point: np.ndarray, coupling: float) -> ADMMState:
        """`coupling` is the smallest non-zero singular value of the method's consensus constraint."""
        beta = self.beta or 0.3 * pooled_constants(run).trace / run.network.nodes / coupling
        v = run.zeros() + point
        return ADMMState(v=v, previous=v, u=v, beta=beta / self.step_factor, marks=np.array([v, 0 * v, 0 * v]))

    def _proxes(self, run: Run, state: ADMMState) -> tuple[LocalProx, LocalProx]:
        if state.proxes is None:
            state.proxes = run.problem.local_prox(state.memory), run.problem.local_penalties(run.network.nodes)
        return state.proxes

    def _adapt(self, run: Run, state: ADMMState, *multipliers: np.ndarray) -> bool:
        """When it is due, move beta halfway, in logarithms, to the ratio of the multipliers' change to that of v."""
        allowed = (0 if self.beta else 12) if self.adaptations is None else self.adaptations
        multiple, remainder = divmod(state.iterations, FIRST_ADAPTATION)
        if remainder or multiple.bit_count() != 1 or multiple.bit_length() > allowed:
            return False
        marks = np.array([state.v, *multipliers])
        changes, state.marks = _squares(marks - state.marks), marks
        own = np.column_stack([changes[0], changes[1:].sum(axis=0), _squares(state.v)])
        primal, dual, whole = np.sqrt(run.network.all_sum(own, "adaptation"))
        if min(primal, dual / state.beta) > 1e-13 * whole:
            state.beta = math.sqrt(state.beta * math.sqrt(2) * dual / primal / self.step_factor)
        return True


def topology_of(run: Run) -> Topology:
    assert run.network.topology is not None
    return run.network.topology


def _squares(vectors: np.ndarray) -> np.ndarray:
    return (vectors**2).sum(axis=-1)
