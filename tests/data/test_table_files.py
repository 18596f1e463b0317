import bz2
import csv
import gzip
import io
import lzma
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from one_process import dense, loaded, pooled, write

from thinwire._utils.errors import InputError
from thinwire.data import limits
from thinwire.data.readers import delimited

CLEAN = "dose,blood_type,y\n0.5,B,1\n-2,A,2\n1000,B,3\n"
X, Y = [[0.5, 0, 1], [-2, 1, 0], [1000, 0, 1]], [1, 2, 3]


@pytest.fixture(params=[1, 1 << 12], ids=["a line at a time", "whole"])
def any_block_size(request, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK", request.param)


SPELLINGS = {
    "crlf and bom": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN).replace(",", ",  "),
    "title": "sep=,\nTrial of y,,\nTarget,y\n\n" + CLEAN,
    "blank rows": CLEAN.replace("2\n", "2\n\n  \n,,\n") + ",,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "row labels": ",dose,blood_type,y\n0,0.5,B,1\n1,-2,A,2\n2,1000,B,3\n",
    "typeset": CLEAN.replace("-", "\N{MINUS SIGN}").replace("1000", "1E+3\N{NO-BREAK SPACE}"),
    **{module.__name__: module.compress(CLEAN.encode()) for module in (gzip, bz2, lzma)},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("name", ["rows.csv", "rows.txt"])
def test_spellings_of_one_table(tmp_path, any_block_size, spelling, name):
    (shard,), schema = loaded(write(tmp_path / name, SPELLINGS[spelling]), target="Y")
    assert schema.features == ["dose", "blood_type=A", "blood_type=B"]
    assert_array_equal(shard.X, X)
    assert shard.y.tolist() == Y


@pytest.mark.parametrize(
    "row, message",
    [
        ("high,A,4", "'high' in column 'dose' is not a number"),
        ("inf,A,4", "column 'dose' is infinite"),
        ("1_0,A,4", "'1_0' in column 'dose'"),
        ('"1,200",A,4', "'1,200' in column 'dose'"),
        ("1,A,many", "'many' in the target column 'y'"),
        ("?,A,4", "1 in column 'dose'; use --missing"),
        ("1,,4", "1 in column 'blood_type'"),
        ("1,A,NA", "1 in the target"),
        ("1,A", "the header has 3 cells, but this row has 2"),
        ("1,5,A,4", "this row has 4"),
        ('1,"A,4\n2,B,5', "quoted cell"),
        ("Total,,6", "summary"),
        ("\x1b[2J,A,4", r"'\\x1b\[2J'"),
    ],
)
def test_errors_name_the_line(tmp_path, any_block_size, row, message):
    path = write(tmp_path / "bad.csv", f'Title\n{CLEAN}\n7,"two\nlines",1\n{row}\n')
    with pytest.raises(InputError, match=f"bad.csv, line 9: .*{message}"):
        loaded(path, target="y")


@pytest.mark.parametrize(
    "content, message",
    [
        ("x,y\n$12,1\n$15,2\n", "line 2: .*not a plain number"),
        ("x,y\n12%,1\n15%,2\n", "line 2: .*not a plain number"),
        ("x;y\n1,234;1\n2,500;2\n", "line 2: .*not a plain number"),
        ("x;y\n1,5;1\n2,5;2\n1.234;3\n", "line 4: '1.234'"),
        ("x,y\n2024-01-31,1\n", "line 2: .*is a date"),
        ("x,y\n" + "".join(f"{kg} kg,1\n" for kg in range(12)), "with a unit"),
        ("x,y\n" + "".join(f"id{row},1\n" for row in range(200)), "like an ID"),
        ("x,y\nMale,1\nmale,2\n", "both 'Male' and 'male'"),
        ("x,y\nill,1\nill.,2\n", "both 'ill' and 'ill.'"),
        ("x,y\n2.5,1\nTRUE,2\n", "line 3: 'TRUE'"),
        ("x,x,y\n1,2,3\n", "more than one column is named 'x'"),
        ("x,,y\n1,2,3\n", "column 2 has values but no name"),
        ("1,2,3\n4,5,6\n", "header of column names"),
        ("a,b\n1,2\n", "no column 'y'; the columns are 'a', 'b'"),
        ("x,y\n", "no rows"),
        ("y\n1\n", "no feature"),
        ("x,y\nZürich,1\n".encode("cp1252"), "UTF-8"),
    ],
    ids=lambda value: ascii(value)[1:25],
)
def test_doubtful_tables_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        loaded(write(tmp_path / "t.csv", content), target="y")


CELLS = st.tuples(
    st.none() | st.floats(-1e6, 1e6), st.text('ab ,"\n;', max_size=4).map("w{}w".format), st.floats(-9, 9)
)


@given(st.lists(CELLS, max_size=12), st.sampled_from(",\t;"), st.integers(1, 60))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator, block):
    rows, text = [(1.5, "w", 0.5), *rows], io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("x", "t", "y"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BLOCK", block)
        path = write(tmp_path_factory.getbasetemp() / "w.csv", text.getvalue())
        (shard,), schema = loaded(path, target="y", missing="drop")
    kept = [(x, "t=" + " ".join(word.split()), y) for x, word, y in rows if x is not None]
    words = [schema.features[1 + at] for at in shard.X[:, 1:].argmax(axis=1)]
    assert list(zip(shard.X[:, 0], words, shard.y, strict=True)) == kept


def test_sites_are_aligned_by_name_and_levels_are_pooled(tmp_path):
    first, second = write(tmp_path / "a.csv", CLEAN), write(tmp_path / "b.csv", "Y;Blood Type;DOSE\n4;O;7\n")
    shards, schema = loaded(first, second, target="y")
    assert schema.features == ["dose", "blood_type=A", "blood_type=B", "blood_type=O"]
    assert_array_equal(shards[1].X, [[7, 0, 0, 1]])
    shards, schema = loaded(first, second, target="y", reference_levels=True)
    assert schema.features == ["dose", "blood_type=B", "blood_type=O"]
    assert_array_equal(pooled(shards)[0][:, 1:], [[1, 0], [0, 0], [1, 0], [0, 1]])


def test_a_site_that_lacks_a_column_is_named(tmp_path):
    full, poor = write(tmp_path / "full.csv", CLEAN), write(tmp_path / "poor.csv", "dose,y\n1,2\n")
    for paths in (full, poor), (poor, full):
        with pytest.raises(InputError, match=r"poor\.csv lacks the column 'blood_type'"):
            loaded(*paths, target="y")
    assert loaded(full, poor, target="y", drop=["Blood type"])[1].features == ["dose"]
    with pytest.raises(InputError, match="'blod', but no node has"):
        loaded(full, target="y", drop=["blod"])
    with pytest.raises(InputError, match=r"words\.csv: 'low' in column 'dose' is not a number"):
        loaded(poor, write(tmp_path / "words.csv", "dose,y\nlow,2\n"), target="y")
    with pytest.raises(InputError, match="--target; the columns are 'dose'"):
        loaded(full)


def test_coded_columns_truth_values_and_underscores(tmp_path):
    path = write(
        tmp_path / "t.csv", "cp,ok,age,y\n1,TRUE,18_24,1\n10,false,25_34,2\n1,True,18_24,3\n3+,FALSE,18_24,4\n"
    )
    (shard,), schema = loaded(path, target="y", categorical=["CP"])
    assert schema.features == ["cp=1", "cp=10", "cp=3+", "ok", "age=18_24", "age=25_34"]
    assert_array_equal(shard.X[:, :4], [[1, 0, 0, 1], [0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 1, 0]])


def test_means_are_pooled_and_weighted(tmp_path):
    first = write(tmp_path / "a.csv", "x,t,w,o,y\n1,a,3,0.1,1\n?,NA,1,0.2,2\n9,b,1,0,\n")
    second = write(tmp_path / "b.csv", "x,t,w,o,y\n5,b,1,0.3,3\n")
    shards, schema = loaded(first, second, target="y", weights="w", offset="o", missing="mean")
    assert_array_equal(shards[0].X, [[1, 1, 0], [2, 0.75, 0.25]])
    assert shards[0].weights.tolist() == [3, 1] and shards[0].offset.tolist() == [0.1, 0.2]
    assert schema.dropped_rows == 1
    with pytest.raises(InputError, match="no column 'o'"):
        schema.transform(schema.read(write(tmp_path / "new.csv", "x,t\n1,a\n")))


@pytest.mark.parametrize(
    "labels, positive, classes, y",
    [
        ("0 1.0 2", ["1", "2"], [0, 1], [0, 1, 1]),
        ("2 7 2", ["2.0"], [7, 2], [1, 0, 1]),
        ("well ill well", ["Ill"], ["well", "ill"], [0, 1, 0]),
        ("a b c", ["a"], [0, 1], [1, 0, 0]),
    ],
)
def test_positive_labels(tmp_path, labels, positive, classes, y):
    paths = [write(tmp_path / f"{at}.csv", f"x,y\n1,{label}\n") for at, label in enumerate(labels.split())]
    shards, schema = loaded(*paths, target="y", target_kind="class", positive=positive)
    assert schema.classes == classes and pooled(shards)[1].tolist() == y
    with pytest.raises(InputError, match="no row has the label 'typo'"):
        loaded(*paths, target="y", target_kind="class", positive=["typo"])


@pytest.mark.filterwarnings("ignore:.*never saw")
@pytest.mark.parametrize("missing", ["mean", "drop", "error"])
def test_predicting_keeps_every_row(tmp_path, missing):
    _, schema = loaded(write(tmp_path / "train.csv", CLEAN), target="y", missing=missing)
    new = schema.read(write(tmp_path / "new.csv", "Note,Blood type,dose\nfirst,O,1\nsecond,,\n,A,2\n"))
    if missing == "error":
        with pytest.raises(InputError, match=r"new\.csv, line 3: .*missing"):
            schema.transform(new)
    else:
        shard = schema.transform(new)
        assert_allclose(shard.X, [[1, 0, 0], [998.5 / 3, 1 / 3, 2 / 3], [2, 1, 0]])
        assert np.isnan(shard.y).all()


def test_many_levels_give_sparse_rows_up_to_the_limit(tmp_path, monkeypatch):
    frame = pd.DataFrame({"x": np.arange(600.0), "town": [f"t{row % 150:03}" for row in range(600)], "y": 1})
    frame.to_csv(tmp_path / "t.csv", index=False)
    (shard,), _ = loaded(tmp_path / "t.csv", target="y")
    assert shard.X.nnz <= 1200
    assert_array_equal(dense(shard.X), pd.get_dummies(frame.drop(columns="y")).to_numpy(float))
    monkeypatch.setattr(limits, "LEVELS", 149)
    with pytest.raises(InputError, match="'town' has more than 149 levels"):
        loaded(tmp_path / "t.csv", target="y")


def test_a_dropped_id_is_not_read_but_still_shows_a_total(tmp_path, any_block_size, monkeypatch):
    monkeypatch.setattr(limits, "LEVELS", 2)
    text = "id,x,y\n" + "".join(f"p{row},{row},1\n" for row in range(9))
    assert loaded(write(tmp_path / "t.csv", text), target="y", drop=["id"])[0][0].X.ravel().tolist() == [*range(9)]
    with pytest.raises(InputError, match=r"line 11: .*summary"):
        loaded(write(tmp_path / "t.csv", text + "TOTAL,36,9\n"), target="y", drop=["id"])
    pd.read_csv(io.StringIO(text)).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="'id' has more than 2 levels"):
        loaded(tmp_path / "t.parquet", target="y")


@pytest.mark.parametrize("odd", ["", "\n", ",,\n", f"{'n' * 600_000},7,1\n"], ids=["none", "empty", "blank", "long"])
def test_a_file_of_many_chunks_with_an_odd_line(tmp_path, odd):
    half = "".join(f"n,{row},1\n" for row in range(60_000))
    path = write(tmp_path / "t.csv", f"note,x,y\n{half}{odd}{half}")
    (shard,), _ = loaded(path, target="y", drop=["note"])
    assert_array_equal(shard.X.ravel(), pd.read_csv(path).x.dropna())
    with pytest.raises(InputError, match=f"line {120_002 + bool(odd)}: 'many'"):
        loaded(write(path, path.read_text() + "n,many,1\n"), target="y", drop=["note"])


@pytest.mark.parametrize("first, marks", [("-", ["-"]), ("Null", None), ("\N{MINUS SIGN}.5", None)])
def test_an_odd_first_cell_leaves_a_column_numeric(tmp_path, any_block_size, first, marks):
    path = write(tmp_path / "t.csv", f"x,y\n{first},1\n2,2\n-3,3\n")
    assert loaded(path, target="y", missing="mean", na_values=marks)[0][0].X.ravel().tolist() == [-0.5, 2, -3]


def test_parquet_equals_csv(tmp_path):
    frame = pd.read_csv(io.StringIO(CLEAN)).assign(ok=[True, False, True], n=pd.array([1, None, 3], "Int16"))
    frame = frame.astype({"blood_type": "category", "dose": "float32"}).rename(columns={"n": "n\"'; --"})
    frame.index = [5, 3, 9]
    frame.to_parquet(odd := tmp_path / "it's [1]*.parquet")
    frame.to_csv(tmp_path / "t.csv")
    (ours, reference), schema = loaded(odd, tmp_path / "t.csv", target="y", missing="mean")
    assert_array_equal(ours.X, reference.X)
    assert_array_equal(ours.X[:, :3], X)
    assert_array_equal(schema.transform(schema.read(odd)).X, ours.X)
    with pytest.raises(InputError, match=r"parquet, row 2: .*missing"):
        loaded(odd, target="y")


def test_nested_and_damaged_parquet(tmp_path):
    pd.DataFrame({"x": [1], "tags": [[1, 2]], "y": [1]}).to_parquet(path := tmp_path / "t.parquet")
    assert loaded(path, target="y", drop=["tags"])[1].features == ["x"]
    with pytest.raises(InputError, match="'tags' holds lists"):
        loaded(path, target="y")
    with pytest.raises(InputError, match="cannot be read: Parquet"):
        loaded(write(path, path.read_bytes()[:-20]), target="y")


def test_four_hospitals_match_pandas(shared_data):
    paths = sorted(shared_data.glob("heart/*.csv"))
    options = dict(target="num", target_kind="class", positive=list("1234"), categorical=["cp", "thal"], missing="mean")
    shards, schema = loaded(*paths, **options)
    frame = pd.concat([pd.read_csv(path, na_values="?") for path in paths], ignore_index=True)
    for name in "cp", "thal":
        for level in frame[name].dropna().unique():
            frame[f"{name}={level:g}"] = (frame[name] == level).astype(float).where(frame[name].notna())
    assert_allclose(pooled(shards)[0], frame.fillna(frame.mean())[schema.features], rtol=1e-13)
    assert_array_equal(pooled(shards)[1], frame["num"] > 0)


def test_the_example_in_the_manual(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "data-files.md").read_text()
    code, output = re.search(r"```python\n(.*?)```\s+```text\n(.*?)```", page, re.DOTALL).groups()
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert capsys.readouterr().out == output


@pytest.mark.parametrize("prefix", ["", "p"])
def test_an_id_is_refused_as_the_classes_of_a_small_file(tmp_path, prefix):
    path = write(tmp_path / "a.csv", "x,id\n" + "".join(f"{row % 7},{prefix}{row}\n" for row in range(300)))
    with pytest.raises(InputError, match="'id' has 300 classes in 300 rows, like an ID"):
        loaded(path, target="id", target_kind="class")
    _, schema = loaded(path, target="id", target_kind="class", categorical=("id",))
    assert len(schema.classes) == 300
