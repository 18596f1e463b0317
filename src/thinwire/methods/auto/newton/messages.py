"""The coordinator's message in each round of Newton's method."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from thinwire._utils.errors import MessageError
from thinwire.compression.integers import Reader, pack_integers, pack_scale


class Next(IntEnum):
    EVALUATE = 0
    EVALUATE_LAST = 1  # it may well be proven, so the statistics for standard errors go with it
    CHECK = 2  # the point just evaluated needs the general certificate; if that fails, evaluate
    PROVEN = 3
    HAND_OVER = 4  # to the quasi-Newton method, at the best point
    EVALUATE_GRADIENT = 5  # the step was so short that the last Hessian will do


@dataclass
class NewtonMessage:
    """The point to evaluate next, or the proven one."""

    point: np.ndarray
    coordinates: np.ndarray  # of the Hessian, sorted. The point is zero in all others
    precision: float = 0.0  # to which the Hessian is rounded; 0 for float64
    next: Next = Next.EVALUATE
    accepted: bool = False  # whether the point just evaluated is the best so far
    objective: float = 0.0  # of a proven point
    lower_bound: float = 0.0

    def encode(self) -> bytes:
        is_whole = len(self.coordinates) == len(self.point)
        parts = [bytes([self.next | self.accepted << 3 | is_whole << 4 | bool(self.precision) << 5])]
        if not is_whole:
            parts.append(pack_integers(-np.bincount(self.coordinates, minlength=len(self.point))))
        if self.precision:
            parts.append(pack_scale(self.precision)[0])
        figures = [self.objective, self.lower_bound] if self.next == Next.PROVEN else []
        return b"".join([*parts, np.append(self.point[self.coordinates], figures).tobytes()])

    @classmethod
    def decode(cls, message: bytes, size: int) -> "NewtonMessage":
        reader, point = Reader(message), np.zeros(size)
        if (flags := reader.byte()) & 7 > max(Next) or flags >> 6:
            raise MessageError("it asks for an unknown action")
        coordinates = np.arange(size) if flags & 16 else np.flatnonzero(reader.integers(size))
        precision = reader.scale() if flags & 32 else 0.0
        point[coordinates] = reader.floats(len(coordinates))
        figures = reader.floats(2 * (flags & 7 == Next.PROVEN)).tolist()
        reader.finish()
        return cls(point, coordinates, precision, Next(flags & 7), bool(flags & 8), *figures)
