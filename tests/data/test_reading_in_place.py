"""The fast and frugal ways of reading give what the plain ways give."""

import tracemalloc
from decimal import Decimal
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from one_process import dense, loaded, prepared, write
from scipy.sparse import random_array
from sklearn.datasets import dump_svmlight_file

from thinwire._utils.errors import InputError
from thinwire.data import DataOptions, in_place, read_file, split_rows
from thinwire.data.readers import delimited, libsvm, typed
from thinwire.data.readers.files import read_raw

ODD = ["", " ", "NA", "1e999", "1e-400", "0.1234567890123456789", "0,1234567890123456789", '"1"', '"a""b"', '" "', "é"]
CELL = st.sampled_from(ODD) | st.text('12.,e-" a\t\n', max_size=4) | st.floats(-9, 9).map(repr)


def outcome(path, delimiter):
    try:
        rows = read_raw(path, DataOptions(target="y", drop=("skip",), delimiter=delimiter, decimal="."))
    except InputError as error:
        return str(error)
    cells = {name: repr(rows.column(name).tolist()) for name in rows.columns}
    return cells, list(map(rows.where, range(len(rows)))), rows.problems


@settings(max_examples=400)
@given(st.lists(st.tuples(CELL, CELL, CELL), max_size=4), st.sampled_from([",", ";", "\t"]), st.integers(1, 40))
@example([('""', " ", "\N{NO-BREAK SPACE}"), ('"1', "2", '3"')], ",", 1)
def test_pyarrow_alone_reads_what_it_reads_after_the_csv_module(tmp_path_factory, rows, separator, block):
    lines = [("x", "skip", "y"), ("1", "2", "3"), *rows]
    path = write(tmp_path_factory.getbasetemp() / "s.csv", "\n".join(map(separator.join, lines)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BLOCK", block)
        scanned = outcome(path, separator)
        patch.setattr(delimited._Body, "_is_tidy", lambda *_: False)
        assert scanned == (plain := outcome(path, separator)) or "quoted cell" in plain


@given(st.integers(0, 30), st.floats(0, 1), st.integers(1, 20))
def test_reordering_in_place_equals_indexing(rows, density, chunk):
    rng = np.random.default_rng(rows)
    sparse, order = random_array((rows, 11), density=density, format="csr", random_state=rng), rng.permutation(rows)
    expected = sparse.toarray()[order]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(in_place, "CHUNK", chunk)
        for matrix in sparse.toarray(), sparse:
            in_place.reorder(matrix, order)
            assert_array_equal(dense(matrix), expected)


def saved(frame, path):
    if path.suffix == ".svm":
        dump_svmlight_file(frame.drop(columns="y").to_numpy(), frame["y"], str(path))
        return {}
    frame.to_csv(path, index=False) if path.suffix == ".csv" else frame.to_parquet(path)
    return {"target": "y"}


def numbers(rows, columns):
    frame = pd.DataFrame(np.random.default_rng(0).integers(1, 99, (rows, columns)))
    return frame.add_prefix("c").rename(columns={"c2": "y"})


def split(path, options, how, consume):
    parts = [read_file(path, DataOptions(**options))]
    return prepared(split_rows(parts, 3, how, 0, range(3), consume), **options)[0]


@pytest.mark.parametrize("how", ["shuffled", "sorted"])
@pytest.mark.parametrize("name", ["t.svm", "t.csv", "t.parquet", "text.csv", "text.parquet"])
def test_a_consumed_file_is_split_like_a_copied_one(tmp_path, name, how):
    frame = numbers(50, 6)
    if name.startswith("text"):
        frame = frame.assign(word=["a", "b", None, "c", "a"] * 10, c1=[1.5, None] * 25)
    options = saved(frame, tmp_path / name) | ({} if name == "t.svm" else {"missing": "mean", "weights": "c4"})
    for ours, plain in zip(*(split(tmp_path / name, options, how, consume) for consume in (True, False)), strict=True):
        assert_array_equal(dense(ours.X), dense(plain.X))
        assert_array_equal(ours.y, plain.y)
        assert_array_equal(ours.weights, plain.weights)


@pytest.mark.parametrize("name", ["t.svm", "t.csv", "t.parquet"])
def test_reading_and_shuffling_need_under_one_and_a_half_times_the_data(tmp_path, monkeypatch, name):
    for module, constant in (delimited, "BLOCK"), (libsvm, "BLOCK_BYTES"), (typed, "BATCH_CELLS"):
        monkeypatch.setattr(module, constant, 1 << 14)
    monkeypatch.setattr(in_place, "CHUNK", 1 << 12)
    options = saved(numbers(10_000, 100), tmp_path / name)
    split(tmp_path / name, options, "shuffled", True)  # loads the kernels
    tracemalloc.start()
    split(tmp_path / name, options, "shuffled", True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * 10_000 * 100 * (12 if name == "t.svm" else 8)


@pytest.mark.parametrize("kept", [False, True])
def test_a_matrix_shrinks_as_it_is_drained_unless_someone_keeps_it(monkeypatch, kept):
    monkeypatch.setattr(in_place, "BLOCK_CELLS", 1)
    expected = np.arange(200_000.0).reshape(-1, 100)
    tracemalloc.start()
    held = [expected[:1500].copy(), expected[1500:].copy()]
    own = held[0] if kept else None
    blocks = in_place.drain(held)
    assert all(np.array_equal(block, expected[rows]) for rows, block in islice(blocks, 6))
    left = tracemalloc.get_traced_memory()[0] / expected.nbytes
    tracemalloc.stop()
    assert (left > 0.7 and np.array_equal(own, expected[:1500])) if kept else left < 0.45


@given(st.lists(st.integers(0, 600), min_size=1, max_size=4), st.integers(1, 5))
def test_refilling_cuts_rows_anew(sizes, parts):
    whole = np.arange(2.0 * sum(sizes)).reshape(-1, 2)
    held = np.array_split(whole, parts)
    for found, expected in zip(in_place.refill(held, sizes), np.split(whole, np.cumsum(sizes)[:-1]), strict=True):
        assert_array_equal(found, expected)


def test_sparse_rows_of_a_table_equal_its_filled_dummies(tmp_path):
    frame = numbers(300, 4)
    frame.insert(1, "word", [None if row % 7 == 0 else f"w{row % 60:02}" for row in range(300)])
    (shard,), _ = loaded(tmp_path / "t.csv", **saved(frame, tmp_path / "t.csv"), missing="mean")
    dummies = pd.get_dummies(frame["word"], dtype=float)[frame["word"].notna()].reindex(frame.index)
    expected = np.column_stack([frame["c0"], dummies.fillna(dummies.mean()), frame[["c1", "c3"]]])
    assert shard.X.has_canonical_format
    np.testing.assert_allclose(shard.X.toarray(), expected)


def test_parquet_types(tmp_path, monkeypatch):
    monkeypatch.setattr(typed, "BATCH_CELLS", 1)
    columns = {"a.b": [Decimal("0.30"), Decimal("-1.10")], "a": [2**53 + 2, 1], "t": ["v", "u"], "y": [True, False]}
    pd.DataFrame(columns).to_parquet(path := tmp_path / "t.parquet", row_group_size=1)
    (shard,), _ = loaded(path, target="y")
    assert shard.X.tolist() == [[0.3, 2**53 + 2, 0, 1], [-1.1, 1, 1, 0]]
    assert shard.y.tolist() == [1, 0]
    refused = {"neither numbers nor text": [b"\xff"], "is a date": pd.to_datetime(["2020-01-02"]), "missing": [None]}
    for message, cells in refused.items():
        pd.DataFrame({"x": cells, "y": [1]}).to_parquet(path)
        with pytest.raises(InputError, match=message):
            loaded(path, target="y")
    pd.DataFrame(columns)[:0].to_parquet(path)
    with pytest.raises(InputError, match="no rows"):
        loaded(path, target="y")
