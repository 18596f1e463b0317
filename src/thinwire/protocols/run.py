"""What every step of a run can reach."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from thinwire.network import Network
from thinwire.problem.base import Problem
from thinwire.streams import node_keys


class Summands(Protocol):
    """The sums that standard errors need beside the Hessian. A method may send them along with its last upload."""

    @property
    def depends_on_point(self) -> bool: ...

    @property
    def sizes(self) -> dict[str, int]:
        """The name and the length of each sum."""

    def at(self, point: np.ndarray) -> np.ndarray:
        """A line for each local node."""


@dataclass(frozen=True)
class Run:
    problem: Problem
    network: Network
    seed: int = 0
    tol: float = 1e-6
    rescales: bool = False  # whether a solve may change the centres and scales of the columns, and so its points
    summands: Summands | None = None  # if standard errors will follow
    is_series: bool = False  # whether it is one of many solves, as on a path
    ahead: Any = None  # on a path whose penalty only changes by a factor: that of each solve from this one on

    def keys(self, use: int, step: int, everyone: bool = False) -> np.ndarray:
        """The random streams of the local nodes, or of all nodes, for one use in one step."""
        nodes = range(self.network.nodes) if everyone else self.network.local
        return node_keys(self.seed, use, step, nodes.start, len(nodes))

    def zeros(self) -> np.ndarray:
        """A vector for each local node."""
        return np.zeros((len(self.network.local), self.problem.size))
