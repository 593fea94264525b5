"""The manual's code blocks run, each page in a folder of its own; its made parts are current."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    pattern = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(python|sh)\n(.*?)^```$", re.M | re.S)
    return [(kind, code) for skip, kind, code in pattern.findall(page.read_text()) if not skip]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name
)
def test_the_code_blocks_run(page, tmp_path):
    script = "import subprocess\n" + "".join(
        code if kind == "python" else f"subprocess.run(['bash', '-ec', {code!r}], check=True)\n"
        for kind, code in blocks(page)
    )
    (tmp_path / "page.py").write_text(script)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "page.py"],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_operator_reference_is_made_from_the_table():
    maker = runpy.run_path(str(ROOT / "docs/make_operators.py"))
    assert maker["PAGE"].read_text() == maker["page"](), "run python docs/make_operators.py"
