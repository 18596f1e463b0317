"""Imports point one way, as the architecture page's table says."""

import ast
import re
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "src" / "thinwire"
ROWS = [
    re.findall(r"`(\w+)/?`", line.split("|")[1])
    for line in (ROOT / "docs/architecture.md").read_text().split("\n## ")[0].splitlines()
    if line.startswith("| `")
]
LAYERS = {part: level for level, parts in enumerate(ROWS) for part in parts}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module == "thinwire":
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("thinwire."):
            yield node.module.split(".")[1]


def test_imports_point_one_way():
    wrong = set()
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for other in set() if part.startswith("__") else set(imported_parts(path)) - {part}:
            if LAYERS[other] > LAYERS[part] or LAYERS[other] == LAYERS[part] == LAYERS["torch"]:
                wrong.add((part, other))
    assert not wrong


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too. Sorting raises if there is a circle."""
    files = {".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
    needs = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                needs[module] |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)} & files.keys()
    order = list(TopologicalSorter(needs).static_order())
    assert order.index("thinwire.problem.local_prox") < order.index("thinwire.problem.linear")
