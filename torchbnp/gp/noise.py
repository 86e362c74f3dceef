"""Observation noise, as the ``noise_covar`` of a GPyTorch likelihood. All are variances."""

import math
from typing import Any

import torch
from gpytorch.likelihoods.noise_models import Noise
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from torchbnp.gp.priors import WeakPrior, add_hyperparameter

FLOOR = 1e-10  # of the targets' variance
USUAL_SHARE = 0.05  # likewise
_START = math.log(USUAL_SHARE)


class LearnedNoise(Noise):
    """``unit · (FLOOR + exp(log_noise))``, where ``unit`` is the targets' variance."""

    unit: Tensor
    log_noise: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("unit", torch.ones((), dtype=torch.float64))
        add_hyperparameter(self, "log_noise", WeakPrior(_START, 2.5, degrees=4), 1)
        self._assigned: Tensor | None = None

    @property
    def noise(self) -> Tensor:
        return self.unit * (FLOOR + self.log_noise.exp())

    @noise.setter
    def noise(self, value: Any) -> None:
        variance = torch.as_tensor(value, dtype=torch.float64).detach().to(self.unit.device)
        if not (variance.numel() == 1 and 0 <= variance < math.inf):
            raise ValueError(f"the noise must be one non-negative variance, not {value!r}")
        self._assigned = variance.reshape(1)
        self.log_noise.data.copy_((self._assigned / self.unit - FLOOR).clamp_min(1e-30).log())

    def calibrate(self, unit: Tensor) -> None:
        """Start afresh on targets of variance ``unit``, unless the user set or froze the noise."""
        kept = self._assigned
        if kept is None and not self.log_noise.requires_grad:
            kept = self.noise
        self.unit = unit
        self.log_noise.data.fill_(_START)
        if kept is not None:
            self.noise = kept
        self._assigned = None

    def forward(
        self, *params: Any, shape: torch.Size, noise: Tensor | None = None
    ) -> DiagLinearOperator:
        return DiagLinearOperator((self.noise if noise is None else noise).expand(shape))


class KnownNoise(Noise):
    """One given variance for all rows (a scalar), or one for each training row (``N``).

    Variances of training rows say nothing about new ones, so in eval mode those get none.
    """

    noise: Tensor

    def __init__(self, noise: Tensor) -> None:
        super().__init__()
        self.register_buffer("noise", noise, persistent=False)  # saved with the training data

    def forward(
        self, *params: Any, shape: torch.Size, noise: Tensor | None = None
    ) -> DiagLinearOperator:
        if noise is None:
            noise = self.noise if self.training or not self.noise.ndim else self.noise.new_zeros(())
        if noise.ndim and noise.shape[-1] not in (1, shape[-1]):
            raise ValueError(f"there are {noise.shape[-1]} noise variances for {shape[-1]} rows")
        return DiagLinearOperator(noise.expand(shape))
