import csv
import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from cohort import PLAN, cohort, sites

import thinwire
from thinwire import InputError, Plan

TEXT = """
title = "A trial"
where = "age >= 25"
[levels]
stage = ["I", "II", "III"]
[[table]]
name = "baseline"
columns = ["age", "stage"]
by = "arm"
[[model]]
name = "adjusted"
formula = "gain ~ arm + stage"
inference = true
"""
MODEL = {"name": "m", "formula": "y ~ x", "loss": "logistic"}


def load(folder, text, encoding="utf-8"):
    (folder / "plan.toml").write_bytes(text.encode(encoding))
    return Plan.load(folder / "plan.toml")


def test_the_text_of_a_plan_depends_only_on_what_it_says(tmp_path):
    plan = load(tmp_path, TEXT)
    retyped = TEXT.replace('name = "adjusted"', "# a comment").replace("\n", "\r\n") + "name='adjusted'"
    assert all(load(tmp_path, retyped, encoding).text == plan.text for encoding in ("utf-8-sig", "utf-16"))
    assert Plan.parse(plan.text).text == plan.text and not plan.differences(plan)
    other = load(tmp_path, TEXT.replace("25", "26").replace("+ stage", ""))
    assert sorted(plan.differences(other)) == ["model 'adjusted'", "where"]


def test_each_part_says_what_it_reads_and_reveals():
    plan, header = Plan.from_mapping(PLAN), list(cohort())
    parts = {part.name: part for part in plan.parts}
    assert parts["effect"].columns(header) == ["age", "arm", "gain"]
    assert parts["baseline"].columns(header) == ["age", "stage", "marker", "arm"]
    assert [part.name for part in plan.parts if part.reveals] == ["effect"]
    assert all("age >= 25" in line and "A site sends" in line for line in plan.describe())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "from 1 to 200 parts"),
        ({"modle": [MODEL]}, "did you mean model"),
        ({"model": MODEL}, r"under \[\[model\]\]"),
        ({"model": [{"formula": "y ~ x"}]}, "model number 1 needs a name"),
        ({"model": [MODEL, MODEL]}, "two parts have the name 'm'"),
        ({"model": [MODEL | {"infrence": True}]}, "model 'm': 'infrence' is no key here; did you mean inference"),
        ({"model": [MODEL | {"nodes": 3}]}, "for each site, or for the command"),
        ({"model": [MODEL | {"formula": "y ~ __import__('os')"}]}, "model 'm'"),
        ({"model": [MODEL | {"formula": 3}]}, "model 'm'"),
        ({"model": [MODEL | {"levels": 3}]}, "model 'm'"),
        ({"model": [MODEL | {"l1": 0.1, "by_site": True}]}, "no penalty"),
        ({"model": [MODEL | {"weights": "w", "inference": True}]}, "weight_kind"),
        ({"model": [MODEL | {"by_site": ["arm"]}]}, "by_site names 'arm'"),
        ({"weights": "w", "model": [MODEL | {"inference": True}]}, "weight_kind"),
        ({"model": [MODEL | {"family": "binomial"}]}, "use loss"),
        ({"model": [{"name": "m", "formula": "Surv(t, e) ~ x"}]}, 'goes with loss = "cox"'),
        ({"levels": {"missing": "drop"}, "model": [MODEL]}, "move it above"),
        ({"model": [{"name": "m"}]}, "needs a formula"),
        ({"where": "a) | (b", "model": [MODEL | {"where": "x > 1"}]}, "model 'm'"),
        ({"model": [MODEL], "min_cell": 0}, "min_cell"),
        ({"table": [{"name": "t", "columns": "age"}]}, "a list"),
        ({"curve": [{"name": "c", "formula": "Surv(t, e) ~ a + b", "times": [1]}]}, "one group"),
        ({"curve": [{"name": "c", "formula": "Surv(t, e) ~ a", "times": [2, 1]}]}, "rise"),
        ({"weights": [{"name": "w", "model": "absent"}]}, "must name a model"),
        ({"model": [MODEL | {"loss": "squared"}], "weights": [{"name": "w", "model": "m"}]}, "logistic"),
        ({"model": [MODEL | {"weights": "w"}], "weights": [{"name": "w", "model": "m"}]}, "waits for it in turn"),
        ({"model": [MODEL | {"loss": "hinge"}], "validation": [{"name": "v", "model": "m"}]}, "cannot be validated"),
        ({"validation": [{"name": "v", "file": "absent.json"}]}, "absent.json"),
        ({"model": [MODEL | {"loss": "logit"}, MODEL | {"name": "n", "tol": 2}]}, "model 'm'.*\nmodel 'n': tol"),
    ],
)
def test_mistakes_are_named_without_any_data(given, message):
    with pytest.raises(InputError, match=message):
        Plan.from_mapping(given)


def test_a_plan_from_another_process_can_name_no_file(tmp_path):
    thinwire.fit(cohort(50), formula="gain ~ age").save(tmp_path / "model.json")
    with pytest.raises(InputError, match="not a thinwire model"):
        Plan.parse(json.dumps({"validation": [{"name": "v", "file": str(tmp_path / "model.json")}]}))


def test_a_file_that_is_no_plan_is_named(tmp_path):
    with pytest.raises(InputError, match=r"plan\.toml: this is not valid TOML.*line 1.*plain quotation marks"):
        load(tmp_path, "title = \u201cA trial\u201d")
    with pytest.raises(InputError, match="save it as UTF-8"):
        load(tmp_path, 'title = "Gr\u00f6\u00dfe"', "cp1252")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_users_text_stays_text(tmp_path):
    markup, formula = '"><script>alert(1)</script><img src=x onerror=y>', "=HYPERLINK(1)"
    rows = cohort().replace({"III": formula, "treated": markup})
    plan = json.loads(json.dumps(PLAN).replace('"III"', json.dumps(formula)).replace('"treated"', json.dumps(markup)))
    plan["title"], plan["table"][0]["name"], plan["model"][2]["name"] = markup, "../" + markup, "Effect"
    study = thinwire.run_study(plan, sites(rows))
    page = Page(study.report(tmp_path / "out").read_text())
    assert not page.tags & {"script", "img", "link", "iframe"} and {"svg", "table"} <= page.tags
    assert all(
        name not in ("src", "onerror") and (name != "href" or value[0] == "#") for name, value in page.attributes
    )
    assert all(text in page.text for text in (markup, formula, "stratified by site", "random effects", "AUC", "rounds"))
    files = {path.name: path for path in tmp_path.rglob("*.csv")}
    assert len(files) == 10 and {path.parent.name for path in files.values()} == {"out"}
    tables = {name: list(csv.reader(path.read_text("utf-8-sig").splitlines())) for name, path in files.items()}
    cells = [cell for table in tables.values() for row in table for cell in row]
    assert "'" + formula in cells and not any(cell.startswith(("=", "@", "+", "'-")) for cell in cells)
    assert float(tables["model-effect.csv"][2][1]) == study.models["effect"].coef[0]
    saved = thinwire.Model.load(tmp_path / "out" / "model-effect.json")
    assert (saved.predict(rows) == study.models["effect"].predict(rows)).all()
    json.dumps(study.to_json(), allow_nan=False)


@pytest.mark.parametrize("loss", ["logistic", "squared", "poisson"])
@pytest.mark.parametrize("levels", [["I", "II", "III"], ["III", "II", "I"]])
def test_the_report_withholds_estimates_that_are_a_small_count(tmp_path, loss, levels):
    rows = cohort()
    late = rows["stage"] == "III"
    rows["sick"] *= ~late | ((late * rows["sick"]).cumsum() <= 1)
    formulas = {"crude": "sick ~ stage + arm", "adjusted": "sick ~ stage + age", "other": "sick ~ arm"}
    models = [{"name": name, "formula": formula} for name, formula in formulas.items()]
    study = thinwire.run_study(
        {"loss": loss, "inference": True, "levels": {"stage": levels}, "model": models}, sites(rows)
    )
    assert study.withheld == study.to_json()["withheld"] == {"crude": ["stage"]} and "Do not publish" in str(study)
    crude = study.report(tmp_path).read_text().split("<h2>Model: crude")[1].split("</section>")[0]
    assert "deviance" not in crude and f"{study.models['crude'].coef[0]:.4g}" not in crude
    lines = list(csv.reader((tmp_path / "model-crude.csv").read_text("utf-8-sig").splitlines()))[1:]
    assert [any(line[1:]) for line in lines] == [False, False, False, True]
    assert sorted(path.name for path in tmp_path.glob("*.json")) == ["model-adjusted.json", "model-other.json"]


def test_a_rehearsal_warns_of_what_sites_would():
    rows, table = cohort(), {"name": "all", "columns": ["gain"]}
    largest = f"marker < {rows['marker'].max()}"
    with pytest.warns(thinwire.DataWarning, match="differ by fewer than 5: table 'all' and table 'most'. A reader"):
        parts = [table, table | {"name": "same"}, table | {"name": "most", "where": largest}]
        thinwire.run_study({"table": parts}, sites(rows))
    with pytest.warns(thinwire.DataWarning, match="model 'm'.*sites would decline"):
        thinwire.run_study({"model": [{"name": "m", "formula": f"gain ~ age + I({largest})"}]}, sites(rows))
    with pytest.warns(thinwire.DataWarning, match="node 1: every row has a missing cell, so none counts in model 'm'"):
        plan = {"missing": "drop", "model": [{"name": "m", "formula": "gain ~ age"}]}
        thinwire.run_study(plan, [rows, rows.assign(age=float("nan"))])


def command(folder, *arguments, launcher=()):
    line = [*launcher, sys.executable, "-m", "thinwire", "study", "plan.toml", *arguments]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True, timeout=240)


def test_the_command_gives_the_same_in_one_process_and_under_mpi(tmp_path):
    load(tmp_path, TEXT)
    for name, rows in zip("abc", sites(cohort()), strict=True):
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    arguments, mpi = (
        ("a.csv", "b.csv", "c.csv", "--json", "--report"),
        (Path(sys.executable).with_name("mpiexec"), "-n", "2"),
    )
    alone, ranks = (
        json.loads(command(tmp_path, *arguments, name, launcher=how).stdout)
        for name, how in [("one", ()), ("two", mpi)]
    )
    assert alone["tables"] == ranks["tables"] and alone["rounds"] == ranks["rounds"] == 4
    assert alone["models"]["adjusted"]["inference"] == ranks["models"]["adjusted"]["inference"]
    assert (tmp_path / "one/report.html").read_text() == (tmp_path / "two/report.html").read_text()
    load(tmp_path, TEXT.replace("gain", "gian"))
    failed = command(tmp_path, *arguments[:3])
    assert failed.returncode == 2 and "a.csv: there is no column 'gian'" in failed.stderr and "c.csv" in failed.stderr
