"""What the command's summary says of the rows, the terms and the scores."""

import re

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import thinwire
from thinwire._utils.errors import StorageError
from thinwire.cli import app

MODEL = ["--target", "ill", "--loss", "logistic"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name, missing in ("north", 0), ("south", 7):
        table = pd.DataFrame({"age": rng.normal(50, 10, 60), "ill": np.resize(["no", "no", "yes"], 60)})
        table["ward"] = np.where((table.ill == "yes") & (table.age > 55), "icu", "general")
        table.assign(age=table.age.mask(table.index < missing)).to_csv(f"{name}.csv", index=False)
    return ["north.csv", "south.csv"]


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.mark.parametrize(
    ("missing", "pooled", "south", "ill"),
    [
        ("drop", "113 used, 7 left out.* 0 filled", "53 +7 +0 +35 +18", 38),
        ("mean", "120 used, 0 left.* 7 filled", "60 +0 +7 +40 +20", 40),
    ],
)
def test_rows_and_classes_are_counted(files, missing, pooled, south, ill):
    out = run("fit", *files, *MODEL, "--l2", 0.1, "--missing", missing).stdout
    assert re.search(pooled, out) and re.search(f"south.csv +{south}", out) and f"yes: {ill} rows (positive)" in out


@pytest.mark.parametrize("options", [[], ["--inference"]])
def test_a_separated_term_shows_no_number(files, options):
    done = run("fit", *files, *MODEL, "--missing", "drop", *options)
    assert done.exit_code == 0 and re.search(r"^ward=icu( +-)+$", done.stdout, re.MULTILINE)
    assert "thinwire: warning: 'ward=icu': no finite estimate" in done.stderr and ".py" not in done.stderr


def test_held_out_scores_are_shown_and_training_figures_labelled(files):
    out = run("path", *files, *MODEL, "--missing", "drop", "--cv", "sites", "--alphas", "0.1,", "--metrics").stdout
    held_out, training = out.partition("held out from")[2].split("On the training rows")
    other = thinwire.fit(files[:1], target="ill", loss="logistic", l1=0.1)
    south = pd.read_csv("south.csv").dropna()
    shown = float(re.search(r"south.csv +53 +(\S+)", held_out)[1])
    assert shown == pytest.approx(thinwire.evaluate(other, south).pooled["loss"], abs=1e-3) and "south.csv" in training


def test_a_model_that_cannot_be_saved_is_still_printed(files, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    done = run("fit", files[0], *MODEL, "--l2", 0.1, "--out", "model.json")
    assert isinstance(done.exception, StorageError) and "(intercept)" in done.stdout
