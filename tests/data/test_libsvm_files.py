import bz2
import gzip
import lzma

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from one_process import dense, loaded, pooled, write

from thinwire._utils.errors import InputError
from thinwire.data import DataOptions, list_files, read_file
from thinwire.data.readers import libsvm

CLEAN = "1 1:0.5 3:-2\n-1\n1 2:1e3\n"
X, Y = [[0.5, 0, -2], [0, 0, 0], [0, 1000, 0]], [1, -1, 1]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace(" ", "\t"),
        "# naïve, a: b\n\n +1.0 qid:7 1:.5  3:-2.# 4:4\n-1 # none\n  \n1 2:+10E+2 \n",
        *(pytest.param(module.compress(CLEAN.encode()), id=module.__name__) for module in (gzip, bz2, lzma)),
    ],
)
@pytest.mark.parametrize("block", [3, 1000])
def test_spellings_of_one_file(tmp_path, monkeypatch, content, block):
    monkeypatch.setattr(libsvm, "BLOCK_BYTES", block)
    (shard,), schema = loaded(write(tmp_path / "rows", content))
    assert_array_equal(dense(shard.X), X)
    assert shard.y.tolist() == Y and schema.features == ["x1", "x2", "x3"]


FLOATS = st.floats(allow_nan=False, allow_infinity=False)
NUMERALS = st.one_of(
    FLOATS.map(repr),
    st.builds("{:.{}g}".format, st.floats(-1e9, 1e9), st.integers(1, 25)),
    st.builds("{}e{}".format, st.integers(2**53 - 9, 2**53 + 9) | st.integers(0, 10**20), st.integers(-30, 30)),
)


@given(st.lists(NUMERALS, min_size=1, max_size=40))
def test_values_are_rounded_as_python_rounds_them(tmp_path_factory, numerals):
    path = write(tmp_path_factory.getbasetemp() / "n.svm", "".join(f"{text} 1:{text}\n" for text in numerals))
    (shard,), _ = loaded(path)
    assert shard.y.tolist() == shard.X.data.tolist() == list(map(float, numerals))


@given(st.text("0123456789 :.-+e#qid\n\r,", max_size=30))
def test_any_text_is_read_or_refused(tmp_path_factory, text):
    try:
        (shard,), _ = loaded(write(tmp_path_factory.getbasetemp() / "any.svm", "1 1:1\n" + text))
    except InputError as error:
        assert "line" in str(error)
    else:
        shard.X.check_format(full_check=True)
        assert np.isfinite(shard.X.data).all()


@pytest.mark.parametrize(
    "line, message",
    [
        ("yes 1:1", "label 'yes'"),
        ("1,2 1:1", "label '1,2'"),
        ("2:1 3:1", "label '2:1'"),
        *(
            (f"1 {pair}", f"'{pair}' is not index:value")
            for pair in ("1:", ":1", "1", "-1:1", "1:nan", "1:1e", "1:1,5")
        ),
        ("1 1:1e999", "finite value"),
        ("1 2:1 2:1", "repeated or out of order"),
        ("1 2:1 1:1", "repeated or out of order"),
        ("1 2000000000:1", "limit"),
        (f"1 {2**64 + 1}:1", "limit"),
    ],
)
def test_errors_name_the_line(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(libsvm, "BLOCK_BYTES", 8)
    with pytest.raises(InputError, match=f"bad.svm, line 6: .*{message}"):
        loaded(write(tmp_path / "bad.svm", f"# note\r\n\r\n{CLEAN}{line}\n"))


def test_width_and_index_base_are_agreed_over_all_files(tmp_path):
    wide, narrow = write(tmp_path / "a.txt", "1 1:1 3:3\n"), write(tmp_path / "b.txt", "2 2:2\n")
    assert_array_equal(pooled(loaded(wide, narrow)[0])[0], [[1, 0, 3], [0, 2, 0]])
    shards, schema = loaded(wide, write(tmp_path / "c.txt", "2 0:9\n"))
    assert_array_equal(pooled(shards)[0], [[0, 1, 0, 3], [9, 0, 0, 0]])
    assert_array_equal(dense(schema.transform(schema.read(narrow)).X), [[0, 0, 2, 0]])


def test_predicting_on_narrower_wider_and_zero_based_files(tmp_path):
    _, schema = loaded(write(tmp_path / "train", CLEAN), target_kind="class")
    shard = schema.transform(schema.read(write(tmp_path / "narrow", "0 1:7\n1\n")))
    assert_array_equal(dense(shard.X), [[7, 0, 0], [0, 0, 0]])
    assert_array_equal(shard.y, [np.nan, 1])
    assert_array_equal(dense(schema.transform(schema.read(write(tmp_path / "wide", "1 3:7 9:1\n"))).X), [[0, 0, 7]])
    with pytest.raises(InputError, match="index 0"):
        schema.transform(schema.read(write(tmp_path / "zero", "1 0:7\n")))


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("cut.gz", gzip.compress(CLEAN.encode() * 99, mtime=0)[:-12], "cannot be read"),
        ("cut.xz", lzma.compress(CLEAN.encode())[:20] + b"x" * 40, "cannot be read"),
        ("empty.csv", b"", "empty"),
        ("rows.zip", b"PK\x03\x04", "unpack it"),
        ("wide.svm", CLEAN.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        loaded(write(tmp_path / name, content))


def test_absent_files_and_column_options(tmp_path):
    with pytest.raises(InputError, match=r"nothing\.svm.*No such file"):
        loaded(tmp_path / "nothing.svm")
    with pytest.raises(InputError, match="name columns"):
        loaded(write(tmp_path / "a.svm", CLEAN), weights="w")


def test_a_folder_gives_its_data_files_in_order(tmp_path):
    (tmp_path / "year=1").mkdir()
    data = ["a.svm.gz", "b.CSV", "part-00000", "year=1/c.parquet"]
    for name in [*data, "_SUCCESS", ".b.csv.crc", "README.txt", "model.json", "~$b.csv"]:
        (tmp_path / name).touch()
    assert list_files([tmp_path]) == [tmp_path / name for name in data]


@pytest.mark.parametrize(
    "name", ["a1a.svm.gz", "colon-cancer.svm.gz", "format/heart_scale", "format/svmlight_classification.txt"]
)
def test_real_files_match_scikit_learn(shared_data, name):
    from sklearn.datasets import load_svmlight_file

    (shard,), _ = loaded(shared_data / name)
    reference, y = load_svmlight_file(str(shared_data / name))
    assert (reference != shard.X).nnz == 0
    assert_array_equal(shard.y, y)


@pytest.mark.parametrize("name", ["invalid", "invalid_order", "multilabel"])
def test_real_invalid_files(shared_data, name):
    with pytest.raises(InputError, match="line"):
        read_file(shared_data / f"format/svmlight_{name}.txt", DataOptions())
