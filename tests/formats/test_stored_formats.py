"""Files that earlier releases stored still open. Never rewrite them: add a folder for each new format."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import thinwire

FOLDERS = sorted(Path(__file__).parent.glob("[0-9]*"))
SETTINGS = {"target": "sick", "loss": "logistic", "l1": 0.01, "missing": "mean", "nodes": 3}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_model_opens(folder):
    model, fresh = thinwire.Model.load(folder / "model.json"), thinwire.fit(folder / "rows.csv", **SETTINGS)
    assert (model.schema.features, model.schema.classes) == (fresh.features, ["no", "yes"])
    np.testing.assert_allclose(
        model.predict_proba(folder / "rows.csv"), fresh.predict_proba(folder / "rows.csv"), atol=1e-3
    )


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_checkpoint_resumes(folder, tmp_path):
    saved = shutil.copytree(folder / "checkpoint", tmp_path / "checkpoint")
    result = thinwire.fit(folder / "rows.csv", checkpoint=saved, **SETTINGS)
    assert result.converged and result.resumed_from_round > 3
    assert result.objective == pytest.approx(thinwire.fit(folder / "rows.csv", **SETTINGS).objective, rel=2e-6)
