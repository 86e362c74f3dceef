"""Any GPyTorch kernel: values and gradients against GPyTorch's own matrix and autograd."""

from copy import deepcopy

import gpytorch
import pytest
import torch
from gpytorch import kernels as k
from torch import nn

from tests.gp.gp_reference import close, rmse, wave
from torchbnp import GPRegression
from torchbnp.gp import BasisKernel, CompositeKernel, DeepKernel, ExactMarginalLogLikelihood
from torchbnp.gp import WienerKernel as Wiener
from torchbnp.gp.training.objective import Objective


class Cauchy(k.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **params):
        return 1 / (1 + ((x1.unsqueeze(-2) - x2.unsqueeze(-3)) / self.lengthscale).square().sum(-1))


class SelfScaling(k.RBFKernel):
    """Its entries depend on every row that it is shown."""

    def forward(self, x1, x2, **params):
        return super().forward(x1 / x1.std(), x2 / x1.std(), **params)


def network(*extra):
    return nn.Sequential(nn.Linear(2, 5), *extra, nn.Tanh(), nn.Linear(5, 3)).double()


def composite():
    smooth, periodic = {"part": "smooth", "smoothness": 1.5}, {"part": "periodic", "column": 1}
    structure = [[smooth, periodic], [{"part": "trend"}, {"part": "wave", "column": 0}]]
    return CompositeKernel.from_structure(structure, 2)


KERNELS = {
    "matern": lambda: k.ScaleKernel(k.MaternKernel(1.5, ard_num_dims=2)),
    "sum": lambda: k.ScaleKernel(k.RBFKernel(active_dims=[1])) + k.LinearKernel(),
    "product": lambda: k.PeriodicKernel(ard_num_dims=2) * k.RBFKernel() * k.LinearKernel(),
    "two materns": lambda: k.MaternKernel(active_dims=[0]) * k.MaternKernel(1.5, active_dims=[1]),
    "called": lambda: k.ScaleKernel(k.RQKernel() * k.RBFKernel()) + k.PolynomialKernel(2),
    "spectral": lambda: k.SpectralMixtureKernel(2, ard_num_dims=2),
    "custom": lambda: k.ScaleKernel(Cauchy()),
    "self-scaling": lambda: k.ScaleKernel(SelfScaling()),
    "grid": lambda: k.ScaleKernel(k.GridInterpolationKernel(k.RBFKernel(), 12, num_dims=2)),
    "deep": lambda: DeepKernel(network()),
    "batch norm": lambda: DeepKernel(network(nn.BatchNorm1d(5)), k.RQKernel()) * k.MaternKernel(),
    "basis": lambda: BasisKernel(nn.Sequential(nn.Linear(2, 20), nn.Tanh())) + Wiener(),
    "composite": composite,
}


def dense(kernel, x):
    """GPyTorch multiplies square matrices through approximate roots, so products are done here."""
    if isinstance(kernel, k.ProductKernel | k.AdditiveKernel):
        parts = torch.stack([dense(part, x) for part in kernel.kernels])
        return parts.prod(0) if isinstance(kernel, k.ProductKernel) else parts.sum(0)
    if isinstance(kernel, DeepKernel):
        return dense(kernel.base_kernel, kernel.network((x - kernel.centre) / kernel.scale))
    return kernel(x).to_dense()


@pytest.mark.parametrize("name", KERNELS)
def test_gradients_match_autograd(name, device):
    x, y = (torch.tensor(a, device=device, requires_grad=True) for a in wave(300, 2))
    kernel = KERNELS[name]().double().to(device)
    stock = deepcopy(kernel)
    model = GPRegression(kernel, gpytorch.means.LinearMean(2)).condition(x, y)
    stock.load_state_dict(kernel.state_dict())
    noise = model.likelihood.noise * torch.eye(300, device=device)
    covariance = model.target_scale**2 * dense(stock, x) + noise
    expected = torch.distributions.MultivariateNormal(model.mean_module(x), covariance).log_prob(y)
    found = model.log_marginal_likelihood(x, y)
    close(found, expected)

    def gradient(total, kernel):
        inputs = [x, y, *model.mean_module.parameters(), *model.likelihood.parameters()]
        grads = torch.autograd.grad(-2 * total, [*inputs, *kernel.parameters()], retain_graph=True)
        return [*grads[:5], torch.cat([grad.flatten() for grad in grads[5:]])]

    for _ in range(2):  # a retained graph gives the same again
        for ours, theirs in zip(gradient(found, kernel), gradient(expected, stock), strict=True):
            close(ours, theirs, 1e-6)


@pytest.mark.parametrize("name", KERNELS)
def test_predictions_match_the_joint_matrix(name):
    x, y = map(torch.tensor, wave(125, 2))
    model = GPRegression(KERNELS[name](), standardize=False).condition(x[:120], y[:120])
    found = model.predict(x[120:], noise=False, joint=True)
    with torch.no_grad():
        gram, level = dense(model.eval().covar_module, x), model.mean_module.constant
        noisy = gram[:120, :120] + model.likelihood.noise * torch.eye(120)
    gain = torch.linalg.solve(noisy, gram[:120, 120:]).T
    close(found.mean, level + gain @ (y[:120] - level), 1e-7)
    close(found.covariance_matrix, gram[120:, 120:] - gain @ gram[:120, 120:], 1e-6)
    close(model.predict(x[120:], noise=False).variance, found.covariance_matrix.diagonal(), 1e-6)
    assert model(x[:12].view(2, 2, 3, 2)).covariance_matrix.shape == (2, 2, 3, 3)


@pytest.mark.parametrize("name", ["sum", "called", "spectral", "custom", "self-scaling", "grid"])
def test_any_kernel_is_fitted(name, device):
    x, y = wave(90, 2)
    kernel = KERNELS[name]()
    model = GPRegression(kernel).to(device)
    before = model.condition(x, y).log_marginal_likelihood()
    assert model.fit(x, y).converged
    assert model.covar_module is kernel
    assert model.log_marginal_likelihood() > before + 1


def test_inducing_points_are_fitted():
    (x, y), likelihood = wave(80), gpytorch.likelihoods.GaussianLikelihood()
    points = torch.linspace(0, 6, 8)
    kernel = k.InducingPointKernel(k.ScaleKernel(k.RBFKernel()), points, likelihood)
    assert rmse(GPRegression(kernel, likelihood=likelihood).fit(x, y), *wave(50, seed=1)) < 0.15


def test_information_is_the_stated_formula():
    model = GPRegression().condition(*wave(110, 2))
    objective, x = Objective(model._process, model._data), model.train_inputs[0]
    point = objective.read()

    def moments(point):
        objective.write(point)
        with torch.no_grad():
            noisy = model.likelihood(model(x))
            return noisy.mean, noisy.covariance_matrix

    nudged = [moments(point + step) for step in 1e-6 * torch.eye(len(point)).double()]
    mean, covariance = moments(point)
    alpha = torch.linalg.solve(covariance, model.train_targets - mean)
    m = torch.stack([(other - mean) / 1e-6 for other, _ in nudged])
    v = torch.stack([(other - covariance) @ alpha / 1e-6 for _, other in nudged])
    inverse = covariance.inverse()
    close(objective.information(point), v @ inverse @ v.T / 2 + m @ inverse @ m.T, 0.01)


class Stock(gpytorch.models.ExactGP):
    def __init__(self, x, y, likelihood, kernel):
        super().__init__(x, y, likelihood)
        self.mean, self.kernel, self.front = gpytorch.means.ConstantMean(), kernel, nn.Linear(2, 2)

    def forward(self, x):
        z = self.front(x)
        return gpytorch.distributions.MultivariateNormal(self.mean(z), self.kernel(z))


@pytest.mark.parametrize("name", ["matern", "sum", "spectral", "grid"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-7), (torch.float32, 2e-3)])
def test_the_module_drops_into_any_exact_gp(name, dtype, tolerance):
    x, y = (torch.tensor(a, dtype=dtype) for a in wave(120, 2))
    prior = gpytorch.priors.GammaPrior(2.0, 3.0)
    likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_prior=prior)
    model = Stock(x, y, likelihood, KERNELS[name]()).to(dtype)
    results = []
    for module in (ExactMarginalLogLikelihood, gpytorch.mlls.ExactMarginalLogLikelihood):
        value = module(likelihood, model)(model(x), y)
        grads = torch.autograd.grad(value, list(model.parameters()))
        results.append(torch.cat([value[None], *(grad.flatten() for grad in grads)]))
    close(*results, tolerance)


def test_a_network_trains_in_front_in_the_users_loop():
    x, y = (torch.tensor(a, dtype=torch.float32) for a in wave(60, 2))
    front = nn.Linear(2, 1)
    model = GPRegression().condition(front(x), y).train()
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    stock = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    close(mll(model(front(x)), y[:, None]), stock(model(front(x)), y.double()))
    optimizer = torch.optim.Adam([*front.parameters(), *model.parameters()], lr=0.05)
    for _ in range(80):
        optimizer.zero_grad()
        (-mll(model(front(x)), y)).backward()
        optimizer.step()
    new, truth = (torch.tensor(a, dtype=torch.float32) for a in wave(50, 2, seed=1))
    assert rmse(model.condition(front(x), y), front(new).detach(), truth) < 0.4


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda: k.RBFKernel(batch_shape=torch.Size([2])), "batch shape"),
        (lambda: k.MultitaskKernel(k.RBFKernel(), 2), "several outputs"),
        (lambda: k.RBFKernel(ard_num_dims=3), "ard_num_dims=3"),
        (lambda: "matern", "one of"),
    ],
)
def test_unsuitable_kernels_are_named(kernel, message):
    with pytest.raises(ValueError, match=message):
        GPRegression(kernel()).fit(*wave(20, 2))
