"""The default prior mean."""

import torch
from gpytorch.means import Mean
from torch import Tensor

from torchbnp.gp.priors import WeakPrior, add_hyperparameter


class Level(Mean):
    """The constant ``centre + scale · offset``, learned from the targets' mean and deviation."""

    centre: Tensor
    scale: Tensor
    offset: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros((), dtype=torch.float64))
        self.register_buffer("scale", torch.ones((), dtype=torch.float64))
        add_hyperparameter(self, "offset", WeakPrior(0.0, 1.0))

    @property
    def constant(self) -> Tensor:
        return self.centre + self.scale * self.offset

    def calibrate(self, centre: Tensor, scale: Tensor) -> None:
        self.centre, self.scale = centre, scale
        self.offset.data.zero_()

    def forward(self, x: Tensor) -> Tensor:
        return self.constant.expand(x.shape[:-1])
