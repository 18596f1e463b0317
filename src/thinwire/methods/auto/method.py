"""`auto` chooses among its methods, and hands a fit from one to another if it does not get on."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.methods.auto.newton.method import Newton, NewtonState
from thinwire.methods.auto.quasi_newton import QuasiNewton, QuasiNewtonState
from thinwire.methods.auto.tuning import TUNING
from thinwire.methods.auto.windows.method import Windows, WindowState, suits_windows
from thinwire.methods.base import Method, Report
from thinwire.network import Network
from thinwire.problem.losses import Loss
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.run import Run
from thinwire.protocols.setup import can_pool

NEWTON, QUASI_NEWTON, WINDOWS = Newton(), QuasiNewton(), Windows()
BY_STATE: dict[type, Method[Any]] = {NewtonState: NEWTON, QuasiNewtonState: QUASI_NEWTON, WindowState: WINDOWS}


@dataclass
class AutoState:
    current: NewtonState | QuasiNewtonState | WindowState
    steps: int = 0  # that the current method has taken
    rescues: int = 0  # by Newton's method
    newton_steps: int = 0


@dataclass(frozen=True)
class Auto(Method[AutoState]):
    """Newton steps on pooled Hessians for small models, and quasi-Newton steps from rounded gradients for large ones.

    Parameters
    ----------
    prefer : {None, "rounds", "bytes"}
        What to save. By default the problem's size decides.
    """

    name = "auto"
    network_kind = "any"
    needs = "gradient"
    default_max_rounds = 20_000
    schedules_checks = True

    prefer: str | None = None

    def __post_init__(self) -> None:
        if self.prefer not in (None, "rounds", "bytes"):
            raise InputError(f"prefer is rounds or bytes, not {self.prefer!r}")

    def pools_hessians(self, network: Network, loss: Loss, size: int, for_inference: bool, is_series: bool) -> bool:
        """Whether a fit begins with Newton's method. On a path, secant pairs carry over and beat it in bytes."""
        if self.prefer == "bytes" or loss.self_concordance == math.inf:
            return False
        is_series &= loss.target_kind != "survival"  # Cox has no proof in one round, and so they take 8 rounds a fit
        is_worthwhile = (size <= TUNING.small_hessian or for_inference) and not is_series
        return self.prefer == "rounds" or (is_worthwhile and can_pool(network, size))

    def preference_from_start(self, size: int) -> str | None:
        """Near the optimum two or three Hessians suffice, so they repay their bytes in larger models than usual."""
        return self.prefer or ("rounds" if size <= TUNING.warm_hessian else None)

    def wants_local_fits(self, network: Network, loss: Loss, size: int, for_inference: bool) -> bool:
        """Whether the set-up of a single fit should also sum the nodes' own quadratic models."""
        is_affordable = (size <= TUNING.most_fitted or for_inference) and can_pool(network, size)
        return is_affordable and self.pools_hessians(network, loss, size, for_inference, False)

    def looks_ahead(self, run: Run, point: np.ndarray, follows_window: bool = False) -> bool:
        """Whether a solve from this point opens a window of a path's strengths."""
        return self.prefer is None and suits_windows(run, point, follows_window)

    def start(self, run: Run, point: np.ndarray) -> AutoState:
        method = WINDOWS if self.looks_ahead(run, point) else self._choose_for(run, point)
        return AutoState(method.start(run, point))

    def restart(self, run: Run, state: AutoState, point: np.ndarray) -> AutoState:
        last = state.current
        is_window = isinstance(last, WindowState) and last.has_next
        is_window = is_window or self.looks_ahead(run, point, isinstance(last, WindowState))
        method: Method[Any] = WINDOWS if is_window else self._choose_for(run, point)
        is_same = method is _method_of(state)
        return AutoState(method.restart(run, state.current, point) if is_same else method.start(run, point))

    def step(self, run: Run, state: AutoState) -> Report | None:
        current = state.current
        if isinstance(current, NewtonState) and current.has_given_up:
            state.current, state.steps = QUASI_NEWTON.start(run, current.base), 0
        elif isinstance(current, WindowState) and current.is_closed and not current.proof(run.tol):
            state.current, state.steps = self._choose_for(run, current.start).start(run, current.start), 0
        elif isinstance(current, QuasiNewtonState) and _drags_on(run, state, current):
            state.current, state.rescues = (
                NEWTON.start(run, run.problem.penalty.project(current.base)),
                state.rescues + 1,
            )
        state.steps += 1
        state.newton_steps += _method_of(state) is NEWTON
        return _method_of(state).step(run, state.current)

    def candidate(self, run: Run, state: AutoState) -> Candidate:
        return _method_of(state).candidate(run, state.current)

    def details(self, run: Run, state: AutoState) -> dict[str, Any]:
        return {"newton_steps": state.newton_steps} if state.newton_steps else {}

    def step_rounds(self, run: Run) -> int:
        return run.network.round_trip

    def _choose_for(self, run: Run, point: np.ndarray) -> Method[Any]:
        problem, for_inference = run.problem.linear, run.summands is not None
        is_wanted = problem and self.pools_hessians(
            run.network, problem.loss, problem.size, for_inference, run.is_series
        )
        return NEWTON if is_wanted and _suits_newton(run, point != 0) else QUASI_NEWTON


def _method_of(state: AutoState) -> Method[Any]:
    return BY_STATE[type(state.current)]


def _suits_newton(run: Run, nonzero: np.ndarray) -> bool:
    """A user's penalty must have a conjugate, and the Hessian in the coordinates that cannot be left out must fit."""
    problem, penalty = run.problem.linear, run.problem.penalty
    if problem is None or problem.loss.self_concordance == math.inf or not penalty.has_conjugate:
        return False
    return can_pool(run.network, int(np.count_nonzero(nonzero | (penalty.thresholds(nonzero.shape) == 0))))


def _drags_on(run: Run, state: AutoState, current: QuasiNewtonState) -> bool:
    if state.steps < TUNING.rescue_steps * (1 + state.rescues) or state.rescues == TUNING.most_rescues:
        return False
    return state.steps >= int(np.count_nonzero(current.message.active)) and _suits_newton(run, current.message.active)
