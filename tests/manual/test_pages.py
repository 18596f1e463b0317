"""The manual's examples run as written on the demo's files, and its links lead somewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from loopback import free_port

import thinwire
from thinwire.cli.demo import FILES

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```(sh|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
SAVED_MODELS = {  # by page: the files and the penalty of the model.json that its commands leave
    "sites.md": (FILES, {"l1": 0.01}),
    "cluster.md": (FILES, {"l1": 0.01}),
    "checkpoints.md": (FILES[:2], {"l2": 0.01}),
}


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    subprocess.run([sys.executable, "-m", "thinwire", "demo", folder], check=True, timeout=600)
    return folder


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda at: at.name)
def test_examples(page, example_files, tmp_path, monkeypatch, capfd):
    """A page's blocks run in order, in one folder and one namespace. A `text` block after one is part of its output."""
    if page.name != "README.md":  # which starts from nothing
        shutil.copytree(example_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {}
    for language, code, output in EXAMPLE.findall(page.read_text()):
        code = code.replace("7070", str(free_port()))
        if language == "sh":
            subprocess.run(["bash", "-ec", code], check=True, timeout=240, stdin=subprocess.DEVNULL)
        else:
            exec(code, names)
        assert output in capfd.readouterr().out

    if page.name in SAVED_MODELS:
        files, penalty = SAVED_MODELS[page.name]
        saved = json.loads(Path("model.json").read_text())
        pooled = thinwire.fit(list(files), loss="logistic", target="sick", **penalty)
        assert saved["converged"] and saved["objective"] == pytest.approx(pooled.objective, rel=2e-6)
        assert (saved["resumed_from_round"] > 0) == (page.name == "checkpoints.md")


def test_the_site_has_every_page_and_public_name():
    listed = re.findall(r"docs/[\w-]+\.md", (ROOT / "mkdocs.yml").read_text())
    assert sorted(ROOT / name for name in listed) == PAGES[1:]
    described = re.findall(r"^::: thinwire\.(\w+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert set(thinwire.__all__) <= set(described)


def test_every_keyword_is_on_its_page():
    pages = {thinwire.Settings: "fitting.md", thinwire.PathSettings: "choosing-a-model.md"}
    for kind, page in pages.items():
        text = (ROOT / "docs" / page).read_text().replace("--", "").replace("-", "_")
        assert [name for name in kind.__dataclass_fields__ if f"`{name}`" not in text] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
