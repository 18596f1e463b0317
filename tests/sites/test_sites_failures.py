import threading
import time

import numpy as np
import pytest
from loopback import Relay

import thinwire
from thinwire import InputError, NodeError
from thinwire.sites.policy import Policy

SETTINGS = {"loss": "logistic", "l2": 0.05, "method": "eclk"}


class Death(BaseException):
    """Ends a site without a word to the coordinator."""


def at_step(step, action):
    done = []

    def callback(run, progress):
        if progress.steps == step and not done:
            done.append(action())

    return callback


def die():
    raise Death


def test_dropped_connections_lose_nothing(consortium, shards):
    steps = []
    with Relay(consortium.port) as relay:

        def cut_often(run, progress):
            steps.append(progress.steps)
            if progress.steps in (3, 4, 20):
                relay.cut()

        served = consortium.serve(shards[0], 1, callback=cut_often, **SETTINGS)
        results = consortium.join("a", shards[1], relay.address).result(60), served.result(60)
    assert relay.connections >= 4
    assert steps == list(range(1, len(steps) + 1))  # no step was made twice
    for result in results:
        np.testing.assert_array_equal(result.coef, thinwire.fit(shards[:2], **SETTINGS).coef)


@pytest.mark.parametrize("saves", [True, False])
def test_a_site_that_is_started_again_rejoins(consortium, shards, tmp_path, monkeypatch, saves):
    monkeypatch.setattr("thinwire.checkpoint.supervisor.SAVE_SECONDS", 0)
    monkeypatch.setattr("thinwire.checkpoint.supervisor.SAVE_SHARE", 1)
    folder = {"checkpoint": tmp_path if saves else None}
    served = consortium.serve(shards[0], **folder, **SETTINGS)
    steady = consortium.join("a", shards[1], **folder)
    assert isinstance(consortium.join("b", shards[2], callback=at_step(30, die), **folder).exception(60), Death)
    consortium.hear("lost site b")
    with pytest.raises(InputError, match="not one of this run's sites"):
        consortium.join("c", shards[2]).result(15)
    again, alone = consortium.join("b", shards[2], **folder), thinwire.fit(shards, **SETTINGS)
    for result in (future.result(60) for future in (steady, again, served)):
        np.testing.assert_array_equal(result.coef, alone.coef)
        assert (result.rounds, result.bytes_total) == (alone.rounds, alone.bytes_total)
        assert (result.resumed_from_round > 0) == saves


def test_a_site_that_comes_back_with_other_rows_is_refused(consortium, shards, tmp_path):
    consortium.run(shards[0], shards[1:2], {"checkpoint": tmp_path / "a"}, checkpoint=tmp_path / "own", l2=0.1)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.ckpt")}
    served = consortium.serve(shards[0], 1, checkpoint=tmp_path / "own", l2=0.1)
    with pytest.raises(InputError, match="other data"):
        consortium.join("a", shards[2], checkpoint=tmp_path / "a").result(60)
    with pytest.raises(NodeError, match="site a has a checkpoint"):
        served.result(60)
    served = consortium.serve(shards[0], 1, checkpoint=tmp_path / "own", l2=0.1)
    joined = consortium.join("a", shards[2], checkpoint=tmp_path / "new")
    with pytest.raises(InputError, match="rows of another node"):
        served.result(60)
    assert isinstance(joined.exception(60), NodeError)
    assert len(before) == 2 and before == {path: path.read_bytes() for path in tmp_path.rglob("*.ckpt")}


def test_a_site_that_stays_away_is_named_and_no_model_is_written(consortium, shards, tmp_path):
    served = consortium.serve(shards[0], timeout=2, out=tmp_path / "own.json", **SETTINGS)
    steady = consortium.join("a", shards[1], out=tmp_path / "a.json")
    consortium.join("b", shards[2], callback=at_step(5, die))
    for future in (served, steady):
        with pytest.raises(NodeError, match="lost site b"):
            future.result(60)
    assert not list(tmp_path.iterdir())


def test_a_slow_site_is_waited_for(consortium, shards, caplog):
    served = consortium.serve(shards[0], 1, timeout=1.5, l2=0.1)
    consortium.hear("listening")
    joined = consortium.join("a", shards[1], timeout=1.5, callback=at_step(2, lambda: time.sleep(4)))
    assert served.result(60).converged and joined.result(60).converged
    assert "lost" not in caplog.text


def test_heartbeats_free_the_name_of_a_silent_site(consortium, shards):
    silenced = threading.Event()
    with Relay(consortium.port) as relay:
        silence = at_step(5, lambda: (setattr(relay, "silent", True), silenced.set()))
        served = consortium.serve(shards[0], 1, timeout=6, **SETTINGS)
        lost = consortium.join("a", shards[1], relay.address, timeout=1, callback=silence)
        assert silenced.wait(60)
        consortium.hear("lost site a")
        assert consortium.join("a", shards[1]).result(60).converged and served.result(60).converged
        with pytest.raises(NodeError, match="lost the coordinator"):
            lost.result(60)


@pytest.mark.filterwarnings("ignore::thinwire.NotConvergedWarning")
def test_a_message_may_take_longer_than_a_heartbeat(consortium, caplog):
    X = np.random.default_rng(0).normal(size=(Policy.min_rows, 100_000))
    with Relay(consortium.port, 0.02, 3.5e6) as relay:  # 1.6 MB of moments take 3.7 s each way
        served = consortium.serve(None, 1, timeout=4, l2=1.0, standardize=True, max_rounds=3)
        consortium.hear("listening")
        joined = consortium.join("a", (X, X[:, 0]), relay.address, timeout=4)
        np.testing.assert_array_equal(joined.result(60).coef, served.result(60).coef)
    assert "lost" not in caplog.text
