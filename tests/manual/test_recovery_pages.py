"""The examples of the pages on sites, clusters and checkpoints."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from loopback import free_port

import thinwire

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(autouse=True)
def tables(nodes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for name, (X, y) in zip(("north", "south"), nodes, strict=False):
        pd.DataFrame(X, columns=list("abcdefg")).assign(sick=y).to_csv(f"{name}.csv", index=False)


def example(page, language):
    (block,) = re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return block.replace("7070", str(free_port()))


@pytest.mark.parametrize(
    ("page", "penalty"), [("sites.md", {"l1": 0.01}), ("cluster.md", {"l1": 0.01}), ("checkpoints.md", {"l2": 0.01})]
)
def test_the_commands_reach_the_optimum(page, penalty):
    subprocess.run(["bash", "-ec", example(page, "sh")], check=True, timeout=240, stdin=subprocess.DEVNULL)
    model = json.loads(Path("model.json").read_text())
    pooled = thinwire.fit(["north.csv", "south.csv"], loss="logistic", target="sick", **penalty)
    assert model["converged"] and model["objective"] == pytest.approx(pooled.objective, rel=2e-6)
    assert (model["resumed_from_round"] > 0) == (page == "checkpoints.md")


def test_the_python_example_gives_both_ends_the_model():
    names = {}
    exec(example("sites.md", "python"), names)
    np.testing.assert_array_equal(names["site"].result().coef, names["result"].coef)
