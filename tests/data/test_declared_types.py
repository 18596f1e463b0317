"""Frames and files that declare their columns' types, and the options that settle what is ambiguous."""

import io
import json
import socket
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from one_process import agree, dense, loaded, pooled, write

import thinwire
from thinwire._utils.errors import DataWarning, InputError
from thinwire.data import DataOptions, RareValueError, from_arrays, prepare
from thinwire.runtime.job import open_job
from thinwire.settings import Settings
from thinwire.sites.request import Request

DOSES = ["low", "mid", "high"]
TRIAL = pd.DataFrame(
    {
        "age": np.arange(30, 54),
        "dose": pd.Categorical(DOSES * 8, DOSES),
        "region": ["NA", "EU", "EU", "NA"] * 6,
        "smokes": np.arange(24) % 5 == 0,
        "y": np.arange(24.0) ** 2 % 17,
    }
)
FEATURES = ["age", "dose=mid", "dose=high", "region=NA", "smokes"]
MATRIX = np.column_stack([TRIAL.age, TRIAL.dose == "mid", TRIAL.dose == "high", TRIAL.region == "NA", TRIAL.smokes])


def encoded(data, **settings):
    with open_job(data, Settings(**{"target": "y", **settings})) as job:
        return job.schema.features, pooled(job.shards)[0]


def in_polars(frame):
    return pl.from_pandas(frame).with_columns(pl.col("dose").cast(pl.String).cast(pl.Enum(DOSES)))


FRAMES = {
    "pandas": lambda frame: frame,
    "pandas on arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "nullable pandas": lambda frame: frame.convert_dtypes(),
    "arrow": pa.Table.from_pandas,
    "polars": in_polars,
    "lazy polars": lambda frame: in_polars(frame).lazy(),
}
FILES = {
    "a.parquet": lambda path: TRIAL.set_axis(pd.Index(TRIAL.y**3, name="id")).to_parquet(path, row_group_size=2),
    "b.parquet": lambda path: in_polars(TRIAL).write_parquet(path),
    "a.feather": TRIAL.to_feather,
    "a.dta": lambda path: TRIAL.to_stata(path, write_index=False),
    "a.sav": lambda path: pyreadstat.write_sav(
        TRIAL.assign(dose=TRIAL.dose.cat.codes), path, variable_value_labels={"dose": dict(enumerate(DOSES))}
    ),
}


@pytest.mark.parametrize("form", FRAMES)
def test_every_frame_gives_one_model_through_fit_and_the_estimators(form):
    data, X = FRAMES[form](TRIAL), FRAMES[form](TRIAL.drop(columns="y"))
    expected = np.linalg.lstsq(np.c_[MATRIX, np.ones(24)], TRIAL.y)[0][:-1]
    result, estimator = thinwire.fit(data, target="y", tol=1e-12), thinwire.Ridge(0, tol=1e-12, nodes=2).fit(X, TRIAL.y)
    assert result.features == estimator.features_ == FEATURES
    assert_allclose([result.coef, estimator.coef_], [expected] * 2, atol=1e-4)
    assert_allclose(estimator.predict(X), result.predict(data), atol=1e-4)
    assert thinwire.evaluate(result, data).pooled["weight"] == 24


@pytest.mark.parametrize("name", FILES)
def test_every_typed_file_gives_the_frames_matrix(tmp_path, name):
    FILES[name](tmp_path / name)
    features, X = encoded([tmp_path / name])
    assert features == FEATURES
    assert_array_equal(X, MATRIX)
    model = thinwire.fit([TRIAL], target="y").model
    assert_array_equal(model.predict(tmp_path / name), model.predict(TRIAL))


def test_sas_and_spreadsheets(tmp_path):
    plain = TRIAL.astype({"dose": str, "smokes": int})
    pyreadstat.write_xport(plain, tmp_path / "a.xpt")
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        pd.DataFrame({"A trial": []}).to_excel(book, sheet_name="rows", index=False)
        plain.to_excel(book, sheet_name="rows", startrow=2)
        TRIAL.to_excel(book, sheet_name="old")
    for name in "a.xpt", "a.xlsx":
        assert_array_equal(encoded([tmp_path / name], levels={"dose": DOSES}, sheet="rows", na_values=[])[1], MATRIX)
    with pytest.raises(InputError, match=r"--sheet.*'rows', 'old'"):
        encoded([tmp_path / "a.xlsx"])
    pd.DataFrame({"k": ["038", "38"], "x": ["1.5", " 2"], "y": 1}).to_excel(tmp_path / "b.xlsx", index=False)
    assert encoded([tmp_path / "b.xlsx"])[1].tolist() == [[0, 1.5], [1, 2]]
    plain.assign(age=[*range(23), "n.d."]).to_excel(tmp_path / "b.xlsx", index=False)
    with pytest.raises(InputError, match=r"row 25: 'n\.d\.' in column 'age'"):
        encoded([tmp_path / "b.xlsx"])


def write_xls(rows, path):
    book = pytest.importorskip("xlwt").Workbook()
    sheet = book.add_sheet("rows")
    for (row, column), cell in np.ndenumerate(np.array(rows, object)):
        sheet.write(row, column, cell)
    book.save(path)


def write_sheet(rows, path):
    if path.suffix == ".xls":
        return write_xls(rows, path)
    pytest.importorskip("odf" if path.suffix == ".ods" else "openpyxl")
    pd.DataFrame(rows).to_excel(path, index=False, header=False)


@pytest.mark.parametrize("name", ["a.xlsx", "a.xls", "a.ods"])
def test_each_kind_of_spreadsheet(tmp_path, name):
    write_sheet([list(TRIAL), *TRIAL.to_numpy().tolist()], path := tmp_path / name)
    features, X = encoded([path], levels={"dose": DOSES}, na_values=[])
    assert features == FEATURES
    assert_array_equal(X, MATRIX)
    write_sheet([["code", "x", "z", "y"], ["038", "1,5", "0,5", 1], [38, 2.25, "7", 2]], path)
    features, X = encoded([path], decimal=",")
    assert (features, X.tolist()) == (["code=38", "x", "z"], [[0, 1.5, 0.5], [1, 2.25, 7]])
    with pytest.raises(InputError, match=r"row 2: '0,5' in column 'z' .*--decimal"):
        encoded([path], drop=["x"])


WRITERS = {
    "a.por": pyreadstat.write_por,
    "a.zsav": partial(pyreadstat.write_sav, compress=True),
    "a.sas7bdat": pyreadstat.write_sas7bdat,
}


@pytest.mark.parametrize("name", WRITERS)
def test_other_files_of_spss_and_sas(tmp_path, name):
    WRITERS[name](TRIAL.astype({"dose": str, "smokes": int}), path := tmp_path / name)
    features, X = encoded([path], levels={"dose": DOSES})
    assert list(map(str.lower, features)) == list(map(str.lower, FEATURES))  # a portable file's names are in capitals
    assert_allclose(X, MATRIX)


def test_value_labels_and_missing_codes(tmp_path):
    table = pd.DataFrame({"age": [30, 99, 50, 98], "ill": [1, 0, 0, 1]})
    labels = {"age": {98: "unsure", 99: "refused"}, "ill": {0: "well", 1: "ill"}}
    pyreadstat.write_sav(table, path := tmp_path / "a.sav", variable_value_labels=labels, missing_ranges={"age": [99]})
    with pytest.warns(DataWarning, match=r"'age' is read as numbers, with '98 \(unsure\)'"):
        (shard,), schema = loaded(path, target="ill", target_kind="class", missing="drop")
    assert (shard.X.ravel().tolist(), schema.classes, shard.y.tolist()) == ([30, 50, 98], ["well", "ill"], [1, 0, 1])
    (shard,), _ = loaded(path, target="ill", missing="drop", na_values=["98"])
    assert (shard.X.ravel().tolist(), shard.y.tolist()) == ([30, 50], [1, 0])


CODES = ["7", "07", "7.0", "7.10", "7.1", "1e1", "10", "-7", str(2**63 - 1), str(2**63 - 2), "V7"]


@given(st.lists(st.sampled_from(CODES), min_size=2, unique=True), st.sampled_from(["csv", "parquet"]))
def test_codes_stay_apart_and_are_found_again(tmp_path_factory, codes, form):
    table, path = pd.DataFrame({"code": codes, "y": 1}), tmp_path_factory.getbasetemp() / f"codes.{form}"
    getattr(table, f"to_{form}")(path, index=False)
    (shard,), schema = loaded(path, target="y", categorical=["code"])
    assert_array_equal(shard.X @ shard.X.T, np.eye(len(codes)))
    assert_array_equal(schema.transform(from_arrays(table[-1:], None)).X, shard.X[-1:])


@pytest.mark.parametrize("nodes", [None, 1])
def test_whole_codes_are_one_level_in_any_form(tmp_path, nodes):
    pd.DataFrame({"k": [2, 10], "y": 1}).to_parquet(tmp_path / "a.parquet")
    write(tmp_path / "b.csv", "k,y\n10.0,1\n2.0,1\n"), write(tmp_path / "c.csv", "k,y\n2,1\n")
    features, X = encoded([tmp_path], categorical=["k"], nodes=nodes, split="contiguous")
    assert features == ["k=10"] and X.ravel().tolist() == [0, 1, 1, 0, 0]


def test_declared_orders_are_merged_and_decide_the_positive_class():
    parts = [TRIAL[TRIAL.dose != "mid"], TRIAL[TRIAL.dose != "high"]]
    assert encoded(parts)[0] == encoded(parts, nodes=3)[0] == FEATURES
    table = TRIAL.assign(y=pd.Categorical(["well", "ill"] * 12, ["well", "ill"]))
    assert thinwire.fit([table], target="y", loss="logistic", l2=1.0).classes == ["well", "ill"]
    unordered = pl.DataFrame({"k": ["b", "a"], "y": [1, 2]}, {"k": pl.Categorical, "y": pl.Int8})
    assert encoded([unordered])[0] == ["k=b"]


def test_the_bands_of_pandas_cut_are_levels():
    assert encoded([TRIAL.assign(age=pd.cut(TRIAL.age, [5, 40, 100]))], columns=["age"])[0] == ["age=(40, 100]"]


def test_numbers_saved_as_text_are_not_silently_levels():
    with pytest.raises(InputError, match="'age' is text that holds numbers"):
        encoded([TRIAL.assign(age=(TRIAL.age / 4).astype(str))])
    with pytest.warns(DataWarning, match="'age' is text that holds numbers"):
        assert "age=31" in encoded([TRIAL.astype({"age": str})])[0]


def test_a_column_that_is_not_used_is_not_computed():
    lazy = in_polars(TRIAL).lazy().with_columns(broken=pl.col("region").cast(pl.Int8))
    assert encoded([lazy], drop=["broken"])[0] == FEATURES
    odd = TRIAL.assign(seen=pd.Timestamp("2024-01-31"), tags=[[1]] * 24)
    assert encoded([odd], columns=["Smokes", "age"])[0] == ["smokes", "age"]
    with pytest.raises(InputError, match=r"'seen' is a date.*\n.*'tags' holds lists"):
        encoded([odd])


def test_levels_pick_the_reference_and_must_be_complete():
    assert encoded([TRIAL], columns=["region"], levels={"Region": ["NA", "EU", "AS"]})[0] == ["region=EU", "region=AS"]
    assert encoded([TRIAL], columns=["smokes"], levels={"smokes": [True, False]})[1].sum() == (~TRIAL.smokes).sum()
    for levels, message in (["NA"], "'EU', which --levels does not list"), (["AS", "NA", "EU"], "no row has .*'AS'"):
        with pytest.raises(InputError, match=message):
            encoded([TRIAL], levels={"region": levels})
    result = thinwire.fit([TRIAL], target="region", loss="logistic", l2=1.0, levels={"region": ["NA", "EU"]})
    assert result.classes == ["NA", "EU"]


def test_a_site_is_sent_levels_and_columns_but_not_how_to_read():
    request = Request.make({"levels": {"k": ["b", 1]}, "columns": ["k"], "na_values": ["Ann"], "decimal": ","}, False)
    heard = Request.decode(request.text).settings
    assert (heard.levels, heard.columns, heard.na_values, heard.decimal) == ({"k": ("b", 1)}, ("k",), None, None)
    assert request.settings.na_values == ["Ann"]


@pytest.mark.parametrize(
    "content, option, reading",
    [
        ("x;y\n900;1\n1.500;2\n", "--decimal", {"decimal": "."}),
        ("x\ty\n900\t1\n1,500\t2\n", "--decimal", {"decimal": ","}),
        ("x,y\n900,1\n-,5\n1.5,2\n", "--na-values", {"na_values": ["-"]}),
        ("x,y\n900,1\n1.5,2\n".encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        ("x y\n900 1\n1.5 2\n", "--delimiter", {"delimiter": " "}),
    ],
    ids=lambda value: value if str(value).startswith("--") else "",
)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, content, option, reading):
    path = write(tmp_path / "a.csv", content)
    with pytest.raises(InputError, match=option):
        encoded([path], missing="drop")
    assert encoded([path], missing="drop", **reading)[1].ravel().tolist() == [900, 1.5]


def test_a_model_remembers_its_marks_for_missing_cells(tmp_path):
    path = write(tmp_path / "a.csv", "x,k,y\n1,NA,1\n-99.0,EU,5\n3,NA,3\n2,EU,4\n")
    thinwire.fit([path], target="y", missing="mean", na_values=[-99]).save(tmp_path / "model.json")
    model = thinwire.Model.load(tmp_path / "model.json")
    assert model.shard(path).X.tolist() == [[1, 1], [2, 0], [3, 1], [2, 0]]
    assert model.shard(path, na_values=[]).X[1, 0] == -99


HOLES = pd.DataFrame({"x": [1, None, 3, 8], "k": ["a", "b", None, "a"], "z": 1.0, "y": [1, 2, 3, 4]})


@pytest.mark.parametrize("more", [0, 50], ids=["dense", "sparse"])
def test_missing_cells_as_a_level_or_an_indicator(tmp_path, more):
    settings = {"levels": {"k": ["a", "b", *map(str, range(more))]}, "missing": "indicator"}
    features, X = encoded([HOLES[:2], HOLES[2:]], **settings)
    used = [features.index(name) for name in ["x", "x=(missing)", "k=b", "k=(missing)", "z"]]
    assert len(features) == 5 + more
    assert X[:, used].tolist() == [[1, 0, 0, 0, 1], [4, 1, 1, 0, 1], [3, 0, 0, 1, 1], [8, 0, 0, 0, 1]]
    thinwire.fit([HOLES], target="y", max_rounds=500, **settings).save(tmp_path / "model.json")
    assert_array_equal(dense(thinwire.Model.load(tmp_path / "model.json").shard(HOLES).X), X)
    assert encoded([HOLES], missing="level", drop=["x"])[0] == ["k=b", "k=(missing)", "z"]
    with pytest.raises(InputError, match=r"1 in column 'x'; .*indicator"):
        encoded([HOLES], missing="level")


def test_an_indicator_of_few_rows_is_a_rare_level():
    with pytest.raises(RareValueError, match="a missing cell in column 'x'"):
        prepare([from_arrays(HOLES[["x"]], HOLES.y)], DataOptions(missing="indicator"), agree, 2)


def test_evaluating_leaves_out_what_the_fit_left_out():
    result = thinwire.fit([HOLES], target="y", missing="drop", l2=1.0, metrics=True)
    with pytest.warns(DataWarning, match="2 of 4 rows"):
        assert thinwire.evaluate(result, [HOLES]).pooled == pytest.approx(result.metrics.pooled)


def test_unnamed_rows_are_not_taken_for_the_first_site():
    parts = [TRIAL[:12], TRIAL[12:]]
    result = thinwire.fit(parts, target="y", site_intercepts=True, metrics=True)
    assert thinwire.evaluate(result, parts).pooled == pytest.approx(result.metrics.pooled)
    assert thinwire.evaluate(result, parts[1:], site="node 1").pooled == pytest.approx(result.metrics.sites["node 1"])
    with pytest.raises(InputError, match="which site"):
        thinwire.evaluate(result, parts[1:])


def test_nodes_that_code_a_column_differently_are_noticed():
    north, south = (TRIAL.assign(sex=names * 12) for names in (["F", "M"], ["Female", "Male"]))
    with pytest.warns(DataWarning, match="'sex' has the levels 'F', 'M' at node 0 but 'Female', 'Male' at node 1"):
        encoded([north, south])
    with warnings.catch_warnings(action="error"):
        encoded([north, north[north.dose == "low"]])


def test_nodes_that_use_other_units_are_noticed():
    with pytest.warns(DataWarning, match=r"'age' has values of about 4.* at node 1 but 4\d at node 0"):
        thinwire.fit([TRIAL, TRIAL.assign(age=1000 * TRIAL.age)], target="y", l2=0.01)
    with warnings.catch_warnings(action="error"):
        thinwire.fit([TRIAL, TRIAL.assign(age=TRIAL.age + 20)], target="y", l2=0.01)


def test_a_site_reads_its_folder_its_own_way(tmp_path):
    rows = pd.DataFrame({"x": np.tile([*range(19), -99], 2), "year": np.repeat([1, 2], 20), "y": np.arange(40) % 7})
    rows.to_parquet(tmp_path / "set", partition_cols=["year"])
    certs = thinwire.make_certificates(tmp_path / "certs", host="127.0.0.1", sites=["north"])
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    job = {"target": "y", "missing": "drop", "levels": {"year": [2, 1]}, "na_values": [3], "timeout": 60}
    with ThreadPoolExecutor() as pool:
        site = pool.submit(thinwire.join, address, tmp_path / "set", certs=certs["north"], timeout=60, na_values=[-99])
        result = thinwire.serve(listen=address, sites=1, certs=certs["coordinator"], **job)
    assert result.features == site.result().features == ["x", "year=1"]
    counts, own = (found.model.schema.counts for found in (result, site.result()))
    assert (counts.used, counts.by_node[0].dropped, own.by_node) == (38, None, [])


def test_one_run_reports_all_of_a_files_problems(tmp_path):
    path = write(tmp_path / "a.csv", "a,b,sex,w,y\n1,$5,M,1,1\n2,$6\nx,$7,m,-1,1\n3,$8,M,1,\n4,$9,M,1,2\n")
    with pytest.raises(InputError) as refusal:
        loaded(path, target="y", weights="w", categorical=["c"])
    expected = [
        "line 3: the header",
        "no column 'c'",
        "line 4: 'x'",
        "'$5'",
        "negative",
        "line 5: first",
        "'M' and 'm'",
    ]
    assert all(part in line for part, line in zip(expected, str(refusal.value).splitlines(), strict=True))


def test_the_commands_take_names_with_commas_and_reading_options(tmp_path):
    path = write(tmp_path / "a.csv", "Größe, cm;k;y\n1,5;a,b;3\n2;c;5\n3;a,b;6\n4;c;9\n".encode("cp1252"))

    def run(*words):
        command = [sys.executable, "-m", "thinwire", *words, path, "--encoding", "cp1252"]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout

    chosen = ["--columns", '"Größe, cm",k', "--levels", r"k=c,a\,b"]
    fitted = json.loads(run("fit", "--target", "y", *chosen, "--out", "model.json", "--json"))
    assert fitted["features"] == ["Größe, cm", "k=a,b"]
    assert_allclose(np.loadtxt(io.StringIO(run("predict", "model.json"))), [3, 5, 6, 9], atol=1e-3)


def test_typed_files_that_are_empty_or_cut_short_are_refused(tmp_path):
    pyreadstat.write_xport(TRIAL[["age", "y"]], whole := tmp_path / "a.xpt")
    for name, content in ("part-1.parquet", b""), ("part-1.dta", b""), ("b.xpt", whole.read_bytes()[:-100]):
        with pytest.raises(InputError, match=f"{name}: the file (is empty|has been cut short)"):
            encoded([whole, write(tmp_path / name, content)])


def test_row_numbers_that_pandas_read_are_no_feature():
    frame = pd.read_csv(io.StringIO(TRIAL[["age", "y"]].to_csv()))
    assert encoded([frame])[0] == encoded([pl.from_pandas(frame)])[0] == ["age"]
    assert encoded([frame], columns=["Unnamed: 0"])[0] == ["Unnamed: 0"]


@pytest.mark.parametrize("nodes", [None, 3])
def test_a_target_whose_labels_have_other_codes(tmp_path, nodes):
    def files(no, yes):
        for name, codes in ("a.dta", [0, 1]), ("b.dta", [2, 1]):
            table, labels = pd.DataFrame({"x": range(8), "y": codes * 4}), {codes[0]: no, codes[1]: yes}
            pyreadstat.write_dta(table, tmp_path / name, variable_value_labels={"y": labels})
        return [tmp_path / "b.dta", tmp_path / "a.dta"]

    fit = partial(thinwire.fit, target="y", l2=1.0, nodes=nodes)
    assert fit(files("No", "Yes"), loss="logistic").classes == ["No", "Yes"]
    with pytest.raises(InputError, match=r"coded '1=Yes', '2=No' at .*b\.dta but '1=Yes', '0=No'"):
        fit(files("No", "Yes"))
    with pytest.raises(InputError, match="order in --levels"):
        fit(files("well", "ill"), loss="logistic")
    assert fit(files("well", "ill"), loss="logistic", levels={"y": ["well", "ill"]}).classes == ["well", "ill"]


@pytest.mark.parametrize("role", ["target", "weights", "offset"])
def test_a_labelled_code_is_noticed_in_any_role(tmp_path, role):
    table = pd.DataFrame({"x": [1, 2], "v": [3, 99], "y": [1, 2]})
    pyreadstat.write_sav(table, tmp_path / "a.sav", variable_value_labels={"v": {99: "Refused"}})
    with pytest.warns(DataWarning, match=r"99 \(Refused\)"):
        encoded([tmp_path / "a.sav"], **{role: "v"})


def test_a_categorical_y_keeps_its_order():
    labels, order = ["ill", "well"] * 12, ["well", "ill"]
    for y in pd.Series(pd.Categorical(labels, order)), pl.Series(labels, dtype=pl.Enum(order)):
        assert thinwire.fit([(MATRIX, y)], loss="logistic", l2=1.0).classes == order
        assert thinwire.LogisticRegression().fit(MATRIX, y).classes_.tolist() == ["ill", "well"]


def test_codes_that_would_merge_as_numbers_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"'k' has both '38' and '038'.*--categorical"):
        encoded([write(tmp_path / "a.csv", "k,y\n38,1\n041,1\n038,2\n")])
    assert encoded([write(tmp_path / "a.csv", "month,y\n01,1\n12,2\n")])[1].tolist() == [[1], [12]]
