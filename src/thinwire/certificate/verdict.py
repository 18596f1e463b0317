"""What a stopping test is, and what it finds."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from thinwire.problem.evaluation import Evaluation
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.run import Run
from thinwire.protocols.tracked import TrackedSum

Passed = Literal["duality gap", "optimality residual", "exact fit"]
GAP: Passed = "duality gap"
RESIDUAL: Passed = "optimality residual"
EXACT_FIT: Passed = "exact fit"
PURPOSE = "certificate"


class Verdict(NamedTuple):
    """What is known of a point. It is the same in every process, but for the columns of `separation`."""

    objective: float = np.inf
    lower_bound: float = -np.inf  # on the optimum
    passed: Passed | None = None
    is_provisional: bool = False  # whether it holds only if no huge cell hides the rest of a column
    separation: np.ndarray | None = None  # if rows were left out as separated: the directions that separate them
    is_attained: bool = False  # whether the proof also shows that no rows are separated
    is_shared: bool = False  # whether it was proven together with other strengths of a path

    @property
    def is_final(self) -> bool:
        """Whether no further test could change it."""
        return self.passed is not None or self.objective == np.inf


def judge(run: Run, objective: float, lower_bound: float) -> Verdict:
    """The verdict that an objective and a bound allow. An objective that is not finite fails."""
    if not objective < np.inf:
        return Verdict(np.inf, lower_bound)
    if objective - lower_bound <= run.tol * abs(objective):
        return Verdict(objective, lower_bound, GAP)
    return Verdict(objective, lower_bound, EXACT_FIT if objective <= run.problem.negligible else None)


@dataclass
class StoppingTest(ABC):
    """A conversation about one point. Every process makes the test, and applies it."""

    round_trips: ClassVar[int]  # the most that it takes

    run: Run
    candidate: Candidate
    evaluation: Evaluation  # at the candidate's point, with the dual variables to build a bound from
    tracked: TrackedSum  # the gradients that were sent before

    @abstractmethod
    def apply(self, known: Verdict) -> Verdict:
        """Add to what earlier tests have found."""


class Objective(StoppingTest):
    """Pools the objective. That is enough if it is zero, or near a bound from an earlier check."""

    round_trips = 1

    def apply(self, known: Verdict) -> Verdict:
        run = self.run
        loss = run.network.all_sum(self.evaluation.losses[:, None], PURPOSE)[0]
        return judge(run, float(loss + run.problem.penalty.value(self.candidate.point)), known.lower_bound)
