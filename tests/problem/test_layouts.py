"""Kernels with layouts of their own, against NumPy, SciPy and the plain pass."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

from thinwire.data import Shard
from thinwire.data.rows import sparse_rows
from thinwire.problem import sliced, symmetric
from thinwire.problem.losses import make_loss
from thinwire.problem.rows import NOTHING, Keep, RowBlock
from thinwire.streams import node_keys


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


def results(rows, loss, points, factors):
    found = rows.evaluate(loss, loss.parameters, points, Keep.PREDICTIONS)
    return *found, found.duals, found.curvatures, found.predictions, rows.forward(points), rows.backward(factors)


@pytest.mark.parametrize("seed", range(12))
def test_sliced_rows_give_the_bits_of_the_rows_themselves(seed, monkeypatch):
    monkeypatch.setattr("thinwire.problem.rows.THREAD_ENTRIES", 500)  # several chunks a node, in threads
    rng, outputs = np.random.default_rng(seed), 3 if seed % 4 == 0 else 1
    width, loss = int(rng.choice([1, 8, 29, 300])), make_loss("multinomial" if outputs > 1 else "logistic")
    shards = [ragged(rng, rows, width, seed % 3 == 0 or rows == 9) for rows in (700, 0, 1, 9)]
    shards = [replace(own, y=own.y.clip(0) if outputs > 1 else own.y, weights=rng.random(len(own.y))) for own in shards]
    rows = RowBlock(shards, seed % 2 == 0, outputs)
    rows.scaling[:], rows.offsets[:] = rng.normal(size=(2, width)), rng.normal(size=710)
    points, factors = rng.normal(size=(4 if seed > 5 else 1, rows.size)), rng.normal(size=(710, outputs)).squeeze()
    before = results(rows, loss, points, factors)
    assert rows.slice_rows()
    for plain, after in zip(before, results(rows, loss, points, factors), strict=True):
        np.testing.assert_array_equal(after, plain)


def test_only_a_long_run_on_few_enough_sparse_rows_makes_the_copy(monkeypatch):
    made, slice_chunks, rng = [], sliced.slice_chunks, np.random.default_rng(0)
    monkeypatch.setattr(sliced, "slice_chunks", lambda *args: made.append(slice_chunks(*args)))
    rows = RowBlock([ragged(rng, 2000, 200)], True)
    for passes in range(100):
        rows.forward(np.ones(201))
        assert passes > 20 or not made
    assert len(made) == 1 and made[0] is not None
    RowBlock([Shard(np.ones((3, 2)), np.ones(3))], True).slice_rows()
    assert made[1] is None


def test_the_copies_of_a_process_share_one_limit(monkeypatch):
    monkeypatch.setattr(sliced, "MOST_BYTES", 800_000)
    monkeypatch.setattr(sliced, "_held", type(sliced._held)())
    blocks = [RowBlock([ragged(np.random.default_rng(0), 500, 100)], True) for _ in range(4)]
    assert [rows.slice_rows() for rows in blocks] == [True, True, False, False]
    del blocks[0]
    assert blocks[-1].slice_rows()


@pytest.mark.parametrize("batch", [1, 5, 130, 1000])
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_minibatch_change_is_the_difference_of_two_estimates(batch, outputs):
    rng, loss = np.random.default_rng(batch), make_loss("multinomial" if outputs > 1 else "squared")
    shards = [replace(own, y=own.y.clip(0)) for own in (ragged(rng, rows, 11) for rows in (300, 0, 3, 200))]
    rows = RowBlock([*shards[:3], replace(shards[3], X=shards[3].X.toarray())], True, outputs)
    rows.scaling[:], keys = rng.normal(size=(2, 11)), node_keys(0, 0, 0, 0, 4)
    (x, w), out = rng.normal(size=(2, rows.size)), np.ones((4, rows.size))
    rows.add_estimates((loss.address, 0.0, 0.0), x, w, batch, keys, 0.5, NOTHING, out)
    at_x, at_w = (rows.evaluate(loss, (0.0, 0.0), point, batch=batch * (batch < 300), keys=keys) for point in (x, w))
    np.testing.assert_allclose(out, 1 + (at_x.gradients - at_w.gradients) / 2, atol=1e-9)


@pytest.mark.parametrize("size", [1, 3, 4, 8, 9, 61])
def test_products_with_half_of_a_symmetric_matrix(size):
    rng = np.random.default_rng(size)
    matrices, (vectors, offsets) = rng.normal(size=(3, size, size)), rng.normal(size=(2, 3, size))
    matrices, halves = matrices + matrices.mT, symmetric.halves(3, size)
    halves[:] = [symmetric.half(matrix) for matrix in matrices]
    forwards, backwards = (symmetric.products(halves, vectors, offsets, way) for way in (False, True))
    np.testing.assert_allclose(forwards, np.einsum("nij,nj->ni", matrices, vectors) + offsets, atol=1e-12)
    np.testing.assert_array_equal(forwards, backwards)
