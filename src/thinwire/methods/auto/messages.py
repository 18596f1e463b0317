"""The two halves of a round: the pooled evaluation that reaches the coordinator, and its step message."""

import math
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from thinwire._utils.errors import MessageError
from thinwire.compression.integers import Reader, pack_integers, pack_scale


@dataclass
class PooledEvaluation:
    """The sum of all nodes' evaluations at `x`."""

    x: np.ndarray
    gradient: np.ndarray
    is_fine: np.ndarray  # where the gradient was rounded finely: the active set, or more in early rounds
    value: float = math.inf  # of the function being minimised; infinite if a node's numbers were too large to send
    objective: float = math.inf  # differs from it where a non-smooth loss is smoothed
    multiplier_gap: float = 0.0  # there, the part of the duality gap that the rows' multipliers cause
    curvatures: Any = field(default=None, compare=False)  # of the coordinator's own rows


class Action(IntEnum):
    """What the nodes evaluate next."""

    STEP = 0  # a new point
    STEP_IN_SUBMATRIX = 1  # a new point, reading only the active columns
    REPEAT = 2  # the base again
    UPDATE_MULTIPLIERS = 3  # the base again, with the rows' dual variables as their new multipliers


class Check(IntEnum):
    """What happens before that evaluation."""

    NONE = 0
    FULL = 1  # a check of the point just evaluated
    ONE_ROUND = 2  # the one-round certificate of the new point
    GIVE_UP = 3  # float64 allows no more progress


@dataclass
class StepMessage:
    """The coordinator's answer. A new point lies on a grid, so zeros are exact and no rounding error is left over."""

    point: np.ndarray  # to evaluate next; constraints are applied to a copy
    active: np.ndarray  # the coordinates that may be non-zero, and whose gradients are wanted in full precision
    precision: float  # the rounding step for those gradients
    penalty_parameter: float  # of the method of multipliers
    action: Action = Action.STEP
    check: Check = Check.NONE
    accepted: bool = False  # whether the point just evaluated becomes the base of the next step
    is_best: bool = False  # whether it has the lowest objective so far
    spacing: float = 1.0  # of the grid
    objective: float | None = None  # for the one-round certificate: roughly that of the new point

    def encode(self, base: np.ndarray, last: "StepMessage") -> bytes:
        """Only what has changed since the `last` message, whose step began at `base`."""
        switches = self.active != last.active
        has_switches, base = bool(np.count_nonzero(switches)), last.point if self.accepted else base
        head = self.accepted | self.is_best << 1 | has_switches << 2 | self.check << 3 | self.action << 5
        parts = [bytes([head]), pack_scale(self.precision)[0]]
        if self.check == Check.ONE_ROUND:
            parts.append(pack_scale(self.objective or 0.0)[0])
        if has_switches:
            parts.append(pack_integers(-switches.astype(np.int64)))
        if self.action == Action.UPDATE_MULTIPLIERS:
            parts.append(pack_scale(self.penalty_parameter)[0])
        if self.action < Action.REPEAT:
            where = _index(self.active)
            levels = np.rint(self.point[where] / self.spacing) - np.rint(base[where] / self.spacing)
            parts += [pack_scale(self.spacing)[0], pack_integers(levels.astype(np.int64))]
        return b"".join(parts)

    @classmethod
    def decode(cls, encoded: bytes, base: np.ndarray, last: "StepMessage") -> "StepMessage":
        """The inverse of `encode`. An active set that has not changed stays the same object."""
        reader = Reader(encoded)
        if (head := reader.byte()) >> 5 >= len(Action):
            raise MessageError("it asks for an unknown action")
        base, action, check = last.point if head & 1 else base, Action(head >> 5), Check(head >> 3 & 3)
        new = cls(base, last.active, reader.scale(), last.penalty_parameter, action, check)
        new.accepted, new.is_best = bool(head & 1), bool(head & 2)
        if check == Check.ONE_ROUND:
            new.objective = reader.scale()
        if head & 4:
            new.active = last.active ^ (reader.integers(len(base)) != 0)
        if action == Action.UPDATE_MULTIPLIERS:
            new.penalty_parameter = reader.scale()
        if action < Action.REPEAT:
            new.spacing, new.point, where = reader.scale(), np.zeros(len(base)), _index(new.active)
            levels = np.rint(base[where] / new.spacing)
            new.point[where] = (levels + reader.integers(len(levels))) * new.spacing
        reader.finish()
        return new


def _index(mask: np.ndarray) -> np.ndarray | slice:
    """The quickest index for a mask."""
    return slice(None) if np.count_nonzero(mask) == len(mask) else mask.nonzero()[0]
