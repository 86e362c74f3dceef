"""torchbnp.save and torchbnp.load."""

import copy
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from gpytorch import constraints, kernels, likelihoods, means, priors
from torch import nn

import torchbnp
from tests.gp.gp_reference import same_predictions, wave
from tests.planted import planted
from tests.saving.saved_models import MODELS, results
from torchbnp import DPMixture, GPRegression, files
from torchbnp.families import Gaussian
from torchbnp.gp import BasisKernel, WienerKernel
from torchbnp.gp.evidence import log_prior

pytestmark = pytest.mark.filterwarnings("ignore::torchbnp.gp.ConvergenceWarning")

ROWS = planted([30, 20], 2)[0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


@pytest.fixture(scope="module")
def mixture():
    return DPMixture().fit(ROWS, seed=0)


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_predicts_and_trains_as_the_saved_one(name, path, device):
    case = MODELS[name]
    model = case.fit().to(device)
    before = torch.get_rng_state()
    torchbnp.save(model, path)
    loaded = torchbnp.load(path)
    assert torch.equal(torch.get_rng_state(), before)
    assert (type(loaded), loaded.training, repr(loaded)) == (
        type(model),
        model.training,
        repr(copy.deepcopy(model).cpu()),
    )
    assert all(tensor.is_cpu for tensor in (*loaded.parameters(), *loaded.buffers()))
    torch.testing.assert_close(results(case, loaded), results(case, model), check_device=False)

    loaded = torchbnp.load(path, device=device)
    for each in (model, loaded):
        torch.manual_seed(0)
        case.train(each)
    torch.testing.assert_close(results(case, loaded), results(case, model))


@pytest.mark.parametrize("name", MODELS)
def test_format_1_still_opens(name):
    """Never regenerate these files: they stand for the models that users have saved."""
    folder = Path(__file__).with_name("format-1")
    expected = torch.load(folder / "expected.pt", weights_only=True)[name]
    model = torchbnp.load(folder / f"{name}.pt")
    # A topic model's proportions come from an iteration, which may stop sooner or later.
    tolerance = 1e-2 if name == "HDPTopicModel" else 1e-5
    torch.testing.assert_close(results(MODELS[name], model), expected, rtol=1e-5, atol=tolerance)
    MODELS[name].train(model)
    assert all(result.isfinite().all() for result in results(MODELS[name], model))


def test_settings_outlast_a_new_fit(path):
    family = Gaussian("diag", mean_precision_prior=0.3)
    model = DPMixture(family, truncation=7, concentration=2.0, discount=0.1, name="cells")
    torchbnp.save(model, path)
    loaded = torchbnp.load(path)
    assert loaded.name == "cells"
    assert loaded.fit(ROWS, seed=0).history == model.fit(ROWS, seed=0).history


def gamma():
    return priors.GammaPrior(2.0, 1.5)


STOCK = {
    "scaled": lambda: {
        "kernel": kernels.ScaleKernel(
            kernels.MaternKernel(
                1.5, ard_num_dims=2, lengthscale_prior=priors.LogNormalPrior(0, 1)
            ),
            outputscale_prior=priors.UniformPrior(0.01, 9.0),
            outputscale_constraint=constraints.Interval(0.02, 8.0),
        ),
        "mean": means.ConstantMean(priors.NormalPrior(0.0, 2.0)),
        "likelihood": likelihoods.GaussianLikelihood(gamma(), constraints.GreaterThan(1e-6)),
    },
    "sums": lambda: {
        "kernel": kernels.PeriodicKernel(period_length_prior=gamma(), active_dims=[0])
        * kernels.RQKernel(active_dims=[1])
        + kernels.LinearKernel(variance_prior=priors.HalfCauchyPrior(1.0))
        + kernels.PolynomialKernel(2, offset_prior=priors.HalfNormalPrior(1.0))
        + kernels.ConstantKernel()
        + kernels.ScaleKernel(kernels.CosineKernel(active_dims=[0])),
        "mean": means.LinearMean(2, bias=False),
    },
    "others": lambda: {
        "kernel": kernels.SpectralMixtureKernel(2, ard_num_dims=2)
        + kernels.PiecewisePolynomialKernel(1)
        + kernels.RBFKernel(lengthscale_prior=priors.SmoothedBoxPrior(0.1, 9.0))
        + WienerKernel(-9.0, active_dims=[0])
        + kernels.IndexKernel(3, rank=2, active_dims=[1]),
        "mean": means.ZeroMean(),
    },
}


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("name", STOCK)
def test_gpytorchs_stock_modules_need_not_be_passed_back(name, outputs, path):
    x, y = wave(20, 2)
    x[:, 1] = np.arange(20) % 3
    modules = STOCK[name]()
    next(modules["kernel"].parameters()).requires_grad_(False)
    model = GPRegression(**modules).fit(x, np.column_stack([y, -y])[:, :outputs], max_steps=2)
    torchbnp.save(model, path)
    loaded = torchbnp.load(path)
    same_predictions(loaded, model, x, 0)
    assert log_prior(loaded) == log_prior(model)
    assert [p.requires_grad for p in loaded.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]


def tied():
    a, b = kernels.RBFKernel(), kernels.MaternKernel()
    b.raw_lengthscale = a.raw_lengthscale
    return a + b


def prior_on_the_log():
    kernel = kernels.RBFKernel()
    kernel.register_prior(
        "lengthscale_prior", priors.NormalPrior(0, 1), lambda k: k.lengthscale.log()
    )
    return kernel


OWN = {
    "network": lambda: nn.Linear(2, 2),
    "basis": lambda: BasisKernel(torch.sin) + kernels.RBFKernel(),
    "subclass": lambda: type("RBFKernel", (kernels.RBFKernel,), {})(),
    "transform": lambda: kernels.RBFKernel(
        lengthscale_constraint=constraints.Positive(torch.exp, torch.log)
    ),
    "tied": tied,
    "closure": prior_on_the_log,
}


@pytest.mark.parametrize("name", OWN)
def test_a_kernel_that_is_code_is_asked_for(name, path):
    x, y = wave(20, 2)
    model = GPRegression(OWN[name](), means.ConstantMean()).fit(x, y, max_steps=2)
    torchbnp.save(model, path)
    with pytest.raises(ValueError, match=r"load\(path, kernel=\.\.\.\)"):
        torchbnp.load(path)
    with pytest.raises(ValueError, match="does not fit .* with the kernel that you passed"):
        torchbnp.load(path, kernel=kernels.LinearKernel())
    same_predictions(torchbnp.load(path, kernel=OWN[name]()), model, x, 0)


def test_modules_assigned_later_are_saved(path):
    x, y = wave(20, 2)
    model = GPRegression().fit(x, y)
    model.mean_module, model.covar_module = (
        means.LinearMean(2).double(),
        kernels.RBFKernel().double(),
    )
    torchbnp.save(model, path)
    same_predictions(torchbnp.load(path), model, x, 1e-12)


def test_a_family_or_subclass_of_ones_own_is_asked_for(path, mixture):
    class Mine(Gaussian): ...

    class Named(DPMixture): ...

    model = Named(Mine("diag")).fit(ROWS, seed=0)
    torchbnp.save(model, path)
    with pytest.raises(ValueError, match="cls=Named"):
        torchbnp.load(path)
    with pytest.raises(ValueError, match=r"class Mine.*family=\.\.\."):
        torchbnp.load(path, cls=Named)
    loaded = torchbnp.load(path, cls=Named, family=Mine())
    assert (type(loaded), type(loaded.family)) == (Named, Mine)
    assert torch.equal(loaded.log_prob(ROWS), model.log_prob(ROWS))

    torchbnp.save(mixture, path)
    with pytest.raises(TypeError, match="no family of your own"):
        torchbnp.load(path, family=Mine())


def test_a_priors_own_family_is_asked_for(path):
    class Mine(Gaussian): ...

    torchbnp.save(torchbnp.nn.DPMixturePrior(2, Mine("diag")), path)
    with pytest.raises(ValueError, match=r"family=\.\.\."):
        torchbnp.load(path)
    assert "diag" in repr(torchbnp.load(path, family=Mine()))


def test_a_damaged_file_is_refused(path, mixture):
    torchbnp.save(mixture, path)
    whole = path.read_bytes()
    flipped = bytearray(whole)
    flipped[whole.index(mixture.family.scale.numpy().tobytes())] ^= 1
    cuts = [whole[:size] for size in (0, 3, 100, len(whole) // 2, len(whole) - 1)]
    for damaged in (*cuts, flipped, b"a,b\n1,2\n", pickle.dumps({"format": 1})):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged or cut short"):
            torchbnp.load(path)


def test_a_foreign_or_newer_file_is_refused(path, mixture):
    torchbnp.save(mixture, path)
    saved = torch.load(path, weights_only=True)
    for contents, message in [
        (torch.ones(3), "not written by torchbnp.save"),
        (mixture.state_dict(), "give it to load_state_dict"),
        (nn.Linear(1, 1), "not a file that torchbnp wrote"),
        ({"library": "torchbnp", "format": 2}, "format 2.*upgrade"),
        ({**saved, "model": "HiddenMarkov"}, "needs a newer torchbnp"),
    ]:
        torch.save(contents, path)
        with pytest.raises(ValueError, match=message):
            torchbnp.load(path)
    with pytest.raises(FileNotFoundError):
        torchbnp.load(path.with_name("absent.pt"))


def test_a_failed_save_leaves_the_earlier_file(path, mixture, monkeypatch):
    torchbnp.save(mixture, path)
    before = path.read_bytes()
    for wrong, message in [(nn.Linear(1, 1), "not a torchbnp model"), ("a.pt", "comes first")]:
        with pytest.raises(TypeError, match=message):
            torchbnp.save(wrong, path)
    with pytest.raises(TypeError, match="read back safely, not .*numpy"):
        files.write_atomically({"label": np.str_("a")}, path)
    with pytest.raises(FileExistsError, match="not a file"):
        torchbnp.save(mixture, path.parent)

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        torchbnp.save(DPMixture(), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_saving_again_keeps_a_files_permissions_and_links(path, mixture):
    path.touch(0o600)
    link = path.with_name("latest.pt")
    link.symlink_to(path)
    torchbnp.save(mixture, link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert torchbnp.load(path).num_components == 2


def test_a_file_written_without_checksums_opens(path, mixture):
    torch.serialization.set_crc32_options(False)
    try:
        torchbnp.save(mixture, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert torchbnp.load(path).num_components == 2


def test_a_numpy_flag_from_a_parameter_grid_is_saved(path):
    torchbnp.save(GPRegression(standardize=np.False_), path)
    assert torchbnp.load(path).standardize is False


@pytest.mark.parametrize("name", ["smooth", "spectral"])
def test_a_fitted_kernel_that_is_used_again_need_not_be_passed_back(name, path):
    x, y = wave(30, 1)
    fitted = GPRegression(name).fit(x, y).covar_module
    model = GPRegression(fitted + kernels.LinearKernel()).condition(x, y)
    torchbnp.save(model, path)
    torch.testing.assert_close(torchbnp.load(path).predict_mean(x), model.predict_mean(x))


def test_a_gp_that_would_not_come_back_is_not_saved(path):
    x, y = wave(20, 1)
    model = GPRegression(kernels.MaternKernel()).condition(x, np.column_stack([y, y]))
    model.outputs[1].covar_module.nu = 0.5
    with pytest.raises(ValueError, match="output 1"):
        torchbnp.save(model, path)
    torchbnp.save(model.outputs[1], path)
    assert torchbnp.load(path).covar_module.nu == 0.5

    model = GPRegression().condition(x, y)
    model.likelihood.noise_covar.register_prior("mine", gamma(), lambda module: module.noise)
    with pytest.raises(ValueError, match="prior .*mine"):
        torchbnp.save(model, path)
