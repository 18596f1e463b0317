"""Under masks a site's thresholds apply to the counts of all sites, and nothing else leaves before they have passed."""

import json

import numpy as np
import pandas as pd
import pytest

import thinwire
from thinwire import InputError, NodeError
from thinwire.data import no_rows

ROWS = np.arange(80)


def table(seed, **columns):
    draw = np.random.default_rng(seed)
    return pd.DataFrame({"age": draw.normal(50, 9, 80), "y": draw.permutation(ROWS % 2)} | columns)


def wards(count):
    return np.where(count > ROWS, "burns", np.where(ROWS % 2, "east", "west"))


def sent(log):
    return [entry for entry in map(json.loads, log.read_text().splitlines()) if "masked" in entry]


@pytest.mark.parametrize(
    ("first", "second", "job"),
    [
        ({"ward": wards(1)}, {"ward": wards(9)}, {}),
        ({"ward": wards(3)}, {"ward": wards(3)}, {"levels": {"ward": ["west", "east", "burns"]}}),
        ({"ward": wards(1)}, {"ward": wards(9)}, {"formula": "y ~ age * ward"}),
        ({"flag": 1 * (ROWS < 2)}, {"flag": 1 + 0 * ROWS}, {}),
        ({"y": 1 * (ROWS < 1)}, {}, {}),
        ({"test": np.where(ROWS < 2, ROWS, np.nan)}, {"test": np.cos(ROWS)}, {"missing": "mean"}),
        ({"ward": wards(2)}, {"ward": wards(40)}, {"cv": 2, "alphas": 2}),
    ],
)
def test_what_is_rare_at_one_site_but_common_overall_is_taken(consortium, first, second, job):
    data = [table(1, **first), table(2, **second)]
    job = {"target": "y", "loss": "logistic"} | job | ({} if "cv" in job else {"l2": 0.01})
    alone = (thinwire.path if "cv" in job else thinwire.fit)([no_rows(), *data], masked=True, **job)
    for result in consortium.run(None, data, **job):
        assert result.masked and result.features == alone.features
        np.testing.assert_array_equal(result.coef, alone.coef)


@pytest.mark.parametrize(
    ("first", "second", "job", "complaint"),
    [
        ({"flag": 1 * (ROWS < 2)}, {"flag": 1 * (ROWS < 2)}, {}, "column 'flag'"),
        ({"ward": wards(2)}, {"ward": wards(0)}, {"levels": {"ward": ["west", "east", "burns"]}}, "column 'ward'"),
        ({"ward": wards(3)}, {"ward": wards(3)}, {}, "declare it in --levels"),
        ({"y": 1 * (ROWS < 2)}, {"y": 0 * ROWS}, {"loss": "logistic", "levels": {"y": [0, 1]}}, "one of the classes"),
        ({"u": 1 * (ROWS < 30), "v": 1 * (ROWS > 30)}, {"u": ROWS % 2, "v": 1 - ROWS % 2}, {}, "a combination"),
        ({"ward": wards(3)}, {"ward": wards(6)}, {"cv": 4}, "in one of 4 folds"),
    ],
)
def test_what_is_rare_overall_is_declined_before_any_other_sum(consortium, tmp_path, first, second, job, complaint):
    """The coordinator's own rows have plenty of everything, but it could subtract them."""
    own = table(0, **{name: np.resize(np.unique(cells), 80) for name, cells in first.items()})
    served = consortium.serve(own, target="y", **job)
    joined = consortium.join("a", table(1, **first), log=tmp_path / "a.log")
    consortium.join("b", table(2, **second))
    assert isinstance(error := joined.exception(60), InputError) and complaint in str(error)
    assert isinstance(served.exception(60), NodeError)
    assert {entry["purpose"] for entry in sent(tmp_path / "a.log")} <= {
        "greeting",
        "agreement",
        "thresholds",
        "refusal",
    }


def test_class_weights_cannot_single_out_a_row_of_all_sites(consortium):
    data = [table(seed, y=ROWS % 2, flag=1 * ((ROWS % 2 == 0) & (ROWS < 30) | (seed == ROWS))) for seed in (1, 2)]
    _, joined, _ = consortium.start(None, data, target="y", loss="logistic", l2=0.1, class_weight={0: 0.0})
    assert "column 'flag'" in str(joined.exception(60))


def test_the_coordinator_reads_nothing_of_one_site_but_names(consortium, tmp_path, monkeypatch):
    from thinwire.network.remote.hub import Hub

    heard, receive = [], Hub.receive
    monkeypatch.setattr(Hub, "receive", lambda *given: heard.append(receive(*given)) or heard[-1])
    served = consortium.serve(target="y", loss="logistic", inference=True, metrics=True, missing="drop")
    consortium.join("a", table(1, ward=wards(2)), log=tmp_path / "a.log")
    consortium.join("b", table(2, ward=wards(9)))
    assert served.result(60).counts.used == 160 and not served.result().metrics.sites
    messages = [entry for entry in sent(tmp_path / "a.log") if entry["purpose"] not in ("greeting", "confirmation")]
    (plain,) = (frames[0].payload for frames, entry in zip(heard, messages, strict=False) if not entry["masked"])
    assert json.loads(plain)[2:] == [[0, 0], [0, 1], {"columns": [["age", [], []], ["ward", ["east", "west"], []]]}]


def test_a_site_is_warned_of_a_column_in_other_units(consortium):
    months = table(3).assign(age=lambda frame: 12 * frame.age)
    with pytest.warns(
        thinwire.DataWarning, match=r"'age' has values of about 6.*at this site but 5\d at the other sites"
    ):
        consortium.run(None, [table(1), table(2), months], target="y")


def test_a_coordinator_that_tells_sites_different_things_gets_no_total(consortium, monkeypatch):
    """One site's trial model differs in its last bit, which would let a subtraction tell the sites' sums apart."""
    from thinwire.network.remote import hub

    send, engines = hub.Link.send, []

    def two_faced(site, frame):
        if getattr(site, "name", "") == "b" and engines and len(frame.payload) > 16:
            frame = frame._replace(payload=frame.payload[:-8] + bytes([frame.payload[-8] ^ 1]) + frame.payload[-7:])
        send(site, frame)

    monkeypatch.setattr(hub.Link, "send", two_faced)
    served = consortium.serve(target="y", loss="logistic", tol=1e-14, callback=lambda *_: engines.append(None))
    sites = [
        consortium.join(name, table(seed, y=1 * (np.cos(ROWS) > 0), x=np.cos(ROWS) + np.sin(3.0 * ROWS)))
        for seed, name in enumerate("ab")
    ]
    assert "masks do not cancel" in str(served.exception(60))
    assert all(isinstance(site.exception(60), NodeError) for site in sites)


def test_a_site_never_makes_the_same_masks_twice(consortium, monkeypatch):
    from thinwire.network.remote import Restart, hub

    def restart_once(run, progress):
        if not restarts:
            restarts.append(None)
            raise Restart

    restarts, start = [], hub.Start
    monkeypatch.setattr(hub, "Start", lambda *terms: start(*terms)._replace(attempt="the same"))
    _, joined, _ = consortium.start(
        None, [table(1), table(2)], target="y", loss="logistic", prefer="bytes", callback=restart_once
    )
    assert any(words in str(joined.exception(60)) for words in ("masks are spent", "site b failed"))


@pytest.mark.parametrize(
    ("rare", "job"),
    [
        ({"flag": 1 * (ROWS < 1)}, {}),
        ({"flag": np.where(ROWS < 2, 9.5, 7.0)}, {}),
        ({"flag": 1 * (ROWS < 6)}, {"cv": 3}),
        ({"flag": np.where(ROWS < 2, ROWS, np.nan)}, {"missing": "mean"}),
    ],
)
def test_a_refusal_does_not_show_which_site_has_the_rare_rows(consortium, rare, job):
    plain = {"flag": np.full(80, rare["flag"][-1])}
    served, *joined = consortium.start(
        None, [table(1, **plain), table(2, **rare), table(3, **plain)], target="y", **job
    )
    assert len({str(site.exception(60)) for site in joined}) == 1 and "column 'flag'" in str(joined[0].exception())
    assert all(f"site {name} declines" in str(served.exception(60)) for name in "abc")
