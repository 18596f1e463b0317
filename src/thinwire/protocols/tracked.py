"""A sum of vectors that change little: each node sends its rounded difference from what it sent before."""

from dataclasses import dataclass

import numpy as np

from thinwire.compression.integers import INTEGER_LIMIT, Reader, pack_integers
from thinwire.jit import exact_kernel
from thinwire.network import Inbox, Network

THREADED_SIZE = 10_000


Runs = tuple[np.ndarray, ...]  # coordinates that are coded together; one empty array stands for all
ONE_RUN: Runs = (np.zeros(0, np.int64),)


def split_runs(fine: np.ndarray) -> Runs:
    """Code the finely rounded coordinates apart from the others, whose differences are mostly zero."""
    return ONE_RUN if fine.all() else (np.flatnonzero(fine), np.flatnonzero(~fine))


@dataclass
class Precision:
    steps: np.ndarray  # to which each coordinate is rounded
    runs: Runs = ONE_RUN

    @property
    def counts(self) -> list[int]:
        return [len(self.steps)] if len(self.runs) == 1 else [len(run) for run in self.runs]


@dataclass
class TrackedSum:
    """On a tree a node stands for its whole subtree, so every link carries one vector, whatever the depth."""

    sent: np.ndarray  # per local node: its subtree's sum as its parent knows it
    heard: np.ndarray  # per local node that may have children: the sum of what they have sent

    @classmethod
    def empty(cls, network: Network, size: int) -> "TrackedSum":
        parents = int(network.is_coordinator) if network.topology is None else len(network.local)
        return cls(np.zeros((len(network.local), size)), np.zeros((parents, size)))

    def copy(self) -> "TrackedSum":
        return TrackedSum(self.sent.copy(), self.heard.copy())

    def extrapolate(self, earlier: "TrackedSum", factors: np.ndarray) -> None:
        """Continue the change since `earlier`, by a factor for each coordinate. Every process must do the same."""
        self.sent += factors * (self.sent - earlier.sent)
        self.heard += factors * (self.heard - earlier.heard)

    def update(
        self, network: Network, vectors: np.ndarray, scalars: np.ndarray, precision: Precision, purpose: str
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """On the coordinator: the sum of the vectors, within half a step for each other node, and of the scalars.

        A node whose numbers are too large to send reports that instead, and the scalars come back infinite.
        """

        def subtree(index: int, inbox: Inbox) -> tuple[np.ndarray, np.ndarray]:
            totals = scalars[index].copy()
            for child, message in inbox.items():
                with network.reading(child):
                    totals += self._receive(index, message, len(totals), precision)
            return vectors[index] + self.heard[index] if inbox else vectors[index], totals

        def send(index: int, inbox: Inbox) -> bytes:
            vector, totals = subtree(index, inbox)
            runs = [
                _round(vector, self.sent[index], precision.steps, run, count)
                for run, count in zip(precision.runs, precision.counts, strict=True)
            ]
            if not (np.isfinite(totals).all() and all(fits for _, fits in runs)):
                return b""
            for run, (levels, _) in zip(precision.runs, runs, strict=True):
                _add(self.sent[index], levels, precision.steps, run)
            return b"".join([totals.tobytes(), *(pack_integers(levels) for levels, _ in runs)])

        inbox = network.fold(send, purpose, heavy=vectors.shape[1] > THREADED_SIZE)
        return None if inbox is None else subtree(0, inbox)

    def _receive(self, index: int, message: bytes, scalars: int, precision: Precision) -> np.ndarray | float:
        if not message:
            return np.inf
        reader = Reader(message)
        totals = reader.floats(scalars)
        for run, count in zip(precision.runs, precision.counts, strict=True):
            _add(self.heard[index], reader.integers(count), precision.steps, run)
        reader.finish()
        return totals


@exact_kernel
def _round(
    vector: np.ndarray, known: np.ndarray, steps: np.ndarray, places: np.ndarray, count: int
) -> tuple[np.ndarray, bool]:
    """Differences in whole steps at `places` (at all `count` coordinates if there are none), and whether they fit."""
    levels, fits = np.empty(count, np.int64), True
    for i in range(count):
        j = np.uint64(places[i] if places.size else i)
        level = np.rint((vector[j] - known[j]) / steps[j])
        fits &= abs(level) < INTEGER_LIMIT
        levels[i] = level if abs(level) < INTEGER_LIMIT else 0
    return levels, fits


@exact_kernel
def _add(known: np.ndarray, levels: np.ndarray, steps: np.ndarray, places: np.ndarray) -> None:
    for i in range(levels.size):
        j = np.uint64(places[i] if places.size else i)
        known[j] += levels[i] * steps[j]
