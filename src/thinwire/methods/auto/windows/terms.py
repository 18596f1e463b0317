"""A path's penalty as arrays, which serve for all its strengths and for any set of coordinates."""

import math
from typing import NamedTuple

import numpy as np

from thinwire._utils.jit import kernel
from thinwire.problem.penalties import ElasticNetPenalty, Penalty

L1, L2, LOWER, UPPER, WEIGHTS, THRESHOLDS = range(6)  # the lines of a table. Weights are those within a group


class Terms(NamedTuple):
    """l1, l2, bounds and groups."""

    table: np.ndarray
    members: np.ndarray  # each coordinate's group, if there are groups; one outside all is a group of its own

    @classmethod
    def of(cls, penalty: Penalty, size: int) -> "Terms":
        base, members, weights = penalty.groups((size,)) or (penalty, None, np.zeros(size))
        assert isinstance(base, ElasticNetPenalty)
        table = np.vstack([base.table((size,)), weights, penalty.thresholds((size,))])
        if members is None:
            return cls(table, np.zeros(0, np.int64))
        return cls(table, _numbered(np.where(weights > 0, size + members, np.arange(size))))

    @property
    def typical_threshold(self) -> float:
        return math.sqrt(self.table[THRESHOLDS] @ self.table[THRESHOLDS] / max(self.table.shape[1], 1))

    def at(self, coordinates: np.ndarray) -> "Terms":
        members = _numbered(self.members[coordinates]) if len(self.members) else self.members
        return Terms(self.table.take(coordinates, axis=1), members)

    def by_group(self) -> tuple[np.ndarray, np.ndarray] | None:
        """If there are groups: the coordinates group by group, and where each group begins."""
        if not len(self.members):
            return None
        return self.members.argsort(kind="stable"), np.append(0, np.bincount(self.members).cumsum())

    def pulls(self, gradients: np.ndarray, ratios: np.ndarray) -> np.ndarray:
        """For each strength and coordinate: its gradient, or its group's, over the size at which it leaves zero."""
        return _pulls(self.table, self.members, gradients, ratios)

    def whole_groups(self, chosen: np.ndarray) -> np.ndarray:
        """A mask, or one for each strength, with the other members of the chosen groups."""
        if not len(self.members):
            return chosen
        lines = [np.bincount(self.members, line)[self.members] > 0 for line in np.atleast_2d(chosen)]
        return np.reshape(lines, chosen.shape)


def _numbered(labels: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_inverse=True)[1]


@kernel
def _pulls(table: np.ndarray, members: np.ndarray, gradients: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    pulls = np.empty(gradients.shape)
    for k in range(ratios.size):
        for j in range(table.shape[1]):
            size = max(-gradients[k, j] * (table[UPPER, j] > 0), gradients[k, j] * (table[LOWER, j] < 0), 0.0)
            pulls[k, j] = size / (ratios[k] * (table[L1, j] + table[WEIGHTS, j])) if table[THRESHOLDS, j] else np.inf
        squares = np.zeros(members.size)
        for j, group in enumerate(members):
            squares[group] += pulls[k, j] ** 2
        for j, group in enumerate(members):
            pulls[k, j] = np.sqrt(squares[group])
    return pulls
