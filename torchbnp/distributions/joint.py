"""Independent distributions of any shapes, as one."""

from collections.abc import Sequence
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints, kl_divergence, register_kl

from torchbnp.distributions.parameters import expanded


class Joint(TorchDistribution):
    """A draw is one draw of each of ``parts``, batch and all, flattened and laid end to end."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = tuple(parts)
        self.shapes = [part.batch_shape + part.event_shape for part in parts]
        size = sum(shape.numel() for shape in self.shapes)
        super().__init__(torch.Size(), torch.Size([size]), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Joint":
        return expanded(self, batch_shape)

    def unpack(self, value: Tensor) -> list[Tensor]:
        """Each part's draw."""
        pieces = value.split([shape.numel() for shape in self.shapes], -1)
        return [p.reshape(value.shape[:-1] + s) for p, s in zip(pieces, self.shapes, strict=True)]

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.batch_shape
        return torch.cat([part.rsample(shape).flatten(len(shape)) for part in self.parts], -1)

    def log_prob(self, value: Tensor) -> Tensor:
        pairs = zip(self.parts, self.unpack(value), strict=True)
        total = torch.stack([part.to_event().log_prob(draw) for part, draw in pairs]).sum(0)
        return total.expand(torch.broadcast_shapes(total.shape, self.batch_shape))


@register_kl(Joint, Joint)
def _kl_joint(q: Joint, p: Joint) -> Tensor:
    total = torch.stack([kl.sum() for kl in map(kl_divergence, q.parts, p.parts)]).sum()
    return total.expand(torch.broadcast_shapes(q.batch_shape, p.batch_shape))
