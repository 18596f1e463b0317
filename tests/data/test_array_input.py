import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from one_process import dense, pooled, prepared
from scipy import sparse

from thinwire._utils.errors import InputError
from thinwire.data import from_arrays, no_rows

X = np.array([[1.0, 0, 2], [0, 0, 0], [0, 3, 4.5], [5, 0, 0]])
Y = np.array([1.0, 2, 3, 4])


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


SPARSE_FORMS = [getattr(sparse, f"{kind}_array") for kind in ("csr", "csc", "coo", "lil", "dok", "bsr", "dia")]
DENSE_FORMS = [np.asfortranarray, np.float32, read_only, np.ndarray.tolist, pd.DataFrame, lambda X: X.astype(object)]


@pytest.mark.parametrize("form", [*SPARSE_FORMS, sparse.csr_matrix, *DENSE_FORMS])
def test_every_form_gives_the_same_shard(form):
    (shard,), _ = prepared([from_arrays(form(X), Y.tolist())])
    assert_array_equal(dense(shard.X), X)
    assert shard.X.dtype in (np.float32, np.float64)
    assert sparse.issparse(shard.X) == sparse.issparse(form(X))
    if sparse.issparse(shard.X):
        assert isinstance(shard.X, sparse.csr_array) and shard.X.indices.dtype == shard.X.indptr.dtype == np.int32
    else:
        assert shard.X.flags.c_contiguous


def test_arrays_in_shard_form_are_not_copied():
    csr = sparse.csr_array(X)
    (one, two), _ = prepared([from_arrays(X, Y, Y, Y), from_arrays(csr, Y)])
    assert one.X is X and all(np.shares_memory(values, Y) for values in (one.y, one.weights, one.offset))
    assert np.shares_memory(two.X.data, csr.data) and np.shares_memory(two.X.indices, csr.indices)


def test_repeated_indices_are_summed_in_a_copy():
    given = sparse.csr_array(([1.0, 2, 3], [2, 0, 2], [0, 3]), shape=(1, 3))
    (shard,), _ = prepared([from_arrays(given, [1])])
    assert shard.X.indices.tolist() == [0, 2] and shard.X.data.tolist() == [2, 4]
    assert given.indices.tolist() == [2, 0, 2] and given.data.tolist() == [1, 2, 3]


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csc_array])
@pytest.mark.parametrize("part, value", [("indices", 99), ("indices", -1), ("indptr", 99)])
def test_broken_sparse_matrices_are_refused(form, part, value):
    broken = form(X)
    getattr(broken, part)[1] = value
    with pytest.raises(InputError, match="sparse matrix"):
        from_arrays(broken, Y)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((Y, Y), "two dimensions"),
        ((X, Y[:3]), "each of the 4 rows"),
        ((X, X), "each of the 4 rows"),
        ((X * 1j, Y), "real numbers"),
        (([["a"]], [1]), "must hold numbers"),
        ((np.where(X == 3, np.nan, X), Y), "row 2: X has NaN"),
        ((np.ma.masked_equal(X, 3), Y), "row 2: X has NaN"),
        ((sparse.csr_array(np.where(X == 3, np.inf, X)), Y), "row 2: X has NaN or infinity"),
        ((X, [1, None, 2, 3]), "row 1: .*missing"),
        ((X, [1, 2, np.inf, 3]), "row 2: .*infinite"),
        ((X, list("abcd")), "row 0: 'a' in the target is not a number"),
        ((X, Y, [1, 1, 1, -1]), "row 3: a weight is negative"),
        ((X, Y, None, [1, np.inf, 1, 1]), "row 1: the offset"),
        ((X, None), "y is needed"),
        ((sparse.csr_array((1, 2_000_000_000)), [1]), "limit"),
    ],
)
def test_bad_arrays_are_named(arguments, message):
    with pytest.raises(InputError, match=f"^clinic.*{message}"):
        prepared([from_arrays(*arguments, name="clinic")])


def test_counts_cannot_be_negative():
    with pytest.raises(InputError, match=r"row 0: .*negative"):
        prepared([from_arrays(X, Y - 2)], target_kind="count")


@pytest.mark.parametrize("low, high", [(0, 1), (-1, 1), (2, 7), (9, 10), ("no", "yes"), ("1", "NA")])
def test_any_two_labels_give_one_encoding_even_with_one_class_per_node(low, high):
    shards, schema = prepared([from_arrays(X, [high] * 4), from_arrays(X, [low] * 4)], target_kind="class")
    assert schema.classes == [low, high]
    assert_array_equal(pooled(shards)[1], [1] * 4 + [0] * 4)


def test_three_classes_one_class_and_too_many():
    (shard,), schema = prepared([from_arrays(X, pd.Series(list("cabc")))], target_kind="class")
    assert schema.classes == ["a", "b", "c"] and shard.y.tolist() == [2, 0, 1, 2]
    with pytest.raises(InputError, match="only one class, 7"):
        prepared([from_arrays(X, [7] * 4), no_rows()], target_kind="class")
    with pytest.raises(InputError, match="more than 1,000 classes"):
        prepared([from_arrays(np.ones((5000, 1)), np.arange(5000))], target_kind="class")


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_empty_nodes_take_the_agreed_form(form):
    shards, _ = prepared([no_rows("hub"), from_arrays(form(X[:0]), []), from_arrays(form(X), Y)])
    assert [shard.X.shape for shard in shards] == [(0, 3), (0, 3), (4, 3)]
    assert {type(shard.X) for shard in shards} == {type(form(X))}
    with pytest.raises(InputError, match="no rows"):
        prepared([no_rows("hub"), from_arrays(X[:0], [])])


def test_unequal_widths_are_refused_in_fitting_and_predicting():
    with pytest.raises(InputError, match="node 1 has 2 columns but node 0 has 3"):
        prepared([from_arrays(X, Y), from_arrays(X[:, :2], Y)])
    _, schema = prepared([from_arrays(X, Y)])
    assert np.isnan(schema.transform(from_arrays(X, None)).y).all()
    with pytest.raises(InputError, match="2 features, but the model expects 3"):
        schema.transform(from_arrays(X[:, :2], None))


def test_missing_cells_in_an_array():
    holes = np.where(X == 3, np.nan, X) + 1
    (shard,), schema = prepared([from_arrays(holes, Y)], missing="drop")
    assert shard.y.tolist() == [1, 2, 4] and schema.dropped_rows == 1
    (shard,), schema = prepared([from_arrays(holes, Y)], missing="mean")
    assert shard.X[2, 1] == 1 and np.isnan(holes[2, 1])
    assert_array_equal(schema.transform(from_arrays(holes, None)).X, shard.X)


def test_data_frames_keep_names_and_encode_text():
    frame = pd.DataFrame(
        {
            "age": pd.array([30, None, 50], "Int64"),
            "sex": pd.array(["m", "f", None], "string"),
            "ward": pd.Categorical([10, 2, 2]),
            "smokes": [True, False, True],
        }
    )
    (shard,), schema = prepared([from_arrays(frame, Y[:3])], missing="mean")
    assert schema.features == ["age", "sex=f", "sex=m", "ward=2", "ward=10", "smokes"]
    assert schema.groups.tolist() == [0, 1, 1, 2, 2, 3]
    assert_array_equal(shard.X, [[30, 0, 1, 0, 1, 1], [40, 1, 0, 1, 0, 0], [50, 0.5, 0.5, 1, 0, 1]])
    assert_array_equal(schema.transform(from_arrays(frame.iloc[:, ::-1], None)).X, shard.X)


def test_arrays_and_numeric_frames_predict_for_each_other():
    frame = pd.DataFrame(X, columns=list("abc"))
    for fitted, new in (frame, X), (X, frame):
        _, schema = prepared([from_arrays(fitted, Y)])
        assert_array_equal(schema.transform(from_arrays(new, None)).X, X)


def test_importing_loads_no_heavy_library():
    code = "import sys, thinwire.data; print({'sklearn', 'pandas', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
