"""One node's rows, ready for arithmetic."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Shard:
    """Finite float64 or float32 rows, in the agreed columns. The arrays may be the user's: never write to them.

    `X` is C-contiguous, or CSR with int32 indices that are in range and not repeated within a row.
    `y` holds numbers, or float32 positions in the agreed list of classes. With survival times it is 1 for an
    event at `time`, and 0 for censoring. `strata` and `clusters` are codes from 0, which mean nothing to other nodes.
    """

    X: Any  # an ndarray or a csr_array
    y: np.ndarray
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None
    name: str = ""
    time: np.ndarray | None = None
    entry: np.ndarray | None = None  # before `time`: a row is at risk only after it
    strata: np.ndarray | None = None
    clusters: np.ndarray | None = None

    @property
    def row_weights(self) -> np.ndarray:
        return np.ones(len(self.y)) if self.weights is None else self.weights

    def take(self, rows: np.ndarray | slice) -> "Shard":
        """Some of the rows. Codes stay as they are, so some may no longer occur."""
        parts = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "name"}
        return replace(self, **{name: part[rows] for name, part in parts.items() if part is not None})
