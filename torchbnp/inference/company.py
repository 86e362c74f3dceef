"""What the other rows of its group say of a row, in the sample on which a split is proposed."""

import torch
from torch import Tensor

_PRIOR_ROWS = 2.0  # the weight that the whole sample's shares have within each group


class Company:
    """The groups of ``P x M`` sampled rows. Its cost does not grow with the number of groups."""

    def __init__(self, groups: Tensor, weights: Tensor) -> None:
        self.groups, self.weights = groups, weights
        self._slots = torch.searchsorted(groups.sort().values, groups)[:, None, :, None]

    def means(self, points: Tensor) -> Tensor:
        """Each of ``P x R x M x D`` points, replaced by its group's mean."""
        weights = self.weights[:, None, :, None]
        return self._sums(points * weights) / self._sums(weights).clamp(min=1e-300)

    def leaning(self, responsibilities: Tensor) -> Tensor:
        """The log of each part's share among the group's other rows, over its share among all.

        A row has no say in its own, so that chance differences between groups gain nothing.
        """
        own, overall = self._sampled(responsibilities, self.weights[:, None])
        others = (self._sums(own) - own).clamp_(min=0) + _PRIOR_ROWS * overall
        return (others / others.sum(-1, keepdim=True) / overall).log().nan_to_num_(0.0)

    def share_out(self, counts: Tensor, responsibilities: Tensor) -> Tensor:
        """``P x parts x G``: the parents' ``P x G`` counts, divided as each group's sample is."""
        own, overall = self._sampled(responsibilities, self.weights)
        shares = (_PRIOR_ROWS * overall.mT).repeat(1, 1, counts.shape[1])
        shares.scatter_add_(2, self.groups[:, None].expand_as(own.mT), own.mT)
        return shares * (counts / shares.sum(1).clamp(min=1e-300))[:, None]

    def _sums(self, values: Tensor) -> Tensor:
        slots = self._slots.expand_as(values)
        return values.new_zeros(values.shape).scatter_add_(2, slots, values).gather(2, slots)

    @staticmethod
    def _sampled(responsibilities: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Responsibilities at the rows' own weights, not inflated; and the parts' shares."""
        inflated = responsibilities.double()
        own = inflated * (weights / inflated.sum(-1).clamp(min=1e-300))[..., None]
        sizes = inflated.sum(-2, keepdim=True)
        return own, sizes / sizes.sum(-1, keepdim=True).clamp(min=1e-300)
