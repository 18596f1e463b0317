import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from loopback import HOST, Meter, Relay
from scipy import sparse

import thinwire
from thinwire.data import no_rows
from thinwire.methods import METHODS
from thinwire.problem.losses import Huber
from thinwire.sites import make_certificates

pytestmark = pytest.mark.filterwarnings("ignore::thinwire.NotConvergedWarning")
LOGISTIC = {"loss": "logistic", "l1": 0.01, "l2": 0.01}
STAR_METHODS = [name for name, kind in METHODS.items() if kind.network_kind != "graph"]


def assert_all_equal(results, alone):
    for result in results:
        np.testing.assert_array_equal(result.coef, alone.coef)
        np.testing.assert_array_equal(result.intercept, alone.intercept)
        for name in ("objective", "converged", "rounds", "bytes_per_link", "bytes_total", "masked"):
            assert getattr(result, name) == getattr(alone, name)
    assert results[0].history == alone.history


@pytest.mark.parametrize("method", STAR_METHODS)
def test_every_star_method_gives_the_result_of_one_process(consortium, shards, method):
    settings = {"loss": "logistic", "l2": 0.05, "method": method, "max_rounds": 40}
    alone = thinwire.fit(shards, masked=method == "auto", **settings)
    assert_all_equal(consortium.run(shards[0], shards[1:], **settings), alone)


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "hinge", "l2": 0.1, "tol": 1e-4},
        {"loss": Huber(0.5), "l2": 0.1},
        {"loss": "logistic", "inference": "robust"},
        {"loss": "squared", "l2": 0.1, "metrics": True},
        {"loss": "logistic", "class_weight": "balanced", "l1": 0.01, "l1_weights": np.arange(8), "upper": {"x1": 0.1}},
    ],
)
def test_a_coordinator_needs_no_rows(consortium, shards, settings):
    alone = thinwire.fit([no_rows(), *shards], masked=True, **settings)
    assert alone.converged
    assert_all_equal(consortium.run(None, shards, **settings), alone)


def test_a_new_loss_runs_at_sites_that_have_imported_it(consortium, shards):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "new_loss.py"))
    costs, settings = [(X, 1 + y + np.tanh(X[:, 0]) ** 2) for X, y in shards], {"loss": "gamma", "inference": True}
    assert_all_equal(consortium.run(costs[0], costs[1:], **settings), thinwire.fit(costs, masked=True, **settings))


def test_a_sites_model_remembers_its_own_missing_marks(consortium, shards, tmp_path):
    (X, y), file = shards[1], tmp_path / "a.csv"
    file.write_text("x,y\n" + "".join(f"{x if x < 0.5 else -99},{t}\n" for x, t in zip(X[:, 0], y, strict=True)))
    served, joined = consortium.start(None, [file], {"na_values": ["-99"]}, target="y", missing="mean")
    model, known = joined.result(60).model, X[:, 0] < 0.5
    assert model.predict(file)[~known] == pytest.approx(model.intercept + model.coef[0] * X[known, 0].mean())
    assert served.result(60).model.schema.options.na_values is None


@pytest.mark.parametrize("cv", [None, 3, "sites"])
def test_every_site_ends_with_the_path(consortium, shards, cv):
    settings = {"loss": "logistic", "alphas": 4, "cv": cv}
    alone = thinwire.path(shards, masked=cv != "sites", **settings)
    results = consortium.run(shards[0], shards[1:], **settings)
    assert_all_equal(results, alone)
    for result in results:
        np.testing.assert_array_equal(result.coefs, alone.coefs)
        assert result.alpha == alone.alpha


def test_hospitals_are_named_by_their_certificates_and_no_path_leaves_them(consortium, shared_data):
    files = sorted((shared_data / "heart").glob("*.csv"))
    settings = {"target": "num", "positive": (1, 2, 3, 4), "missing": "mean", "site_intercepts": True, **LOGISTIC}
    settings["drop"] = ("ca", "fbs")  # each is known, or set, in only a few rows of some hospital
    results = consortium.run(None, files, **settings)
    np.testing.assert_array_equal(results[2].coef, thinwire.fit([no_rows(), *files], masked=True, **settings).coef)
    assert results[0].model.schema.sites == ["a", "b", "c", "d"]


def test_thirty_two_sites_are_ordered_by_name(consortium, tmp_path):
    generator, names = np.random.default_rng(0), [f"s{number:02}" for number in range(32)]
    folders = make_certificates(tmp_path, HOST, names)
    data = [(X, X[:, 0] + generator.normal(size=20)) for X in generator.normal(size=(32, 20, 5))]
    served = consortium.serve(None, 32, certs=folders["coordinator"], l1=0.01)
    joined = [consortium.join(names[at], data[at], certs=folders[names[at]]) for at in generator.permutation(32)]
    alone = thinwire.fit([no_rows(), *data], l1=0.01, masked=True)
    assert_all_equal([future.result(120) for future in (served, *joined)], alone)


def test_messages_may_pass_four_megabytes(consortium):
    X = sparse.random_array((40, 600_000), density=1e-4, format="csr", rng=0)
    data = [(X[:20], np.arange(20.0)), (X[20:], np.arange(20.0))]
    settings = {"l2": 0.1, "standardize": True, "max_rounds": 3}  # standardising sends 16 bytes a column
    results = consortium.run(data[0], data[1:], {"min_level_rows": 1}, **settings)
    assert results[0].bytes_by_purpose["setup"] > 2 * 9_000_000
    assert_all_equal(results, thinwire.fit(data, **settings))


def test_the_ledger_and_the_log_agree_with_the_socket(consortium, shards, tmp_path):
    with Relay(consortium.port) as relay:
        meter = Meter([relay])
        served = consortium.serve(shards[0], 1, callback=meter, method="eclk", max_rounds=200, **LOGISTIC)
        consortium.hear("listening")
        consortium.join("a", shards[1], relay.address, log=tmp_path / "sent.log").result(120)
        result = served.result(120)
    _, framing, tls = meter.per_message()
    assert framing >= 8 + 5 + 9  # the headers of thinwire, gRPC and HTTP/2
    assert framing + tls < 150
    assert 0 < len(relay.up) + len(relay.down) - result.bytes_total - meter.messages * (framing + tls) < 12_000
    sent = [json.loads(line) for line in (tmp_path / "sent.log").read_text().splitlines()]
    assert {entry["purpose"] for entry in sent if entry["bytes"] or "masked" in entry} == {
        *result.bytes_by_purpose,
        "greeting",
        "confirmation",
    } - {"result"}
    assert 0.2 * result.bytes_total < sum(entry["bytes"] for entry in sent) < min(result.bytes_total, len(relay.up))


def test_a_round_of_several_messages_costs_one_round_trip(consortium, shards):
    gathers = []

    def record(run, progress):
        engine, gather, broadcast = run.network.engine, run.network.engine.gather, run.network.engine.broadcast
        if progress.steps == 1:
            engine.gather = lambda messages: (gathers.append("g"), gather(messages))[1]
            engine.broadcast = lambda message: (gathers.append("b"), broadcast(message))[1]

    results = consortium.run(shards[0], shards[1:2], callback=record, method="eclk", max_rounds=60, **LOGISTIC)
    order = "".join(gathers)
    assert "gggbbb" in order  # the coordinator had all three before it answered any
    assert order.count("gb") < results[0].rounds < order.count("g")
