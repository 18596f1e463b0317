import re

import pandas as pd
import pytest
import statsmodels.formula.api as smf
from typer.testing import CliRunner

import thinwire
from thinwire.cli import app
from thinwire.cli.demo import FILES


def test_the_demo_saves_bytes_and_writes_files_that_suit_inference(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        done = CliRunner().invoke(app, ["demo"])
        assert done.exit_code == 0 and "warning" not in done.stderr
    objectives = list(map(float, re.findall(r" (0\.\d{7}) ", done.stdout)))
    assert len(objectives) == 5 and max(objectives) - min(objectives) < 1e-6
    assert int(re.search(r"(\d+) times fewer bytes", done.stdout)[1]) > 3

    rows = pd.concat(map(pd.read_csv, FILES)).assign(sick=lambda rows: 1 * (rows.sick == "yes"))
    expected = smf.logit("sick ~ build + age + pressure + cholesterol + hdl + glucose", rows).fit(disp=False)
    found = thinwire.fit(FILES, target="sick", loss="logistic", inference=True).inference
    assert sorted(found.standard_error) == pytest.approx(sorted(expected.bse), rel=1e-4)


def test_the_demo_leaves_a_users_file_alone(tmp_path):
    (tmp_path / "south.csv").write_text("mine")
    done = CliRunner().invoke(app, ["demo", str(tmp_path)])
    assert done.exit_code == 0 and "south.csv holds something else" in done.stderr and "fewer bytes" in done.stdout
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"south.csv": "mine"}
