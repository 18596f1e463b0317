import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import thinwire
from thinwire.cli import app

MODEL = ["--target", "ill", "--loss", "logistic"]
ODD_NAME = r"_cost $\frac$"


@pytest.fixture
def files(tmp_path):
    rng = np.random.default_rng(0)
    for name in ("north", "south", "west"):
        table = pd.DataFrame({"age": rng.normal(50, 10, 80), ODD_NAME: rng.normal(size=80)})
        table["ward"] = rng.choice(["a", "b", "c"], 80)
        table["ill"] = np.where((table.age - 50) / 8 + (table.ward == "a") > rng.logistic(size=80), "yes", "no")
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    return sorted(map(str, tmp_path.glob("*.csv")))


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def test_the_command_prints_draws_and_saves_the_choice(files, tmp_path):
    out, plot = tmp_path / "model.json", tmp_path / "path.png"
    done = run("path", *files, *MODEL, "--alphas", 8, "--cv", "sites", "--metrics", "--out", out, "--plot", plot)
    assert done.exit_code == 0
    lines, stored = done.stdout.splitlines(), json.loads(out.read_text())
    assert "held-out loss" in lines[0]
    assert [float(line.split()[0]) for line in lines[1:9] if "chosen" in line] == [pytest.approx(stored["alpha"], 1e-3)]
    assert stored["features"] == ["age", ODD_NAME, "ward=a", "ward=b", "ward=c"]
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert json.loads(run("evaluate", out, *files, "--json").stdout) == stored["metrics"]
    assert run("evaluate", out, *files).stdout in done.stdout


def test_names_are_drawn_as_they_are_written(files, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        thinwire.path(files, target="ill", loss="logistic", alphas=4).plot(tmp_path / "path.svg")
    assert f">{ODD_NAME}<" in (tmp_path / "path.svg").read_text()


def test_a_path_that_stops_short_ends_with_status_3(files):
    done = run("path", *files, *MODEL, "--alphas", "0.1,0.01", "--max-rounds", 2, "--json")
    assert done.exit_code == 3
    assert json.loads(done.stdout)["alphas"] == [0.1, 0.01]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--plot", "path.gif"], "must end in"),
        (["--plot", "path.png", "--out", "path.png"], "another output"),
        (["--alphas", "many"], "alphas is a whole number"),
        (["--cv", "half"], "number of folds"),
    ],
)
def test_bad_options_fail_before_any_fit(words, message):
    with pytest.raises(thinwire.InputError, match=message):
        run("path", "absent.csv", *words)


@pytest.mark.parametrize("command", ["fit", "path"])
def test_a_model_does_not_replace_a_file_of_an_input_folder(files, tmp_path, command):
    with pytest.raises(thinwire.InputError, match="one of the input files"):
        run(command, tmp_path, *MODEL, "--out", files[0])


def test_the_fit_summary_has_odds_ratios(files):
    found = json.loads(run("fit", *files, *MODEL, "--robust", "--json").stdout)["inference"]
    lines = run("fit", *files, *MODEL, "--robust").stdout.splitlines()
    cells = next(line for line in lines if line.startswith("ward=b")).split()
    at = found["terms"].index("ward=b")
    expected = [found[name][at] for name in ("estimate", "standard_error", "statistic", "p_value", "ratio")]
    assert list(map(float, cells[1:])) == pytest.approx([*expected, *found["ratio_interval"][at]], rel=1e-3)
    assert "robust standard errors" in lines


def test_ranks_find_what_one_process_finds(files):
    pytest.importorskip("mpi4py")
    words = ["path", *files, *MODEL, "--alphas", "5", "--cv", "3", "--metric", "auc", "--metrics", "--json"]
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-m", "thinwire", *words]
    ranks = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=300).stdout)
    assert ranks | {"seconds": 0} == json.loads(run(*words).stdout) | {"seconds": 0}
