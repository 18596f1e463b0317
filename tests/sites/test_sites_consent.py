"""A site sees what is asked, refuses what it has not agreed to, and keeps a record."""

import json
import os
import sys
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

from thinwire import InputError, NodeError
from thinwire.cli import sites as commands
from thinwire.network.masks import new_secret
from thinwire.network.remote import Credentials, Identity, hub
from thinwire.sites import make_certificates, request_certificate

JOB = {"formula": "y ~ age", "where": "visits > 0"}


def table(seed=0, rows=60):
    draw = np.random.default_rng(seed)
    columns = {"age": draw.normal(50, 9, rows), "y": draw.normal(size=rows), "salary": draw.normal(size=rows)}
    return pd.DataFrame(columns | {"visits": np.arange(rows) // 10})


def entries(log):
    return list(map(json.loads, log.read_text().splitlines()))


def refused(consortium, log, job=JOB, **keywords):
    """Site a's error and the coordinator's, once it is clear that a has sent nothing about its rows."""
    served, joined = consortium.serve(**job), consortium.join("a", table(1), log=log, **keywords)
    consortium.join("b", table(2))
    assert isinstance(joined.exception(60), InputError | NodeError) and isinstance(served.exception(60), NodeError)
    assert {entry["purpose"] for entry in entries(log) if entry["bytes"]} == {"greeting", "refusal"}
    assert entries(log)[-1]["purpose"] == "outcome"
    return str(joined.exception()), str(served.exception())


def test_the_job_is_shown_before_anything_is_sent_and_then_recorded(consortium, tmp_path):
    log, shown = tmp_path / "a.log", []

    def approve(text):
        shown.append((text, [entry["purpose"] for entry in entries(log)]))
        return True

    consortium.serve(sites="a,b", **JOB), consortium.join("b", table(2))
    assert consortium.join("a", table(1), approve=approve, log=log, allow_columns="y,Age,visits").result(60).masked
    ((text, before),) = shown
    assert before == ["greeting", "request"] and "salary" not in text
    for words in (
        consortium.address,
        "2 sites (a, b)",
        "'age', 'y', 'visits'",
        "50 of",
        "visits > 0",
        "Hessian",
        "masked",
    ):
        assert words in text
    record = entries(log)
    assert [entry["purpose"] for entry in record[1:4]] == ["request", "approval", "sites"]
    assert record[1]["job"][0] == JOB and list(record[3]["sites"]) == ["a", "b"] and "finished" in record[-1]["meaning"]
    assert all({"time", "purpose", "bytes", "meaning"} <= set(entry) for entry in record)


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"approve": lambda text: False}, "not approved"),
        ({"allow_columns": ["y", "age"]}, "'visits', which --allow-columns"),
        ({"sites": "b,c"}, "not those of --sites"),
        ({"sites": "c"}, "not with those of --sites"),
        ({"sites": "b=0000"}, "fingerprint"),
    ],
)
def test_a_site_refuses_what_it_does_not_agree_to(consortium, tmp_path, keywords, complaint):
    own, told = refused(consortium, tmp_path / "a.log", **keywords)
    assert complaint in own and "site a does not agree" in told


@pytest.mark.parametrize("job", [{"method": "eclk", "l2": 0.1}, {"masked": False}, {"cv": "sites"}])
def test_an_unmasked_job_is_declined_by_default(consortium, tmp_path, job):
    own, told = refused(consortium, tmp_path / "a.log", JOB | job, allow_unmasked=False)
    assert "--allow-unmasked" in own and "--allow-unmasked" in told


def test_a_single_site_is_told_that_nothing_is_masked(consortium, caplog):
    results = consortium.run(None, [table()], {"allow_unmasked": False}, **JOB)
    assert not results[1].masked and "nothing to mask" in caplog.text


def test_a_job_with_a_few_rows_more_than_an_earlier_one_is_pointed_out(consortium, tmp_path, caplog):
    consortium.run(None, [table()], {"log": tmp_path / "a.log"}, **JOB)
    assert "Caution" not in caplog.text
    caplog.clear()
    consortium.run(None, [table(rows=62)], {"log": tmp_path / "a.log"}, **JOB)
    assert "Caution: the model has only 2 rows more or fewer" in caplog.text


@pytest.mark.parametrize("fault", ["not from an authority", "not what b signed", "twice"])
def test_a_site_checks_the_keys_of_the_others(consortium, tmp_path, monkeypatch, fault):
    stranger = Identity(Credentials(make_certificates(tmp_path, "127.0.0.1", "b")["b"])).card(new_secret())
    start = hub.Start

    def wrong(*terms):
        own, other = terms[-1]
        swapped = [other[0], stranger[1], other[2]]
        return start(*terms[:-1], [own, own if fault == "twice" else stranger if "authority" in fault else swapped])

    monkeypatch.setattr(hub, "Start", wrong)
    assert fault in refused(consortium, tmp_path / "a.log")[0]


def test_sites_can_keep_their_keys_to_themselves(consortium, tmp_path):
    keys = {name: request_certificate(tmp_path / name, name) for name in "ab"}
    made = make_certificates(
        tmp_path / "made", "127.0.0.1", requests=[tmp_path / name / "request.pem" for name in "ab"]
    )
    for name in "ab":
        assert sorted(file.name for file in made[name].iterdir()) == ["ca.pem", "cert.pem"]
        for file in made[name].iterdir():
            file.rename(tmp_path / name / file.name)
    consortium.serve(certs=made["coordinator"], **JOB), consortium.join("b", table(2), certs=tmp_path / "b")
    assert consortium.join("a", table(1), certs=tmp_path / "a", sites=f"b={keys['b']}").result(60).masked
    with pytest.raises(InputError, match="not a sound signing request"):
        make_certificates(tmp_path / "other", "127.0.0.1", requests=[tmp_path / "a" / "cert.pem"])


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a terminal")
@pytest.mark.parametrize("answer", ["y", ""])
def test_on_a_terminal_the_command_asks(consortium, tmp_path, monkeypatch, capsys, answer):
    table().to_csv(tmp_path / "a.csv", index=False)
    keyboard, terminal = os.openpty()
    with open(keyboard, "w") as typed, open(terminal) as stdin, suppress(InputError):
        monkeypatch.setattr(sys, "stdin", stdin)
        print(answer, file=typed, flush=True)
        served = consortium.serve(sites=1, **JOB)
        commands.join([consortium.address, tmp_path / "a.csv"], consortium.certs / "a", timeout=20)
    said = capsys.readouterr().err
    assert said.index("columns: 'age', 'y', 'visits'") < said.index("Take part in this job? [y/N]")
    assert (served.exception(60) is None) == (answer == "y")
