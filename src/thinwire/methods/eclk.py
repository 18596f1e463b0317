"""ECLK, error-compensated loopless Katyusha: "Error Compensated Distributed SGD Can Be Accelerated".

With s = 1 / (3 theta1 L1) and c = s mu_f / 2, each node draws rows and sends q = C(s g + e), where g is their
gradient at x less that at the reference point w, and keeps the rest in e. Then

    z+ = prox(s / (1 + c); (c x + z - sum(q) - s grad f(w)) / (1 + c));  y+ = x + theta1 (z+ - z)

With probability p, w becomes the old y, and the next round also refreshes its full gradient, uncompressed. Last,
x+ = theta1 z+ + theta2 w + (1 - theta1 - theta2) y+.
"""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.jit import exact_kernel
from thinwire.methods.base import CompressingMethod, Constants, Report, pooled_constants, ridge_convexity
from thinwire.methods.centring import Centring
from thinwire.methods.reference import Reference
from thinwire.methods.restarts import Guard
from thinwire.problem.penalties import Penalty
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.compressed import send_and_add, spread
from thinwire.protocols.run import Run
from thinwire.streams import ROWS, shared_coin

SMALLEST_DEFAULT_BATCH = 16
SHORTEST_SCHEDULE = 12  # refreshes before the schedule of theta1 may start again


@dataclass
class ECLKState:
    x: np.ndarray
    y: np.ndarray
    z: np.ndarray
    reference: Reference  # w and its gradient
    errors: np.ndarray  # per node: truth minus sent, with the factor s
    unsent: np.ndarray  # coordinator: what rounding has kept out of the broadcasts
    guard: Guard  # watches the objective at each w
    centring: Centring
    batch: int
    p: float
    mu: float
    mu_f: float
    smoothness: float  # L-hat, which the guard doubles
    theta1: float = 0.0
    theta2: float = 1 / 3
    s: float = 0.0
    refreshes: int = 0  # since the schedule of theta1 began
    rounds: int = 0
    split: tuple[Any, Penalty] | None = field(default=None, compare=False)  # the l2 weights in f, and psi


@dataclass(frozen=True)
class ECLK(CompressingMethod[ECLKState]):
    """Error-compensated loopless Katyusha: accelerated, variance-reduced steps from compressed minibatch gradients.

    Parameters
    ----------
    compressor : str or Compressor
        Any contractive one.
    batch : int, optional
        The rows that each node samples in a step; 0 is all. By default enough that noise at most halves the step.
    rule : {"practical", "paper"}
        The first has one knob, `smoothness`. The second takes the theorem's constants.
    smoothness : float, optional
        The inverse step size. By default it comes from the data.
    p : float, optional
        The probability of a refresh. By default refreshes cost no more bytes than the other messages.
    theta1, theta2 : float, optional
        The weights of z and w in x. By default theta1 is 2 / (j + 6) at the j-th refresh, down to the value for `mu`,
        and that schedule starts again when the objective rises. theta2 is 1/3.
    mu : float, optional
        The whole strong convexity; by default that of the l2 penalty.
    mu_f : float
        The part of it that is in f.
    ridge_in_f : bool
        Whether the l2 penalty is treated as part of f.
    guard : bool
        Whether to double `smoothness` if a run goes astray, and to lower the default one while it does well.
    step_factor : float
        Multiplies the step size.
    precondition : bool
        Whether to centre and scale the columns inside the method. A setting in their units turns this off.
    """

    name = "eclk"
    step_divisor: ClassVar[float] = 3  # s = 1 / (step_divisor theta1 L1)

    rule: str = "practical"
    smoothness: float | None = None
    p: float | None = None
    theta1: float | None = None
    theta2: float | None = None
    mu: float | None = None
    mu_f: float = 0.0
    ridge_in_f: bool = False
    guard: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._choose("rule", "practical", "paper")
        self._positive("smoothness", "p", "theta1")
        if (self.p or 0) > 1 or (self.theta1 or 1 / 3) + (1 / 3 if self.theta2 is None else self.theta2) > 1:
            raise InputError(f"{self.name}: neither p nor theta1 + theta2 may exceed 1")

    @property
    def _has_own_step(self) -> bool:
        return self.rule == "paper" or bool(self.smoothness or self.mu or self.mu_f)

    def start(self, run: Run, point: np.ndarray) -> ECLKState:
        centring = Centring.agree(run, self.preconditioned)
        run, point = centring.view(run), centring.inward(point)
        size, constants = run.problem.size, pooled_constants(run, exact=self.rule == "paper")
        ridge, convexity = run.problem.penalty.split_ridge()[0], ridge_convexity(run.problem)
        mu = convexity + self.mu_f if self.mu is None else self.mu
        batch = self._batch(run, constants)
        p = self.p or min(
            self.codec.typical_delta(size), self.codec.message_bytes(size) / Reference.bytes(self.codec, size)
        )
        sample = constants.sample / batch if batch else 0.0
        smoothness = constants.mean + sample / run.network.nodes + self.ridge_in_f * float(np.max(ridge))
        points = (point, point, point, Reference.at(run, point), run.zeros(), np.zeros(size), Guard(point), centring)
        state = ECLKState(*points, batch, p, mu, self.mu_f + self.ridge_in_f * convexity, self.smoothness or smoothness)
        if self.rule == "paper":
            self._follow_theorem(state, constants, sample, run.network.nodes, self.codec.delta(size))
        state.smoothness /= self.step_factor
        self._set_steps(state)
        return state

    def step(self, run: Run, state: ECLKState) -> Report | None:
        run = state.centring.view(run)
        problem, t, w = run.problem, state.rounds, state.reference
        if state.split is None:
            state.split = problem.penalty.split_ridge() if self.ridge_in_f else (0.0, problem.penalty)
        ridge, penalty = state.split
        state.rounds += 1
        refresh = w.send(run, self.codec) if w.stale else None
        if state.batch:
            problem.add_gradient_change(state.errors, state.s, state.x, w.point, state.batch, run.keys(ROWS, t))
        else:
            state.errors += state.s * (problem.evaluate(state.x).gradients - w.node_gradients)
        if self.ridge_in_f:
            state.errors += state.s * ridge * (state.x - w.point) / run.network.nodes
        total = send_and_add(run, self.codec, state.errors, t, "updates", -1.0, state.errors)
        objective = None if refresh is None else w.receive(run, self.codec, refresh)
        total = spread(run, total, state.unsent, self.codec.full_precision, "updates")
        report = None if objective is None else Report(objective, state.centring.outward(w.point))
        if objective is not None and self._diverged(run, state, objective):
            return report

        c, gradient = state.s * state.mu_f / 2, w.gradient + ridge * w.point if self.ridge_in_f else w.gradient
        inputs = _blend(1.0, state.z, -1.0, total, -state.s, gradient)
        z = penalty.prox((c * state.x + inputs) / (1 + c) if c else inputs, state.s / (1 + c))
        if shared_coin(run.seed, t) < state.p:
            w.move(state.y)
        state.y, state.z = _blend(1.0, state.x, state.theta1, z, -state.theta1, state.z), z
        if objective is not None:
            self._advance_schedule(state)
        state.x = _blend(state.theta1, state.z, state.theta2, w.point, 1 - state.theta1 - state.theta2, state.y)
        return report

    def candidate(self, run: Run, state: ECLKState) -> Candidate:
        """A proximal gradient step from the last refreshed point: no worse than it, and as sparse as the optimum."""
        w, step, penalty = state.reference, 1 / state.smoothness, state.centring.view(run).problem.penalty
        return Candidate(state.centring.outward(penalty.prox(w.refreshed - step * w.gradient, step)))

    def step_work(self, run: Run, state: ECLKState) -> float:
        return 2 * run.problem.work(state.batch) + state.p * run.problem.work()

    def details(self, run: Run, state: ECLKState) -> dict[str, Any]:
        return {"smoothness": state.smoothness, "batch": state.batch, "p": state.p, "theta1": state.theta1}

    def _batch(self, run: Run, constants: Constants) -> int:
        """Rounds cost more than rows, so by default draw enough rows that their noise does not shorten the step."""
        self._check_batch(run.problem)
        if self.batch is not None or constants.sample <= 1e-20 * constants.mean:
            return self.batch or 0
        enough = max(SMALLEST_DEFAULT_BATCH, constants.sample / constants.mean / run.network.nodes)
        return max(run.problem.min_batch, 1 if self.rule == "paper" else math.ceil(enough))

    def _follow_theorem(self, state: ECLKState, constants: Constants, sample: float, nodes: int, delta: float) -> None:
        sample, loss = max(sample, constants.largest), 1 - delta
        l2 = 4 * sample / nodes + 112 * loss * constants.largest / (9 * delta**2) + 56 * loss * sample / (9 * delta)
        state.smoothness, state.theta2 = max(l2, constants.mean), l2 / (3 * max(constants.mean, l2))
        if constants.mean <= l2 / state.p:
            state.theta1 = state.theta2 * min(1, math.sqrt(state.mu / (l2 * state.p)))
        else:
            state.theta1 = min(math.sqrt(state.mu / constants.mean), state.p / 3)

    def _set_steps(self, state: ECLKState) -> None:
        """Set theta1 and s, and keep the errors in step with s."""
        scheduled = 2 / (state.refreshes + 6)
        if self.rule == "practical" or not state.mu:
            steady = min(1, math.sqrt(state.mu / (state.smoothness * state.p))) / 3
            state.theta1 = steady if self.mu else max(steady, scheduled)
        state.theta1 = self.theta1 or state.theta1
        state.theta2 = state.theta2 if self.theta2 is None else self.theta2
        s = 1 / (self.step_divisor * state.theta1 * max(state.smoothness, state.mu / state.theta1))
        if s != state.s:
            state.errors *= s / (state.s or s)
            state.unsent *= s / (state.s or s)
            state.s = s

    def _advance_schedule(self, state: ECLKState) -> None:
        state.refreshes += state.rounds > 1
        free = self.mu is None and self.rule == "practical" and self.theta1 is None
        if free and state.guard.rose and state.refreshes > SHORTEST_SCHEDULE:
            state.refreshes, state.z = 0, state.y
        if free and self.guard and not self._has_own_step:
            state.smoothness /= state.guard.growth()
        self._set_steps(state)

    def _diverged(self, run: Run, state: ECLKState, objective: float) -> bool:
        """The guard: when it trips, start again from the best w with half the step."""
        ripple = 2 * SHORTEST_SCHEDULE + 3 / state.theta1  # refreshes that momentum alone may spend off the best
        if not (state.guard.trips(state.reference.point, objective, ripple) and self.guard):
            return False
        state.x = state.y = state.z = state.guard.best
        state.reference = Reference.at(run, state.guard.best)
        state.errors[:], state.unsent[:] = 0, 0
        state.smoothness, state.refreshes = 2 * state.smoothness, 0
        self._set_steps(state)
        return True


def _blend(a: float, u: np.ndarray, b: float, v: np.ndarray, c: float, w: np.ndarray) -> np.ndarray:
    """a u + b v + c w. A kernel takes longer to return an array than to fill a short one."""
    _fill(a, u, b, v, c, w, out := np.empty(len(u)))
    return out


@exact_kernel
def _fill(a: float, u: np.ndarray, b: float, v: np.ndarray, c: float, w: np.ndarray, out: np.ndarray) -> None:
    for j in range(u.size):
        out[j] = a * u[j] + b * v[j] + c * w[j]
