"""EControl with dual averaging: "Composite Optimization with Error Feedback: the Dual Averaging Approach".

Each node compresses the difference between its gradient g and an estimate that the coordinator also holds, steered
by its accumulated error e (estimate minus truth):

    update = C(g - estimate - eta e);  estimate += update;  e += a_t (estimate - g)

The sum of the estimates drives dual averaging with weights a_t and inverse step sizes gamma_t.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from thinwire.errors import InputError
from thinwire.jit import exact_kernel
from thinwire.methods.base import CompressingMethod, pooled_constants
from thinwire.methods.dual_averaging import DualAverage
from thinwire.problem.penalties import Penalty
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.compressed import all_sum, exact_sum
from thinwire.protocols.run import Run
from thinwire.streams import ROWS, shared_coin

Schedule = Callable[[int], float]


def default_eta(delta: float) -> float:
    """The paper's (1 - s) / (3 s) with s = sqrt(1 - delta), capped at 1: near delta = 1 the formula is unstable."""
    s = math.sqrt(1 - delta)
    return min(1.0, (1 - s) / (3 * s)) if s else 1.0


@dataclass
class EControlState:
    x: np.ndarray
    average: DualAverage
    estimate: np.ndarray  # the sum of the nodes' estimates, as broadcast
    unsent: np.ndarray  # coordinator: what rounding has kept out of that sum
    estimates: np.ndarray  # per node, as are the next three
    errors: np.ndarray
    gradient_sums: np.ndarray
    drawn_sums: np.ndarray  # the gradient sums at the round drawn for the virtual iterate
    gamma: float
    eta: float
    rounds: int = 0
    drawn_round: int = 0
    drawn_weight: float = 0.0
    drawn_gamma: float = 0.0
    split: tuple[Any, Penalty] | None = field(default=None, compare=False)  # the l2 weights and the rest


@dataclass(frozen=True)
class EControlDA(CompressingMethod[EControlState]):
    """Gradients are exact unless `batch` is set. An l2 penalty is treated as part of f, which keeps the linear rate.

    `gamma` and `weights` (a_t) are numbers or functions of the round. Without `gamma`, `rule` chooses it: "practical",
    or the "paper"'s theorem, which with gradient `noise` (sigma) also needs the `radius` |x0 - x*| and the `horizon`.
    `output="virtual"` returns the sampled virtual iterate that the theorem is about, after one more round.
    """

    name = "econtrol-da"

    gamma: float | Schedule | None = None
    eta: float | None = None
    weights: float | Schedule = 1.0
    rule: str = "practical"
    noise: float = 0.0
    radius: float | None = None
    horizon: int | None = None
    initial_step: bool = True
    dense_start: bool = True
    output: str = "last"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._choose("rule", "practical", "paper")
        self._choose("output", "last", "virtual")
        self._positive("gamma", "weights", "radius", "horizon")
        if self.noise and not (self.radius and self.horizon):
            raise InputError("econtrol-da: a gamma for noisy gradients needs the radius and the horizon")

    @property
    def preconditioned(self) -> bool:
        return self.gamma is None and not self.noise

    def start(self, run: Run, point: np.ndarray) -> EControlState:
        size, gamma = run.problem.size, 0.0
        ridge, penalty = run.problem.penalty.split_ridge()
        if self.gamma is None or self.initial_step:
            first_gamma, gamma = self._gammas(run, float(np.max(ridge)))
        if self.initial_step:
            gradient = exact_sum(run, self._gradients(run, point, -1), "refresh") + ridge * point
            point = penalty.prox(point - gradient / first_gamma, 1 / first_gamma)
        eta = default_eta(self.codec.typical_delta(size)) if self.eta is None else self.eta
        sums = [run.zeros() if self.output == "virtual" else np.zeros(0) for _ in range(2)]
        shared = (point, DualAverage.at(point), np.zeros(size), np.zeros(size))
        return EControlState(*shared, run.zeros(), run.zeros(), sums[0], sums[1], gamma, eta)

    def step(self, run: Run, state: EControlState) -> None:
        t = state.rounds
        ridge, penalty = state.split = state.split or run.problem.penalty.split_ridge()
        weight, gamma = _at(self.weights, t), self._gamma(state, t)
        gradients = self._gradients(run, state.x, t)
        if t == 0 and self.dense_start:
            state.estimates, state.estimate = gradients, exact_sum(run, gradients, "refresh")
        else:
            wanted = _steered(gradients, state.estimates, state.errors, state.eta / weight)
            updates, total = all_sum(run, self.codec, wanted, state.unsent, t)
            _absorb(updates, gradients, state.estimates, state.errors, weight)
            state.estimate += total
        previous, state.x = state.x, state.average.step(state.estimate + ridge * state.x, penalty, gamma, weight)
        state.rounds += 1
        if self.output == "virtual":
            state.gradient_sums += weight * (gradients + ridge * previous / run.network.nodes)
            if shared_coin(run.seed, t) < weight / state.average.weight_sum:
                state.drawn_sums, state.drawn_round = state.gradient_sums.copy(), t
                state.drawn_weight, state.drawn_gamma = state.average.weight_sum, gamma

    def candidate(self, run: Run, state: EControlState) -> Candidate:
        return Candidate(state.x)

    def final_point(self, run: Run, state: EControlState) -> np.ndarray | None:
        if self.output == "last" or state.split is None:
            return None
        total = exact_sum(run, state.drawn_sums, "refresh")
        return DualAverage(state.average.origin, total, state.drawn_weight, state.drawn_gamma).point(state.split[1])

    def step_work(self, run: Run, state: EControlState) -> float:
        return run.problem.work(self.batch or 0)

    def details(self, run: Run, state: EControlState) -> dict[str, Any]:
        return {"gamma": state.average.gamma, "eta": state.eta}

    def _gradients(self, run: Run, x: np.ndarray, t: int) -> np.ndarray:
        return (run.problem.evaluate(x, self.batch, run.keys(ROWS, t)) if self.batch else run.problem.evaluate(x))[1]

    def _gamma(self, state: EControlState, t: int) -> float:
        if self.gamma is not None:
            return _at(self.gamma, t)
        # Noise of unknown size calls for a gamma that grows like sqrt(t); weights above 1 for one that keeps pace.
        growth = math.sqrt(1 + t / 100) if self.batch and not self.noise else 1.0
        return max(state.average.gamma, state.gamma * growth * _at(self.weights, t))

    def _gammas(self, run: Run, ridge: float) -> tuple[float, float]:
        """The inverse step size of the initial step, and of the rest."""
        constants, size, nodes = pooled_constants(run), run.problem.size, run.network.nodes
        ell = constants.root_mean_square
        ratio = self.noise / (self.radius or 1)
        noisy = math.sqrt((self.horizon or 0) / nodes) * ratio
        first = max(2 * (constants.mean + ridge), math.sqrt(2 / nodes) * ratio)
        if self.rule == "paper":
            delta, ell = self.codec.delta(size), ell + ridge
            compressed = 17 * ((self.horizon or 0) * ell * ratio**2) ** (1 / 3) / delta ** (4 / 3)
            return first, max(24 * math.sqrt(2) * ell / delta, noisy, compressed)
        caution = 1 / 4 if self.codec.omega(size) is None else 1  # random compressors reach their worst case
        return first, max(ell * max(1, caution / self.codec.typical_delta(size)) + ridge, noisy)


def _at(value: float | Schedule, t: int) -> float:
    return float(value(t) if callable(value) else value)


@exact_kernel
def _steered(gradients: np.ndarray, estimates: np.ndarray, errors: np.ndarray, eta: float) -> np.ndarray:
    wanted = np.empty(gradients.shape)
    for i in range(gradients.shape[0]):
        for j in range(gradients.shape[1]):
            wanted[i, j] = gradients[i, j] - estimates[i, j] - eta * errors[i, j]
    return wanted


@exact_kernel
def _absorb(updates: np.ndarray, gradients: np.ndarray, estimates: np.ndarray, errors: np.ndarray, a: float) -> None:
    for i in range(gradients.shape[0]):
        for j in range(gradients.shape[1]):
            estimates[i, j] += updates[i, j]
            errors[i, j] += a * (estimates[i, j] - gradients[i, j])
