"""No file of a folder and no row of a file vanishes."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from one_process import loaded, write

import thinwire
from thinwire._utils.errors import InputError
from thinwire.data import list_files
from thinwire.runtime.inputs import own_rows
from thinwire.settings import Settings

X = np.arange(12.0)
TABLE = pd.DataFrame({"x": X, "arm": ["a/b", "c"] * 6, "year": 2020 + X.astype(int) // 6})
TABLE["y"] = 2 * X + 5 * (TABLE.arm == "c") - 3 * (TABLE.year - 2020)


@pytest.mark.parametrize("given", ["folder", "files"])
def test_partition_keys_are_columns(tmp_path, given):
    TABLE.to_parquet(folder := tmp_path / "run=1", partition_cols=["arm", "year"])
    result = thinwire.fit([folder] if given == "folder" else list_files([folder]), target="y", tol=1e-12)
    assert result.features == ["x", "arm=c", "year"]
    assert_allclose(result.coef, [2, 5, -3], atol=1e-4)
    assert_allclose(result.predict(folder), TABLE.sort_values(["arm", "year", "x"]).y, atol=1e-3)
    assert thinwire.fit([folder], target="arm", loss="logistic", l2=1.0, drop=["year"]).classes == ["a/b", "c"]


@pytest.mark.parametrize("log, kind", [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")])
def test_table_formats_are_refused_by_name(tmp_path, log, kind):
    for name in log, "data/k=1/a.parquet":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    for path in tmp_path, tmp_path / "data", tmp_path / "data/k=1/a.parquet":
        with pytest.raises(InputError, match=kind):
            list_files([path])


@pytest.mark.parametrize("name", ["b.orc", "b.json", "b.csv.bak", "b.dta", "b.xlsx", "b.parquet.gzip", "b.csv"])
def test_a_file_that_cannot_be_read_is_named(tmp_path, name):
    write(tmp_path / "a.csv", "x,y\n1,2\n"), write(tmp_path / name, b'[{"x": 1}]\xff')
    with pytest.raises(InputError, match=name):
        own_rows(tmp_path, Settings(target="y"))


def test_empty_parts_add_no_rows(tmp_path):
    write(tmp_path / "part-0.csv", ""), write(tmp_path / "part-1.csv", "x,arm,year,y\n")
    TABLE.to_csv(tmp_path / "part-2.csv", index=False)
    result = thinwire.fit(tmp_path, target="y")
    assert result.nodes == 1 and len(result.predict(tmp_path)) == 12


@pytest.mark.parametrize("text, count", [("x,id\n1,a\n,\n\n3,b\n,\n", 4), ("x\n1\n\n3\n\n", 4), ('x\n1\n""\n', 2)])
def test_a_row_of_empty_cells_is_predicted(tmp_path, text, count):
    result = thinwire.fit([TABLE], target="y", columns=["x"], missing="mean")
    found = result.predict(write(tmp_path / "new.csv", text))
    assert len(found) == count and found[1] == pytest.approx(TABLE.y.mean(), abs=1e-3)


def test_a_model_without_means_refuses_empty_rows_except_at_the_end(tmp_path):
    result = thinwire.fit([TABLE], target="y", columns=["x"])
    assert len(result.predict(write(tmp_path / "new.csv", "x,id\n1,a\n,\n,\n"))) == 1
    with pytest.raises(InputError, match=r"line 2: .*all missing"):
        result.predict(write(tmp_path / "new.csv", "x,id\n,\n1,a\n"))


def test_a_stray_quote_is_refused_but_a_note_of_two_lines_is_read(tmp_path):
    with pytest.raises(InputError, match="line 3: a stray quote"):
        loaded(write(tmp_path / "a.csv", 'x,n,y\n1,a,1\n2,"big,2\n3,15",3\n'), target="y", drop=["n"])
    path = write(tmp_path / "a.csv", 'x,n,y\n1,a,1\n2,"1 High St,\nYork, UK",3\n4,15",5\n')
    assert loaded(path, target="y", drop=["n"])[0][0].y.tolist() == [1, 3, 5]


def test_a_second_header_of_words_is_refused(tmp_path):
    text = "q1,q2\nWhich?,Why?\n" + "a,c\nb,d\n" * 15
    with pytest.raises(InputError, match=r"line 2: .*second header"):
        loaded(write(tmp_path / "a.csv", text), target="q1", target_kind="class")


@pytest.mark.parametrize("names", [["3", "1", "7"], ["Fiat", "Volvo", "Saab"]])
def test_row_names_as_r_writes_them(tmp_path, names):
    text = '"x";"y"\n' + "".join(f'"{name}";{at},5;{at}\n' for at, name in enumerate(names))
    (shard,), _ = loaded(write(tmp_path / "a.csv", text), target="y")
    assert (shard.X.ravel().tolist(), shard.y.tolist()) == ([0.5, 1.5, 2.5], [0, 1, 2])


@pytest.mark.parametrize("late, expected", [("0,5", 0.5), ("0.5", 0.5), ("1.500", None), ("1,500", None)])
def test_the_decimal_mark_may_first_appear_far_down(tmp_path, late, expected):
    path = write(tmp_path / "a.csv", "x;y\n" + "1;2\n" * 50_000 + f"{late};2\n")
    if expected is None:
        with pytest.raises(InputError, match="--decimal"):
            loaded(path, target="y")
    else:
        assert loaded(path, target="y")[0][0].X[-1, 0] == expected


def test_keys_that_would_be_lost_or_merged_are_refused(tmp_path):
    def folder(name, own):
        for value, cell in zip(["038", "38"] if name == "codes" else "12", own, strict=True):
            (tmp_path / name / f"k={value}").mkdir(parents=True)
            TABLE.assign(**{"k": cell} if cell else {}).to_csv(tmp_path / name / f"k={value}" / "a.csv")
        return tmp_path / name

    assert len(own_rows(folder("repeated", [1.0, 2.0]), Settings(target="y", node_per_file=True))) == 2
    with pytest.raises(InputError, match="column 'k' differs from the folder's '1'"):
        own_rows(folder("clash", [5, 7]), Settings(target="y"))
    with pytest.raises(InputError, match="both k=038 and k=38"):
        own_rows(folder("codes", [None, None]), Settings(target="y"))
    with pytest.raises(InputError, match="both k=038 and k=38"):
        thinwire.fit(tmp_path / "codes", target="y", categorical=["k"])
    assert thinwire.fit(tmp_path / "codes", target="y", drop=["k"]).converged


def test_a_level_that_is_a_mark_names_the_option(tmp_path):
    with pytest.raises(InputError, match="--na-values"):
        loaded(write(tmp_path / "a.csv", "k,y\nNA,1\nEU,2\n"), target="y", levels={"k": ["NA", "EU"]})
