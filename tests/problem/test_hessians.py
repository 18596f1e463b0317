"""Gram matrices and their triangles, against plain NumPy."""

import numpy as np
import pytest
from scipy import sparse

from thinwire.data import Shard
from thinwire.problem import hessians
from thinwire.problem.rows import RowBlock


@pytest.mark.parametrize("width", [0, 1, 3, 7, 8, 9, 33, hessians.TILED_COLUMNS - 1, hessians.TILED_COLUMNS])
@pytest.mark.parametrize("form", [np.asarray, np.float32, sparse.csr_array])
def test_gram_matrices_of_every_shape(width, form):
    rng = np.random.default_rng(width)
    for count, stride in (0, 1), (1, 1), (31, 1), (1024, 1), (1100, 1), (2500, 3):
        X = np.float32(rng.normal(size=(count, width)) * (rng.random((count, width)) < 0.5)).astype(np.float64)
        weights, factors = rng.random(count), rng.normal(size=count) + 5 * (count == 1024)
        rows = RowBlock([Shard(form(X), np.zeros(count), weights)], True)
        rows.scaling[:] = rng.random(width) + 0.5, rng.normal(size=width)
        seen = np.column_stack([(X - rows.scaling[1]) * rows.scaling[0], np.ones(count)])[::stride]
        expected = stride * seen.T @ (seen * (weights * factors.clip(0))[::stride, None])
        for lines in np.arange(width + 1), np.flatnonzero(rng.random(width + 1) < 0.5):
            found = hessians.gram(rows, 0, factors, lines, stride)
            np.testing.assert_allclose(found, expected[np.ix_(lines, lines)], atol=1e-9)
            np.testing.assert_array_equal(hessians.triangle(found), found[np.tril_indices(len(lines))])
            np.testing.assert_array_equal(hessians.from_triangle(hessians.triangle(found)), found)


def test_equal_terms_do_not_drift():
    rows = RowBlock([Shard(np.ones((150_000, 0)), np.zeros(150_000), np.full(150_000, 0.1))], True)
    assert hessians.gram(rows, 0, np.ones(150_000), np.arange(1))[0, 0] == pytest.approx(15_000, rel=4e-15, abs=0)
