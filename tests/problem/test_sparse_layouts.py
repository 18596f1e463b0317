"""Copies of sparse rows, against SciPy and against the rows themselves."""

import numpy as np
import pytest
from scipy import sparse

from thinwire.data import Shard
from thinwire.data.rows import sparse_rows
from thinwire.problem.rows import RowBlock


def ragged(rng, rows, width, are_ones=False, dtype=np.float64):
    """Rows of very unequal lengths, some of them empty."""
    values = np.ones((rows, width)) if are_ones else rng.normal(size=(rows, width))
    X = sparse.csr_array(values * (rng.random((rows, width)) < rng.random((rows, 1)) ** 3), dtype=dtype)
    return Shard(sparse_rows(X.data, X.indices, X.indptr, width), rng.choice([-1.0, 1.0], rows))


@pytest.mark.parametrize("share", [0, 0.3, 1])
@pytest.mark.parametrize("are_ones", [False, True])
def test_a_submatrix_holds_the_columns_that_scipy_takes(share, are_ones):
    rng = np.random.default_rng(0)
    shards, wanted = [ragged(rng, rows, 40, are_ones) for rows in (50, 0, 1)], rng.random(41) < share
    for whole, part in zip(shards, RowBlock(shards, True).submatrix(wanted).rows.shards, strict=True):
        assert np.array_equal(part.X.toarray(), whole.X.toarray()[:, wanted[:40]])
