"""DS-ADMM: "Communication-Efficient Decentralized Optimization via Double-Communication Symmetric ADMM".

Agents minimise sum(f_i(u_i) + g_i(v_i)) subject to W u = v and u = W v, where W holds the graph's Metropolis weights.
An iteration takes the prox of f_i, exchanges u and a multiplier message a, takes the prox of g_i, and exchanges v
and b. The multipliers move by r beta after the first prox and by beta after the second; tau weights a proximal term.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from thinwire.jit import exact_kernel
from thinwire.methods.base import Method, pooled_constants
from thinwire.problem.base import LocalProx
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.run import Run

FIRST_ADAPTATION = 10  # beta changes after iterations 10, 20, 40, ...


@dataclass
class DSADMMState:
    u: np.ndarray  # per agent, as are all arrays here
    v: np.ndarray
    lam1: np.ndarray
    lam2_half: np.ndarray  # the next iteration finishes its update
    mixed: np.ndarray  # W v, then W b
    marks: np.ndarray  # v, lam1 and lam2_half when beta last changed
    movement: np.ndarray  # the last squared change of u and v, and the first
    beta: float
    previous_beta: float
    iterations: int = 0
    disagreement: float = 0.0
    memory: dict[str, np.ndarray] = field(default_factory=dict)  # the local prox's warm starts
    proxes: tuple[LocalProx, LocalProx] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class DSADMM(Method[DSADMMState]):
    """`r` and `tau` default to the paper's values. Without `beta`, it starts from the data's curvature over the
    spectral gap, and is balanced at most `adaptations` times, so that the theory for a fixed beta holds in the end.
    """

    name = "ds-admm"
    network_kind = "graph"
    needs = "prox"
    exchanges = 2

    beta: float | None = None
    r: float = 0.99
    tau: float = 0.01
    adaptations: int | None = None  # 10 by default; none by default if beta is given

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("beta")

    @property
    def preconditioned(self) -> bool:
        return self.beta is None

    def start(self, run: Run, point: np.ndarray) -> DSADMMState:
        assert run.network.topology is not None
        beta = self.beta or 0.3 * pooled_constants(run).trace / run.network.nodes / run.network.topology.spectral_gap
        v, zero = run.zeros() + point, run.zeros()  # all agents start alike, so W v = v needs no exchange
        marks, movement = np.array([v, zero, zero]), np.zeros((len(v), 2))
        return DSADMMState(v.copy(), v, zero, run.zeros(), np.hstack([v, zero]), marks, movement, beta, beta)

    def step(self, run: Run, state: DSADMMState) -> None:
        problem, network, size = run.problem, run.network, run.problem.size
        if state.proxes is None:
            state.proxes = problem.local_prox(state.memory), problem.local_penalties(network.nodes)
        beta, t = state.beta, 1 / (state.beta * (2 + self.tau))
        previous_u, previous_v = state.u, state.v

        inputs = _begin_u(state.u, state.mixed, state.lam2_half, state.previous_beta, t, self.tau)
        state.u = state.proxes[0](inputs, t)
        mixed = network.mix(_finish_u(state.u, state.mixed, state.lam2_half, beta, self.r), "updates")
        state.v = state.proxes[1](_begin_v(state.v, mixed, state.lam1, beta, t, self.r, self.tau), t)
        message = _finish_v(state.v, mixed, state.lam1, beta)
        state.iterations += 1
        state.previous_beta = beta
        if self._adapts(state.iterations):
            state.beta = self._balanced(run, state)
            message[:, size:] = state.lam1 - state.beta * (mixed[:, :size] - state.v)
        state.mixed = network.mix(message, "updates")

        if not problem.is_kinked and (problem.has_own_penalties or not problem.has_gradient):
            state.movement[:, 0] = ((state.u - previous_u) ** 2 + (state.v - previous_v) ** 2).sum(axis=1)
            state.movement[:, 0] += ((mixed[:, :size] - state.v) ** 2 + (state.u - state.mixed[:, :size]) ** 2).sum(
                axis=1
            )
            state.movement[:, 1] = ((state.u - run.problem.start) ** 2 + (state.v - run.problem.start) ** 2).sum(axis=1)

    def candidate(self, run: Run, state: DSADMMState) -> Candidate:
        """Agent 0's v, which is sparse under l1."""
        problem, network = run.problem, run.network
        point = network.share(state.v[0] if network.is_coordinator else None, problem.size, "certificate")
        own = np.column_stack([((state.v - point) ** 2).sum(axis=1), state.movement])
        apart, moved, travelled = network.all_total(own, "certificate")
        state.disagreement = math.sqrt(apart / network.nodes) / (float(np.linalg.norm(point)) or 1)
        if problem.is_kinked or (problem.has_gradient and not problem.has_own_penalties):
            return Candidate(point, state.memory.get("slopes"))
        return Candidate(
            point, residual=math.sqrt(max(moved, apart) / (travelled or 1)) if state.iterations else math.inf
        )

    def step_rounds(self, run: Run) -> int:
        return self.exchanges + run.network.round_trip

    def details(self, run: Run, state: DSADMMState) -> dict[str, Any]:
        return {"iterations": state.iterations, "beta": state.beta, "disagreement": state.disagreement}

    def _adapts(self, iteration: int) -> bool:
        allowed = (0 if self.beta else 10) if self.adaptations is None else self.adaptations
        multiple, remainder = divmod(iteration, FIRST_ADAPTATION)
        return not remainder and multiple.bit_count() == 1 and multiple.bit_length() <= allowed

    def _balanced(self, run: Run, state: DSADMMState) -> float:
        """The geometric mean of beta and the ratio of the multipliers' change to that of v."""
        marks = np.array([state.v, state.lam1, state.lam2_half])
        changes, state.marks = ((marks - state.marks) ** 2).sum(axis=2), marks
        own = np.column_stack([changes[0], changes[1] + changes[2], (state.v**2).sum(axis=1)])
        primal, dual, whole = np.sqrt(run.network.all_total(own, "adaptation"))
        if not min(primal, dual / state.beta) > 1e-13 * whole:
            return state.beta
        return math.sqrt(state.beta * math.sqrt(2) * dual / primal)


@exact_kernel
def _begin_u(u: np.ndarray, mixed: np.ndarray, lam2: np.ndarray, beta: float, t: float, tau: float) -> np.ndarray:
    """Finish the last update of lam2; return the input of the prox of f."""
    inputs, size = np.empty(u.shape), u.shape[1]
    for i in range(u.shape[0]):
        wv, wb = mixed[i, :size], mixed[i, size:]
        for j in range(size):
            lam2[i, j] -= beta * (u[i, j] - wv[j])
            inputs[i, j] = ((1 + tau) * u[i, j] + wv[j]) * (1 / (2 + tau)) + t * (wb[j] + lam2[i, j])
    return inputs


@exact_kernel
def _finish_u(u: np.ndarray, mixed: np.ndarray, lam2: np.ndarray, beta: float, r: float) -> np.ndarray:
    """The half step of lam2; returns the message (u, a)."""
    message, size = np.empty(mixed.shape), u.shape[1]
    for i in range(u.shape[0]):
        own, a = message[i, :size], message[i, size:]
        for j in range(size):
            violation = beta * (u[i, j] - mixed[i, j])
            lam2[i, j] -= r * violation
            own[j], a[j] = u[i, j], lam2[i, j] - violation
    return message


@exact_kernel
def _begin_v(
    v: np.ndarray, mixed: np.ndarray, lam1: np.ndarray, beta: float, t: float, r: float, tau: float
) -> np.ndarray:
    """The half step of lam1; returns the input of the prox of g."""
    inputs, size = np.empty(v.shape), v.shape[1]
    for i in range(v.shape[0]):
        wu, wa = mixed[i, :size], mixed[i, size:]
        for j in range(size):
            lam1[i, j] -= r * beta * (wu[j] - v[i, j])
            inputs[i, j] = ((1 + tau) * v[i, j] + wu[j]) * (1 / (2 + tau)) - t * (lam1[i, j] + wa[j])
    return inputs


@exact_kernel
def _finish_v(v: np.ndarray, mixed: np.ndarray, lam1: np.ndarray, beta: float) -> np.ndarray:
    """The full step of lam1; returns the message (v, b)."""
    return _finish_u(v, mixed, lam1, -beta, 1.0)
