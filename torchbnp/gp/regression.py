"""Exact Gaussian process regression."""

import warnings
from copy import deepcopy
from typing import Any, Self

import gpytorch
import torch
from linear_operator import to_linear_operator
from torch import Tensor
from torch.distributions import MultivariateNormal, Normal

from torchbnp.gp.data import Data, read_noise, read_outputs
from torchbnp.gp.evidence import Evidence, log_density
from torchbnp.gp.guards import differentiating_only, in_mode, undone_on_failure
from torchbnp.gp.model import GPState
from torchbnp.gp.noise import KnownNoise
from torchbnp.gp.posterior import Posterior
from torchbnp.gp.predictive import multivariate_normal, normal
from torchbnp.gp.process import Moments, ProcessKernel
from torchbnp.gp.summary import formula, summarize
from torchbnp.gp.training.recipes import train
from torchbnp.gp.training.stages import Settings
from torchbnp.gp.weights import weight_posterior
from torchbnp.inputs import as_count, as_seed
from torchbnp.memory import require_memory
from torchbnp.seeding import seeded
from torchbnp.summary import Summary


class ConvergenceWarning(UserWarning):
    """A fit stopped before it reached an optimum."""


class GPRegression(GPState):
    """``y = f(x) + ε``, with a Gaussian process prior on ``f`` and Gaussian noise ``ε``.

    Every result comes from a float64 Cholesky factor, and is float64 and in the user's units.
    Each column of ``y`` is an independent output with hyperparameters of its own.

    Args:
        kernel: ``"smooth"`` (the default): Matérn or RBF, chosen by the evidence. ``"auto"``: a
            search over sums and products of trend, periodic and smooth parts. ``"spectral"``: a
            spectral mixture. ``"deep"``: a kernel on a small network's features. Or any GPyTorch
            kernel, or any other ``nn.Module`` as the network of a deep kernel.
        mean: Any GPyTorch mean, in the user's units. By default a learned constant.
        likelihood: A ``GaussianLikelihood``, to give the noise a prior or constraint.
        standardize: Whether a kernel that you pass describes ``y`` over its standard deviation,
            ``target_scale``. If false, it describes ``y`` itself.

    Modules that you pass are converted to float64, and trained, in place.
    """

    def fit(
        self,
        x: Any,
        y: Any,
        *,
        noise_variance: Any = None,
        seed: int | None = 0,
        max_steps: int = 1000,
        tolerance: float = 0.1,
        verbose: bool | None = None,
    ) -> Self:
        """Learn the hyperparameters by their posterior mode, and condition on the data.

        Args:
            x: ``N x D`` inputs, or ``N``.
            y: ``N`` targets, or ``N x P``. A NaN is as if its row were absent from that output.
            noise_variance: Known noise: one number, ``N`` or ``N x P``. Learned if left out.
            seed: Picks the subsets that start a fit, and whatever a network draws.
            max_steps: Of each run of the optimiser.
            tolerance: L-BFGS stops once fewer nats than this are left to gain.
            verbose: Whether to print the result. By default, only ``kernel="auto"`` does.
        """
        seed = as_seed(seed)
        max_steps = as_count(max_steps, "max_steps")
        if not tolerance > 0:
            raise ValueError(f"tolerance must be positive, not {tolerance!r}")
        with undone_on_failure(self), torch.inference_mode(False):
            self._take(x, y, noise_variance, afresh=True, seed=seed)
            for gp in self._each:
                settings = Settings(tolerance, max_steps, torch.Generator().manual_seed(seed))
                with seeded(seed, gp.target_scale.device):
                    gp.converged = train(gp._kernel_name, gp._process, gp._data, settings)
            self.converged = all(gp.converged for gp in self._each)
            self.eval()._factorize()
            if not self.converged:
                message = (
                    f"the fit stopped before it converged; raise max_steps (now {max_steps}), or "
                    "check that the kernel is valid for these inputs"
                )
                warnings.warn(message, ConvergenceWarning, stacklevel=2)
        if verbose or (verbose is None and self._kernel_name == "auto"):
            print(self)
        return self

    def condition(self, x: Any, y: Any, *, noise_variance: Any = None) -> Self:
        """Replace the data, and learn nothing. The arguments are those of :meth:`fit`.

        A model without data also takes its units from these, and is then ready for your own
        training loop. One that has data keeps its units and hyperparameters.
        """
        with undone_on_failure(self), torch.inference_mode(False):
            self._take(x, y, noise_variance, afresh=self._width is None, seed=0)
        return self

    def update(self, x: Any, y: Any, *, noise_variance: Any = None) -> Self:
        """Add ``M`` rows at the present hyperparameters, in ``O(N²M)``."""
        with torch.inference_mode(False), torch.no_grad():
            outputs = read_outputs(self._inputs(x), y, noise_variance, len(self._each))
            posteriors = [gp._extended(more) for gp, more in zip(self._each, outputs, strict=True)]
            for gp, more, posterior in zip(self._each, outputs, posteriors, strict=True):
                assert gp._observed is not None
                gp._set_data(posterior.data)
                gp._observed = torch.cat([gp._observed, ~more.y.isnan().cpu()])
                gp._remember(posterior)
        return self

    def predict(
        self, x: Any, *, noise: bool = True, joint: bool = False, noise_variance: Any = None
    ) -> Normal | MultivariateNormal:
        """The distribution of new targets at ``M`` inputs. It is differentiable in ``x``.

        Args:
            x: ``M x D`` inputs.
            noise: If false, the distribution of the function itself.
            joint: If false, a ``Normal`` of shape ``M`` (``M x P`` for several outputs). If true,
                a ``MultivariateNormal`` over the ``M`` rows (a batch of ``P`` of them).
            noise_variance: The new targets' noise: one number, ``M`` or ``M x P``. By default the
                model's own, or none if it was fitted with a variance for each row.
        """
        return self._distribution(self._inputs(x), noise, joint, noise_variance)

    def predict_mean(self, x: Any) -> Tensor:
        """The mean of :meth:`predict` alone, in ``O(N)`` for each input and not ``O(N²)``."""
        inputs, means = self._inputs(x), []
        with differentiating_only(inputs, self):
            for gp in self._each:
                with gp._conditioned() as posterior:
                    means.append(posterior.mean(inputs))
            return self._stack(means, dim=-1)

    def prior(self, x: Any, *, noise: bool = False, joint: bool = False) -> Any:
        """As :meth:`predict`, but from the hyperparameters alone, and by default without noise."""
        return self._distribution(self._inputs(x, needs_data=False), noise, joint, prior=True)

    @torch.no_grad()
    def sample(
        self,
        x: Any,
        n: int = 1,
        *,
        noise: bool = False,
        prior: bool = False,
        seed: int | None = None,
    ) -> Tensor:
        """``n`` joint draws of the function at ``M`` inputs: ``n x M``, or ``n x M x P``."""
        n = as_count(n, "n")
        joint: Any = (self.prior if prior else self.predict)(x, noise=noise, joint=True)
        device = joint.mean.device
        require_memory(24 * n * joint.mean.numel(), device, f"{n:,} draws", "Draw fewer at once.")
        if seed is None:
            draws = joint.sample((n,))
        else:
            with seeded(as_seed(seed), device):
                draws = joint.sample((n,))
        return draws.mT if self.outputs else draws

    def log_marginal_likelihood(
        self, x: Any = None, y: Any = None, *, noise_variance: Any = None
    ) -> Tensor:
        """``log p(y | x)`` in total, without the hyperparameters' priors. Differentiable.

        It is of the model's own data, unless you pass others; gradients reach those too.
        """
        if (x is None) != (y is None):
            raise ValueError("pass both x and y, or neither")
        if x is None and not torch.is_grad_enabled():  # the kept factor serves
            return torch.stack([log_density(p.factor, p.whitened) for p in self._factorize()]).sum()
        if x is None:
            outputs = [gp._data for gp in self._each]
        else:
            inputs = self._inputs(x, needs_data=False)
            outputs = read_outputs(inputs, y, noise_variance, len(self._each))
            outputs = [gp._with_noise(data) for gp, data in zip(self._each, outputs, strict=True)]
        totals = []
        for gp, data in zip(self._each, outputs, strict=True):
            process = gp._process
            rows = process.rows(data.x)
            totals.append(Evidence(rows, process.noise(data), process.residual(data)).value)
        return sum(totals[1:], totals[0])

    @torch.no_grad()
    def leave_one_out(self) -> Normal:
        """Each training target's distribution given all the others; NaN where it was missing."""
        results = []
        for gp in self._each:
            with gp._conditioned() as posterior:
                found = torch.stack(posterior.leave_one_out())
            assert gp._observed is not None
            results.append(found.new_full((2, len(gp._observed)), torch.nan))
            results[-1][:, gp._observed] = found
        return normal(*self._stack(results, dim=-1))

    @torch.no_grad()
    def weight_posterior(self) -> MultivariateNormal:
        """The posterior over the weights of the model's ``BasisKernel``, in the targets' units."""
        results = []
        for gp in self._each:
            with gp._conditioned() as posterior:
                results.append(weight_posterior(posterior))
        return multivariate_normal(*(self._stack(r, dim=0) for r in zip(*results, strict=True)))

    @torch.no_grad()
    def summary(self) -> Summary:
        """The hyperparameters as a table, in the user's units."""
        return summarize(self, float(self.log_marginal_likelihood()))

    @property
    def jitter(self) -> float:
        """The variance that was added to the noise to make the factorisation succeed; usually 0."""
        return max(posterior.jitter for posterior in self._factorize())

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        """The prior at ``x``, evaluated lazily."""
        process = self._process
        return gpytorch.distributions.MultivariateNormal(process.mean(x), ProcessKernel(process)(x))

    def __call__(self, x: Any) -> gpytorch.distributions.MultivariateNormal:
        """As in GPyTorch: the function's prior in training mode, and its posterior in eval mode.

        ``x`` may have batch dimensions. In training mode it need not be the stored inputs.
        """
        if self.training or self._width is None or gpytorch.settings.prior_mode.on():
            return self.forward(self._batched_inputs(x))
        return self.posterior(x)

    def posterior(self, x: Any, noise: bool = False) -> gpytorch.distributions.MultivariateNormal:
        """GPyTorch's form of the joint posterior at ``... x M x D`` inputs, in either mode."""
        inputs = self._batched_inputs(x)
        _require_joint(inputs)
        with differentiating_only(inputs, self):
            mean, covariance, _ = self._moments(inputs, joint=True, prior=False)
            if noise:
                covariance.diagonal(dim1=-2, dim2=-1).add_(self._new_noise())
        return gpytorch.distributions.MultivariateNormal(mean, to_linear_operator(covariance))

    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        """GPyTorch's name for :meth:`condition`. The shapes may change, whatever ``strict`` is."""
        x, y, noise = (None, None, None) if self._width is None else self._data
        inputs = inputs[0] if isinstance(inputs, tuple) else inputs
        x, y = x if inputs is None else inputs, y if targets is None else targets
        self.condition(x, y, noise_variance=noise)

    def get_fantasy_model(self, inputs: Any, targets: Any, noise: Any = None) -> Self:
        """GPyTorch's name for an :meth:`update` of a copy."""
        fantasy, posteriors = deepcopy((self, self._factorize()))
        for gp, posterior in zip(fantasy._each, posteriors, strict=True):
            gp._remember(posterior)
        return fantasy.update(inputs, targets, noise_variance=noise)

    def __str__(self) -> str:
        if self._width is None:
            return "GPRegression, without data"
        if self.outputs:
            return "\n".join(f"Output {place}: {gp}" for place, gp in enumerate(self.outputs))
        return formula(self._process, self._data, self.columns)

    def _extended(self, more: Data) -> Posterior:
        if more.noise is not None and self._data.noise is None:
            raise ValueError("this model learned its noise, so new rows take no noise_variance")
        more = self._with_noise(more)
        with self._conditioned() as posterior:
            return posterior.extended(more) if len(more.y) else posterior

    def _distribution(
        self, x: Tensor, noise: bool, joint: bool, noise_variance: Any = None, prior: bool = False
    ) -> Any:
        moments = self._predicted(x, noise, joint, noise_variance, prior)
        return multivariate_normal(*moments) if joint else normal(moments.mean, moments.spread)

    def _predicted(
        self, x: Tensor, noise: bool, joint: bool, noise_variance: Any = None, prior: bool = False
    ) -> Moments:
        if not isinstance(noise, bool):
            raise TypeError("noise must be True or False; pass a variance as noise_variance")
        if noise_variance is not None and not noise:
            raise ValueError("noise_variance has no use with noise=False")
        each = self._each
        noises = read_noise(noise_variance, len(x), len(each), x.device)
        if joint:
            _require_joint(x, len(each))
        results = []
        with differentiating_only(x, self):
            for gp, given in zip(each, noises, strict=True):
                mean, spread, prior_variance = gp._moments(x, joint, prior)
                if noise:
                    variance = gp._new_noise() if given is None else given
                    (spread.diagonal() if joint else spread).add_(variance)
                results.append((mean, spread, prior_variance))
            dim = 0 if joint else -1
            return Moments(*(self._stack(r, dim) for r in zip(*results, strict=True)))

    def _moments(self, x: Tensor, joint: bool, prior: bool) -> Moments:
        if prior:
            with in_mode(self._process.modules, training=False):
                return self._process.moments(x, joint)
        with self._conditioned() as posterior:
            return posterior.moments(x, joint)

    def _new_noise(self) -> Tensor | float:
        noise = self.likelihood.noise_covar
        return 0.0 if isinstance(noise, KnownNoise) and noise.noise.ndim else noise.noise.detach()

    def _stack(self, results: Any, dim: int) -> Tensor:
        return torch.stack(list(results), dim) if self.outputs else results[0]


def _require_joint(x: Tensor, outputs: int = 1) -> None:
    points = x.shape[-2]
    require_memory(
        4 * 8 * outputs * x.shape[:-1].numel() * points,
        x.device,
        f"A joint distribution over {points:,} rows",
        "Use predict with joint=False, which takes any number of rows, or pass fewer.",
    )
