"""The examples of docs/extending.md."""

import csv
import runpy
import subprocess
import sys
from pathlib import Path

import cvxpy as cp
import numpy as np
import pytest
from sklearn.datasets import load_svmlight_file

import thinwire

pytest.importorskip("matplotlib")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["new_method.py", "new_compressor.py", "new_penalty.py"])
def test_an_extension_converges_alike_in_one_process_and_under_mpi(name, rows_file, tmp_path, monkeypatch):
    def summary(folder):
        rows = csv.DictReader((tmp_path / folder / "summary.csv").read_text().splitlines())
        return [{key: value for key, value in row.items() if "seconds" not in key} for row in rows]

    monkeypatch.setattr(sys, "argv", [name, str(rows_file), str(tmp_path / "alone")])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert {row["outcome"] for row in summary("alone")} == {"converged"}
    pytest.importorskip("mpi4py")
    launcher = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable]
    subprocess.run([*launcher, EXAMPLES / name, rows_file, tmp_path / "ranks"], timeout=300, check=True)
    assert summary("ranks") == summary("alone")


def test_the_new_penalty_matches_cvxpy_and_is_certified(rows_file):
    penalty = runpy.run_path(str(EXAMPLES / "new_penalty.py"))["ReverseHuber"](0.02, 0.1)
    X, y = load_svmlight_file(str(rows_file))
    w = cp.Variable(X.shape[1])
    berhu = cp.sum(cp.abs(w) + cp.square(cp.pos(cp.abs(w) - 0.1)) / 0.2)
    optimum = cp.Problem(cp.Minimize(cp.sum_squares(X @ w + cp.Variable() - y) / (2 * len(y)) + 0.02 * berhu)).solve()
    result = thinwire.fit([rows_file], penalty=penalty, nodes=4, method="eclk")
    assert result.gap <= 1e-6 and result.objective == pytest.approx(optimum, rel=2e-6)
    assert np.abs(result.coef).max() > 0.1 and not result.coef.all()


def test_own_functions_match_cvxpy():
    found = runpy.run_path(str(EXAMPLES / "own_functions.py"))
    x, z = cp.Variable(20), cp.Variable(3)
    smooth = sum(cp.log_sum_exp(a @ x - b) for a, b in found["terms"]) + 0.3 * cp.norm1(x)
    median = sum(cp.norm2(z - centre) for centre in found["centres"]) + 1.5 * cp.norm1(z)
    for name, objective in (("smooth", smooth), ("median", median)):
        assert found[name].converged
        assert found[name].objective == pytest.approx(cp.Problem(cp.Minimize(objective)).solve(), rel=1e-6)
