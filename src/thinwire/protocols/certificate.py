"""What a method hands to the tests that end a fit."""

from dataclasses import dataclass

import numpy as np

from thinwire.problem.evaluation import Evaluation
from thinwire.protocols.tracked import TrackedSum


@dataclass
class Candidate:
    """A point that every process knows, with whatever the method can lend to its check. Only `point` is needed."""

    point: np.ndarray
    duals: np.ndarray | None = None  # the rows' multipliers, to build the dual point from in place of derivatives
    evaluation: Evaluation | None = None  # at the point, with its dual variables
    tracked: TrackedSum | None = None  # gradients that the coordinator nearly knows; the check refines them
    coarse: np.ndarray | None = None  # rounding steps that suffice where the penalty has slack, and 0 elsewhere
    residual: float | None = None  # the method's own scale-free residual, where the problem has no gradient
    expected_objective: float | None = None  # roughly; it asks for the one-round certificate
    has_small_residual: bool = False  # whether the method has seen that already

    @property
    def multipliers(self) -> np.ndarray | None:
        """The rows' dual variables, from wherever the candidate has them."""
        return self.evaluation.duals if self.duals is None and self.evaluation else self.duals
