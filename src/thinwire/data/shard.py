"""One node's rows, ready for arithmetic."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Shard:
    """Finite float64 rows, in the columns that all nodes agreed on. The arrays may be the user's: never write to them.

    `X` is C-contiguous, or CSR with int32 indices that are in range and not repeated within a row.
    `y` holds numbers, or float32 positions in the agreed list of classes.
    """

    X: Any  # an ndarray or a csr_array
    y: np.ndarray
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None
    name: str = ""

    @property
    def row_weights(self) -> np.ndarray:
        return np.ones(len(self.y)) if self.weights is None else self.weights
