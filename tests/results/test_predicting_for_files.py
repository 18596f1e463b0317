"""Files are predicted a piece at a time, with the result of reading them whole."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file
from typer.testing import CliRunner

import thinwire
from thinwire import DataWarning, InputError
from thinwire.cli import app
from thinwire.data.readers import delimited, libsvm, tables, typed


def clicks(count, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"id": 2**59 + np.arange(count), "x": rng.normal(size=count).round(3)})
    return rows.assign(
        page=rng.choice(["home", "news"], count), y=np.where(rows.x + rng.normal(size=count) > 0, "yes", "no")
    )


@pytest.fixture(scope="module")
def model():
    return thinwire.fit(clicks(200), formula="y ~ x * page", loss="logistic").model


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    for module, name, size in (tables, "PIECE_ROWS", 100), (delimited, "BLOCK", 2000), (typed, "BATCH_CELLS", 1):
        monkeypatch.setattr(module, name, size)
    monkeypatch.setattr(libsvm, "BLOCK_BYTES", 500)
    monkeypatch.setattr(libsvm, "PIECE_ENTRIES", 100)


def save(rows, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows.to_parquet(path, row_group_size=200_000) if path.suffix == ".parquet" else rows.to_csv(path, index=False)
    return path


def load(path):
    return pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path, float_precision="round_trip")


@pytest.mark.parametrize("given", ["csv", "parquet"])
@pytest.mark.parametrize("written", ["csv", "parquet"])
def test_a_partitioned_folder(model, tmp_path, given, written):
    days = [clicks(count, day).assign(day=day) for day, count in enumerate((2500, 0, 40))]
    for day, rows in enumerate(days):
        save(rows.drop(columns="day"), tmp_path / "log" / f"day={day}" / f"part.{given}")
    out, rows = tmp_path / f"out.{written}", pd.concat(days, ignore_index=True)
    assert model.write_predictions(tmp_path / "log", out, ["ID", "day", "x", "page"], probabilities=True) == 2540
    expected = rows[["id", "day", "x", "page"]].rename(columns={"id": "ID"}).assign(prediction=model.predict(rows))
    expected[["probability_no", "probability_yes"]] = model.predict_proba(rows)
    pd.testing.assert_frame_equal(load(out), expected, rtol=1e-14, check_dtype=written == "parquet")
    assert load(out).ID.tolist() == rows.id.tolist()


def test_kept_cells_stay_what_they_were(model, tmp_path):
    rows = clicks(300).assign(
        code=[*map(str, range(299)), "007"], note="=1+1", debt=-1.5, day=pd.Timestamp("2020-01-01")
    )
    model.write_predictions(save(rows, tmp_path / "a.csv"), out := tmp_path / "out.parquet", ["code", "note"])
    assert load(out).code.tolist() == rows.code.tolist() and set(load(out).note) == {"=1+1"}
    model.write_predictions(save(rows, tmp_path / "a.parquet"), out, "day")
    assert (load(out).day == rows.day).all()
    model.write_predictions(tmp_path / "a.csv", out := tmp_path / "out.csv", ["note", "debt"])
    assert set(load(out).note) == {"'=1+1"} and set(load(out).debt) == {-1.5}


@pytest.mark.parametrize(("name", "place"), [("a.csv", "line 2402"), ("a.parquet", "row 2401")])
def test_a_late_error_names_its_line_and_leaves_the_old_output(model, tmp_path, name, place):
    rows, out = clicks(2500), tmp_path / "out.csv"
    out.write_text("yesterday's")
    with pytest.raises(InputError, match=f"{place}: first of the missing"):
        model.write_predictions(save(rows.assign(x=rows.x.where(rows.index != 2400)), tmp_path / name), out)
    assert out.read_text() == "yesterday's" and len(list(tmp_path.iterdir())) == 2


def test_unseen_levels_are_counted_over_all_pieces(model, tmp_path):
    rows = clicks(1000).replace({"page": {"news": "shop"}})
    with pytest.warns(DataWarning, match=f"'shop', in {(rows.page == 'shop').sum()} of 1,000 rows") as caught:
        files = [save(rows[:400], tmp_path / "a.csv"), save(rows[400:], tmp_path / "b.csv")]
        model.write_predictions(files, tmp_path / "out.csv")
    assert len(caught) == 1


def test_libsvm_files_and_urls(tmp_path):
    X = np.random.default_rng(0).normal(size=(300, 6)).clip(0)
    X[20:, 0] = 0  # only the first piece shows that indices start at 0
    dump_svmlight_file(X, X.sum(axis=1), str(path := tmp_path / "a.svm"))
    model = thinwire.fit(path, l2=0.1).model
    model.write_predictions(path.as_uri(), (tmp_path / "out.parquet").as_uri())
    np.testing.assert_allclose(load(tmp_path / "out.parquet").prediction, model.predict(X))


@pytest.mark.parametrize(
    ("out", "keep", "message"),
    [
        ("out.txt", [], "must end in"),
        ("a.csv", [], "one of the input files"),
        ("out.csv", ["nothing"], "no column 'nothing'"),
        ("out.csv", ["prediction"], "two columns"),
        ("nowhere/out.csv", [], "writable folder"),
    ],
)
def test_refusals(model, tmp_path, out, keep, message):
    with pytest.raises(InputError, match=message):
        model.write_predictions(save(clicks(5), tmp_path / "a.csv"), tmp_path / out, keep)


def test_the_command(model, tmp_path):
    model.save(tmp_path / "model.json")
    rows = clicks(3).assign(**{'ad "name"': 1})
    words = [
        "predict",
        str(tmp_path / "model.json"),
        *(str(save(rows, tmp_path / name)) for name in ("a.csv", "b.parquet")),
    ]
    lines = [f"{number},{label}" for number, label in zip(rows.id, model.predict(rows), strict=True)]
    assert CliRunner().invoke(app, [*words, "--keep", "id"]).stdout.split() == ["id,prediction", *lines, *lines]
    CliRunner().invoke(app, [*words, "--keep", 'id,"ad ""name"""', "--out", str(tmp_path / "out.parquet")])
    assert load(tmp_path / "out.parquet").shape == (6, 3)


PEAK = """
import gc, sys, thinwire
gc.disable()  # the command seldom collects, so no piece may be kept by a cycle
thinwire.Model.load(sys.argv[1]).write_predictions(sys.argv[2], sys.argv[3], ["id"])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_does_not_grow_with_the_file(model, tmp_path):
    model.save(tmp_path / "model.json")
    peaks = []
    for count in 600_000, 3_000_000:
        files = tmp_path / "model.json", save(clicks(count), tmp_path / "a.parquet"), tmp_path / "out.parquet"
        peaks.append(int(subprocess.run([sys.executable, "-c", PEAK, *files], capture_output=True, check=True).stdout))
    assert peaks[1] < peaks[0] + 40_000  # kilobytes; the rows alone would take over 100 MB
