"""Targets that lie far out, held at a limit while a loss with straight tails is minimised.

While a prediction stays short of the limit, moving the target further out only adds a constant to the loss. That
constant would loosen a relative tolerance, and take the objective's digits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from thinwire.problem.losses import Loss
from thinwire.problem.rows import RowBlock


@dataclass
class Winsorised:
    """The local rows `far` hold targets that are `excess` short of the user's, until they are moved `further`."""

    rows: RowBlock
    loss: Loss
    far: np.ndarray
    excess: np.ndarray
    limit: float  # their first distance from the mean, the same in every process
    further: float = 0.0
    held: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the targets at that first distance

    def move(self, further: float) -> None:
        """Hold the targets this much beyond the limit, or where the user has them if that is nearer."""
        self.further = further
        self.rows.targets[self.far] = self.held + self.excess.clip(-further, further)

    @contextmanager
    def released(self) -> Iterator[None]:
        """With the user's targets in place."""
        further = self.further
        self.move(np.inf)
        try:
            yield
        finally:
            self.move(further)

    def sums(self, predictions: np.ndarray) -> np.ndarray:
        """Each node's count of held targets that a prediction comes near, and the loss that holding them saves."""
        rows, lines = self.rows, np.zeros((2, self.rows.starts[-1]))
        left = self.excess - self.excess.clip(-self.further, self.further)
        distances = np.sign(left) * (rows.targets - rows.offsets - predictions)[self.far]
        low, high = self.loss.slope_range(rows.targets[self.far])
        straight = 0.0 if self.loss.parameters[0] == np.inf else high  # where Huber's tail begins
        lines[0, self.far] = (left != 0) & (distances < straight + self.limit / 10)
        lines[1, self.far] = np.maximum(-low * left, -high * left)
        return np.column_stack([rows.node_sums(line) for line in lines])
