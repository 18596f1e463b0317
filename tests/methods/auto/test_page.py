"""docs/auto.md, the record of constants and the ablation describe the code as it is."""

import ast
import builtins
import re
from dataclasses import fields
from pathlib import Path

import pytest

from thinwire.methods import auto
from thinwire.methods.auto.tuning import Tuning
from thinwire.methods.auto.windows.tuning import WindowTuning

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs" / "auto.md").read_text()
FOLDER = Path(auto.__file__).parent
SOURCES = {str(path.relative_to(FOLDER).with_suffix("")): path.read_text() for path in FOLDER.rglob("*.py")}
CONSTANTS = {field.name for field in fields(Tuning)}


def names_in(code):
    nodes = list(ast.walk(ast.parse(code)))
    return {name for node in nodes for part in ("id", "attr", "name", "arg") if (name := getattr(node, part, None))}


def test_every_name_on_the_page_is_the_codes():
    known = set(SOURCES).union(dir(builtins), ["auto"], *map(names_in, SOURCES.values()))
    (pseudocode,) = re.findall(r"```py\n(.*?)```", PAGE, re.DOTALL)
    used = names_in(pseudocode) | set(re.findall(r"`(\w+)`", PAGE))
    assert len(used) > 80
    assert used - known == set()


@pytest.mark.parametrize(
    ("name", "kind", "file"), [("TUNING", Tuning, "tuning"), ("WINDOW", WindowTuning, "windows/tuning")]
)
def test_every_constant_is_used_and_has_its_reason(name, kind, file):
    constants = {field.name for field in fields(kind)}
    assert set(re.findall(rf"{name}\.(\w+)", "".join(SOURCES.values()))) == constants
    assert set(re.findall(r"^    (\w+): .*  # \w", SOURCES[file], re.MULTILINE)) == constants


def test_the_ablation_switches_constants_that_exist_and_the_page_reports_each():
    script = ast.parse((ROOT / "benchmarks" / "ablation.py").read_text())
    table = next(node.value for node in script.body if ast.unparse(node).startswith("HEURISTICS ="))
    assert {node.arg for node in ast.walk(table) if isinstance(node, ast.keyword)} <= CONSTANTS
    assert not [name.value for name in table.keys if f"| {name.value} |" not in PAGE]
