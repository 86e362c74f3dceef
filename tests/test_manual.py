"""Every example, and the code on every page of the manual, runs."""

import re
import runpy
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_saves_its_picture(script):
    runpy.run_path(str(script), run_name="__main__")
    assert list(Path("figures").glob("*.png"))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.relative_to(ROOT).as_posix())
def test_a_pages_code_runs_and_its_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    exec(compile("\n".join(CODE.findall(text)), str(page), "exec"), {"__name__": "__main__"})
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", CODE.sub("", text)):
        assert (page.parent / target).exists()
