"""The coordinator's message in each round of a window."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from thinwire._utils.errors import MessageError
from thinwire._utils.jit import exact_kernel
from thinwire.compression.integers import Reader, pack_integers, pack_scale

MAX_EXPONENT = 900  # of two, which keeps every rounding step within float64
OPENS, HAS_COORDINATES, HAS_HESSIAN, HAS_LINES = 4, 8, 16, 32  # flags, beside the action


class Next(IntEnum):
    EVALUATE = 0  # in the working set
    SCOUT = 1  # and some of the points coarsely in all coordinates
    CHECK = 2  # all points in all coordinates, with the sums for their proofs
    CLOSE = 3


@dataclass
class Window:
    """What to evaluate next. Arrays have a line for each strength, and a column for each of the `coordinates`."""

    coordinates: np.ndarray  # the working set, sorted. Every point is zero outside it
    points: np.ndarray  # constraints are applied to a copy
    is_fine: np.ndarray  # where a point may be non-zero, and its gradient is rounded to its precision
    exponents: np.ndarray  # of two: each strength's precision, and in a second line the spacing of its point's grid
    is_live: np.ndarray  # the strengths that move, and whose gradients are due
    coarse_error: float  # of all other gradients, over their thresholds
    next: Next = Next.EVALUATE
    hessian_precision: float = 0.0  # if a Hessian is due
    lines: np.ndarray | None = None  # if only these of it are
    opens: bool = False  # whether it follows another window, from whose last point all of its own have moved
    proofs: np.ndarray | None = None  # at the close: each strength's objective, and in a second line its gap

    def closed(self, proofs: np.ndarray | None = None) -> "Window":
        """Without `proofs`, none is proven."""
        proofs = np.ones((2, len(self.points))) if proofs is None else proofs
        return Window(*self._core(), Next.CLOSE, proofs=proofs)

    def spread(self, count: int) -> "Window":
        """A new window, with so many copies of the last point."""
        last = np.full(count, -1)
        copies = self.points[last], self.is_fine[last], self.exponents[:, last]
        return Window(self.coordinates, *copies, np.ones(count, bool), self.coarse_error)

    def on(self, coordinates: np.ndarray) -> "Window":
        """The same points in another working set."""
        places = places_in(self.coordinates, coordinates)
        return Window(coordinates, taken(self.points, places), taken(self.is_fine, places), *self._core()[3:])

    def encode(self, last: "Window", size: int) -> bytes:
        """Only what has changed. Points move to their grids, so that zeros are exact."""
        head, parts, last = self.next | self.opens * OPENS, [], last.spread(len(self.points)) if self.opens else last
        if self.opens:
            parts.append(pack_scale(self.coarse_error)[0])
        if self.proofs is not None:
            return b"".join(
                [bytes([head]), *parts, self.proofs[0].tobytes(), *(pack_scale(gap)[0] for gap in self.proofs[1])]
            )
        if self.coordinates is not last.coordinates:
            parts.append(_pack_mask(_mask(self.coordinates, size) ^ _mask(last.coordinates, size)))
            head, last = head | HAS_COORDINATES, last.on(self.coordinates)
        if self.hessian_precision:
            head, parts = head | HAS_HESSIAN, [*parts, pack_scale(self.hessian_precision)[0]]
        if self.lines is not None:
            head, parts = head | HAS_LINES, [*parts, _pack_mask(_mask(self.lines, len(self.coordinates)))]
        parts += [np.packbits(self.is_live).tobytes(), _pack_mask(self.is_fine ^ last.is_fine)]
        moves = _moves(last.points, self.points, self.is_fine, self.is_live, self.exponents[1])
        parts += [pack_integers((self.exponents - last.exponents).ravel()), pack_integers(moves)]
        return b"".join([bytes([head]), *parts])

    @classmethod
    def decode(cls, encoded: bytes, last: "Window", size: int, count: int) -> "Window":
        """`count` is the number of strengths, if it opens a window. Unchanged `coordinates` stay the same object."""
        reader = Reader(encoded)
        if (head := reader.byte()) >= 2 * HAS_LINES:
            raise MessageError("it asks for an unknown action")
        if head & OPENS:
            last = last.spread(count)
            last.coarse_error = reader.scale()
        if head & HAS_COORDINATES:
            last = last.on(np.flatnonzero(_mask(last.coordinates, size) ^ (reader.integers(size) != 0)))
        new, count = Window(*last._core(), Next(head % OPENS), opens=bool(head & OPENS)), len(last.points)
        new.hessian_precision = reader.scale() if head & HAS_HESSIAN else 0.0
        new.lines = np.flatnonzero(reader.integers(len(new.coordinates))) if head & HAS_LINES else None
        if new.next == Next.CLOSE:
            new.proofs = np.array([reader.floats(count), [reader.scale() for _ in range(count)]])
        else:
            new.is_live = np.unpackbits(np.frombuffer(reader.take(-(-count // 8)), np.uint8), count=count).view(bool)
            new.is_fine = last.is_fine ^ reader.integers(last.is_fine.size).astype(bool).reshape(last.is_fine.shape)
            new.exponents = last.exponents + reader.integers(2 * count).reshape(2, count)
            if np.abs(new.exponents).max() > MAX_EXPONENT:
                raise MessageError("a scale is out of range")
            moves = reader.integers(int(np.count_nonzero(new.is_fine[new.is_live])))
            new.points = _moved(last.points, moves, new.is_fine, new.is_live, new.exponents[1])
        reader.finish()
        return new

    def _core(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, float]:
        """What holds until a message changes it."""
        return self.coordinates, self.points, self.is_fine, self.exponents, self.is_live, self.coarse_error


def middle_of(chosen: np.ndarray) -> int:
    """The place of the middle one in a mask of strengths. A Hessian is taken at that of the unfinished ones."""
    return int(chosen.cumsum().searchsorted(np.count_nonzero(chosen) // 2 + 1)) if chosen.any() else 0


def places_in(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Where each of some coordinates is among the old, sorted ones; or -1."""
    places = old.searchsorted(new)
    return np.where(np.append(old, -1)[places] == new, places, -1)


def taken(values: np.ndarray, places: np.ndarray, blank: float = 0) -> np.ndarray:
    """The entries at some places of the last axis; `blank` for a place of -1."""
    return np.concatenate([values, np.full((*values.shape[:-1], 1), blank, values.dtype)], axis=-1).take(places, -1)


def _mask(coordinates: np.ndarray, size: int) -> np.ndarray:
    mask = np.zeros(size, bool)
    mask[coordinates] = True
    return mask


def _pack_mask(mask: np.ndarray) -> bytes:
    return pack_integers(-mask.ravel().astype(np.int64))


@exact_kernel
def _moves(old: np.ndarray, new: np.ndarray, is_fine: np.ndarray, is_live: np.ndarray, grids: np.ndarray) -> np.ndarray:
    moves, count = np.empty(new.size, np.int64), 0
    for k in range(grids.size):
        density = 2.0 ** -float(grids[k])
        for j in range(new.shape[1] * is_live[k]):
            moves[count] = np.rint(new[k, j] * density) - np.rint(old[k, j] * density)
            count += is_fine[k, j]
    return moves[:count]


@exact_kernel
def _moved(
    old: np.ndarray, moves: np.ndarray, is_fine: np.ndarray, is_live: np.ndarray, grids: np.ndarray
) -> np.ndarray:
    new, count = np.zeros(old.shape), 0
    for k in range(grids.size):
        spacing = 2.0 ** float(grids[k])
        for j in range(old.shape[1]):
            if is_fine[k, j]:
                new[k, j] = (np.rint(old[k, j] / spacing) + moves[count]) * spacing if is_live[k] else old[k, j]
                count += is_live[k]
    return new
