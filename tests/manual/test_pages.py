"""The examples of the README and of the pages on fitting run as written, and the manual's links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from oracle import make_rows

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["README.md", "docs/fitting.md", "docs/choosing-a-method.md"])
def test_examples(page, tmp_path):
    X, y = make_rows("logistic")
    table = pd.DataFrame(X, columns=list("abcdefgh")).assign(sick=y > 0)
    table[:100].to_csv(tmp_path / "north.csv", index=False)
    table[100:].to_csv(tmp_path / "south.csv", index=False)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    blocks = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    for language, code in blocks:
        command = (
            ["bash", "-ec", code] if language == "sh" else [sys.executable, "-W", "error::UserWarning", "-c", code]
        )
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
