import inspect
import json
import re
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

import thinwire
from thinwire import InputError, NodeError
from thinwire.cli import sites as commands
from thinwire.data import no_rows
from thinwire.network.remote.hub import Hub
from thinwire.network.remote.spoke import Spoke
from thinwire.sites.policy import Policy

pytestmark = pytest.mark.filterwarnings("ignore::thinwire.NotConvergedWarning")


@pytest.fixture
def heard(monkeypatch):
    """Every message that the coordinator takes from a site."""
    messages, receive = [], Hub.receive

    def overhear(hub, kind):
        frames = receive(hub, kind)
        messages.extend(frame.payload for frame in frames)
        return frames

    monkeypatch.setattr(Hub, "receive", overhear)
    return messages


def refusal(consortium, data, **settings):
    """The site's error, and the coordinator's."""
    served, joined = consortium.start(None, [data], **settings)
    at_site, at_coordinator = joined.exception(60), served.exception(60)
    assert isinstance(at_site, InputError)
    assert isinstance(at_coordinator, NodeError | InputError)
    return str(at_site), str(at_coordinator)


def table(rows=60):
    generator = np.random.default_rng(0)
    return pd.DataFrame({"age": generator.normal(50, 9, rows), "y": np.arange(rows) % 2})


def test_a_site_with_very_few_rows_sends_nothing(consortium, heard):
    own, told = refusal(consortium, table(9), target="y")
    assert "9 rows" in own and "--min-rows" in own
    assert told.startswith("site a declines") and not heard


def test_the_site_sets_its_own_thresholds(consortium):
    assert consortium.run(None, [table(6)], {"min_rows": 6, "min_level_rows": 3}, target="y", l2=0.1)[1].converged
    with pytest.raises(InputError, match="unknown setting 'min_rows'"):
        consortium.serve(min_rows=1).result(15)


def test_a_column_of_names_stays_at_the_site(consortium, heard):
    names = [f"Patient {'ABCDEFGHIJKLMNOPQRST'[row % 20]}" for row in range(60)]
    own, told = refusal(consortium, table().assign(name=names), target="y")
    assert "'name'" in own and "--drop" in own
    assert "Patient" not in told and not heard


def test_an_error_that_quotes_a_cell_stays_at_the_site(consortium, heard, tmp_path):
    (tmp_path / "secret.csv").write_text(table().to_csv(index=False) + "Mrs Smith,1\n")
    own, told = refusal(consortium, tmp_path / "secret.csv", target="y")
    assert "Mrs Smith" in own
    assert "Smith" not in told and "secret" not in told and not heard


@pytest.mark.parametrize(
    ("column", "settings", "complaint"),
    [
        (np.arange(60) == 7, {"target": "y", "weights": "flag"}, "worth of 1.0"),
        (1 + 1e6 * (np.arange(60) == 7), {"target": "y", "weights": "flag"}, "worth of 1.0"),
        (np.arange(60) == 7, {"target": "flag"}, "differ from the rest"),
        (np.arange(60), {"target": "flag", "loss": "logistic", "positive": (7,)}, "in one of the classes"),
    ],
)
def test_the_coordinator_cannot_pick_out_a_row_by_weight_or_target(consortium, heard, column, settings, complaint):
    assert complaint in refusal(consortium, table().assign(flag=1.0 * column), **settings)[0]
    assert not heard


def test_the_strictest_minimum_batch_holds_for_all(consortium, shards):
    settings = {"loss": "logistic", "l2": 0.05, "method": "eclk"}
    futures = (
        consortium.serve(**settings),
        consortium.join("a", shards[0]),
        consortium.join("b", shards[1], min_batch=40),
    )
    alone = thinwire.fit([no_rows(), *shards[:2]], method_options={"batch": 40}, **settings)
    for future in futures:
        np.testing.assert_array_equal(future.result(60).coef, alone.coef)


def test_folds_keep_a_minimum_size(consortium):
    assert "fewer than 10 rows" in refusal(consortium, table(), target="y", cv=10)[0]


def test_weights_cannot_shrink_a_fold_to_a_few_rows(consortium):
    heavy = table(300).assign(weight=np.where(np.arange(300) < 12, 1e6, 1.0))
    assert "use fewer folds" in refusal(consortium, heavy, target="y", weights="weight", cv=5)[0]


RARE = np.arange(100) < 5


@pytest.mark.parametrize(
    ("columns", "loss", "complaint"),
    [
        ({"y": 1 * RARE}, "logistic", "in one of the classes"),
        ({"y": 3.5 * RARE}, "squared", "differ from the rest"),
        ({"ward": np.where(RARE, "east", "west")}, "logistic", "values of column 'ward'"),
    ],
)
def test_a_fold_cannot_single_out_a_row_of_a_rare_class_or_level(consortium, heard, columns, loss, complaint):
    own, told = refusal(consortium, table(100).assign(**columns), target="y", loss=loss, cv=5)
    assert complaint in own and "--min-level-rows" in own
    assert "use fewer folds" in told and "ward" not in told
    assert not heard


@pytest.mark.parametrize(("cv", "policy"), [(2, {}), ("sites", {}), (5, {"min_level_rows": 2})])
def test_folds_that_keep_to_the_thresholds_are_taken(consortium, cv, policy):
    rows = table(100).assign(y=1 * (np.arange(100) < 10))
    assert consortium.run(rows, [rows], policy, target="y", loss="logistic", cv=cv, alphas=2)[1].validation


@pytest.mark.parametrize("levels", [3, 60])  # dense and sparse rows
def test_weights_cannot_single_out_a_row_of_a_level(consortium, levels):
    rows = np.arange(600)
    wards = table(600).assign(ward=[f"w{row % levels}" for row in rows], w=1 * ((rows % levels < 2) | (rows < levels)))
    assert "values of column 'ward'" in refusal(consortium, wards, target="y", weights="w", l2=0.1)[0]


@pytest.mark.parametrize("method", ["econtrol-da", "eclk"])
def test_a_batch_of_one_is_refused(consortium, heard, method):
    own, _ = refusal(consortium, table(), target="y", method=method, method_options={"batch": 1})
    assert "batch" in own and "10" in own and not heard


@pytest.mark.parametrize(("batch", "policy", "readable"), [(1, {"min_batch": 1}, True), (10, {}, False)])
def test_a_row_cannot_be_read_off_the_messages(consortium, heard, batch, policy, readable):
    """The coordinator's best case: raw columns, and gradients in full precision. It needs a batch of one."""
    generator = np.random.default_rng(0)
    X, y = generator.normal(size=(200, 40)), np.arange(200) % 2
    options = {"batch": batch, "gamma": 50.0, "eta": 0.0}
    settings = {"method": "econtrol-da", "compressor": "none", "method_options": options, "max_rounds": 60}
    consortium.run(None, [(X, y)], policy, loss="logistic", l2=0.1, intercept=False, **settings)
    vectors = np.array([np.frombuffer(message) for message in heard if len(message) == 8 * 40])
    guesses = np.vstack([vectors, np.cumsum(vectors[1:], axis=0)])  # later messages are changes of the gradient
    cosines = np.abs(guesses @ X.T) / np.outer(np.linalg.norm(guesses, axis=1), np.linalg.norm(X, axis=1))
    assert len(vectors) > 40
    assert (cosines.max(axis=1) > 0.999).sum() > 40 if readable else cosines.max() < 0.8


def test_no_message_leaves_before_the_checks(consortium, heard, monkeypatch):
    """Not even if a mistake in the site's own code tries to send one."""
    start = Spoke.start

    def hasty(*given):
        engine, terms = start(*given)
        engine.gather([b"too early"])
        return engine, terms

    monkeypatch.setattr(Spoke, "start", hasty)
    served, joined = consortium.start(None, [table()], target="y")
    assert "before the site's checks" in str(joined.exception(60))
    assert isinstance(served.exception(60), NodeError) and not heard


@pytest.mark.parametrize("class_weight", [{0: 0.0}, {1: 1e6}])
def test_class_weights_cannot_single_out_a_row(consortium, heard, class_weight):
    rows = table(200)
    rows["flag"] = 1 * (((rows.y == 0) & (rows.index < 60)) | (rows.index == 1))
    own, _ = refusal(consortium, rows, target="y", loss="logistic", l2=0.1, class_weight=class_weight)
    assert "column 'flag'" in own
    assert len(heard) == 1  # the columns' names, and no sum


@pytest.mark.parametrize("missing", ["mean", "indicator", "level"])
def test_another_nodes_level_cannot_single_out_a_row_with_a_missing_cell(consortium, heard, missing):
    """The missing cell would be the site's only share of the level that it lacks."""
    rows = table().assign(ward=[None] + ["east", "west", "west"] * 19 + ["east"] * 2)
    served, joined = consortium.start(table().assign(ward="north"), [rows], target="y", missing=missing, l2=0.1)
    assert "column 'ward'" in str(joined.exception(60)) and "site a declines" in str(served.exception(60))
    assert len(heard) <= 1


@pytest.mark.parametrize(
    "job",
    [
        lambda who: {"target": "name", "positive": (who,)},
        lambda who: {"target": "name", "positive": (who,), "cv": 20},
        lambda who: {"target": "name", "class_weight": {who: 2.0}, "l2": 1},
        lambda who: {"target": "y", "upper": {f"name={who}": 1.0}, "l2": 1},
        lambda who: {"target": "y", "groups": {f"name={who}": 1}, "group_l1": 1},
        lambda who: {"target": "y", "l1_weights": {f"name={who}": 0.0}, "l1": 1},
        lambda who: {"target": who, "l2": 1},
        lambda who: {"target": "y", "drop": (who,), "l2": 1},
        lambda who: {"target": "y", "weights": who, "l2": 1},
    ],
)
def test_the_answer_is_the_same_whether_or_not_a_named_value_is_present(consortium, tmp_path, job):
    answers, file = [], tmp_path / "a.csv"
    for seventh in ("Ash", "Elm"):
        table().assign(name=[seventh if row == 7 else ("Oak", "Yew")[row // 30] for row in range(60)]).to_csv(
            file, index=False
        )
        log = tmp_path / f"{seventh}.log"
        served, joined = consortium.start(None, [file], {"log": log}, loss="logistic", **job("Ash"))
        assert isinstance(joined.exception(60), InputError)
        entries = [entry for entry in map(json.loads, log.read_text().splitlines()) if entry["bytes"]]
        sent = [(entry["purpose"], entry["bytes"] * (entry["purpose"] != "greeting")) for entry in entries]
        answers.append((str(served.exception(60)), sent))
    assert answers[0] == answers[1]
    assert [purpose for purpose, _ in answers[0][1]] == ["greeting", "refusal"]


def test_a_sites_result_holds_no_other_sites_figures(consortium, tmp_path):
    sizes, job = (137, 211, 163), {"target": "y", "loss": "logistic", "cv": "sites", "alphas": 2, "metrics": True}
    whole, first, *_ = consortium.run(None, [table(rows) for rows in sizes], **job)
    first.save(tmp_path / "model.json")
    numbers = re.findall(r"[\d.]+", json.dumps(first.to_json()["validation"]) + json.dumps(first.metrics.to_json()))
    numbers += re.findall(r"[\d.]+", json.dumps(json.loads((tmp_path / "model.json").read_text())["schema"]))
    others = {*sizes[1:], *whole.validation.scores[1:].ravel(), *(whole.metrics.sites[name]["loss"] for name in "bc")}
    assert sum(sizes) in (found := set(map(float, numbers))) and not found & others
    assert np.isnan(first.validation.scores).all()
    np.testing.assert_array_equal(first.validation.mean, whole.validation.mean)
    np.testing.assert_array_equal(first.validation.standard_error, whole.validation.standard_error)


def test_the_coordinators_error_about_one_site_is_not_told_to_the_others(consortium):
    served, *joined = consortium.start(None, [table(), table().assign(age="elderly")], target="y")
    assert "'elderly'" in str(served.exception(60))
    assert all(isinstance(error := site.exception(60), NodeError) and "elderly" not in str(error) for site in joined)


def test_the_longest_row_is_sent_only_roughly(consortium, heard):
    (X, y), job = table(200).to_numpy().T, {"method": "eclk", "l2": 0.1, "max_rounds": 8, "intercept": False}
    consortium.run(None, [(X[:, None], y)], method_options={"precondition": False}, **job)
    numbers = np.concatenate([np.frombuffer(message) for message in heard if len(message) == 16])
    assert not np.isclose(numbers, X.max() ** 2, rtol=1e-3).any()
    assert 2 ** np.round(np.log2(X.max() ** 2)) in numbers


def test_the_command_has_the_librarys_thresholds():
    defaults = inspect.signature(commands.join).parameters
    assert {name: defaults[name].default for name in asdict(Policy())} == asdict(Policy())
