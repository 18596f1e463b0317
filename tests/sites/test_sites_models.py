"""Cox regression, the negative binomial and clustered errors at sites."""

import numpy as np
import pandas as pd
import pytest

import thinwire
from thinwire.data import encode_alone
from thinwire.runtime.inputs import node_rows
from thinwire.sites.policy import Policy, PolicyError

COX = {"formula": "Surv(time, dead) ~ age + arm + strata(ward)", "loss": "cox", "inference": True}


def hospital(seed, rows=80):
    rng = np.random.default_rng(seed)
    age, arm = rng.normal(60, 10, rows), rng.integers(2, size=rows)
    times = {"time": rng.exponential(np.exp(3 - age / 20 + arm / 2)), "dead": 1 * (rng.random(rows) < 0.7)}
    others = {"ward": np.arange(rows) % 2, "family": np.arange(rows) // 4, "visits": rng.geometric(0.2 + arm / 10) - 1}
    return pd.DataFrame({"age": age, "arm": arm, **times, **others})


@pytest.mark.parametrize(
    "settings",
    [COX | {"cluster": "family"}, {"formula": "visits ~ age + arm", "loss": "negative-binomial", "inference": True}],
    ids=["cox", "negative binomial"],
)
def test_every_site_gets_the_inference_of_one_process(consortium, settings):
    frames = [hospital(seed) for seed in range(3)]
    alone = thinwire.fit(frames, **settings)
    for result in consortium.run(frames[0], frames[1:], **settings):
        assert result.coef == pytest.approx(alone.coef, rel=1e-6)
        assert result.inference.covariance == pytest.approx(alone.inference.covariance, rel=1e-5)
        assert result.inference.aic == pytest.approx(alone.inference.aic)


def check(frame, **keywords):
    settings = thinwire.Settings(**COX | keywords)
    rows = node_rows(frame, "the site", settings.data_options)
    Policy().check_rows(encode_alone(rows, settings.data_options), settings)


def test_strata_cannot_single_out_a_pair_of_rows():
    frame = hospital(0).assign(ward=np.arange(80).clip(1))
    frame.loc[:1, "dead"] = 1
    with pytest.raises(PolicyError, match="fewer than 5 events of the site have other rows at risk"):
        check(frame)


def test_a_column_cannot_vary_in_one_small_stratum_alone():
    frame = hospital(0).assign(arm=lambda rows: rows.ward)
    check(frame)
    frame.loc[:1, ["ward", "dead"]] = [2, 1]
    with pytest.raises(PolicyError, match=r"within its risk sets, fewer than 5 rows .* 'arm'"):
        check(frame)


def test_a_cluster_cannot_single_out_a_row():
    check(hospital(0), cluster="ward")
    with pytest.raises(PolicyError, match="fewer than 5 clusters"):
        check(hospital(0).assign(family=np.arange(80).clip(0, 1)), cluster="family")


def test_a_sites_rows_may_be_at_a_url(consortium, tmp_path):
    frames = [hospital(seed) for seed in range(3)]
    (tmp_path / "b").mkdir()
    for frame, name in zip(frames, ["a.csv", "b/first.csv", "b/second.csv"], strict=True):
        frame.to_csv(tmp_path / name, index=False)
    result, *_ = consortium.run(None, [f"file://{tmp_path}/{name}" for name in ("a.csv", "b")], formula="visits ~ age")
    assert result.coef == pytest.approx(thinwire.fit(frames, formula="visits ~ age").coef, rel=1e-6)
