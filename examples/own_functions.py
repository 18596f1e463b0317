"""Objectives that are not linear models: `python examples/own_functions.py`."""

import numpy as np
from scipy.special import logsumexp, softmax

import thinwire

generator = np.random.default_rng(0)


def soft_maximum(a, b):
    """Gradient methods need each node's value and gradient."""
    return thinwire.LocalFunction(lambda x: logsumexp(a @ x - b), gradient=lambda x: softmax(a @ x - b) @ a)


def distance_to(centre, penalty):
    """DS-ADMM needs each node's value and prox, and a node may bring its own penalty."""

    def prox(v, step):
        return v + (centre - v) * step / max(step, np.linalg.norm(centre - v))

    return thinwire.LocalFunction(lambda x: np.linalg.norm(x - centre), prox=prox, penalty=penalty)


terms = [(generator.standard_normal((50, 20)), generator.standard_normal(50)) for _ in range(4)]
functions, l1 = [soft_maximum(*term) for term in terms], thinwire.ElasticNetPenalty(l1=0.3)
smooth = thinwire.minimize(functions, np.zeros(20), l1, method="econtrol-da", compressor="topk:0.25")

centres = generator.standard_normal((6, 3)) + np.array([3.0, 0.0, -2.0])
own = [thinwire.ElasticNetPenalty(l1=0.1 * node) for node in range(6)]
median = thinwire.minimize(list(map(distance_to, centres, own)), np.zeros(3), method="ds-admm", topology="ring")

for result in (smooth, median):
    print(f"{result.method}: objective {result.objective:.6f} after {result.rounds} rounds, by the {result.stopped_by}")
