"""Models of every format predict as they did when they were saved."""

import json
from pathlib import Path

import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import thinwire

HERE = Path(__file__).parent
# What release 0.1.0 stored for a fit with --categorical code and no intercept.
FORMAT_1 = {
    "format": 1,
    "loss": "squared",
    "features": ["code=38", "code=250.1", "code=V1", "sex=male", "id"],
    "coef": [1.0, 2.0, 4.0, 8.0, 16.0],
    "intercept": 0.0,
    "schema": {
        "format": 1,
        "options": {
            **dict.fromkeys(["weights", "offset"]),
            **{"target_kind": "number", "target": "y", "drop": [], "categorical": ["code"], "positive": []},
            **{"missing": "mean", "site_intercepts": False, "reference_levels": True},
        },
        "layout": "table",
        "inputs": 3,
        "labels": [],
        "columns": [
            ["code", [7, 38, 250.1, "V1"], [0.25] * 4],
            ["sex", ["female", "male"], [0.5, 0.5]],
            ["id", [], [0.0]],
        ],
        "sites": [],
        "dropped_rows": 2,
    },
}
NEW_ROWS = pd.DataFrame(
    {"code": ["7", "038", "250.10", " V1 ", "NA"], "sex": ["male", "MALE", "female", "?", "male"], "id": list("00001")}
)


@pytest.mark.filterwarnings("ignore:.*never saw")
@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_a_model_of_format_1_keeps_its_reading_of_levels_when_saved_again(tmp_path, form):
    rows, path = NEW_ROWS if form == "frame" else tmp_path / f"new.{form}", tmp_path / "model.json"
    if form != "frame":
        getattr(NEW_ROWS.set_index("id"), f"to_{form}")(rows)
    path.write_text(json.dumps(FORMAT_1))
    for _ in range(2):
        model = thinwire.Model.load(path)
        assert model.schema.features == FORMAT_1["features"] and model.schema.counts.dropped == 2
        assert_array_equal(model.predict(rows), [8, 1, 2, 4 + 4, 7 / 4 + 8 + 16])
        model.save(path)
        assert json.loads(path.read_text())["format"] == 2


@pytest.mark.parametrize("folder", ["1", "2"])
def test_a_stored_model_predicts_as_a_new_fit_does(folder):
    rows, model = HERE / "1" / "rows.csv", thinwire.Model.load(HERE / folder / "model.json")
    fresh = thinwire.fit(rows, target="sick", loss="logistic", l1=0.01, missing="mean", nodes=3)
    assert (model.schema.features, model.schema.classes) == (fresh.features, ["no", "yes"])
    assert_allclose(model.predict_proba(rows), fresh.predict_proba(rows), atol=1e-3)


def test_a_model_of_format_2_opens_whole(tmp_path):
    """This one has every part of the record. Its scores follow by hand from the file."""
    stored = json.loads((path := HERE / "2" / "model-full.json").read_text())
    model = thinwire.Model.load(path)
    model.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text())["schema"] == stored["schema"]
    assert [node.used for node in model.schema.counts.by_node] == [39, 39]
    rows = pd.DataFrame({"dose": [2, -9], "code": ["38", "038"], "time": [0.5, 0]})
    coef, mean = dict(zip(stored["features"], stored["coef"], strict=True)), stored["schema"]["columns"][0]["means"][0]
    expected = [2 * coef["dose"] + 0.5, mean * coef["dose"] + coef["dose=(missing)"] + coef["code=038"]]
    assert_allclose(model.decision_function(rows, site="node 0") - stored["intercept"], expected)


def test_a_later_format_is_named(tmp_path):
    stored = json.loads((HERE / "1" / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(stored | {"format": 3}))
    with pytest.raises(thinwire.InputError, match="its format is 3"):
        thinwire.Model.load(tmp_path / "model.json")
