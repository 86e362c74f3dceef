"""A ``GPRegression`` as a BoTorch model. Needs the ``botorch`` extra."""

from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.gpytorch import GPyTorchModel
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import to_linear_operator
from torch import Tensor

from torchbnp.gp.regression import GPRegression


class BoTorchModel(GPyTorchModel):
    """Lets BoTorch's acquisition functions query ``gp``, and follows its later fits and updates."""

    def __init__(self, gp: GPRegression) -> None:
        super().__init__()
        self.gp = gp

    @property
    def num_outputs(self) -> int:
        return len(self.gp.outputs) or 1

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size()

    def posterior(  # type: ignore[override]  # the signature of botorch.models.model.Model
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """The joint posterior over each batch of ``... x q x D`` candidates."""
        normals = []
        for place in output_indices or range(self.num_outputs):
            gp = self.gp.outputs[place] if self.gp.outputs else self.gp
            normal = gp.posterior(X, noise=observation_noise is True)
            covariance = normal.lazy_covariance_matrix.to_dense()
            if isinstance(observation_noise, Tensor):
                noise = observation_noise[..., place].expand_as(normal.mean)
                covariance = covariance + torch.diag_embed(noise)
            normals.append(MultivariateNormal(normal.mean, to_linear_operator(covariance)))
        joined = MultitaskMultivariateNormal.from_independent_mvns
        posterior = GPyTorchPosterior(normals[0] if len(normals) == 1 else joined(normals))
        return posterior if posterior_transform is None else posterior_transform(posterior, X=X)

    def condition_on_observations(
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None, **kwargs: Any
    ) -> "BoTorchModel":
        """A copy that has also seen ``M x D`` inputs and their ``M x P`` targets."""
        return BoTorchModel(self.gp.get_fantasy_model(X, Y, noise))
