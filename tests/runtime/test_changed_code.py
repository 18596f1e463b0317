"""A checkpoint is resumed by other code than saved it."""

import json
import subprocess
import sys
from dataclasses import field, make_dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from test_checkpoint_resuming import MANY_STEPS, RIDGE, Crash, assert_same, contents, crash_after, crash_and_resume

import thinwire
from thinwire import InputError
from thinwire.methods import METHODS, driver
from thinwire.runtime import formulation

pytestmark = pytest.mark.filterwarnings("ignore::thinwire.NotConvergedWarning")


@pytest.fixture
def upgrade(monkeypatch):
    return lambda: monkeypatch.setattr("thinwire.runtime.checkpoint.cache._release", lambda: "99.0")


def crash(solve, nodes, folder, steps, **settings):
    with pytest.raises(Crash):
        solve(nodes, checkpoint=folder, callback=crash_after(steps), **settings)


@pytest.mark.parametrize("method", [name for name in METHODS if name != "ef-sgd"])  # which never reaches the optimum
def test_every_method_starts_again_at_the_saved_point(nodes, tmp_path, saving_every_step, upgrade, method):
    settings = {**(MANY_STEPS if method == "auto" else RIDGE), "method": method, "tol": 1e-4}
    crash(thinwire.fit, nodes, tmp_path, 4, **settings)
    upgrade()
    resumed = thinwire.fit(nodes, checkpoint=tmp_path, **settings)
    assert resumed.converged and resumed.rounds > resumed.resumed_from_round > 3
    assert resumed.objective == pytest.approx(thinwire.fit(nodes, **RIDGE).objective, rel=1e-4)


def test_a_false_claim_of_other_code_is_not_repeated(nodes, tmp_path, monkeypatch):
    def claim(run, progress):
        if progress.steps == 2:
            progress.stopped_by, progress.lower_bound = "duality gap", progress.objective

    wrong, right = thinwire.fit(nodes, checkpoint=tmp_path, callback=claim, **MANY_STEPS), thinwire.fit(nodes, **RIDGE)
    assert wrong.converged and wrong.objective > 1.001 * right.objective
    wider = make_dataclass("Progress", [("added", int, field(default=0))], bases=(driver.Progress,))
    monkeypatch.setattr(driver, "Progress", wider)
    resumed = thinwire.fit(nodes, checkpoint=tmp_path, **MANY_STEPS)
    assert resumed.converged and resumed.objective == pytest.approx(right.objective, rel=2e-6)


@pytest.mark.parametrize("loss", ["squared", "logistic", "multinomial"])
def test_the_saved_model_outlives_a_change_of_coordinates(nodes, tmp_path, monkeypatch, loss):
    def pool_otherwise(*arguments, pool=formulation.pool, **options):
        pooled = pool(*arguments, **options)
        return replace(pooled, scale=pooled.scale * 1.5, centre=pooled.centre + 0.3)

    settings, objectives = {"loss": loss, "l1": 0.01, "prefer": "bytes"}, []
    first = thinwire.fit(nodes, checkpoint=tmp_path, **settings)
    monkeypatch.setattr(formulation, "pool", pool_otherwise)
    resumed = thinwire.fit(nodes, checkpoint=tmp_path, callback=lambda _, p: objectives.append(p.objective), **settings)
    assert resumed.converged and objectives[0] == pytest.approx(first.objective, rel=1e-9)
    np.testing.assert_allclose(resumed.coef, first.coef, atol=1e-3)


def test_a_finished_fit_may_pass_its_round_limit_to_be_checked_again(nodes, tmp_path, upgrade):
    limit = thinwire.fit(nodes, **RIDGE).rounds + 4
    assert thinwire.fit(nodes, checkpoint=tmp_path, max_rounds=limit, **RIDGE).converged
    upgrade()
    resumed = thinwire.fit(nodes, checkpoint=tmp_path, max_rounds=limit, **RIDGE)
    assert resumed.converged
    assert_same(
        thinwire.fit(nodes, checkpoint=tmp_path, max_rounds=limit, **RIDGE), replace(resumed, resumed_from_round=0)
    )


def test_a_path_is_checked_again_and_then_resumes_to_the_same_bits(nodes, tmp_path, saving_every_step, upgrade):
    settings = {"loss": "logistic", "alphas": 3, "cv": 2, "max_rounds": 60}
    for name in "ab":
        crash(thinwire.path, nodes, tmp_path / name, 30, **settings)
    upgrade()
    before = contents(tmp_path / "a")
    crash(thinwire.path, nodes, tmp_path / "a", 3, **settings)
    with pytest.raises(InputError, match="alphas was 3 and is now 4"):
        thinwire.path(nodes, checkpoint=tmp_path / "a", **settings | {"alphas": 4})
    assert contents(tmp_path / "a") == before  # the later fits' points are not given up
    unbroken, fresh = thinwire.path(nodes, checkpoint=tmp_path / "b", **settings), thinwire.path(nodes, **settings)
    np.testing.assert_allclose(unbroken.coefs, fresh.coefs, atol=2e-3)
    resumed = crash_and_resume(thinwire.path, nodes, tmp_path / "a", 40, **settings)
    assert resumed.resumed_from_round > unbroken.resumed_from_round
    assert_same(resumed, replace(unbroken, resumed_from_round=0))


class Lasso(thinwire.Penalty):
    def __init__(self, strength):
        self.strength = strength

    def value(self, w):
        return self.strength * np.abs(w).sum()

    def prox(self, v, step):
        return np.sign(v) * np.maximum(np.abs(v) - self.strength * step, 0)


def test_a_penalty_of_ones_own_is_known_by_its_values(nodes, tmp_path, upgrade):
    thinwire.fit(nodes, checkpoint=tmp_path, penalty=Lasso(0.1), max_rounds=7)
    upgrade()
    with pytest.raises(InputError, match="the penalty was"):
        thinwire.fit(nodes, checkpoint=tmp_path, penalty=Lasso(0.2))
    assert thinwire.fit(nodes, checkpoint=tmp_path, penalty=Lasso(0.1)).resumed_from_round > 0


ONE_RANK_CHANGES = """
import json, sys, numpy as np, thinwire
from mpi4py.MPI import COMM_WORLD as world
from thinwire.runtime.checkpoint import cache
generator = np.random.default_rng(world.rank)
X = generator.normal(size=(50, 6))
data = [(X, X.sum(axis=1) + generator.normal(size=50))]
thinwire.fit(data, l1=0.1, prefer="bytes", checkpoint=sys.argv[1], callback=lambda _, progress: progress.steps == 3)
if world.rank:
    cache._release = lambda: "99.0"
resumed, fresh = thinwire.fit(data, l1=0.1, prefer="bytes", checkpoint=sys.argv[1]), thinwire.fit(data, l1=0.1)
if world.rank == 0:
    print(json.dumps([resumed.converged, resumed.resumed_from_round, resumed.objective, fresh.objective]))
"""


def test_if_one_rank_cannot_use_its_cache_none_does(tmp_path):
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-c", ONE_RANK_CHANGES, tmp_path]
    converged, start, objective, best = json.loads(subprocess.check_output(command, timeout=240))
    assert converged and start > 3 and objective == pytest.approx(best, rel=2e-6)
