"""One suite over all methods."""

import json
import subprocess
import sys
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path

import cvxpy as cp
import every_method
import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file
from stepping import make_run, make_shards

import thinwire
from thinwire.methods import METHODS, TunableMethod, make_method
from thinwire.runtime.checkpoint import records

pytestmark = pytest.mark.filterwarnings("ignore::thinwire.NotConvergedWarning")
every = pytest.mark.parametrize("name", METHODS)
L1, L2 = 0.02, 0.05


@cache
def awkward(loss):
    """Unscaled, uncentred columns; rows sorted by target; unequal shards, of which the first is empty."""
    X, y = (np.concatenate(part) for part in zip(*make_shards(loss, 3, 40, 6), strict=True))
    X, y = ((X + 5) * np.geomspace(0.1, 100, 6))[np.argsort(y)], np.sort(y)
    w, b = cp.Variable(6), cp.Variable()
    z = X @ w + b
    losses = {
        "squared": (z - y) ** 2 / 2,
        "logistic": cp.logistic(-cp.multiply(y, z)),
        "hinge": cp.pos(1 - cp.multiply(y, z)),
    }
    l1 = L1 * (loss != "hinge")
    objective = cp.mean(losses[loss]) + l1 * cp.norm1(w) + L2 / 2 * cp.sum_squares(w)
    shards = list(zip(np.split(X, [0, 7, 50]), np.split(y, [0, 7, 50]), strict=True))
    return shards, {"loss": loss, "l1": l1, "l2": L2}, cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)


@every
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_defaults_reach_the_pooled_optimum(name, loss):
    shards, problem, optimum = awkward(loss)
    if name == "ef-sgd":  # it has no fixed point at a composite optimum
        assert thinwire.fit(shards, method=name, max_rounds=1000, **problem).objective < 1.05 * optimum
        return
    result = thinwire.fit(shards, method=name, **problem)
    assert result.converged and result.gap <= 1e-6
    assert -1e-7 <= result.objective / optimum - 1 <= result.gap + 1e-7


@every
def test_the_hinge_loss_is_fitted_or_refused_with_advice(name):
    shards, problem, optimum = awkward("hinge")
    if name in ("auto", "ds-admm", "dprox-admm", "nids", "pg-extra"):
        result = thinwire.fit(shards, method=name, tol=1e-4, **problem)
        assert result.converged and result.objective == pytest.approx(optimum, rel=1e-4)
    else:
        with pytest.raises(thinwire.InputError, match=r"cannot fit the hinge loss; use .*ds-admm"):
            thinwire.fit(shards, method=name, **problem)


@every
def test_one_node_one_column(name):
    X = np.arange(4.0)[:, None]
    result = thinwire.fit([(X, 2 * X[:, 0] + 1)], l1=0.25, method=name, max_rounds=3000)
    assert result.coef == pytest.approx([1.8], rel=1e-2)


@pytest.mark.parametrize("name", ["econtrol-da", "eclk", "ds-admm", "nids"])
def test_a_thousand_nodes(name):
    shards = make_shards(nodes=1000, rows=4, width=3)
    result = thinwire.fit(shards, l2=1.0, method=name, tol=1e-4)
    pooled = thinwire.fit([tuple(map(np.concatenate, zip(*shards, strict=True)))], l2=1.0)
    assert result.converged and result.objective == pytest.approx(pooled.objective, rel=1e-4)


@every
def test_a_run_cut_short_keeps_to_the_limit_and_returns_its_best(name):
    shards, problem, _ = awkward("squared")
    X, y = (np.concatenate(part) for part in zip(*shards, strict=True))
    for limit in (*range(40, 52), 90, 171):
        result = thinwire.fit(shards, method=name, max_rounds=limit, tol=1e-13, **problem)
        w = result.coef
        objective = np.mean((X @ w + result.intercept - y) ** 2) / 2 + L1 * np.abs(w).sum() + L2 / 2 * w @ w
        assert result.rounds <= limit
        assert result.objective == pytest.approx(objective, rel=1e-10)
        assert result.objective <= min(entry["objective"] for entry in result.history) * (1 + 1e-12)


@pytest.mark.parametrize("name", [name for name, kind in METHODS.items() if issubclass(kind, TunableMethod)])
@pytest.mark.parametrize("factor", [1e3, 1e12])
def test_a_far_too_long_step_still_returns_a_finite_model(name, factor):
    shards, problem, optimum = awkward("squared")
    result = thinwire.fit(shards, method=name, method_options={"step_factor": factor}, max_rounds=400, **problem)
    assert np.isfinite(result.coef).all() and (not result.converged or result.objective < 1.00001 * optimum)


@every
def test_a_state_is_a_record_that_continues_exactly(name):
    loss = "hinge" if name in ("nids", "dprox-admm") else "logistic"
    method = make_method(name)
    run = make_run(make_shards(loss), method, intercept=True, loss=loss, l2=L2)
    state = method.start(run, run.problem.start)
    for _ in range(7):
        method.step(run, state)
    restored = records.unpack(records.pack(state), like=state)
    for _ in range(25):
        method.step(run, state)
        method.step(run, restored)
    assert is_dataclass(state)
    np.testing.assert_array_equal(method.candidate(run, restored).point, method.candidate(run, state).point)


@pytest.mark.parametrize("name", ["econtrol-da", "eclk"])
def test_a_centred_run_resumes(name):
    method = make_method(name, {"batch": 5})
    run = make_run([(X + 50, y) for X, y in make_shards()], method, l2=L2)
    state = method.start(run, run.problem.start)
    restored = records.unpack(records.pack(state), like=state)
    for _ in range(25):
        method.step(run, state)
        method.step(run, restored)
    assert state.centring.means is not None
    np.testing.assert_array_equal(method.candidate(run, restored).point, method.candidate(run, state).point)


def test_engines_agree(tmp_path):
    pytest.importorskip("mpi4py")
    X, y = (np.concatenate(part) for part in zip(*make_shards("logistic", rows=50), strict=True))
    dump_svmlight_file(X + 3, y, file := str(tmp_path / "rows.svm"), zero_based=False)
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, every_method.__file__, file]
    alone = every_method.results(file)
    assert json.loads(subprocess.run(command, capture_output=True, timeout=300, check=True).stdout) == alone


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("econtrol-da", {"gamma": "large"}, "gamma must be a finite number"),
        ("econtrol-da", {"gamma": float("nan")}, "gamma must be a finite number"),
        ("econtrol-da", {"batch": 2.5}, "batch must be a whole number"),
        ("econtrol-da", {"noise": 1.0}, "needs the radius"),
        ("econtrol-da", {"restarts": "no"}, "true or false"),
        ("ef21", {"output": "virtual"}, "only dual averaging"),
        ("eclk", {"p": 2}, "may exceed 1"),
        ("eclk", {"theta1": 0.9}, "may exceed 1"),
        ("eclk", {"rule": "best"}, "one of practical, paper"),
        ("ds-admm", {"beta": 0}, "must be positive"),
        ("ds-admm", {"r": 1.5}, "must not exceed 1"),
        ("diana", {"compressor": "topk:1"}, "needs an unbiased compressor"),
        ("l-katyusha", {"compressor": "topk:1"}, "takes no compressor"),
        ("nids", {"compressor": "topk:1"}, "takes no compressor"),
        ("fista", {"step_factor": 0}, "must be positive"),
    ],
)
def test_bad_settings_are_refused(name, options, message):
    with pytest.raises(thinwire.InputError, match=message):
        make_method(name, options)
