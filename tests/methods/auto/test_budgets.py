"""Quasi-Newton rounds and bytes on generated problems. Each budget is about a tenth above what the method takes."""

import numpy as np
import pytest
from oracle import make_rows, shards
from scipy import sparse

import thinwire

EVEN, NO_ROWS = (0.25, 0.5, 0.75), (0, 0.3, 0.6)
CASES = {  # rows, columns, loss, cuts, settings
    "tall lasso": (3000, 40, "squared", EVEN, {"l1": 0.01}),
    "tall logistic": (3000, 40, "logistic", EVEN, {"l2": 1e-3}),
    "coordinator without rows": (3000, 40, "logistic", NO_ROWS, {"l1": 3e-3}),
    "counts": (3000, 20, "poisson", EVEN, {"l2": 1e-3}),
    "classes": (3000, 20, "multinomial", EVEN, {"l2": 1e-4}),
    "groups": (2000, 40, "huber:0.8", EVEN, {"group_l1": 0.02, "groups": np.arange(40) // 4}),
    "bounds": (2000, 20, "squared-hinge", EVEN, {"l2": 0.01, "lower": -0.1, "upper": 0.1}),
    "ball": (2000, 20, "squared", EVEN, {"l1_ball": 1.0}),
    "hinge": (1000, 10, "hinge", EVEN, {"l2": 0.01}),
    "wide lasso": (150, 900, "squared", EVEN, {"l1": 0.5}),
    "wide ridge": (150, 900, "squared", EVEN, {"l2": 0.5}),
    "sparse l1": (4000, 3000, "logistic", EVEN, {"l1": 1e-3}),
    "sparse l2": (4000, 3000, "logistic", EVEN, {"l2": 1e-3}),
    "path": (2000, 20, "logistic", EVEN, {"alphas": 20}),
}
BUDGETS = {
    "tall lasso": (13, 953),
    "tall logistic": (14, 944),
    "coordinator without rows": (32, 1850),
    "counts": (14, 641),
    "classes": (14, 1210),
    "groups": (16, 1080),
    "bounds": (11, 575),
    "ball": (10, 496),
    "hinge": (84, 3800),
    "wide lasso": (45, 11700),
    "wide ridge": (77, 118000),
    "sparse l1": (16, 7660),
    "sparse l2": (19, 35200),
    "path": (137, 5490),
}


def like_words(rows, width, rng):
    """Sparse rows whose columns' frequencies follow a power law."""
    columns = (width ** rng.random(20 * rows)).astype(int) - 1
    X = sparse.csr_array((rng.random(20 * rows), (np.arange(rows).repeat(20), columns)), (rows, width))
    return X, np.sign(X @ rng.normal(size=width) + rng.logistic(size=rows))


def cost(name):
    """The mean over several seeds, so that another processor's last bits cannot decide the test."""
    (rows, width, loss, cuts, given), results = CASES[name], []
    for seed in range(5):
        is_sparse, fit = name.startswith("sparse"), thinwire.path if name == "path" else thinwire.fit
        X, y = like_words(rows, width, np.random.default_rng(seed)) if is_sparse else make_rows(loss, seed, rows, width)
        results.append(fit(shards(X, y, cuts=cuts), loss=loss, prefer="bytes", **given))
    assert all(result.converged for result in results)
    return np.mean([(result.rounds, result.bytes_per_link) for result in results], axis=0)


@pytest.mark.parametrize("name", CASES)
def test_rounds_and_bytes(name):
    rounds, size = cost(name)
    assert rounds <= BUDGETS[name][0] and size <= BUDGETS[name][1]
