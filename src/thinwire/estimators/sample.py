"""The rows given to an estimator's `fit`, and the nodes that they belong to."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire.data import DataOptions, Rows, from_arrays, has_named_columns, pool_labels, split_rows
from thinwire.runtime.backends import Backend
from thinwire.settings import MAX_NODES


@dataclass(frozen=True)
class Sample:
    """This process's rows, in the user's order."""

    y: np.ndarray
    node: Any
    places: dict[str, np.ndarray]  # the rows of each local node, by its name

    @classmethod
    def divide(cls, y: np.ndarray, node: Any, nodes: int | None, backend: Backend) -> "Sample":
        """By the `node` of each row, or into runs of rows, which need no copy."""
        if node is not None and len(y):
            labels, owners = np.unique(node_labels(node, len(y)), return_inverse=True)
            parts = np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners))[:-1])
            return cls(y, node, dict(zip(map(str, labels), parts, strict=True)))
        count = backend.ranks if nodes is None else nodes
        if not (isinstance(count, Integral) and backend.ranks <= count <= MAX_NODES):
            raise InputError(f"nodes must be a whole number from {backend.ranks} to {MAX_NODES:,}, not {nodes!r}")
        names = [f"node {at}" for at in backend.share(int(count))]
        return cls(y, node, dict(zip(names, np.array_split(np.arange(len(y)), len(names)), strict=True)))

    def rows(self, X: Any, weights: Any, offset: Any, options: DataOptions) -> list[Rows]:
        """With several targets, these hold the first."""
        whole = from_arrays(X, self.y[:, 0] if self.y.ndim > 1 else self.y, weights, offset, options=options)
        if self.node is not None:
            return [whole.take(places) for places in self.places.values()]
        parts, nodes, copied = pool_labels([whole], options), len(self.places), has_named_columns(X)
        del whole  # the split can then reuse a table's memory
        return [replace(rows, name="") for rows in split_rows(parts, nodes, "contiguous", 0, range(nodes), copied)]

    def by_node(self, values: np.ndarray) -> list[np.ndarray]:
        return [values[places] for places in self.places.values()]


def node_labels(node: Any, rows: int) -> np.ndarray:
    labels = np.asarray(node)
    if labels.shape != (rows,):
        raise InputError(f"node must have one label for each of the {rows} rows, but its shape is {labels.shape}")
    return labels.astype(str) if labels.dtype == object else labels
