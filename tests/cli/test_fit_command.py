"""The installed command, alone and under mpiexec."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from oracle import make_rows, shards
from sklearn.datasets import dump_svmlight_file
from typer.testing import CliRunner

import thinwire
from thinwire.cli import app

SCRIPTS = Path(sys.executable).parent
COMMAND, MPIEXEC = (shutil.which(name, path=SCRIPTS) or name for name in ("thinwire", "mpiexec"))
MODEL = ["--loss", "logistic", "--l1", "0.01", "--l2", "0.01"]


def run(*words, ranks=0, program=COMMAND):
    launcher = [MPIEXEC, "-n", ranks] if ranks else []
    return subprocess.run(list(map(str, [*launcher, program, *words])), capture_output=True, text=True, timeout=200)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    for node, (X, y) in enumerate(shards(*make_rows("logistic"), cuts=(0.1, 0.3, 0.5, 0.9))):
        dump_svmlight_file(X, np.where(y > 0, 7, 2), str(folder / f"part-{node}.svm"), zero_based=False)
    return sorted(folder.iterdir())


def test_fit_save_and_predict(files, tmp_path):
    done = run("fit", *files, *MODEL, "--json", "--out", tmp_path / "model.json")
    printed, expected = json.loads(done.stdout), thinwire.fit(files, loss="logistic", l1=0.01, l2=0.01)
    assert done.returncode == 0
    assert printed | {"seconds": 0} == expected.to_json() | {"seconds": 0}
    assert (printed["method"], printed["nodes"], printed["resumed_from_round"]) == ("auto", 5, 0)
    predictions = run("predict", tmp_path / "model.json", files[1]).stdout.split()
    assert predictions == list(map(str, expected.predict(files[1]))) and set(predictions) == {"2", "7"}
    table = run("predict", tmp_path / "model.json", files[1], "--probabilities").stdout.split()
    np.testing.assert_allclose(np.loadtxt(table[1:], delimiter=","), expected.model.predict_proba(files[1]))


def test_the_round_limit_is_status_3_and_still_writes(files, tmp_path):
    done = run("fit", *files, *MODEL, "--max-rounds", 3, "--tol", 1e-12, "--out", tmp_path / "model.json")
    assert done.returncode == 3 and "not converged" in done.stderr and "(intercept)" in done.stdout
    assert json.loads((tmp_path / "model.json").read_text())["converged"] is False


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (None, [], "data.svm"),
        ("1 1:2\n-1 1:nan\n", [], "line 2"),
        ("1 1:2\n-1 oops\n", [], "line 2"),
        ("1 1:2\n-1 1:1\n", ["--l1", "-1"], "l1"),
        ("1 1:2\n-1 1:1\n", ["--loss", "hinge", "--method", "eclk"], "ds-admm"),
        ("1 1:2\n-1 1:1\n", ["--out", "FILE"], "input"),
    ],
)
def test_bad_input_is_one_line_and_status_2(tmp_path, text, options, message):
    file = tmp_path / "data.svm"
    if text:
        file.write_text(text)
    done = run("fit", file, *(file if word == "FILE" else word for word in options))
    lines = [line for line in done.stderr.splitlines() if not line.startswith("compiling")]
    assert (done.returncode, done.stdout, len(lines)) == (2, "", 1) and message in lines[0]


@pytest.mark.parametrize("damage", [lambda _: [], lambda m: m | {"format": 99}, lambda m: m | {"coef": [1.0]}])
def test_damaged_models_are_refused(files, tmp_path, damage):
    path = tmp_path / "model.json"
    thinwire.fit(files, l2=0.1).save(path)
    path.write_text(json.dumps(damage(json.loads(path.read_text()))))
    with pytest.raises(thinwire.InputError, match=r"model\.json"):
        thinwire.Model.load(path)


def test_users_text_stays_text(tmp_path):
    rows = "".join(f"{at % 7},{'=1+1' if at % 7 + at % 3 > 4 else 'no'}\n" for at in range(40))
    (tmp_path / "data.csv").write_text(f"dose\x1b[2J,y\n{rows}")
    done = run("fit", tmp_path / "data.csv", "--target", "y", *MODEL, "--out", tmp_path / "model.json")
    assert done.returncode == 0 and "\x1b" not in done.stdout
    assert set(run("predict", tmp_path / "model.json", tmp_path / "data.csv").stdout.split()) == {"'=1+1", "no"}


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--topology", "ring"],
        ["--nodes", "7"],
        *(["--method", name] for name in ("eclk", "econtrol-da", "ds-admm")),
    ],
)
def test_mpi_gives_the_same_result(files, options):
    alone, ranks = (json.loads(run("fit", *files, *MODEL, *options, "--json", ranks=n).stdout) for n in (0, 3))
    assert alone["converged"] and alone | {"seconds": 0} == ranks | {"seconds": 0}


WIDE_FIT = """
import json, numpy as np, thinwire
from mpi4py.MPI import COMM_WORLD as world
rng = np.random.default_rng(0)
X = rng.normal(size=(400, 3000)) + rng.normal(size=(400, 1))
nodes = list(zip(np.split(X, 4), np.split(X[:, :9].sum(axis=1) + rng.normal(size=400), 4)))
narrow = []
result = thinwire.fit(
    nodes[world.rank * 4 // world.size :][: 4 // world.size],
    l1=0.2,
    callback=lambda _, progress: narrow.append(progress.state.current.submatrix is not None),
)
if world.rank == 0:
    print(json.dumps(result.to_json() | {"seconds": 0, "counts": result.counts.used, "narrow": sum(narrow)}))
"""


def test_mpi_gives_the_same_result_where_inactive_columns_are_skipped():
    alone, ranks = (json.loads(run("-c", WIDE_FIT, program=sys.executable, ranks=n).stdout) for n in (0, 2))
    assert alone["converged"] and alone["narrow"] and alone == ranks


def test_a_missing_file_on_one_rank_ends_all(files):
    done = run("fit", *files[:2], "absent.svm", *MODEL, ranks=3)
    assert done.returncode == 2 and "absent.svm" in done.stderr and "Traceback" not in done.stderr


def test_an_exception_on_one_rank_ends_all(files):
    script = f"""
import thinwire
def fail(run, progress):
    if run.network.local.start and progress.steps == 1:
        raise OSError("the disk is on fire")
thinwire.fit({list(map(str, files))}, l2=0.1, callback=fail)
"""
    done = run("-c", script, ranks=2, program=sys.executable)
    assert done.returncode == 1 and "rank 1" in done.stderr and "the disk is on fire" in done.stderr


def test_a_model_may_be_at_a_url(files, tmp_path):
    runner, model = CliRunner(), f"file://{tmp_path}/model.json"
    assert (
        runner.invoke(app, ["fit", *map(str, files), "--loss", "logistic", "--l2", "0.1", "--out", model]).exit_code
        == 0
    )
    labels = runner.invoke(app, ["predict", model, str(files[0])]).stdout.split()
    assert labels == list(map(str, thinwire.Model.load(tmp_path / "model.json").predict(files[0])))
