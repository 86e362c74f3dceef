"""Every example, and the code on every page of the manual, runs."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)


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


def test_using_the_library_changes_no_global_setting():
    program = """
import pyro, torch
torch.set_num_threads(1)

def settings():
    return (
        torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),
        torch.distributions.Distribution._validate_args, pyro.settings.get(),
        torch.get_rng_state().tolist(), list(pyro.get_param_store().keys()),
    )

x, before = torch.linspace(0, 1, 3000) ** 2, settings()
import torchbnp
torchbnp.DPMixture().fit(x, seed=0).predict(x)
torchbnp.GPRegression().fit(x[::30], x[::30].sin(), seed=0).predict(x)
assert settings() == before
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
