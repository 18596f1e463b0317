"""What one pass over a process's nodes finds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(slots=True)
class Evaluation:
    """The data terms at a point. It unpacks as `losses, gradients`.

    Attributes
    ----------
    losses, gradients : ndarray
        A value, and a row, for each local node.
    duals, curvatures, predictions : ndarray or None
        For each local row, where the pass was asked to keep them: the loss's first and second derivative in the
        row's prediction, and that prediction.
    """

    losses: np.ndarray
    gradients: np.ndarray
    duals: Any = None
    curvatures: Any = None
    predictions: Any = None

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter((self.losses, self.gradients))

    def __getitem__(self, place: int) -> np.ndarray:
        return (self.losses, self.gradients)[place]
