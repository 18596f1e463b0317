"""A data term that is no sum over rows: Cox's partial likelihood, with each node as a stratum."""

import numpy as np
import pytest
from statsmodels.duration.hazard_regression import PHReg

from thinwire import ElasticNetPenalty
from thinwire.methods import Auto
from thinwire.methods.driver import begin, solve
from thinwire.network import Network
from thinwire.network.engine import LocalEngine
from thinwire.problem.base import Problem
from thinwire.problem.evaluation import Evaluation
from thinwire.protocols.run import Run

RNG = np.random.default_rng(5)
X = RNG.normal(size=(3, 100, 6))
TIMES = RNG.exponential(np.exp(-X @ [1, -0.5, 0.3, 0, 0, 0]))
EVENTS = RNG.random(TIMES.shape) < 0.7
PEER = PHReg(TIMES.ravel(), X.reshape(300, 6), EVENTS.ravel(), strata=np.repeat(range(3), 100))


class Cox(Problem):
    description, is_nonnegative = "the partial likelihood", True
    size, start, curvature, gradient_scale = 6, np.zeros(6), 0.5, 0.3

    def __init__(self, penalty):
        self.penalty, latest_first = penalty, np.argsort(-TIMES)
        self.strata = [(X[node, order], EVENTS[node, order]) for node, order in enumerate(latest_first)]

    def evaluate(self, points, batch=0, keys=None):
        losses, gradients = [], []
        for (rows, events), x in zip(self.strata, np.broadcast_to(points, (3, 6)), strict=True):
            hazards = np.exp(rows @ x)
            at_risk = hazards.cumsum()
            losses.append(events @ np.log(at_risk / hazards))
            gradients.append(events @ ((hazards[:, None] * rows).cumsum(axis=0) / at_risk[:, None] - rows))
        return Evaluation(np.array(losses) / 300, np.array(gradients) / 300)


def fitted(penalty):
    run = Run(Cox(penalty), Network(LocalEngine(3)), tol=1e-6)
    return solve(run, Auto(), begin(run, Auto()))


@pytest.mark.parametrize("l1", [0.01, 0.1])
def test_with_a_penalty_it_gets_a_duality_gap(l1):
    found = fitted(ElasticNetPenalty(l1))
    assert found.stopped_by == "duality gap" and found.gap <= 1e-6
    score, active = PEER.score(found.point) / 300, found.point != 0
    assert score[active] == pytest.approx(l1 * np.sign(found.point[active]), abs=1e-4)
    assert (np.abs(score[~active]) <= l1).all()
    assert found.objective == pytest.approx(l1 * np.abs(found.point).sum() - PEER.loglike(found.point) / 300)


def test_without_one_it_reaches_the_estimate_of_statsmodels():
    found = fitted(ElasticNetPenalty())
    assert found.converged and found.point == pytest.approx(PEER.fit().params, abs=1e-4)
