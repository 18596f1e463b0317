"""A whole plan between sites, over connections and by files."""

import json

import pytest
from cohort import PLAN, cohort, sites
from typer.testing import CliRunner

import thinwire
from thinwire import InputError, NodeError
from thinwire.cli import app
from thinwire.sites import Waiting, check_plan

FRAMES = sites(cohort())
TOML = """
title = "A trial"
[levels]
stage = ["I", "II", "III"]
arm = ["control", "treated"]
[[table]]
name = "baseline"
columns = ["age", "stage", "marker"]
by = "arm"
[[model]]
name = "sick"
formula = "sick ~ arm + age + stage"
loss = "logistic"
inference = true
[[model]]
name = "death"
formula = "Surv(time, died) ~ arm + age"
loss = "cox"
inference = true
"""


@pytest.fixture
def plan(tmp_path):
    (path := tmp_path / "plan.toml").write_text(TOML)
    return path


def estimates(study):
    return {name: model["coef"] for name, model in study["models"].items()}


def test_every_kind_of_part_gives_the_result_of_one_process(consortium, tmp_path):
    served = consortium.serve(FRAMES[0], plan=PLAN, report=tmp_path / "report")
    joined = [consortium.join(name, frame, plan=PLAN) for name, frame in zip("ab", FRAMES[1:], strict=True)]
    alone = thinwire.run_study(PLAN | {"masked": True}, FRAMES).to_json()
    for result in (future.result(120).to_json() for future in (*joined, served)):
        assert result["masked"] and result["rounds"] == alone["rounds"]
        assert estimates(result) == estimates(alone) and result["tables"] == alone["tables"]
    assert (tmp_path / "report" / "report.html").is_file()


@pytest.mark.parametrize(
    ("asked", "complaint"),
    [
        ({"plan": PLAN | {"where": "age >= 26"}}, "not this site's --plan: where"),
        ({"target": "gain"}, "only its --plan"),
    ],
)
def test_a_site_with_a_plan_refuses_any_other_job(consortium, asked, complaint):
    served, joined = consortium.serve(sites=1, **asked), consortium.join("a", FRAMES[1], plan=PLAN)
    assert isinstance(joined.exception(60), InputError) and complaint in str(joined.exception())
    assert isinstance(served.exception(60), NodeError) and "does not agree" in str(served.exception())


def test_a_plan_by_files_takes_four_uploads(plan, certs, tmp_path):
    def step(name, *arguments):
        places = ["--exchange", tmp_path / "shared", "--checkpoint", tmp_path / name, "--certs", certs / name]
        done = CliRunner().invoke(app, list(map(str, [*arguments, *places, "--plan", plan, "--step", "--json"])))
        assert done.exit_code == 0 or isinstance(done.exception, Waiting), done.exception
        return done.stdout and json.loads(done.stdout)

    for name, frame in zip("abc", FRAMES, strict=True):
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    for _ in range(5):
        results = [step("coordinator", "serve", "--sites", "a,b,c")]
        results += [step(name, "join", tmp_path / f"{name}.csv") for name in "abc"]
    assert all(results) and len(list((tmp_path / "shared").glob("*-a-to-*"))) == 4 and Waiting.status == 4
    pooled = thinwire.run_study(plan, [tmp_path / f"{name}.csv" for name in "abc"]).to_json()
    for name, coef in estimates(pooled).items():
        assert estimates(results[-1])[name] == pytest.approx(coef, abs=1e-5)


def test_a_site_can_check_its_file_offline(plan):
    frame = FRAMES[2].reset_index(drop=True)
    assert "would take part." in str(check_plan(plan, frame))
    rare = check_plan(plan, frame.assign(stage=["III"] + ["I", "II"] * 149 + ["I"]), allow_columns="age,stage,arm,sick")
    assert "column 'stage'" in rare.depends[0] and "'marker'" in rare.declined[0] and len(rare.declined) == 2
    plan.write_text(TOML + f'where = "age > {frame.age.nsmallest(2).min()}"\n')
    assert "'baseline', 'sick' and those of 'death' differ by only" in str(check_plan(plan, frame, min_level_rows=20))
