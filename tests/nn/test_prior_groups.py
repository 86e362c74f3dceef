"""The prior with groups, which is an HDP."""

import numpy as np
import pytest
import torch

from torchbnp.nn import DPMixturePrior

CENTRES = 10 * torch.eye(3)
WEIGHTS = torch.tensor([[0.9, 0.1, 0.0], [0.0, 0.3, 0.7]])


@pytest.fixture
def prior(device):
    prior = DPMixturePrior(3, num_groups=3).to(device)  # the last group has no rows
    for _ in range(50):
        groups = torch.randint(2, (128,))
        z = CENTRES[WEIGHTS[groups].multinomial(1)[:, 0]] + torch.randn(128, 3)
        prior.update(z.to(device), groups.to(device))
    return prior.cpu()


def test_groups_share_components_and_have_their_own_weights(prior):
    order = prior.predict(CENTRES)
    assert prior.num_components == 3
    np.testing.assert_allclose(prior.group_weights[:2, order], WEIGHTS, atol=0.04)
    np.testing.assert_allclose(prior.group_weights[2], prior.weights, atol=1e-6)
    gap = prior.log_prob(CENTRES[1], 1) - prior.log_prob(CENTRES[1], 0)
    assert gap.item() == pytest.approx(np.log(3), abs=0.3)
    labels = prior.sample(2000, 1, seed=0, labels=True)[1]
    assert (labels == order[2]).float().mean().item() == pytest.approx(0.7, abs=0.05)


def test_the_distribution_has_a_batch_like_the_groups(prior):
    groups = torch.tensor([0, 1, 1, 2])
    law = prior.distribution(groups)
    z = law.sample((5,))
    assert z.shape == (5, 4, 3)
    torch.testing.assert_close(law.log_prob(z), prior.log_prob(z, groups))


def test_bad_groups_are_named_and_change_nothing():
    prior, z = DPMixturePrior(3, num_groups=2), torch.zeros(4, 3)
    before = prior.get_extra_state()
    for groups, error, message in [
        (None, TypeError, "groups is missing"),
        ([0, 1, 2, 0], ValueError, "from 0 to 1, not 2"),
        (-1, ValueError, "from 0 to 1, not -1"),
        (torch.zeros(4), TypeError, "must hold integers"),
        (torch.zeros(4, 1).long(), ValueError, r"must have shape \(4,\), not \(4, 1\)"),
    ]:
        with pytest.raises(error, match=message):
            prior.update(z, groups)
    assert torch.equal(before, prior.get_extra_state())
    with pytest.raises(TypeError, match="build it with num_groups"):
        DPMixturePrior(3).log_prob(z, 0)
