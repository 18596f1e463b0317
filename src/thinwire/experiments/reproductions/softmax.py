"""The first paper's objective: mu log sum exp((a.x - b) / mu) + lambda |x|_1, with noisy gradients."""

from typing import Any

import numpy as np

from thinwire.methods import Auto, driver
from thinwire.network import LocalEngine, Network
from thinwire.problem.base import Problem, Smoothness
from thinwire.problem.evaluation import Evaluation
from thinwire.problem.penalties import ElasticNetPenalty
from thinwire.protocols.run import Run

MU, LAMBDA, SIZE, TERMS, VARIANCE = 0.1, 0.1, 200, 2048, 25.0


class Softmax(Problem):
    """Every node holds all of f. With a batch, each adds its own Gaussian noise, of `VARIANCE` over all coordinates."""

    description = "the softmax objective"
    has_prox = False

    def __init__(self, nodes: int, start: np.ndarray) -> None:
        generator = np.random.default_rng(0)
        self.a, self.b = generator.standard_normal((TERMS, SIZE)), generator.standard_normal(TERMS)
        self.nodes, self.size, self.start, self.penalty = nodes, SIZE, start, ElasticNetPenalty(LAMBDA)
        self.curvature, self.gradient_scale = 1 / MU, 1.0

    def evaluate(self, points: np.ndarray, batch: int = 0, keys: Any = None) -> Evaluation:
        scores = (self.a @ points - self.b) / MU
        shares = np.exp((scores - scores.max()).clip(-100))  # subnormal numbers would slow the product below
        value, gradients = MU * (scores.max() + np.log(shares.sum())), np.zeros((self.nodes, SIZE))
        if batch:
            gradients = np.random.default_rng(keys).normal(0, np.sqrt(VARIANCE / SIZE), gradients.shape)
        gradients += shares @ self.a / shares.sum()
        return Evaluation(np.full(self.nodes, value / self.nodes), gradients / self.nodes)

    def smoothness(self) -> Smoothness:
        bounds = np.full(self.nodes, (self.a**2).sum(axis=1).max() / MU / self.nodes)
        return Smoothness(bounds, 0 * bounds, bounds)


def softmax_run(nodes: int, start: np.ndarray) -> Run:
    return Run(Softmax(nodes, start), Network(LocalEngine(nodes)), tol=1e-9)


def softmax_optimum() -> tuple[np.ndarray, float]:
    run, method = softmax_run(1, np.zeros(SIZE)), Auto()
    progress = driver.solve(run, method, driver.begin(run, method), 3000)
    return progress.point, progress.objective
