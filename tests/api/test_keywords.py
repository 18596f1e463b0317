"""One declaration of each option gives the functions' keywords, their documentation, the command and a site's list."""

import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jedi
import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import thinwire
from thinwire import _signatures
from thinwire.cli import app
from thinwire.data import READING
from thinwire.settings.catalogue import FOR_READING, OPTIONS
from thinwire.settings.options import TOPICS

SOURCE = Path(__file__).parents[2] / "src"
ROWS = np.eye(4), np.arange(4.0)
ONE_MORE_OPTION = """
import importlib.machinery, inspect, sys

class Edited(importlib.machinery.SourceFileLoader):
    def get_code(self, name):
        line = '    colours: Sequence[str] = option((), MODEL, "Tints.", "TINT,...", names, sent=True)\\n'
        return compile(self.get_source(name).replace("    l1: float", line + "    l1: float"), self.path, "exec")

class Finder:
    def find_spec(name, path, target=None):
        if name == "thinwire.settings.fit":
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            spec.loader = Edited(name, spec.origin)
            return spec

sys.meta_path.insert(0, Finder)
import thinwire
from thinwire.cli import app
from thinwire.runtime.job import Job
from thinwire.sites.request import Request
from typer.testing import CliRunner

for function in thinwire.fit, thinwire.path, thinwire.serve:
    assert inspect.signature(function).parameters["colours"].default == ()
    assert "colours : Sequence[str], default=()\\n    Tints." in function.__doc__
    assert "--colours TINT,..." in CliRunner().invoke(app, [function.__name__, "--help"]).stdout

seen, fit = [], Job.fit
Job.fit = lambda job, callback: seen.append(job.settings.colours) or fit(job, callback)
thinwire.fit(sys.argv[1], target="y", colours=("red",))
assert CliRunner().invoke(app, ["fit", sys.argv[1], "--target", "y", "--colours", "red,blue"]).exit_code == 0
seen.append(Request.decode(Request.make({"colours": ["green"]}, False).text).settings.colours)
assert seen == [("red",), ("red", "blue"), ("green",)], seen
"""


def test_one_new_declaration_reaches_the_function_the_command_and_a_site(tmp_path):
    (tmp_path / "rows.csv").write_text("x,y\n1,2\n2,5\n3,5\n")
    subprocess.run([sys.executable, "-c", ONE_MORE_OPTION, tmp_path / "rows.csv"], check=True)


def test_the_stub_is_up_to_date():
    tool = runpy.run_path(Path(__file__).parents[2] / "tools" / "write_signatures.py")
    assert tool["STUB"].read_text() == tool["stub"](), "run python tools/write_signatures.py"


@pytest.mark.parametrize("name", _signatures.__all__)
def test_each_parameter_is_typed_and_described_and_an_editor_completes_it(name):
    target = getattr(thinwire, name)
    parameters = inspect.signature(target).parameters
    assert "\nExamples\n--------\n" in target.__doc__ and not any(
        each.kind == each.VAR_KEYWORD for each in parameters.values()
    )
    for each in parameters.values():
        assert re.search(rf"^{each.name} : {re.escape(each.annotation)}.*\n    \S", target.__doc__, re.MULTILINE)
        if each.name in OPTIONS and inspect.isfunction(target) and each.kind == each.KEYWORD_ONLY:
            assert each.default == OPTIONS[each.name].default
    project = jedi.Project(SOURCE, sys_path=[str(SOURCE)])
    script = jedi.Script(
        f"import thinwire\nthinwire.{name}(", project=project, environment=jedi.InterpreterEnvironment()
    )
    assert {found.name[:-1] for found in script.complete() if found.name.endswith("=")} == set(parameters)


def test_a_type_checker_rejects_a_wrong_keyword(tmp_path):
    api = pytest.importorskip("mypy.api")
    program = 'import thinwire\nthinwire.fit([], l1=0.1, drop=["a"]).coef\nthinwire.Lasso(0.1, nodes=2)\n'
    program += 'thinwire.fit([], standardise=True)\nthinwire.path([], eps="small")\nthinwire.Lasso(alhpa=1)\n'
    (tmp_path / "program.py").write_text(program)
    files = [tmp_path / "program.py", *(SOURCE / "thinwire").glob("*.pyi")]  # following all imports is slow
    report = api.run(["--follow-imports=skip", f"--cache-dir={tmp_path}", *map(str, files)])[0]
    assert re.findall(r"program.py:(\d): error", report) == ["4", "5", "6"], report


@pytest.mark.parametrize(
    "call",
    [
        lambda **wrong: thinwire.fit(ROWS, **wrong),
        lambda **wrong: thinwire.path(ROWS, **wrong),
        lambda **wrong: thinwire.minimize([], [0.0], **wrong),
        lambda **wrong: thinwire.evaluate("model.json", ROWS, **wrong),
    ],
)
def test_an_unknown_keyword_is_an_input_error(call):
    with pytest.raises(thinwire.InputError, match="standardise"):
        call(standardise=True)


def test_every_default_can_be_given():
    for function in thinwire.fit, thinwire.path:
        arguments = inspect.signature(function).bind(ROWS, upper=1.0)
        arguments.apply_defaults()
        assert function(*arguments.args, **arguments.kwargs).objective == function(ROWS, upper=1.0).objective


def test_the_options_for_reading_are_the_data_layers_and_no_site_takes_them():
    assert [option.name for option in FOR_READING if not option.sent] == list(READING)


def test_help_groups_options_by_topic():
    text = CliRunner().invoke(app, ["fit", "--help"]).stdout
    _, *parts = re.split(r"(?m)^(\w.*):$", text)
    sections = dict(zip(parts[::2], parts[1::2], strict=True))
    assert list(sections)[2:] == [topic for topic in TOPICS if topic in sections] and len(sections) > 8
    assert "--l1 " in sections["Penalty and constraints"] and "--tol " in sections["Solver"]


def test_a_series_is_matched_by_its_labels():
    rows = pd.DataFrame({"a": [0.0, 1, 2, 3], "b": [1.0, 0, 0, 2], "y": [1.0, 3, 5, 9]})
    assert thinwire.fit(rows, target="y", upper=pd.Series({"b": 9, "a": 0.5})).coef[0] == pytest.approx(0.5)
    assert thinwire.fit(rows, target="y", upper=pd.Series([0.5, 9])).coef[0] == pytest.approx(0.5)
    assert thinwire.Settings(loss="logistic", class_weight=pd.Series({1: 3, 0: 1})).class_weight == {0: 1, 1: 3}


@pytest.mark.parametrize(
    "call",
    [
        lambda: thinwire.Settings(cluster="", inference=True),
        lambda: thinwire.run_study(1, []),  # which `open` would take for a file descriptor
        lambda: thinwire.minimize([sum], [0.0]),
    ],
)
def test_an_argument_of_the_wrong_kind_is_refused(call):
    with pytest.raises(thinwire.InputError):
        call()
