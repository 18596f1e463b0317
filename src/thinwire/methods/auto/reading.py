"""What the coordinator has learnt about a point."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass
class Reading:
    x: np.ndarray
    gradient: np.ndarray
    active: np.ndarray
    known: np.ndarray  # where the gradient was rounded to about `precision`: the active set, or more in early rounds
    precision: float = 0.0
    sharpness: float = 0.0
    value: float = math.inf  # of the function being minimised
    objective: float = math.inf  # differs from it where a kinked loss is smoothed
    mismatch: float = 0.0  # there, the part of the duality gap that the rows' multipliers cause
    is_narrow: bool = False  # whether the gradient was renewed in the active set only
