import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit

from thinwire.data import Shard
from thinwire.problem import many_points
from thinwire.problem.losses import Logistic
from thinwire.problem.rows import RowBlock


@pytest.mark.parametrize("kind", [np.float64, np.float32])
@given(
    seed=st.integers(0, 10**6), count=st.integers(1, 19), width=st.sampled_from([1, 7, 300]), intercept=st.booleans()
)
def test_a_pass_at_many_points_is_numpys_at_each(kind, seed, count, width, intercept):
    rng = np.random.default_rng(seed)
    heights = rng.integers(0, 70, 3)
    Xs = [(rng.normal(size=(height, width)) * (rng.random((height, width)) < 0.5)).astype(kind) for height in heights]
    given = [(rng.choice([-1.0, 1.0], height), rng.random(height), rng.normal(size=height)) for height in heights]
    forms = np.asarray, sparse.csr_array, np.asarray
    rows = RowBlock([Shard(form(X), *own) for form, X, own in zip(forms, Xs, given, strict=True)], intercept)
    rows.scaling[:] = scale, centre = rng.uniform(0.5, 2, width), rng.normal(size=width)
    points = rng.normal(size=(count, rows.size)) / width**0.5
    losses, gradients, slopes = many_points.evaluate(rows, Logistic(), points)
    predictions = np.hstack(list(many_points.forward(rows, points)))[:, :count]
    for node, (X, (y, weights, offset)) in enumerate(zip(Xs, given, strict=True)):
        columns = np.column_stack([(X - centre) * scale, np.ones(len(y))])[:, : rows.size]
        z = points @ columns.T + offset
        np.testing.assert_allclose(predictions[rows.node_rows[node]], z.T, atol=1e-12)
        np.testing.assert_allclose(losses[node], np.logaddexp(0, -y * z) @ weights, rtol=1e-12)
        np.testing.assert_allclose(gradients[node], (-y * expit(-y * z) * weights) @ columns, atol=1e-11)
    np.testing.assert_array_equal(many_points.backward(rows, slopes)[:, :count], gradients)
