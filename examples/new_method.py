"""A new method, EF21 with heavy-ball momentum, compared with the one that it extends.

python examples/new_method.py FILE OUT
mpiexec -n 2 python examples/new_method.py FILE OUT
"""

import sys
from dataclasses import dataclass

import numpy as np

import thinwire
from thinwire.methods import CompressingMethod, pooled_constants
from thinwire.protocols.certificate import Candidate
from thinwire.protocols.compressed import all_sum


@dataclass
class State:
    x: np.ndarray
    velocity: np.ndarray
    estimate: np.ndarray  # of the pooled gradient
    unsent: np.ndarray  # what rounding has kept out of the broadcasts
    estimates: np.ndarray  # of each local node's gradient
    h: float
    rounds: int = 0


@dataclass(frozen=True)
class HeavyBallEF21(CompressingMethod):
    name = "heavy-ball-ef21"
    momentum: float = 0.8

    def start(self, run, point):
        h = self.step_factor * self.codec.typical_delta(point.size) / pooled_constants(run).root_mean_square
        return State(point, *np.zeros((3, point.size)), run.zeros(), h)

    def step(self, run, state):
        _, gradients = run.problem.evaluate(state.x)  # a row for each node of this process
        sent, total = all_sum(run, self.codec, gradients - state.estimates, state.unsent, state.rounds)
        state.estimates += sent
        state.estimate += total
        x = run.problem.penalty.prox(state.x - state.h * state.estimate + self.momentum * state.velocity, state.h)
        state.x, state.velocity, state.rounds = x, x - state.x, state.rounds + 1

    def candidate(self, run, state):
        return Candidate(state.x)


if __name__ == "__main__":
    file, out = sys.argv[1:]
    found = thinwire.compare([file], [HeavyBallEF21(), "ef21"], loss="logistic", l1=0.01, l2=0.01, nodes=4, tune=3)
    found.save(out)
    if found.is_coordinator:  # under MPI, only the first rank has the byte counts
        print(found)
