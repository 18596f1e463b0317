"""An intercept for each of many sites costs one entry a row, and changes no result."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import thinwire
from thinwire.runtime.job import open_job
from thinwire.settings import Settings

SITES, ROWS = 60, 12


@pytest.mark.parametrize("form", ["arrays", "frames", "formula"])
def test_indicators_are_sparse(form):
    rng, site = np.random.default_rng(0), np.repeat(np.arange(SITES), ROWS)
    X = rng.normal(50, 3, size=(len(site), 2))
    y = X @ [1.0, -2.0] + site % 7 + rng.normal(size=len(site))
    nodes, model = [(X[site == at], y[site == at]) for at in range(SITES)], {"site_intercepts": True}
    if form != "arrays":
        nodes = [pd.DataFrame(own, columns=["a", "b"]).assign(y=target) for own, target in nodes]
        model |= {"target": "y"} if form == "frames" else {"formula": "y ~ a + b + a:b"}
    design = np.column_stack([X, *[X.prod(axis=1)] * (form == "formula"), np.eye(SITES)[site]])
    with open_job(nodes, Settings(**model)) as job:
        assert all(sparse.issparse(shard.X) and shard.X.nnz <= 4 * ROWS for shard in job.shards)
    result, expected = thinwire.fit(nodes, tol=1e-10, **model), np.linalg.lstsq(design, y)[0]
    assert result.converged and result.coef[:2] == pytest.approx(expected[:2], rel=1e-4)
    last = nodes[-1][0] if form == "arrays" else nodes[-1]
    assert result.predict(last, site=f"node {SITES - 1}") == pytest.approx(design[-ROWS:] @ expected, abs=1e-3)
