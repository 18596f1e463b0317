"""Small problems, and stepping a method by hand."""

import copy

import numpy as np

import thinwire
from thinwire.experiments.harness import open_harness
from thinwire.settings import Settings


def make_shards(loss="squared", nodes=4, rows=12, width=8, seed=0):
    """Nodes whose own optima differ."""
    generator = np.random.default_rng(seed)
    truth, shards = generator.standard_normal(width) * (np.arange(width) % 2), []
    for _ in range(nodes):
        X = generator.standard_normal((rows, width))
        y = X @ (truth + generator.standard_normal(width))
        shards.append((X, y if loss == "squared" else np.sign(y)))
    return shards


def make_run(shards, method, seed=0, intercept=False, **settings):
    with open_harness(shards, Settings(intercept=intercept, **settings), "local") as harness:
        return harness.run(method, seed)


def states(run, method, steps):
    """A copy of the first state, and of the one after each step."""
    state = method.start(run, run.problem.start)
    yield copy.deepcopy(state)
    for _ in range(steps):
        method.step(run, state)
        yield copy.deepcopy(state)


def quadratic(centre, **more):
    """|x - centre|^2 / 2."""
    centre = np.atleast_1d(np.array(centre, float))
    parts = {"gradient": lambda x: x - centre, "prox": lambda v, t: (v + t * centre) / (1 + t), "smoothness": 1.0}
    return thinwire.LocalFunction(lambda x: np.sum((x - centre) ** 2) / 2, **parts | more)


def minimize_states(functions, size, l1, method, steps, **settings):
    """The state after each step of `thinwire.minimize`."""
    seen = []

    def keep(run, progress):
        seen.append(copy.deepcopy(progress.state))
        return len(seen) == steps

    penalty = thinwire.ElasticNetPenalty(l1)
    thinwire.minimize(functions, np.zeros(size), penalty, method=method, tol=1e-300, callback=keep, **settings)
    return seen
