"""DProx-ADMM: proximal ADMM with one exchange an iteration. With M = (I - W) / (1 - the least eigenvalue of W):

    u = prox(1 / (2 beta), f; (u - M u + v + (p + q) / beta) / 2);  v = prox(1 / beta, g; u - q / beta)
    p -= beta M u;  q -= beta (u - v)

This is derived from the constraint that the DS-ADMM paper attributes to the method, and may differ from its authors'.
"""

import math
from dataclasses import dataclass

import numpy as np

from thinwire.methods.agents import ADMM, ADMMState, topology_of
from thinwire.protocols.run import Run


@dataclass(kw_only=True)
class DProxADMMState(ADMMState):
    p: np.ndarray
    q: np.ndarray
    violation: np.ndarray  # M u


@dataclass(frozen=True)
class DProxADMM(ADMM[DProxADMMState]):
    name = "dprox-admm"

    def start(self, run: Run, point: np.ndarray) -> DProxADMMState:
        shared = self._first_state(run, point, math.sqrt(topology_of(run).spectral_gap))
        return DProxADMMState(**vars(shared), p=run.zeros(), q=run.zeros(), violation=run.zeros())

    def step(self, run: Run, state: DProxADMMState) -> None:
        beta, (prox_f, prox_g) = state.beta, self._proxes(run, state)
        state.u = prox_f((state.u - state.violation + state.v + (state.p + state.q) / beta) / 2, 1 / (2 * beta))
        state.advance(prox_g(state.u - state.q / beta, 1 / beta))
        state.violation = (state.u - run.network.mix(state.u, "updates")) / (1 - topology_of(run).eigenvalues[0])
        state.p -= beta * state.violation
        state.q -= beta * (state.u - state.v)
        self._adapt(run, state, state.p, state.q)
