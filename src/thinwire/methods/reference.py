"""The reference point of variance-reduced methods, and the dense refresh of its gradient."""

from dataclasses import dataclass

import numpy as np

from thinwire.compression import Compressor
from thinwire.methods.base import shared_objective
from thinwire.protocols.compressed import dense_codec, send_and_add, spread_dense
from thinwire.protocols.run import Run

Refresh = tuple[np.ndarray | None, np.ndarray | None]


@dataclass
class Reference:
    """A refresh rides on a step's round: `send` before its gather, `receive` before its broadcast.

    It carries the change since the last refresh, so float32 costs no accuracy as the run converges.
    """

    point: np.ndarray
    refreshed: np.ndarray  # the point that `gradient` belongs to
    gradient: np.ndarray  # pooled, as broadcast
    node_gradients: np.ndarray
    sent: np.ndarray  # per node: the sum of its refreshes
    heard: np.ndarray  # coordinator: the sum of all refreshes
    stale: bool = True

    @classmethod
    def at(cls, run: Run, point: np.ndarray) -> "Reference":
        return cls(point, point, np.zeros(point.size), run.zeros(), run.zeros(), np.zeros(point.size))

    @staticmethod
    def bytes(compressor: Compressor, size: int) -> int:
        return dense_codec(compressor).message_bytes(size)

    def move(self, point: np.ndarray) -> None:
        self.point, self.stale = point, True

    def send(self, run: Run, compressor: Compressor) -> Refresh:
        losses, self.node_gradients = run.problem.evaluate(self.point)
        changes = self.node_gradients - self.sent
        total = send_and_add(run, dense_codec(compressor), changes, 0, "refresh", 1.0, self.sent)
        return total, run.network.sum(losses[:, None], "refresh")

    def receive(self, run: Run, compressor: Compressor, refresh: Refresh) -> float:
        """Update `gradient`, and return the objective at the point."""
        change, loss = refresh
        if change is not None:
            self.heard += change
            change = self.heard - self.gradient
        self.gradient = self.gradient + spread_dense(run, dense_codec(compressor), change, self.point.size, "refresh")
        self.refreshed, self.stale = self.point, False
        return shared_objective(run, loss, self.point, "refresh")
