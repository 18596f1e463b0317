"""The papers' methods need no step size, whatever the compressor, loss, penalty or data."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_iris
from stepping import make_shards

import thinwire

PAPERS = ["econtrol-da", "eclk", "ds-admm"]
COMPRESSORS = ["none", "none:32", "topk:1", "topk:0.3:4", "randk:0.2", "dither:2", "natural", "sign", "quant:2"]
PROBLEMS = [
    {},
    {"l1": 0.1, "intercept": False},
    {"l1": 100.0},
    {"loss": "huber", "l2": 0.01},
    {"loss": "squared-hinge", "l1": 0.02},
    {"nonnegative": True},
    {"lower": -0.2, "upper": 0.3, "l2": 0.1},
    {"group_l1": 0.2, "groups": [0, 0, 0, 1, 1, 2, 2, 2]},
    {"l1_ball": 1.0},
    {"l2_ball": 0.5},
    {"simplex": 1.0},
]


def agrees_with_auto(data, method, compressor=None, **problem):
    result, best = thinwire.fit(data, method=method, compressor=compressor, **problem), thinwire.fit(data, **problem)
    return result.converged and result.objective == pytest.approx(best.objective, rel=2e-6)


@pytest.mark.parametrize("method", PAPERS[:2])
@pytest.mark.parametrize("compressor", COMPRESSORS)
def test_every_compressor(method, compressor):
    shards = [((X + 3) * np.geomspace(0.1, 100, 8), y) for X, y in make_shards(rows=30)]
    assert agrees_with_auto(shards, method, compressor, l1=0.05)


@pytest.mark.parametrize("method", PAPERS)
@pytest.mark.parametrize("problem", PROBLEMS, ids=lambda problem: "-".join(problem) or "no penalty")
def test_every_loss_and_penalty(method, problem):
    shards = make_shards("logistic" if problem.get("loss") == "squared-hinge" else "squared", rows=30)
    assert agrees_with_auto([(X * np.geomspace(0.5, 4, 8), y) for X, y in shards], method, **problem)


@pytest.mark.parametrize("method", PAPERS[:2])
@pytest.mark.parametrize("problem", [{}, {"l1": 0.1, "l2": 0.1}, *PROBLEMS[5:]], ids=lambda problem: "-".join(problem))
def test_columns_far_from_zero_with_no_intercept(method, problem):
    shards = [(np.column_stack([X[:, 1:] + 300, np.ones(len(X))]), y) for X, y in make_shards(rows=30)]
    assert agrees_with_auto(shards, method, intercept=False, max_rounds=5000, **problem)


@pytest.mark.parametrize("method", PAPERS)
def test_three_classes_one_on_each_node(method):
    assert agrees_with_auto([load_iris(return_X_y=True)], method, loss="logistic", l2=0.05, nodes=3, split="sorted")


@pytest.mark.parametrize("problem", [{"loss": "poisson", "l1": 0.01}, {"loss": "quantile:0.3", "l2": 0.1}], ids=str)
def test_ds_admm_takes_losses_with_no_bound_on_their_curvature(problem):
    assert agrees_with_auto([(X, np.abs(y).round()) for X, y in make_shards()], "ds-admm", **problem)


@pytest.mark.parametrize("method", PAPERS)
@settings(max_examples=8)
@given(
    seed=st.integers(0, 999), nodes=st.integers(1, 7), width=st.integers(1, 12), scale=st.sampled_from([1e-5, 1, 1e5])
)
def test_random_lassos_at_any_scale(method, seed, nodes, width, scale):
    shards = [(X, scale * y) for X, y in make_shards("squared", nodes, 15, width, seed)]
    assert agrees_with_auto(shards, method, l1=0.1 * scale, seed=seed)


@pytest.mark.parametrize("method", PAPERS)
def test_unscaled_housing_data(shared_data, method):
    assert agrees_with_auto([shared_data / "cadata.csv"], method, target="median_house_value", l1=100.0, nodes=8)
