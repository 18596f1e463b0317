"""DS-ADMM: "Communication-Efficient Decentralized Optimization via Double-Communication Symmetric ADMM".

Agents minimise sum(f_i(u_i) + g_i(v_i)) subject to W u = v and u = W v, where W holds the graph's Metropolis weights.
An iteration takes the prox of f_i, exchanges u and a multiplier message a, takes the prox of g_i, and exchanges v
and b. The multipliers move by r beta after the first prox and by beta after the second; tau weights a proximal term.
"""

from dataclasses import dataclass

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.jit import exact_kernel
from thinwire.methods.agents import ADMM, ADMMState, topology_of
from thinwire.protocols.run import Run


@dataclass(kw_only=True)
class DSADMMState(ADMMState):
    lam1: np.ndarray
    lam2_half: np.ndarray  # the next iteration finishes its update
    mixed: np.ndarray  # W v, then W b
    previous_beta: float


@dataclass(frozen=True)
class DSADMM(ADMM[DSADMMState]):
    """Double-communication symmetric ADMM, for agents on a graph.

    Parameters
    ----------
    beta : float, optional
        ADMM's penalty parameter. By default it starts from the data's curvature and the graph's spectral gap.
    adaptations : int, optional
        How many times beta is balanced: by default 12, or none if `beta` is given.
    r, tau : float
        The multipliers' share of a step after the first prox, and the proximal term's weight. Both default to the
        paper's values.
    step_factor : float
        Divides beta.
    precondition : bool
        Whether to centre and scale the columns inside the method. A setting in their units turns this off.
    """

    name = "ds-admm"
    exchanges = 2

    r: float = 0.99
    tau: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.r > 1:
            raise InputError(f"{self.name}: r must not exceed 1")

    def start(self, run: Run, point: np.ndarray) -> DSADMMState:
        shared = self._first_state(run, point, topology_of(run).spectral_gap)
        mixed = np.hstack([shared.v, run.zeros()])  # all agents start alike, so W v = v needs no exchange
        return DSADMMState(
            **vars(shared), lam1=run.zeros(), lam2_half=run.zeros(), mixed=mixed, previous_beta=shared.beta
        )

    def step(self, run: Run, state: DSADMMState) -> None:
        network, size, (prox_f, prox_g) = run.network, run.problem.size, self._proxes(run, state)
        beta, t = state.beta, 1 / (state.beta * (2 + self.tau))

        state.u = prox_f(_begin_u(state.u, state.mixed, state.lam2_half, state.previous_beta, t, self.tau), t)
        mixed = network.mix(_finish_u(state.u, state.mixed, state.lam2_half, beta, self.r), "updates")
        state.advance(prox_g(_begin_v(state.v, mixed, state.lam1, beta, t, self.r, self.tau), t))
        message = _finish_v(state.v, mixed, state.lam1, beta)
        state.previous_beta = beta
        if self._adapt(run, state, state.lam1, state.lam2_half):
            message[:, size:] = state.lam1 - state.beta * (mixed[:, :size] - state.v)
        state.mixed = network.mix(message, "updates")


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
            own[j] = u[i, j]
        for j in range(size):
            violation = beta * (u[i, j] - mixed[i, j])
            lam2[i, j] = moved = lam2[i, j] - r * violation
            a[j] = moved - violation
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
