"""The coordinator's message of each round, and its encoding."""

from dataclasses import dataclass
from enum import IntFlag

import numpy as np

from thinwire.compression.integers import Reader, pack_integers, pack_scale

RESTING_ERROR = 0.25  # how well the gradient of a coordinate that is not active is known, as a share of its threshold


class Flag(IntFlag):
    ACCEPT = 1  # the point just evaluated becomes the base of the next step
    BEST = 2  # it has the lowest objective so far
    CHECK = 4  # it should pass a check
    STAY = 8  # evaluate the base again
    ANCHOR = 16  # kinked losses: take the rows' slopes as the new multipliers
    STUCK = 32  # float64 allows no more progress
    _SWITCHES = 64


@dataclass
class Order:
    """What every node does next. The next point lies on a grid, so zeros are exact and nothing is left over."""

    flags: Flag
    precision: float  # the rounding step for the next gradients
    active: np.ndarray  # coordinates that may be non-zero, and whose gradients are wanted in that precision
    point: np.ndarray
    spacing: float = 1.0  # of the grid
    sharpness: float = 1.0  # with STAY: the curvature that smooths a kinked loss from now on

    def encode(self, base: np.ndarray, active: np.ndarray) -> bytes:
        """Relative to the base point and the active set that the nodes have."""
        switches = self.active != active
        flags = self.flags | (Flag._SWITCHES if switches.any() else 0)
        parts = [bytes([flags]), pack_scale(self.precision)[0]]
        if Flag._SWITCHES in flags:
            parts.append(pack_integers(-switches.astype(np.int64)))
        if Flag.STAY in flags:
            parts.append(pack_scale(self.sharpness)[0])
        else:
            levels = np.rint(self.point[self.active] / self.spacing) - np.rint(base[self.active] / self.spacing)
            parts += [pack_scale(self.spacing)[0], pack_integers(levels.astype(np.int64))]
        return b"".join(parts)

    @classmethod
    def decode(cls, message: bytes, base: np.ndarray, trial: np.ndarray, active: np.ndarray) -> "Order":
        reader = Reader(message)
        flags, precision = Flag(reader.byte()), reader.scale()
        base = trial if Flag.ACCEPT in flags else base
        if Flag._SWITCHES in flags:
            active = active ^ (reader.integers(len(active)) != 0)
        order = cls(flags, precision, active, base)
        if Flag.STAY in flags:
            order.sharpness = reader.scale()
        else:
            spacing, order.point = reader.scale(), np.zeros(len(base))
            order.point[active] = (np.rint(base[active] / spacing) + reader.integers(int(active.sum()))) * spacing
        reader.finish()
        return order
