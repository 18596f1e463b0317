"""A new penalty, the reverse Huber function, under four methods.

python examples/new_penalty.py FILE OUT
mpiexec -n 2 python examples/new_penalty.py FILE OUT
"""

import sys
from dataclasses import dataclass

import numpy as np

import thinwire


@dataclass(frozen=True)
class ReverseHuber(thinwire.Penalty):
    """strength |w| up to the knee, and strength (w^2 + knee^2) / (2 knee) beyond it."""

    strength: float
    knee: float

    def value(self, w):
        return self.strength * np.sum(np.abs(w) + (np.abs(w) - self.knee).clip(0) ** 2 / (2 * self.knee))

    def prox(self, v, step):
        pull = step * self.strength
        return np.sign(v) * np.minimum((np.abs(v) - pull).clip(0), np.abs(v) / (1 + pull / self.knee))

    metric_prox = prox  # optional: the formula also takes a step per entry, which saves an inner loop

    def conjugate(self, low, high):  # optional: with it, fits are certified by a duality gap
        largest = np.maximum(-low, high)
        return self.knee / (2 * self.strength) * np.sum((largest**2 - self.strength**2).clip(0))


if __name__ == "__main__":
    file, out = sys.argv[1:]
    methods = ["auto", "econtrol-da", "eclk", "ds-admm"]
    found = thinwire.compare([file], methods, loss="logistic", penalty=ReverseHuber(0.01, knee=0.5), nodes=4)
    found.save(out)
    if found.is_coordinator:  # under MPI, only the first rank has the byte counts
        print(found)
