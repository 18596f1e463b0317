"""A formula gives one model through the function, the command, an estimator, MPI and sites."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from loopback import HOST, free_port
from typer.testing import CliRunner

import thinwire
from thinwire.cli import app
from thinwire.sites import make_certificates

TERMS = "~ arm * scale(dose) + ns(age, df = 3) + offset(log(years))"
SETTINGS = {"formula": f"visits {TERMS}", "where": "age >= 30", "loss": "poisson"}
WORDS = [word for name, value in SETTINGS.items() for word in (f"--{name}", value)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("nodes")
    for at in range(3):
        frame = pd.DataFrame({"age": rng.uniform(20, 60 + 10 * at, 200), "arm": rng.choice(list("ab"), 200)})
        frame["dose"], frame["years"] = rng.normal(at, 1, 200), rng.uniform(1, 3, 200)
        frame.assign(visits=rng.poisson(frame.years * frame.age / 20)).to_csv(folder / f"{at}.csv", index=False)
    return sorted(map(str, folder.iterdir()))


@pytest.fixture(scope="module")
def alone(files):
    return thinwire.fit(files, **SETTINGS)


def test_the_command(files, alone):
    done = CliRunner().invoke(app, ["fit", *files, *WORDS, "--json"])
    assert json.loads(done.stdout)["coef"] == alone.coef.tolist()


def test_ranks(files, alone):
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-m", "thinwire", "fit", *files]
    done = subprocess.run([*command, *WORDS, "--json"], capture_output=True, timeout=240, check=True)
    assert json.loads(done.stdout)["coef"] == alone.coef.tolist()


def test_an_estimator(files, alone):
    frame = pd.concat([pd.read_csv(file).assign(site=file) for file in files])
    X, settings = frame.drop(columns=["visits", "site"]), {"formula": TERMS, "where": SETTINGS["where"]}
    fitted = thinwire.PoissonRegressor(alpha=0, settings=settings).fit(X, frame.visits, node=frame.site)
    np.testing.assert_allclose(fitted.predict(X), alone.predict(X), rtol=1e-4)


def test_masked_sums(files, alone):
    masked = thinwire.fit(files, **SETTINGS, masked=True)
    np.testing.assert_allclose(masked.predict(files[0]), alone.predict(files[0]), rtol=1e-4)


def test_sites(files, alone, tmp_path, caplog):
    make_certificates(tmp_path, HOST, "a,b,c")
    address = f"{HOST}:{free_port()}"
    caplog.set_level("INFO", "thinwire")
    with ThreadPoolExecutor(4) as pool:
        own = {"listen": address, "sites": 3, "certs": tmp_path / "coordinator", "timeout": 30}
        runs = [pool.submit(thinwire.serve, None, **own, **SETTINGS)]
        while "listening" not in caplog.text and not runs[0].done():
            time.sleep(0.01)
        for name, file in zip("abc", files, strict=True):
            runs.append(pool.submit(thinwire.join, address, file, certs=tmp_path / name, timeout=30))
        for run in runs:
            np.testing.assert_allclose(run.result(120).predict(files[0]), alone.predict(files[0]), rtol=1e-4)
            assert run.result().counts.excluded == alone.counts.excluded > 0


def test_a_path_frees_and_groups_terms_by_name(files):
    path = thinwire.path(files, **SETTINGS, l1_weights={"scale(dose)": 0}, alphas=3, cv=3)
    chosen = dict(zip(path.features, path.coefs[0], strict=True))
    assert [name for name, value in chosen.items() if value] == ["scale(dose)"]
    grouped = thinwire.fit(files, **SETTINGS, group_l1=0.05)
    assert {len(set(grouped.coef[at] == 0)) for at in grouped.model.schema.terms.values()} == {1}


def test_the_real_studies_have_the_terms_and_estimates_of_r(shared_data):
    for answer in json.loads((shared_data / "studies" / "answers.json").read_text()).values():
        sites = pd.read_csv(shared_data / "studies" / answer["file"]).groupby("site")
        result = thinwire.fit([rows.drop(columns="site") for _, rows in sites], **answer["settings"])
        terms = [term for term in answer["terms"] if term != "(Intercept)"]
        assert [name.replace("=", "") for name in result.features] == terms and result.counts.used == answer["rows"]
        estimate, error = (np.array(answer[key][-len(terms) :]) for key in ("estimate", "standard_error"))
        assert np.abs((result.coef - estimate) / error).max() < 0.01
