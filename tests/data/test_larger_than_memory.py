"""float32 rows stay float32, rows that outgrow the memory go to disk, and neither changes a result."""

import os
import sys
import tempfile
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import make_rows, shards
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

import thinwire
from thinwire._utils import memory
from thinwire.runtime.job import open_job

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how much memory is left")


def encoded(data, **keywords):
    with open_job(data, thinwire.Settings(**keywords)) as job:
        return job.shards[0].X


def single_rows(loss):
    X, y = make_rows(loss)
    X[:, 0] += 1e3  # sums in float32 would lose this column's digits
    return X.astype(np.float32), y


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    "keywords",
    [
        {"loss": "logistic", "l1": 0.01, "standardize": True, "prefer": "bytes", "metrics": True},
        {"loss": "poisson", "inference": "robust"},
        {"loss": "hinge", "l2": 0.1, "method": "ds-admm", "tol": 1e-3},
        {"loss": "squared", "l2": 0.1, "nodes": 3},
    ],
)
def test_float32_gives_the_fit_of_its_values_in_float64(layout, keywords):
    X, y = single_rows(keywords["loss"])
    single, double = (
        thinwire.fit([(layout(part), own) for part, own in shards(X.astype(kind), y)], **keywords)
        for kind in (np.float32, np.float64)
    )
    assert single.converged and single.objective == pytest.approx(double.objective, rel=1e-11)
    np.testing.assert_allclose(single.coef, double.coef, rtol=1e-7, atol=1e-9)
    np.testing.assert_allclose(single.predict(layout(X)), double.predict(X.astype(float)), rtol=1e-7)
    if single.inference:
        np.testing.assert_allclose(single.to_frame(), double.to_frame(), rtol=1e-6)


def test_float32_is_kept_wherever_that_is_exact(tmp_path):
    X, y = single_rows("squared")
    assert encoded((X, y)) is X and encoded((sparse.csr_array(X), y)).dtype == np.float32
    table = pd.DataFrame(X[:, :2], columns=["a", "b"]).assign(y=y, n=np.arange(240), g=["u", "v"] * 120)
    table.to_parquet(tmp_path / "log", partition_cols=["g"])
    assert encoded(table, target="y").dtype == encoded(tmp_path / "log", target="y").dtype == np.float32
    late = pd.concat([table] * 300).assign(n=np.arange(72_000) + 2**24 - 71_000)  # outgrows float32 in a later batch
    for changed, keywords in [
        (late, {"target": "y"}),
        (table.assign(b=table.b.where(table.n != 3)), {"target": "y", "missing": "mean"}),
        (table, {"formula": "y ~ log(a) + a:b + I(b**2) + poly(a, 2)"}),
    ]:
        expected = encoded(changed.astype({"a": float, "b": float}), **keywords)
        np.testing.assert_array_equal(encoded(changed, **keywords), expected)


@pytest.fixture
def short_of_memory(monkeypatch):
    monkeypatch.setattr(memory, "SMALL", 64)
    monkeypatch.setenv("THINWIRE_MEMORY", "1MB")


@on_linux
@given(st.lists(st.integers(0, 40), max_size=8))
def test_an_array_keeps_its_rows_as_it_grows_onto_disk(sizes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "SMALL", 256)
        patch.setenv("THINWIRE_MEMORY", "1MB")
        array = np.empty((0, 2))
        for size in sizes:
            array = memory.extended(array, np.arange(len(array), len(array) + size)[:, None])
    assert (array == np.arange(sum(sizes))[:, None]).all() and memory.is_mapped(array) == (array.nbytes >= 256)


@on_linux
@pytest.mark.parametrize("name", ["rows.csv", "rows.parquet", "parts", "rows.svm"])
@pytest.mark.parametrize("keywords", [{}, {"categorical": ["k"]}, {"formula": "y ~ a * C(k)"}, {"nodes": 2}])
def test_rows_on_disk_give_the_same_bits(name, keywords, tmp_path, request):
    X, y = make_rows("logistic", width=2)
    table = pd.DataFrame(X, columns=["a", "b"]).assign(y=y, k=np.arange(240) % 60, g=["u", "v"] * 120)
    table.to_csv(tmp_path / "rows.csv", index=False)
    table.to_parquet(tmp_path / "rows.parquet")
    table.to_parquet(tmp_path / "parts", partition_cols=["g"])
    dump_svmlight_file(X, y, str(tmp_path / "rows.svm"))
    keywords = {"nodes": keywords.get("nodes")} if name == "rows.svm" else keywords | {"target": "y"}
    keywords |= {"loss": "logistic", "l1": 0.01}
    expected = thinwire.fit(tmp_path / name, **keywords)
    request.getfixturevalue("short_of_memory")
    rows = encoded(tmp_path / name, **keywords)
    assert memory.is_mapped(rows if isinstance(rows, np.ndarray) else rows.data)
    assert (thinwire.fit(tmp_path / name, **keywords).coef == expected.coef).all()


@on_linux
def test_no_file_is_left_and_no_room_is_an_error(short_of_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    opened, array = len(os.listdir("/proc/self/fd")), memory.zeros((100, 3))
    assert memory.is_mapped(array) and not list(tmp_path.iterdir())
    del array
    assert len(os.listdir("/proc/self/fd")) <= opened
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(thinwire.InputError, match=r"neither in memory nor in .*absent.*set TMPDIR"):
        memory.zeros((100, 3))
    monkeypatch.setenv("THINWIRE_MEMORY", "lots")
    with pytest.raises(thinwire.InputError, match="such as 8GB"):
        memory.zeros((100, 3))


@on_linux
def test_a_cap_of_a_quarter_of_the_rows_holds(tmp_path, monkeypatch):
    X = np.random.default_rng(0).normal(size=(100_000, 200))
    table = pd.DataFrame(X).add_prefix("x").assign(y=X[:, 0] + np.sin(1e3 * X[:, 1]) > 0)
    table.to_parquet(path := tmp_path / "rows.parquet", use_dictionary=False, compression=None)
    settings = {"target": "y", "loss": "logistic", "l1": 0.01}
    expected = thinwire.fit(path, **settings)
    monkeypatch.setenv("THINWIRE_MEMORY", str(X.nbytes // 4))
    tracemalloc.start()  # which sees NumPy's arrays
    try:
        found, peak = thinwire.fit(path, **settings), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < X.nbytes / 4 and (found.coef == expected.coef).all()
