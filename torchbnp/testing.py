"""The contract that every family keeps, as tests for pytest.

Subclass :class:`FamilyContract` in a test file, under a name that starts with ``Test``.
"""

import copy
import io
from typing import Any

import pyro
import pytest
import torch
from torch import Tensor
from torch.distributions import kl_divergence
from torch.testing import assert_close

from torchbnp import DPMixture, HDPMixture, NaturalELBO
from torchbnp.families import Family

_DRAWS = 4000


class FamilyContract:
    """Define :meth:`family` and :meth:`rows`. Statistical checks allow five standard errors.

    Attributes:
        device: Where the checks run.
        slack: The nats by which a step may lose, for a posterior that is only nearly the best.
        outside: A value that is outside the first column's support, if there is one.
    """

    device = torch.device("cpu")
    slack = 1e-5
    outside: float | None = None

    def family(self) -> Family:
        """A new instance."""
        raise NotImplementedError

    def rows(self, labels: Tensor) -> Tensor:
        """A row for each label, from three components 0, 1 and 2 that are easy to tell apart."""
        raise NotImplementedError

    def data(self, missing: float = 0.0) -> tuple[Tensor, Tensor]:
        """300 rows with that share of their cells ``missing``, and their labels."""
        pyro.set_rng_seed(0)
        labels = torch.arange(3).repeat_interleave(torch.tensor([140, 100, 60]))
        labels = labels[torch.randperm(len(labels))]
        x = self.rows(labels).double()
        x[torch.rand(x.shape) < missing] = torch.nan
        return x.to(self.device), labels.to(self.device)

    def fitted(self, missing: float = 0.0) -> Any:
        """A copy of a model of :meth:`data`, which is fitted once."""
        key = type(self), self.device, missing
        if key not in _FITTED:
            _FITTED[key] = DPMixture(self.family()).fit(self.data(missing)[0], seed=0)
        return copy.deepcopy(_FITTED[key])

    def test_planted_components_are_recovered(self) -> None:
        _assert_recovered(self.fitted(), *self.data())

    def test_planted_components_are_recovered_through_gaps(self) -> None:
        _assert_recovered(self.fitted(0.1), *self.data())

    def test_one_component_is_not_split(self) -> None:
        pyro.set_rng_seed(0)
        x = self.rows(torch.zeros(1000, dtype=torch.long)).double().to(self.device)
        assert DPMixture(self.family()).fit(x, seed=0).num_components == 1

    def test_splits_find_the_components_from_one(self) -> None:
        x, labels = self.data()
        model = DPMixture(self.family(), truncation=1).fit(x, seed=0)
        model.allocation.truncation = None
        _assert_recovered(model.fit(x, seed=0, warm_start=True), x, labels)

    def test_groups_share_the_components(self) -> None:
        x, labels = self.data()
        groups = (labels + torch.arange(len(x), device=x.device) % 2) % 3
        _assert_recovered(HDPMixture(self.family()).fit(x, groups, seed=0), x, labels)

    def test_no_step_or_move_lowers_the_objective(self) -> None:
        for missing in (0.0, 0.1):
            model = self.fitted(missing)
            objectives = torch.tensor([r.objective for r in model.history], dtype=torch.float64)
            assert objectives.diff().min() > -self.slack
            assert abs(model.elbo(self.data(missing)[0]) - model.history[-1].elbo) < 0.1

    def test_the_evidence_is_the_expected_likelihood_less_the_kl(self) -> None:
        """At fixed responsibilities, and once the gaps' posterior has settled."""
        for missing in (0.0, 0.1):
            family, (x, labels) = self.fitted(missing).family, self.data(missing)
            shares = torch.eye(3).to(x)[labels] * 0.7 + 0.1
            statistics = family.statistics(x, shares)
            for _ in range(25 if missing else 1):
                statistics = family.expected_statistics(family.posterior(statistics), x, shares)
            posterior, prior = family.posterior(statistics), family.posterior(0 * statistics)
            expected = (shares * family.expected_log_likelihood(posterior, x)).sum()
            bound = expected - kl_divergence(posterior, prior).sum()
            evidence = family.log_evidence(posterior) + family.log_base(statistics)
            assert_close(evidence, bound, atol=1e-3, rtol=1e-7)

    def test_statistics_add_up_batch_and_unconstrain(self) -> None:
        family, (x, _) = self.fitted().family, self.data()
        shares = torch.rand(2, len(x), 3).to(x)
        both = family.statistics(x[None], shares)
        halves = map(family.statistics, x.chunk(2), shares[1].chunk(2))
        assert both.shape == (2, 3, family.width(x.shape[1]))
        assert_close(both[1], torch.add(*halves))
        again = family.constrain(family.unconstrain(both[1]))
        batched = family.expected_log_likelihood(family.posterior(both), x[None])
        assert_close(batched[1], family.expected_log_likelihood(family.posterior(again), x))

    def test_the_bound_agrees_with_pyros_estimate(self) -> None:
        model, (x, _) = self.fitted(), self.data()
        elbo = pyro.infer.TraceEnum_ELBO(64, max_plate_nesting=1, vectorize_particles=True)
        estimates = -torch.tensor([elbo.loss(model.model, model.guide, x) for _ in range(4)])
        assert abs(estimates.mean() - float(model.elbo(x))) < 0.1 + 5 * estimates.std() / 2

    def test_natural_gradients_in_pyro_find_the_components(self) -> None:
        model, (x, labels) = DPMixture(self.family()), self.data()
        optimizer = pyro.optim.Adam({})  # type: ignore[attr-defined]
        svi = pyro.infer.SVI(model.model, model.guide, optimizer, NaturalELBO(moves_every=2))
        for _ in range(4):
            svi.step(x)
        _assert_recovered(model, x, labels)

    def test_black_box_gradients_in_pyro_raise_the_bound(self) -> None:
        model, (x, _) = self.fitted(), self.data(0.1)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.3 * torch.randn_like(parameter)
        optimizer = pyro.optim.Adam({"lr": 0.02})  # type: ignore[attr-defined]
        elbo, before = pyro.infer.TraceEnum_ELBO(max_plate_nesting=1), model.elbo(x)
        pyro.clear_param_store()
        svi = pyro.infer.SVI(model.model, model.guide, optimizer, elbo)
        for _ in range(8):
            svi.step(x)
        assert model.elbo(x) > before

    def test_pyro_draws_rows_in_the_support(self) -> None:
        model = self.fitted()
        for marginalize in (False, True):
            predictive = pyro.infer.Predictive(model.model, guide=model.guide, num_samples=1)
            rows = predictive(total=20, marginalize=marginalize)["dp.x"][0]
            assert model.log_prob(rows).isfinite().all()

    def test_the_predictive_is_above_the_expected_likelihood_and_near_it(self) -> None:
        model, (x, _) = self.fitted(), self.data()
        gap = (model.log_prob(x).sum() - model.elbo(x)) / len(x)
        assert 0 < gap < 0.15 * (x.shape[1] + 1)

    def test_draws_follow_the_predictive(self) -> None:
        """Each component's share of the draws is the mean of its probability."""
        model = self.fitted()
        draws, labels = model.sample(_DRAWS, seed=0, labels=True)
        assert torch.equal(draws, model.sample(_DRAWS, seed=0))
        errors = (model.predict_proba(draws) - torch.eye(3).to(draws)[labels])[labels >= 0]
        assert (errors.mean(0).abs() <= 5 * errors.std(0) / _DRAWS**0.5 + 1e-3).all()

    def test_gaps_are_marginalised_and_imputed(self) -> None:
        """Hidden cells of the model's own draws have the mean that it gives them."""
        model = self.fitted()
        draws, labels = model.sample(_DRAWS, seed=0, labels=True)
        draws = draws[labels >= 0]  # the prior's tails may have no variance
        hidden = draws.clone()
        hidden[:, 0] = torch.nan
        shift = model.predict_proba(draws) - model.predict_proba(hidden)
        assert (shift.mean(0).abs() <= 5 * shift.std(0) / _DRAWS**0.5 + 2e-3).all()
        assert abs(model.log_prob(hidden[:1] * torch.nan)) < 1e-5

        found = model.impute(hidden)
        assert torch.equal(found.values[:, 1:], draws[:, 1:])
        if 0 in found.probabilities:
            errors = found.probabilities[0][:, 0] - (draws[:, 0] == 0).double()
        else:
            errors = (draws - found.values)[:, 0] / found.stddev[:, 0].square().mean().sqrt()
            assert 0.6 < errors.square().mean() < 1.5
        assert errors.mean().abs() < 5 * errors.std() / _DRAWS**0.5 + 0.02

    def test_float32_rows_give_the_same_results(self) -> None:
        model, (x, _) = self.fitted(), self.data(0.1)
        assert_close(model.log_prob(x.float()), model.log_prob(x).float(), atol=0.01, rtol=1e-3)

    def test_one_row_and_copies_of_it_have_a_finite_fit(self) -> None:
        x = self.data()[0][:1]
        for rows in (x, x.repeat(20, 1)):
            model = DPMixture(self.family()).fit(rows, seed=0)
            assert model.num_components == 1
            assert model.log_prob(x).isfinite().all()

    def test_a_saved_state_restores_the_model(self) -> None:
        model, (x, _), file = self.fitted(), self.data(0.1), io.BytesIO()
        torch.save(model.state_dict(), file)
        file.seek(0)
        opened = self.blank().to(self.device)
        opened.load_state_dict(torch.load(file, weights_only=True))
        assert_close(opened.log_prob(x), model.log_prob(x))
        assert_close(opened.estimates, model.estimates)

    def blank(self) -> Any:
        """The model that a saved state is loaded into."""
        return DPMixture(self.family())

    def test_a_value_outside_the_support_is_named(self) -> None:
        model, (x, _) = self.fitted(), self.data()
        x[7, 0] = torch.inf if self.outside is None else self.outside
        for call in (model.fit, model.predict):
            with pytest.raises(ValueError, match=r"(?=.*column)(?=.*row 7)"):
                call(x)


_FITTED: dict[Any, Any] = {}


def _assert_recovered(model: Any, x: Tensor, labels: Tensor) -> None:
    assert model.num_components == 3, f"found {model.num_components} components"
    table = (3 * model.predict(x) + labels).bincount(minlength=9).view(3, 3)
    assert min(table.amax(0).sum(), table.amax(1).sum()) > 0.9 * len(x), table
