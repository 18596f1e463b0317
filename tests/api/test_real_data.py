"""Real data, against optima from outside solvers."""

import json
from functools import cache

import numpy as np
import pytest
from sklearn.datasets import load_svmlight_file

import thinwire

CASES = "a9a-l1 a9a-l2 a9a-elastic a9a-lasso a1a-svm mushrooms-elastic w8a-l1 imdb-l1 imdb-l2 colon-l1 madelon-l1"
BUDGETS = {
    "a9a-l1": (15, 3600),
    "a9a-l2": (15, 5400),
    "w8a-l1": (30, 12e3),
    "imdb-l1": (21, 200e3),
    "imdb-l2": (27, 1.5e6),
}
load = cache(load_svmlight_file)


def solve(folder, name, layout=lambda X, y: [(X, y)], **settings):
    case = json.loads((folder / "optima.json").read_text())[name]
    data = layout(*load(str(folder / case["file"])))
    result = thinwire.fit(data, loss=case["loss"], l1=case["l1"], l2=case["l2"], **settings)
    assert result.converged
    assert -1e-9 <= 1 - case["optimum"] / result.objective <= result.gap + 1e-10 <= settings.get("tol", 1e-6) + 1e-10
    return result, case["optimum"]


def unequal_behind_an_empty_coordinator(X, y):
    return [(X[part], y[part]) for part in np.split(np.arange(len(y)), [0, 1, len(y) // 10])]


@pytest.mark.parametrize("name", CASES.split())
def test_auto_on_every_layout(shared_data, name):
    shuffled, optimum = solve(shared_data, name, nodes=4)
    if name in BUDGETS:
        first = next(entry for entry in shuffled.history if entry["objective"] - optimum <= 1e-6 * entry["objective"])
        assert first["round"] <= BUDGETS[name][0] and first["bytes_per_link"] <= BUDGETS[name][1]
        assert shuffled.bytes_per_link <= 2.5 * BUDGETS[name][1]
    by_label = solve(shared_data, name, nodes=4, split="sorted")[0]
    assert by_label.rounds <= 3 * shuffled.rounds and by_label.bytes_per_link <= 3 * shuffled.bytes_per_link
    solve(shared_data, name, nodes=1)
    solve(shared_data, name, nodes=64, split="sorted")
    solve(shared_data, name, unequal_behind_an_empty_coordinator)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mushrooms-elastic", {"nodes": 20, "method": "eclk", "compressor": "topk:0.1"}),
        ("a9a-elastic", {"nodes": 8, "method": "econtrol-da", "compressor": "topk:0.1", "tol": 1e-4}),
        ("a9a-lasso", {"nodes": 30, "method": "ds-admm", "topology": "random:0.5", "tol": 1e-5}),
        ("a1a-svm", {"nodes": 30, "method": "ds-admm", "topology": "random:0.5", "tol": 1e-5}),
    ],
)
def test_the_papers_methods_and_their_checks_share_of_bytes(shared_data, name, settings):
    result = solve(shared_data, name, **settings)[0]
    assert result.bytes_by_purpose["certificate"] <= 0.12 * result.bytes_total


@pytest.mark.parametrize("topology", ["random:0.5", "ring"])
def test_auto_on_a_graph_sends_far_less_than_ds_admm(shared_data, topology):
    auto, admm = (
        solve(shared_data, "a9a-lasso", nodes=30, topology=topology, tol=1e-3, method=m)[0] for m in ("auto", "ds-admm")
    )
    assert 20 * auto.bytes_per_link <= admm.bytes_per_link
