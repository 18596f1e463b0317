"""What a method hands to the tests that end a fit."""

from dataclasses import dataclass

import numpy as np

from thinwire.protocols.tracked import TrackedSum


@dataclass
class Candidate:
    """A point that every process knows, with whatever the method can lend to its check."""

    point: np.ndarray
    slopes: np.ndarray | None = None  # row multipliers to build the dual point from, if not the loss's derivatives
    evaluation: tuple[np.ndarray, np.ndarray] | None = None  # each node's loss, and its gradient with those slopes
    tracked: TrackedSum | None = None  # gradients that the coordinator nearly knows; the check refines them
    coarse: np.ndarray | None = None  # rounding steps that suffice where the penalty has slack, and 0 elsewhere
    residual: float | None = None  # the method's own scale-free residual, where the problem has no gradient
    rough_objective: float = 0.0  # if given, the check is the short one
    is_foreseen: bool = False  # whether the method has seen already that the residual is small
