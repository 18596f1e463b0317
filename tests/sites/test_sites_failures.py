import json
import os
import threading
import time

import numpy as np
import pandas as pd
import pytest
from loopback import Relay

import thinwire
from thinwire import InputError, NodeError
from thinwire._utils.errors import StorageError
from thinwire.cli import sites as commands
from thinwire.sites import ResultStorageError
from thinwire.sites.gate import Gate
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
            if progress.steps in (3, 5, 20):  # a site may be one step ahead
                relay.cut()

        served = consortium.serve(shards[0], 1, callback=cut_often, **SETTINGS)
        results = consortium.join("a", shards[1], relay.address).result(60), served.result(60)
    assert relay.connections >= 4
    assert steps == list(range(1, len(steps) + 1))  # no step was made twice
    for result in results:
        np.testing.assert_array_equal(result.coef, thinwire.fit(shards[:2], **SETTINGS).coef)


@pytest.mark.parametrize("saves", [True, False])
def test_a_site_that_is_started_again_rejoins(consortium, shards, tmp_path, monkeypatch, saves):
    monkeypatch.setattr("thinwire.runtime.checkpoint.supervisor.SAVE_SECONDS", 0)
    monkeypatch.setattr("thinwire.runtime.checkpoint.supervisor.SAVE_SHARE", 1)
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
        joined = consortium.join("a", (X, X[:, 0]), relay.address, timeout=4, min_level_rows=1)
        np.testing.assert_array_equal(joined.result(60).coef, served.result(60).coef)
    assert "lost" not in caplog.text


def test_the_coordinator_hears_the_kind_of_every_refusal(consortium, shards, monkeypatch):
    (X, y), check = shards[0], Policy.check_count
    monkeypatch.setattr(Policy, "check_count", lambda policy, rows: (time.sleep(len(rows) / 200), check(policy, rows)))
    data = [(X[:5], y[:5]), shards[1], (X * np.nan, y), (X[:30], y[:30])]  # they answer at different times
    served, *joined = consortium.start(None, data, cv=5, masked=False)
    told = str(served.exception(60))
    assert "site a declines under" in told and "site c cannot use its data" in told and "site d declines folds" in told
    assert "site b" not in told
    assert [isinstance(site.exception(60), InputError) for site in joined] == [True, False, True, True]


@pytest.mark.parametrize(("error", "words"), [(MemoryError(), "out of memory"), (StorageError("/secret"), "its disk")])
@pytest.mark.parametrize("at_site", [True, False])
def test_a_lack_of_memory_or_disk_is_no_refusal(consortium, shards, error, words, at_site):
    def fail():
        raise error

    served = consortium.serve(shards[0], 1, callback=None if at_site else at_step(2, fail), **SETTINGS)
    joined = consortium.join("a", shards[1], callback=at_step(2, fail) if at_site else None)
    own, told = (future.exception(60) for future in ((joined, served) if at_site else (served, joined)))
    assert own is error and isinstance(told, NodeError)
    assert words in str(told) and "secret" not in str(told)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("purpose", ["greeting", "setup", "updates", "confirmation"])
def test_a_log_may_fill_the_disk_at_any_message(consortium, shards, tmp_path, monkeypatch, purpose):
    log, note = tmp_path / "sent.log", Gate.record

    def filling(gate, message):
        if message.purpose == purpose and not log.is_symlink():
            log.unlink()
            log.symlink_to("/dev/full")
        note(gate, message)

    monkeypatch.setattr(Gate, "record", filling)
    served, joined = consortium.start(shards[0], shards[1:2], {"log": log}, l2=0.1, prefer="bytes")
    error = joined.exception(60)
    assert isinstance(error, StorageError) and "sent.log: No space left" in str(error)
    if purpose == "confirmation":
        np.testing.assert_array_equal(error.result.coef, served.result(60).coef)
    else:
        assert "site a cannot write to its disk" in str(served.exception(60))


@pytest.mark.parametrize("unlucky", ["coordinator", "a"])
def test_a_model_that_one_process_cannot_save_is_not_lost(consortium, shards, tmp_path, unlucky):
    files = {name: tmp_path / name / "model.json" for name in ("coordinator", "a", "b")}
    for file in files.values():
        file.parent.mkdir()
    remove = at_step(1, files[unlucky].parent.rmdir)
    futures = {"coordinator": consortium.serve(out=files["coordinator"], callback=remove, l2=0.1)}
    futures |= {name: consortium.join(name, data, out=files[name]) for name, data in zip("ab", shards, strict=False)}
    error = futures.pop(unlucky).exception(60)
    assert isinstance(error, ResultStorageError) and "cannot write" in str(error)
    for name, future in futures.items():
        np.testing.assert_array_equal(future.result(60).coef, error.result.coef)
        assert json.loads(files[name].read_text())["converged"]


def test_the_command_prints_a_result_that_it_cannot_save(consortium, shards, tmp_path, capsys):
    (X, y), out = shards[0], tmp_path / "gone" / "model.json"
    out.parent.mkdir()
    pd.DataFrame(X).add_prefix("x").assign(y=y).to_csv(tmp_path / "a.csv", index=False)
    served = consortium.serve(None, 1, target="y", l2=0.1, callback=at_step(1, out.parent.rmdir))
    with pytest.raises(StorageError, match="cannot write"):
        commands.join(
            [consortium.address, tmp_path / "a.csv"], consortium.certs / "a", timeout=20, out=out, as_json=True
        )
    assert json.loads(capsys.readouterr().out)["coef"] == served.result(60).coef.tolist()
