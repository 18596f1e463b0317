import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from one_process import pooled, prepared, write
from scipy.sparse import csr_array

from thinwire._utils.errors import InputError
from thinwire.data import DataOptions, from_arrays, read_file, split_rows

HOW = st.sampled_from(["shuffled", "contiguous", "sorted"])


@given(st.lists(st.integers(0, 20), max_size=3), st.integers(1, 25), HOW, st.sampled_from([np.asarray, csr_array]))
def test_a_split_is_the_stated_order_cut_near_equally(cuts, nodes, how, form):
    rng = np.random.default_rng(1)
    X, y, weights = rng.random((20, 3)), rng.integers(0, 4, 20), rng.random(20)
    parts = [from_arrays(form(X[at]), y[at], weights[at]) for at in np.split(np.arange(20), sorted(cuts))]
    order = {"shuffled": np.random.default_rng(7).permutation(20), "sorted": y.argsort(stable=True)}.get(
        how, np.arange(20)
    )
    shards, _ = prepared(split_rows(parts, nodes, how, 7, range(nodes)))
    assert_array_equal(pooled(shards)[0], X[order])
    assert_array_equal(pooled(shards)[1], y[order])
    for shard, rows in zip(shards, np.array_split(order, nodes), strict=True):
        assert_array_equal(shard.weights, weights[rows])


@given(st.integers(1, 40), HOW)
def test_a_table_is_encoded_alike_however_it_is_split(nodes, how):
    rng = np.random.default_rng(2)
    frame = pd.DataFrame({"x": rng.choice([1, 2.5, np.nan], 30), "t": rng.choice(["a", "b", "c", None], 30)})
    frame["row"], y = np.arange(30), rng.choice(["no", "yes"], 30)
    options = dict(missing="mean", reference_levels=True, target_kind="class")
    (whole,), reference = prepared([from_arrays(frame, y)], **options)
    parts = [from_arrays(frame[:2], y[:2]), from_arrays(frame.iloc[2:, ::-1], y[2:])]
    shards, schema = prepared(split_rows(parts, nodes, how, 0, range(nodes)), **options)
    X, labels = pooled(shards)
    assert schema.features == reference.features
    assert_allclose(X[X[:, -1].argsort()], whole.X)
    assert_array_equal(labels[X[:, -1].argsort()], whole.y)
    assert how != "sorted" or (np.diff(labels) >= 0).all()


def test_a_process_keeps_only_its_nodes_and_files_share_one_index_base(tmp_path):
    paths = write(tmp_path / "a", "1 1:1\n2 2:2\n"), write(tmp_path / "b", "3 0:3\n4 1:4\n")
    kept = split_rows([read_file(path, DataOptions()) for path in paths], 4, "contiguous", 0, range(1, 3))
    assert [rows.name for rows in kept] == ["node 1", "node 2"]
    assert_array_equal(pooled(prepared(kept)[0])[0], [[0, 0, 2], [3, 0, 0]])


@pytest.mark.parametrize("nodes", [1, 2, 7])
def test_errors_still_name_the_file_and_line(tmp_path, nodes):
    paths = write(tmp_path / "a.csv", "x,y\n" + "1,1\n" * 6), write(tmp_path / "b.csv", "x,y\n\nlow,2\n")
    parts = [read_file(path, DataOptions(target="y")) for path in paths]
    with pytest.raises(InputError, match=r"b\.csv, line 3: 'low' in column 'x'"):
        prepared(split_rows(parts, nodes, "shuffled", 0, range(nodes)), target="y")


def test_a_contiguous_split_copies_no_features():
    X = csr_array(np.ones((9, 2)))
    shards, _ = prepared(split_rows([from_arrays(X, np.arange(9))], 3, "contiguous", 0, range(3)))
    assert all(np.shares_memory(shard.X.data, X.data) for shard in shards)
