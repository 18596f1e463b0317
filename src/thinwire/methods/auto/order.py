"""The coordinator's message of each round, and its encoding."""

from dataclasses import dataclass

import numpy as np

from thinwire._utils.jit import exact_kernel
from thinwire.compression.integers import Reader, pack_integers, pack_scale

RESTING_ERROR = 0.25  # how well the gradient of a coordinate that is not active is known, as a share of its threshold

# An order's flags.
ACCEPT = 1  # the point just evaluated becomes the base of the next step
BEST = 2  # it has the lowest objective so far
CHECK = 4  # it should pass a check
NARROW = 8  # the next evaluation may skip the coordinates that are not active
STAY = 16  # evaluate the base again
ANCHOR = 32  # kinked losses: take the rows' slopes as the new multipliers
_SWITCHES = 64  # the active set changes
_RARE = 128  # a second byte of flags follows
SHORT = 256  # with CHECK: check the next point instead, in the short way
HESSIAN = 1024  # with STAY: add the Hessian in the active coordinates to the next message
STUCK = 2048  # float64 allows no more progress


@dataclass
class Order:
    """What every node does next. The next point lies on a grid, so zeros are exact and nothing is left over."""

    flags: int
    precision: float  # the rounding step for the next gradients
    active: np.ndarray  # coordinates that may be non-zero, and whose gradients are wanted in that precision
    point: np.ndarray
    spacing: float = 1.0  # of the grid
    sharpness: float = 1.0  # with STAY: the curvature that smooths a kinked loss from now on
    objective: float = 0.0  # with SHORT: roughly the next point's

    def encode(self, base: np.ndarray, active: np.ndarray) -> bytes:
        """Relative to the base point and the active set that the nodes have."""
        flags, parts = self.flags, [pack_scale(self.precision)[0]]
        if flags & SHORT:
            parts.append(pack_scale(self.objective)[0])
        if self.active is not active and np.count_nonzero(switches := self.active != active):
            flags |= _SWITCHES
            parts.append(pack_integers(-switches.astype(np.int64)))
        if flags & STAY:
            parts.append(pack_scale(self.sharpness)[0])
        else:
            parts += [pack_scale(self.spacing)[0], pack_integers(_levels(self.point, base, self.active, self.spacing))]
        return b"".join([bytes([flags]) if flags < _RARE else (flags | _RARE).to_bytes(2, "little"), *parts])

    @classmethod
    def decode(cls, message: bytes, base: np.ndarray, trial: np.ndarray, active: np.ndarray) -> "Order":
        reader = Reader(message)
        flags = reader.byte()
        flags |= reader.byte() << 8 if flags & _RARE else 0
        order = cls(flags, reader.scale(), active, trial if flags & ACCEPT else base)
        if flags & SHORT:
            order.objective = reader.scale()
        if flags & _SWITCHES:
            order.active = active ^ (reader.integers(len(active)) != 0)
        if flags & STAY:
            order.sharpness = reader.scale()
        else:
            order.spacing, levels = reader.scale(), reader.integers(int(np.count_nonzero(order.active)))
            order.point = _moved(order.point, levels, order.active, order.spacing)
        reader.finish()
        return order


@exact_kernel
def _levels(point: np.ndarray, base: np.ndarray, active: np.ndarray, spacing: float) -> np.ndarray:
    """The whole steps of the grid from the base to the point, in the active coordinates."""
    levels, count = np.empty(point.size, np.int64), 0
    for j in range(point.size):
        if active[j]:
            levels[count], count = np.rint(point[j] / spacing) - np.rint(base[j] / spacing), count + 1
    return levels[:count]


@exact_kernel
def _moved(base: np.ndarray, levels: np.ndarray, active: np.ndarray, spacing: float) -> np.ndarray:
    point, count = np.zeros(base.size), 0
    for j in range(base.size):
        if active[j]:
            point[j], count = (np.rint(base[j] / spacing) + levels[count]) * spacing, count + 1
    return point
