"""Checkpoints that earlier code stored still resume. Never rewrite them: add samples for each new format."""

import json
import shutil
import subprocess
import sys
from dataclasses import field, make_dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import thinwire
from thinwire import InputError
from thinwire.methods.auto import method as auto

HERE = Path(__file__).parent
ROWS, YEARS = HERE / "1" / "rows.csv", HERE / "checkpoints-1" / "years.csv"
TABLE = {"target": "sick", "loss": "logistic", "missing": "mean", "nodes": 3}
SAMPLES = {
    "1/checkpoint": TABLE | {"l1": 0.01},
    "checkpoints-1/finished": TABLE | {"l1": 0.01},
    "checkpoints-1/eclk": TABLE | {"l2": 0.05, "method": "eclk"},
    "checkpoints-1/hinge": TABLE | {"l2": 0.05, "loss": "hinge"},
    "checkpoints-1/no-intercept": TABLE | {"intercept": False},
    "checkpoints-1/cross-validation": TABLE | {"alphas": 4, "eps": 0.05, "cv": 2},
    "2/checkpoint": TABLE | {"l1": 0.01},
}


@pytest.fixture
def copy(tmp_path):
    return lambda sample: shutil.copytree(HERE / sample, tmp_path / "checkpoint")


def solve(rows=ROWS, **settings):
    return (thinwire.path if "alphas" in settings else thinwire.fit)(rows, **settings)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_checkpoint_resumes_to_the_optimum_and_is_carried_on(sample, copy):
    folder, settings = copy(sample), SAMPLES[sample]
    resumed, fresh = solve(checkpoint=folder, **settings), solve(**settings)
    assert resumed.converged and resumed.rounds >= resumed.resumed_from_round > 3
    assert resumed.objective == pytest.approx(fresh.objective, rel=2e-6)
    assert np.all(np.diff([entry["round"] for entry in resumed.history]) >= 0)
    if "cv" in settings:
        np.testing.assert_allclose(resumed.validation.scores, fresh.validation.scores, rtol=1e-3)
    again = solve(checkpoint=folder, **settings)
    assert again.converged and again.objective == pytest.approx(fresh.objective, rel=2e-6)


@pytest.mark.parametrize("sample", ["checkpoints-1/finished", "checkpoints-1/eclk", "2/checkpoint"])
def test_the_saved_point_is_where_it_goes_on(sample, copy):
    def first_objective(**options):
        return solve(callback=lambda *_: True, **options, **SAMPLES[sample]).objective

    best = solve(**SAMPLES[sample]).objective
    assert first_objective(checkpoint=copy(sample)) - best < (first_objective() - best) / 2


def test_a_claim_of_convergence_in_format_1_is_checked_again(copy):
    table, steps = pd.read_csv(YEARS), []
    folder = copy("checkpoints-1/falsely-converged")
    result = solve(YEARS, target="y", nodes=3, checkpoint=folder, callback=lambda *_: steps.append(1))
    least = np.polyfit(table["year"] - 2010, table["y"], 3, full=True)[1][0] / (2 * len(table))
    assert steps and result.resumed_from_round > 20
    assert result.converged and result.objective == pytest.approx(least, rel=2e-6)


def test_two_ranks_resume_format_1(copy):
    options = "--target sick --loss logistic --missing mean --nodes 3 --l2 0.05 --method ds-admm --json"
    command = [Path(sys.executable).with_name("mpiexec"), "-n", "2", sys.executable, "-m", "thinwire", "fit", ROWS]
    command += [*options.split(), "--checkpoint", copy("checkpoints-1/two-ranks")]
    resumed = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=240).stdout)
    assert resumed["resumed_from_round"] > 20
    assert resumed["objective"] == pytest.approx(solve(**TABLE, l2=0.05).objective, rel=2e-6)


@pytest.mark.parametrize("sample", ["1/checkpoint", "2/checkpoint"])
def test_a_checkpoint_resumes_after_a_state_class_has_changed(sample, copy, monkeypatch):
    renamed = make_dataclass("Renamed", [("added", int, field(default=0))], bases=(auto.AutoState,))
    monkeypatch.setattr(auto, "AutoState", renamed)
    resumed = solve(checkpoint=copy(sample), **SAMPLES[sample])
    assert resumed.converged and resumed.resumed_from_round > 3
    assert resumed.objective == pytest.approx(solve(**SAMPLES[sample]).objective, rel=2e-6)


@pytest.mark.parametrize("sample", ["1/checkpoint", "checkpoints-1/no-intercept", "2/checkpoint"])
@pytest.mark.parametrize(
    ("old", "new", "changed", "named"),
    [
        ("", "", {"tol": 1e-7}, "tol was 1e-06 and is now 1e-07"),
        ("71,1.3", "71,1.4", {}, "other data: the rows"),
        ("dose", "mass", {}, "the columns or labels have changed"),
        (",yes", ",sure", {}, "the columns or labels have changed"),
    ],
)
def test_other_data_or_settings_are_still_refused(sample, copy, tmp_path, old, new, changed, named):
    folder = copy(sample)
    (tmp_path / "rows.csv").write_text(ROWS.read_text().replace(old, new))
    with pytest.raises(InputError, match=named):
        solve(tmp_path / "rows.csv", checkpoint=folder, **SAMPLES[sample] | changed)
    assert contents(folder) == contents(HERE / sample)


@pytest.mark.parametrize("changed", [{"alphas": 5}, {"eps": 0.02}, {"cv": 3}, {"cv": None}])
def test_another_path_is_refused_by_format_1(copy, changed):
    folder = copy(sample := "checkpoints-1/cross-validation")
    with pytest.raises(InputError, match="strengths or choice of folds"):
        solve(checkpoint=folder, **SAMPLES[sample] | changed)
    assert contents(folder) == contents(HERE / sample)


@pytest.mark.parametrize("kind", ["ordered categories", "truth as text", "dropped rows"])
def test_format_1_resumes_on_a_frame_that_is_now_read_otherwise(copy, kind):
    table, settings = pd.read_csv(ROWS), TABLE | {"l1": 0.01}
    if kind == "ordered categories":
        table["ward"] = pd.Categorical(table["ward"], sorted(table["ward"].dropna().unique(), reverse=True))
    elif kind == "truth as text":
        table["old"] = np.where(table["age"] > 50, "TRUE", "FALSE")
    else:
        table.loc[::7, "dose"], settings["missing"] = np.nan, "drop"
    resumed = solve([table], checkpoint=copy(f"checkpoints-1/{kind.replace(' ', '-')}"), **settings)
    assert resumed.converged and resumed.resumed_from_round > 3
    assert resumed.objective == pytest.approx(solve([table], **settings).objective, rel=2e-6)


def test_format_1_resumes_on_the_truth_values_of_a_parquet_file(copy, tmp_path):
    table, settings = pd.read_csv(ROWS), SAMPLES["1/checkpoint"]
    table.assign(sick=table["sick"] == "yes").to_parquet(tmp_path / "rows.parquet")
    resumed = solve(tmp_path / "rows.parquet", checkpoint=copy("checkpoints-1/parquet"), **settings)
    assert resumed.resumed_from_round > 3 and resumed.objective == pytest.approx(solve(**settings).objective, rel=2e-6)


def test_a_later_format_is_named(copy):
    folder = copy("2/checkpoint")
    for path in folder.iterdir():
        path.write_bytes(b"thinwire checkpoint 13\nlaid out in some other way")
    with pytest.raises(InputError, match="format 13, from a later release"):
        solve(checkpoint=folder, **SAMPLES["2/checkpoint"])
