"""What a method is: frozen settings, a state record of plain arrays, and a step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields
from functools import cached_property
from numbers import Integral, Real
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, get_args

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.certificate.verdict import Verdict
from thinwire.compression import Compressor, make_compressor
from thinwire.problem.base import Problem
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.run import Run

State = TypeVar("State")


class Report(NamedTuple):
    """An objective that a step learnt along the way."""

    objective: float  # in every process, unless `is_best` is given; then the coordinator's alone counts
    point: np.ndarray
    is_best: bool | None = None
    wants_check: bool = False
    is_stuck: bool = False
    multipliers: np.ndarray | None = None  # of a non-smooth loss, for each local row
    verdict: Verdict | None = None  # if the step itself has proven the point
    uploaded: tuple[Any, Any] | None = None  # then, on the coordinator: the totals of `run.summands`, and the Hessian


@dataclass(frozen=True)
class Method(ABC, Generic[State]):
    """Every process runs the same step on its own nodes, and talks only through `run.network`.

    The state is a dataclass of numbers, arrays, dicts of arrays and such dataclasses. Fields marked
    `compare=False` are caches that a step rebuilds when they are None, and are never saved.

    Attributes
    ----------
    name : str
        As in `method=NAME`.
    network_kind : {"star", "graph", "any"}
        What it runs on.
    needs : {"smooth", "prox", "gradient"}
        Lipschitz gradients; each node's prox; or any gradients, or else a non-smooth loss.
    default_max_rounds : int
        Its round limit, unless the user gives one.
    schedules_checks : bool
        Whether every step reports, and says when a check is worthwhile.
    exchanges : int
        The most rounds that a step takes.
    """

    name: ClassVar[str]
    network_kind: ClassVar[str] = "star"
    needs: ClassVar[str] = "smooth"
    default_max_rounds: ClassVar[int] = 200_000
    schedules_checks: ClassVar[bool] = False
    exchanges: ClassVar[int] = 1

    def __post_init__(self) -> None:
        for setting in fields(self):
            value, kinds = getattr(self, setting.name), get_args(setting.type) or (setting.type,)
            if (value is None and type(None) in kinds) or (callable(value) and len(kinds) > 1):
                continue
            if bool in kinds and value not in (False, True):
                raise InputError(f"{self.name}: {setting.name} is true or false, not {value!r}")
            for kind, accepted, noun in ((float, Real, "finite number"), (int, Integral, "whole number")):
                if kind in kinds and not (isinstance(value, accepted) and 0 <= float(value) < np.inf):
                    raise InputError(f"{self.name}: {setting.name} must be a {noun}, not negative: got {value!r}")

    @abstractmethod
    def start(self, run: Run, point: np.ndarray) -> State:
        """The state at a point that all processes know."""

    @abstractmethod
    def step(self, run: Run, state: State) -> Report | None:
        """Advance the state in place."""

    @abstractmethod
    def candidate(self, run: Run, state: State) -> Candidate:
        """The point to check and return, in every process."""

    def restart(self, run: Run, state: State, point: np.ndarray) -> State:
        """The state for a problem like the last one, such as the next on a path."""
        return self.start(run, point)

    def final_point(self, run: Run, state: State) -> np.ndarray | None:
        """A point to return in place of the best candidate."""
        return None

    def details(self, run: Run, state: State) -> dict[str, Any]:
        """Figures of the method's own, for the result."""
        return {}

    def step_rounds(self, run: Run) -> int:
        """The most rounds that a step takes on this network."""
        return self.exchanges

    def step_work(self, run: Run, state: State) -> float:
        """Roughly the entries that a step reads on one node; checks are spaced to cost a small share of it."""
        return run.problem.work()

    @property
    def preconditioned(self) -> bool:
        """Whether to centre and scale the columns. A step size of the user's own refers to the user's columns."""
        return True

    @classmethod
    def objection(cls, problem: Problem) -> str | None:
        """Why this method cannot solve the problem, if it cannot."""
        if cls.needs == "prox":
            return None if problem.has_prox else "needs each node's prox"
        if problem.has_own_penalties:
            return "takes one penalty for all nodes"
        if cls.needs == "smooth" and not problem.is_smooth:
            return "needs gradients with bounded curvature"
        return None if problem.has_gradient or problem.is_piecewise_linear else "needs gradients"

    def _choose(self, name: str, *choices: str) -> None:
        if getattr(self, name) not in choices:
            raise InputError(f"{self.name}: {name} is one of {', '.join(choices)}, not {getattr(self, name)!r}")

    def _positive(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) == 0:
                raise InputError(f"{self.name}: {name} must be positive")


@dataclass(frozen=True)
class TunableMethod(Method[State]):
    """A method with a step size. `step_factor` multiplies the step that its rule gives; `compare` tunes it."""

    step_settings: ClassVar[tuple[str, ...]] = ()  # positive settings in the units of the user's columns

    step_factor: float = field(default=1.0, kw_only=True)
    precondition: bool = field(default=True, kw_only=True)  # False keeps the user's columns, as the papers do

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("step_factor", *self.step_settings)

    @property
    def preconditioned(self) -> bool:
        return self.precondition and not self._has_own_step

    @property
    def _has_own_step(self) -> bool:
        """Whether a setting is in the units of the user's columns."""
        return any(getattr(self, name) is not None for name in self.step_settings)


@dataclass(frozen=True)
class CompressingMethod(TunableMethod[State]):
    """A method on a star that takes any contractive compressor, and exact or minibatch gradients."""

    compresses: ClassVar[bool] = True  # False for a setting that is defined by sending all

    compressor: str | Compressor = "topk:0.1"
    batch: int | None = None  # rows per node and step; 0 is all, and None the method's default

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.codec.omega(2**20) != 0 and not self.compresses:
            raise InputError(f"{self.name} is uncompressed by definition, so it takes no compressor")

    @cached_property
    def codec(self) -> Compressor:
        """`compressor` as an object."""
        return make_compressor(self.compressor)

    def _check_batch(self, problem: Problem) -> None:
        if self.batch and self.batch < problem.min_batch:
            raise InputError(f"{self.name}: a batch needs at least {problem.min_batch} rows here, not {self.batch}")


def takes_compressor(method: Method[Any] | type[Method[Any]]) -> bool:
    return getattr(method, "compresses", False)


@dataclass(frozen=True)
class Constants:
    """Smoothness as the papers define it, where f is the mean of n local functions, each n times a node's f_i."""

    mean: float  # an upper bound on that of f
    root_mean_square: float  # over the local functions
    largest: float  # over the local functions
    sample: float  # the largest over single rows
    trace: float  # the mean eigenvalue of the Hessian bound of f


def pooled_constants(run: Run, exact: bool = False) -> Constants:
    """Costs one round trip. The longest row's constant describes one row: unless `exact`, it is rounded."""
    own, network = run.problem.smoothness(), run.network
    # to the nearest power of two
    samples = own.samples if exact else np.ldexp(1.0 * (own.samples > 0), np.frexp(own.samples * 0.5**0.5)[1])
    sums = network.sum(np.column_stack([own.nodes, own.nodes**2, own.traces]), "setup")
    peaks = network.maximum(np.column_stack([own.nodes, samples]), "setup")
    both = network.share(None if sums is None or peaks is None else np.append(sums, peaks), 5, "setup")
    mean, squares, trace, largest, sample = np.maximum(both, 1e-30 * run.problem.curvature).tolist()
    return Constants(mean, (network.nodes * squares) ** 0.5, network.nodes * largest, network.nodes * sample, trace)


def objective_at(run: Run, point: np.ndarray, purpose: str = "measurement") -> float:
    """In every process. Costs a pass and one round trip."""
    loss = run.network.all_sum(run.problem.evaluate(point)[0][:, None], purpose)[0]
    return float(loss + run.problem.penalty.value(point))


def shared_objective(run: Run, loss: np.ndarray | None, point: np.ndarray, purpose: str) -> float:
    """The objective in every process, from the coordinator's total of the losses. It is never NaN."""
    objective = float(run.network.share(loss, 1, purpose)[0]) + run.problem.penalty.value(point)
    return objective if objective < np.inf else np.inf


def ridge_convexity(problem: Problem) -> float:
    """The strong convexity that the l2 penalty gives: an estimate, if some coordinate is free of it."""
    ridge = np.ravel(problem.penalty.split_ridge()[0])
    return float(ridge[ridge > 0].min()) if ridge.any() else 0.0
