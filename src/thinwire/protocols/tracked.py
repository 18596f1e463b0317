"""A sum of vectors that change little: each node sends its rounded difference from what it sent before."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from thinwire._utils.errors import MessageError, NodeError
from thinwire._utils.jit import exact_kernel
from thinwire.compression.integers import (
    INTEGER_LIMIT,
    Reader,
    pack_scale,
    padded,
    read_integers,
    room_for,
    write_integers,
)
from thinwire.network import Network
from thinwire.network.fields import Counts, FixedPoint
from thinwire.protocols.forecast import LONG, Forecast
from thinwire.protocols.run import Run

THREADED_SIZE = 10_000
STEPS = "updates"  # the purpose of a method's own sums, whose first scalar is the loss
ATTEMPTS = 3  # at a masked sum; the last has room for any
ROUND_OFF_LIMIT = 2000  # times a typical gradient: beyond it, the float64 errors of earlier sums would show
_FAULTS = "it ends early", "a value is not finite", "its integers are cut short or out of range", "it is too long"


class Runs(NamedTuple):
    """The coordinates that a message carries, in runs that are coded apart."""

    places: np.ndarray  # if there are none, all coordinates in order
    ends: np.ndarray

    @classmethod
    def whole(cls, size: int) -> "Runs":
        return cls(np.zeros(0, np.uint32), np.array([size]))

    @classmethod
    def split(cls, fine: np.ndarray) -> "Runs":
        """The finely rounded coordinates, and then the others, whose differences are mostly zero."""
        if (count := int(np.count_nonzero(fine))) == len(fine):
            return cls.whole(count)
        return cls(
            np.concatenate([fine.nonzero()[0], (~fine).nonzero()[0]]).astype(np.uint32), np.array([count, len(fine)])
        )

    @property
    def first(self) -> "Runs":
        return Runs(self.places, self.ends[:1])


class Precision(NamedTuple):
    steps: np.ndarray  # to which each coordinate is rounded
    runs: Runs

    @classmethod
    def even(cls, size: int, step: float) -> "Precision":
        return cls(np.full(size, step), Runs.whole(size))


@dataclass
class TrackedSum:
    """On a tree a node stands for its whole subtree, so every link carries one vector, whatever the depth."""

    sent: np.ndarray  # per local node: its subtree's sum as its parent knows it
    heard: np.ndarray  # per local node that may have children: the sum of what they have sent
    round_off: float = 0.0  # on the coordinator: the sizes that `heard` has had, summed. Its float64 errors follow them
    forecast: Forecast | None = None  # under masks
    value: float = 0.0  # under masks, on the coordinator: the first scalar of the last step

    @classmethod
    def empty(cls, network: Network, size: int) -> "TrackedSum":
        parents = int(network.is_coordinator) if network.topology is None else len(network.local)
        forecast = Forecast.empty(size, network.is_coordinator) if network.is_masked else None
        return cls(np.zeros((len(network.local), size)), np.zeros((parents, size)), forecast=forecast)

    def copy(self) -> "TrackedSum":
        return TrackedSum(self.sent.copy(), self.heard.copy(), self.round_off, deepcopy(self.forecast), self.value)

    def rearranged(self, network: Network, take: Callable[[np.ndarray], np.ndarray]) -> "TrackedSum":
        """With the entries that `take` picks from each node's line, or zeros in their place."""
        sent = take(self.sent)
        return replace(self.empty(network, sent.shape[1]), sent=sent, heard=take(self.heard), round_off=self.round_off)

    def expect(self, largest: float) -> None:
        """In every process: about how much an entry will change at most before the next `update`, which saves bytes
        under masks. In a long vector, most entries are taken to change far less."""
        if self.forecast is not None:
            size = len(self.forecast.steps)
            typical = largest * (min(1 / 8, 1.5 / size**0.5) if size >= LONG else 1 / 4)
            self.forecast.extra, self.forecast.cause[:] = pack_scale(typical)[1], 0.0

    def error(self, network: Network, precision: Precision) -> np.ndarray:
        """The most by which the last sum is off."""
        return precision.steps * ((network.nodes - 1) / 2) + 2.0**-52 * self.round_off

    def needs_reset(self, scale: float) -> bool:
        """Whether huge vectors have passed, whose rounding errors now hide the digits of those of size `scale`."""
        return self.round_off > ROUND_OFF_LIMIT * scale and self.round_off > ROUND_OFF_LIMIT * self._largest()

    def reply(self, run: Run, message: bytes | None, purpose: str, move: float | None = None) -> bytes:
        """Broadcast the answer to an `update`. If the sum needs a reset, an empty message first tells every node.

        Under masks, the coordinator's `move` says how far the next vectors' point is from the last, in any units.
        """
        network, forecast = run.network, self.forecast
        if forecast is not None and message is not None:
            message = forecast.encode(move, abs(self.value)) + message
        is_reset = network.is_coordinator and self.needs_reset(run.problem.gradient_scale)
        if is_reset := not (received := network.broadcast(b"" if is_reset else message, purpose)):
            self.sent[:], self.heard[:], self.round_off = 0.0, 0.0, 0.0
            received = network.broadcast(message, purpose)
        if forecast is None:
            return received
        with network.reading(0):
            forecast.decode(reader := Reader(received), (run.problem.gradient_scale, run.problem.curvature))
        forecast.extra = np.inf if is_reset else 0.0
        return reader.rest()

    def share(self, run: Run, values: np.ndarray | None, count: int, purpose: str) -> np.ndarray:
        """`reply` with `count` float64 values."""
        message = None if values is None else np.asarray(values, np.float64).tobytes()
        return run.network.floats(self.reply(run, message, purpose), count)

    def update(
        self, network: Network, vectors: np.ndarray, scalars: np.ndarray, precision: Precision, purpose: str
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """On the coordinator: the sum of the vectors, within half a step for each other node, and of the scalars.

        A node whose numbers are too large to send reports that instead, and the scalars come back infinite.
        """
        if self.forecast is not None:
            return self._update_masked(network, vectors, scalars, precision, purpose)
        if not network.engine.is_trusted:
            _describe(network, vectors, scalars)
        code, totals = (precision.steps, *precision.runs), np.array(scalars, np.float64, order="C")

        def subtree(index: int) -> np.ndarray:
            return vectors[index] + self.heard[index] if index < len(self.heard) else vectors[index]

        def add(index: int, message: bytes) -> None:
            if not message:
                totals[index] += np.inf
                self.round_off = np.inf
            elif fault := _receive(padded(message), len(message), totals[index], self.heard[index], *code):
                raise MessageError(_FAULTS[fault - 1])

        def encode(index: int) -> bytes:
            words, length = _send(subtree(index), totals[index], self.sent[index], *code)
            return words.data.cast("B")[:length].tobytes()

        network.sum_encoded(encode, add, purpose, heavy=precision.runs.ends[-1] > THREADED_SIZE)
        if not network.is_coordinator:
            return None
        self.round_off += self._largest() if np.isfinite(totals[0]).all() else np.inf
        return subtree(0), totals[0]

    def _update_masked(
        self, network: Network, vectors: np.ndarray, scalars: np.ndarray, precision: Precision, purpose: str
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """The coordinator answers at once whether the totals fitted. If not, the nodes send them again, wider."""
        forecast, (places, ends), own = self.forecast, precision.runs, int(network.is_coordinator)
        assert forecast is not None
        places = places[: ends[-1]] if len(places) else np.arange(ends[-1])
        steps = precision.steps[places]
        with np.errstate(all="ignore"):
            levels = np.rint((vectors[:, places] - self.sent[:, places]) / steps)
        fits = (np.abs(levels) < INTEGER_LIMIT).all(axis=1) & np.isfinite(scalars).all(axis=1)
        fits[:own], levels[:own], levels[~fits] = True, 0, 0
        self.sent[:, places] += levels * steps
        for attempt in range(ATTEMPTS):
            room = forecast.room(places, steps, network.nodes, attempt)
            numbers = FixedPoint(np.array(scalars, float)[:, None], *forecast.window(network.nodes, attempt))
            numbers.values[:own] = 0
            inside = numbers.fits(network.nodes).all(axis=1)
            numbers.values[~inside] = 0
            faults = Counts(np.column_stack([~fits, fits & ~inside]))
            _describe(network, vectors, scalars)
            totals = network.sum_fields([*room.fields(levels.astype(np.int64)), numbers, faults], purpose)
            verdict = None
            if totals is not None:
                change, sums, (failed, outside) = room.read(*totals[:-2]), totals[-2][0] + scalars[0], totals[-1]
                is_wide, is_step = attempt or not forecast.value, purpose == STEPS and len(sums)
                is_narrow = not (is_wide or failed) and (outside or (is_step and not forecast.keeps_digits(sums[0])))
                verdict = b"?" if change is None or is_narrow else b""
            if not network.broadcast(verdict, purpose):
                break
        else:
            raise NodeError("the nodes' sums do not add up; run the same, unchanged release of thinwire everywhere")
        if totals is not None:
            self.heard[0, places] += change * steps
            self.round_off += np.inf if failed else self._largest()
            if purpose == STEPS or not forecast.steps.any():
                forecast.learn(places, change * steps)
            if is_step and np.isfinite(sums[0]) and not (failed or outside):
                self.value = float(sums[0])
        forecast.note(places, steps, int(ends[0]))
        return None if totals is None else (vectors[0] + self.heard[0], sums + (np.inf if failed or outside else 0.0))

    def _largest(self) -> float:
        return abs(float(self.heard[0, blas.idamax(self.heard[0])])) if self.heard.size else 0.0


def _describe(network: Network, vectors: np.ndarray, scalars: np.ndarray) -> None:
    """The vector itself says more to a reader than its rounded change."""
    contents = ("gradient", vectors.shape[1]), ("loss, and sums like it", scalars.shape[1])
    network.describe(*contents, numbers=lambda: np.append(vectors[0], scalars[0]))


@exact_kernel
def _send(
    vector: np.ndarray, scalars: np.ndarray, known: np.ndarray, steps: np.ndarray, places: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, int]:
    """The scalars, then the differences from `known` in whole steps, and the length; 0 if a number does not fit."""
    levels, fits = np.empty(ends[-1], np.int64), True
    words = np.empty(scalars.size + room_for(levels.size) + room_for(0) * ends.size, np.uint64)
    for i in range(scalars.size):
        words[i] = np.float64(scalars[i]).view(np.uint64)
        fits &= np.isfinite(scalars[i])
    for i in range(levels.size):
        j = np.uint64(places[i] if places.size else i)
        level = np.rint((vector[j] - known[j]) / steps[j])
        fits &= abs(level) < INTEGER_LIMIT
        levels[i] = level if abs(level) < INTEGER_LIMIT else 0
    if not fits:
        return words, 0
    length, first = 8 * scalars.size, 0
    for end in ends:
        _add(known, levels[first:end], steps, places, first)
        length, first = write_integers(words, length, levels[first:end]), end
    return words, length


@exact_kernel
def _receive(
    words: np.ndarray,
    length: int,
    totals: np.ndarray,
    known: np.ndarray,
    steps: np.ndarray,
    places: np.ndarray,
    ends: np.ndarray,
) -> int:
    """Add a message to `totals` and `known`. Returns 0, or the number of its fault."""
    at, first = 8 * totals.size, 0
    if at > length:
        return 1
    for i in range(totals.size):
        value = np.uint64(words[i]).view(np.float64)
        if not np.isfinite(value):
            return 2
        totals[i] += value
    for end in ends:
        levels, at = read_integers(words, at, length, end - first)
        if at < 0:
            return 3
        _add(known, levels, steps, places, first)
        first = end
    return 4 if at != length else 0


@exact_kernel
def _add(known: np.ndarray, levels: np.ndarray, steps: np.ndarray, places: np.ndarray, first: int) -> None:
    for i in range(levels.size):
        if not places.size:
            known[np.uint64(first + i)] += levels[i] * steps[np.uint64(first + i)]
        elif levels[i]:
            known[places[first + i]] += levels[i] * steps[places[first + i]]
