"""A mixture of any distribution, with the assignment summed out."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from pyro import poutine
from pyro.distributions import TorchDistribution
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Categorical, Distribution, constraints

from torchbnp.inputs import as_count


class Mixture(TorchDistribution):
    """``p(x) = Σ_k exp(log_weights_k) components_k(x)``.

    Unlike ``MixtureSameFamily``, the weights and the components broadcast with each other, and a
    plate does not repeat the components' parameters for each row.

    Args:
        log_weights: ``... x T``.
        components: A distribution whose last batch dimension is the ``T`` components. Make a row's
            columns its event, with ``.to_event(1)``.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}

    def __init__(self, log_weights: Tensor, components: Distribution) -> None:
        size, batch = log_weights.shape[-1], components.batch_shape
        if batch[-1:] != (size,):
            raise ValueError(
                f"the components' batch shape must end in the {size} components, but is "
                f"{tuple(batch)}; make a row's columns the event with .to_event(1)"
            )
        self.log_weights, self.components = log_weights, components
        batch_shape = torch.broadcast_shapes(log_weights.shape[:-1], batch[:-1])
        super().__init__(batch_shape, components.event_shape, validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> Self:
        new = copy.copy(self)
        new._batch_shape = torch.Size(batch_shape)
        return new

    @constraints.dependent_property
    def support(self) -> constraints.Constraint | None:
        return self.components.support

    def log_prob(self, value: Tensor) -> Tensor:
        density = self._log_joint(value).logsumexp(-1)
        return density.expand(torch.broadcast_shapes(density.shape, self.batch_shape))

    def responsibilities(self, value: Tensor) -> Tensor:
        """``... x T``: the probability that each component produced each value."""
        return self._log_joint(value).softmax(-1)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = torch.Size([*sample_shape, *self.batch_shape, self.log_weights.shape[-1]])
        chosen = Categorical(logits=self.log_weights.expand(shape)).sample()
        draws, axis = self.components.expand(shape).sample(), len(shape) - 1
        index = chosen.view(*chosen.shape, *[1] * (1 + len(self.event_shape)))
        return draws.take_along_dim(index, axis).squeeze(axis)

    @property
    def mean(self) -> Tensor:
        events = len(self.event_shape)
        weights = self.log_weights.exp().view(*self.log_weights.shape, *[1] * events)
        return (weights * self.components.mean).sum(-1 - events).expand(self.shape())

    def _log_joint(self, value: Tensor) -> Tensor:
        terms = self.components.log_prob(value.unsqueeze(-1 - len(self.event_shape)))
        return terms + self.log_weights.to(terms.dtype)


@torch.no_grad()
def responsibilities(
    model: Callable[..., Any],
    guide: Callable[..., Any],
    site: str,
    *args: Any,
    num_samples: int = 20,
    **kwargs: Any,
) -> Tensor:
    """``N x T`` probabilities of each row's component, averaged over draws from the guide.

    Args:
        model: It is called with ``args`` and ``kwargs``, and should not subsample the rows.
        guide: Likewise.
        site: The name of the model's site whose distribution is a :class:`Mixture`.
        *args: For the model and the guide.
        num_samples: The number of draws.
        **kwargs: For the model and the guide.
    """
    total: Any = 0
    first_rows: dict[str, Tensor] = {}
    for _ in range(as_count(num_samples, "num_samples")):
        draw = poutine.trace(guide).get_trace(*args, **kwargs)
        nodes: Any = poutine.trace(poutine.replay(model, draw)).get_trace(*args, **kwargs).nodes
        mixtures = [name for name, node in nodes.items() if isinstance(node.get("fn"), Mixture)]
        if site not in mixtures:
            raise ValueError(f"the sites with a Mixture are {mixtures}, and not {site!r}")
        for frame in nodes[site]["cond_indep_stack"]:
            if frame.name in nodes and site_is_subsample(nodes[frame.name]):
                rows = nodes[frame.name]["value"]
                if not torch.equal(rows, first_rows.setdefault(frame.name, rows)):
                    raise ValueError(
                        f"the plate {frame.name!r} draws other rows at each call; "
                        "pass a model that does not subsample them"
                    )
        total = total + nodes[site]["fn"].responsibilities(nodes[site]["value"])
    return total / num_samples
