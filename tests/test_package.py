"""The package as a stranger gets it: built into a wheel, and used outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent

PROGRAM = """
import logging, os, random, sys, warnings
import numpy as np, torch
torch.set_num_threads(1)

loaded, filters = set(sys.modules), list(warnings.filters)
import torchbnp
assert set(sys.modules) - loaded == {"torchbnp"} and warnings.filters == filters
assert torchbnp.__file__.startswith(os.environ["PYTHONPATH"])

sys.modules.update(matplotlib=None, pandas=None, polars=None)  # optional, and so as if absent
import gpytorch, pyro

def settings():
    return (
        torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),
        torch.distributions.Distribution._validate_args, torch.get_float32_matmul_precision(),
        torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate(),
        np.geterr(), pyro.settings.get(), list(pyro.get_param_store().keys()),
        gpytorch.settings.max_cholesky_size.value(), list(logging.root.handlers), dict(os.environ),
    )

x, groups, before = torch.linspace(0, 1, 300) ** 2, torch.arange(300) % 3, settings()
counts = np.kron(np.eye(2), np.full((20, 5), 3))
for model, data, method in [
    (torchbnp.DPMixture(), [x], "predict"),
    (torchbnp.HDPMixture(), [x, groups], "predict"),
    (torchbnp.HDPTopicModel(), [counts], "transform"),
    (torchbnp.GPRegression(), [x[::6], x[::6].sin()], "predict_mean"),
]:
    torchbnp.save(model.fit(*data, seed=0), "model.pt")
    assert getattr(torchbnp.load("model.pt"), method)(data[0]).isfinite().all()
assert settings() == before
assert "torch._dynamo" not in sys.modules  # it takes seconds, and sets an environment variable
"""


def run(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_wheel_holds_every_file_fits_every_model_and_changes_no_global_state(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    skipped = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "torchbnp", source / "torchbnp", ignore=skipped)
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    run("-m", "pip", "install", *offline, "--target", site, source)

    def files(folder):
        return {path.relative_to(folder) for path in (folder / "torchbnp").rglob("*")}

    assert files(site) == files(source)
    run("-c", PROGRAM, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
