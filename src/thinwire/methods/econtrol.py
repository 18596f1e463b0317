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

from thinwire._utils.errors import InputError
from thinwire._utils.jit import exact_kernel
from thinwire.methods.base import CompressingMethod, Report, pooled_constants, shared_objective
from thinwire.methods.centring import Centring
from thinwire.methods.dual_averaging import DualAverage
from thinwire.methods.restarts import Guard, Restarts
from thinwire.problem.evaluation import Evaluation
from thinwire.problem.penalties import Penalty
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.compressed import exact_sum, send_and_add, spread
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
    centring: Centring
    restarts: Restarts | None
    sends_dense: bool  # whether the next round sets the estimates afresh
    rounds: int = 0
    drawn_round: int = 0
    drawn_weight: float = 0.0
    drawn_gamma: float = 0.0
    split: tuple[Any, Penalty] | None = field(default=None, compare=False)  # the l2 weights and the rest


@dataclass(frozen=True)
class EControlDA(CompressingMethod[EControlState]):
    """EControl with dual averaging. An l2 penalty is treated as part of f, which keeps the linear rate.

    Parameters
    ----------
    compressor : str or Compressor
        Any contractive one.
    batch : int, optional
        The rows that each node samples in a step. By default gradients are exact.
    gamma : float or callable, optional
        The inverse step size gamma_t, or a function of the round that never falls. By default `rule` chooses it.
    eta : float, optional
        How strongly the accumulated error steers a message. By default the paper's value, but at most 1.
    weights : float or callable
        The weights a_t, or a function of the round.
    rule : {"practical", "paper"}
        The second takes the theorem's gamma.
    noise, radius, horizon : float, float, int
        sigma, |x0 - x*| and T, from which the theorem takes gamma if gradients are noisy.
    initial_step : bool
        Whether one exact step leads to x0.
    dense_start : bool
        Whether the first gradients are sent uncompressed.
    output : {"last", "virtual"}
        The second is the sampled virtual iterate that the theorem is about, and costs one more round.
    restarts : bool
        Whether the practical rule restarts in stages, with extrapolation, if gradients are exact.
    feedback : {"control", "classical", "unbiased"}
        For baselines: "classical" forgets the estimate each round, and "unbiased" undoes the compressor's shrinking.
    update : {"averaging", "prox"}
        For baselines: the second is a plain proximal step, with the l2 penalty in the prox.
    step_factor : float
        Multiplies the step size.
    precondition : bool
        Whether to centre and scale the columns inside the method. A setting in their units turns this off.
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
    restarts: bool = True
    feedback: str = "control"
    update: str = "averaging"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._choose("rule", "practical", "paper")
        self._choose("output", "last", "virtual")
        self._choose("feedback", "control", "classical", "unbiased")
        self._choose("update", "averaging", "prox")
        self._positive("gamma", "weights", "radius", "horizon")
        if self.noise and not (self.radius and self.horizon):
            raise InputError(f"{self.name}: a gamma for noisy gradients needs the radius and the horizon")
        if self.output == "virtual" and self.update == "prox":
            raise InputError(f"{self.name}: only dual averaging has virtual iterates")
        if self.feedback == "unbiased" and self.codec.omega(2) is None:
            raise InputError(f"{self.name} needs an unbiased compressor: randk, dither, natural or none")

    @property
    def _has_own_step(self) -> bool:
        return self.gamma is not None or bool(self.noise)

    def start(self, run: Run, point: np.ndarray) -> EControlState:
        self._check_batch(run.problem)
        centring = Centring.agree(run, self.preconditioned)
        run, point = centring.view(run), centring.inward(point)
        size, gamma, (ridge, penalty) = run.problem.size, 0.0, self._split(run)
        if self.gamma is None or self.initial_step:
            first_gamma, gamma = self._gammas(run, float(np.max(ridge)))
        if self.initial_step:
            gradient = exact_sum(run, self._evaluate(run, point, -1)[1], "refresh") + ridge * point
            point = penalty.prox(point - gradient / first_gamma, 1 / first_gamma)
        delta = self.codec.typical_delta(size)
        eta = default_eta(delta) if self.eta is None else self.eta
        stage = math.ceil(6 + 1.5 / delta)  # long enough for the estimates to catch up with a jump
        restarts = Restarts(stage, point, point, Guard(point)) if self._may_restart else None
        sums = [run.zeros() if self.output == "virtual" else np.zeros(0) for _ in range(2)]
        shared = (point, DualAverage.at(point), np.zeros(size), np.zeros(size))
        return EControlState(
            *shared, run.zeros(), run.zeros(), sums[0], sums[1], gamma, eta, centring, restarts, self.dense_start
        )

    def step(self, run: Run, state: EControlState) -> Report | None:
        run, t, x, report = state.centring.view(run), state.rounds, state.x, None
        ridge, penalty = state.split = state.split or self._split(run)
        weight = _at(self.weights, t)
        losses, gradients = self._evaluate(run, x, t)
        ends_stage = state.restarts is not None and t % state.restarts.length == 0
        loss = run.network.sum(losses[:, None], "adaptation") if ends_stage else None
        direction = self._exchange(run, state, gradients, weight) + ridge * x
        state.rounds += 1
        if ends_stage:
            report = Report(shared_objective(run, loss, x, "adaptation"), state.centring.outward(x))
            if self._restart(state, report.objective):
                return report
        gamma = self._gamma(state, t)
        if self.update == "averaging":
            state.x = state.average.step(direction, penalty, gamma, weight)
        else:
            origin = state.average.origin if ends_stage else x
            state.x, state.average.gamma = penalty.prox(origin - weight / gamma * direction, weight / gamma), gamma
        if self.output == "virtual":
            state.gradient_sums += weight * (gradients + ridge * x / run.network.nodes)
            if shared_coin(run.seed, t) < weight / state.average.weight_sum:
                state.drawn_sums, state.drawn_round = state.gradient_sums.copy(), t
                state.drawn_weight, state.drawn_gamma = state.average.weight_sum, gamma
        return report

    def candidate(self, run: Run, state: EControlState) -> Candidate:
        return Candidate(state.centring.outward(state.x))

    def final_point(self, run: Run, state: EControlState) -> np.ndarray | None:
        if self.output == "last":
            return None
        total = exact_sum(run, state.drawn_sums, "refresh")
        drawn = DualAverage(state.average.origin, total, state.drawn_weight, state.drawn_gamma)
        return state.centring.outward(drawn.point(self._split(state.centring.view(run))[1]))

    def step_rounds(self, run: Run) -> int:
        return self.exchanges + (self.output == "virtual")

    def step_work(self, run: Run, state: EControlState) -> float:
        return run.problem.work(self.batch or 0)

    def details(self, run: Run, state: EControlState) -> dict[str, Any]:
        drawn = {"drawn_round": state.drawn_round} if self.output == "virtual" else {}
        return {"gamma": state.average.gamma, "eta": state.eta, **drawn}

    @property
    def _may_restart(self) -> bool:
        as_in_paper = self.rule == "paper" or self.output == "virtual" or self.weights != 1 or self._has_own_step
        return self.restarts and not (as_in_paper or self.batch)

    def _split(self, run: Run) -> tuple[Any, Penalty]:
        return run.problem.penalty.split_ridge() if self.update == "averaging" else (0.0, run.problem.penalty)

    def _evaluate(self, run: Run, x: np.ndarray, t: int) -> Evaluation:
        return run.problem.evaluate(x, self.batch, run.keys(ROWS, t)) if self.batch else run.problem.evaluate(x)

    def _exchange(self, run: Run, state: EControlState, gradients: np.ndarray, weight: float) -> np.ndarray:
        """One round. Returns the estimate of the pooled gradient."""
        if state.sends_dense:
            state.errors[:], state.unsent[:], state.sends_dense = 0, 0, False
            state.estimates, state.estimate = gradients, exact_sum(run, gradients, "refresh")
            return state.estimate
        if self.feedback == "classical":
            state.estimates[:], state.estimate[:] = 0, 0
        wanted = _steered(gradients, state.estimates, state.errors, state.eta / weight)
        total = send_and_add(run, self.codec, wanted, state.rounds, "updates", 1.0, state.estimates)
        total = spread(run, total, state.unsent, self.codec.full_precision, "updates")
        _add_errors(state.errors, weight, state.estimates, gradients)
        state.estimate += total
        if self.feedback == "unbiased":
            return state.estimate + (self.codec.omega(total.size) or 0.0) * total
        return state.estimate

    def _restart(self, state: EControlState, objective: float) -> bool:
        """Begin a stage. True if the run went back to its best point, where this round's gradients are of no use."""
        assert state.restarts is not None
        factor, retreats = state.restarts.advance(state.x, objective)
        state.average, state.gamma = DualAverage.at(state.restarts.origin), state.gamma / factor
        if retreats:
            state.x, state.sends_dense = state.restarts.origin, True
        return retreats

    def _gamma(self, state: EControlState, t: int) -> float:
        if self.gamma is not None:
            return _at(self.gamma, t) / self.step_factor
        # Noise of unknown size calls for a gamma that grows like sqrt(t); weights above 1 for one that keeps pace.
        growth = math.sqrt(1 + t / 100) if self.batch and not self.noise else 1.0
        return max(state.average.gamma, state.gamma * growth * _at(self.weights, t) / self.step_factor)

    def _gammas(self, run: Run, ridge: float) -> tuple[float, float]:
        """The inverse step size of the initial step, and of the rest."""
        constants, size, nodes = pooled_constants(run), run.problem.size, run.network.nodes
        ell, omega = constants.root_mean_square, self.codec.omega(size)
        ratio = self.noise / (self.radius or 1)
        noisy = math.sqrt((self.horizon or 0) / nodes) * ratio
        first = max(2 * (constants.mean + ridge), math.sqrt(2 / nodes) * ratio)
        if self.rule == "paper":
            delta, ell = self.codec.delta(size), ell + ridge
            compressed = 17 * ((self.horizon or 0) * ell * ratio**2) ** (1 / 3) / delta ** (4 / 3)
            return first, max(24 * math.sqrt(2) * ell / delta, noisy, compressed)
        if self.feedback == "unbiased":
            exact = constants.mean + 2 * (omega or 0) * constants.largest / nodes
        else:  # random compressors reach their worst case
            exact = ell * max(1, (1 / 4 if omega is None else 1) / self.codec.typical_delta(size))
        sampling = constants.sample / self.batch / nodes if self.batch else 0.0
        return first, max(exact + sampling + ridge, noisy)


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
def _add_errors(errors: np.ndarray, a: float, estimates: np.ndarray, gradients: np.ndarray) -> None:
    for i in range(gradients.shape[0]):
        for j in range(gradients.shape[1]):
            errors[i, j] += a * (estimates[i, j] - gradients[i, j])
