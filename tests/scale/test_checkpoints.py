"""Interrupted fits, and resuming them."""

import numpy as np
import pytest
import torch

from tests.planted import planted, planted_groups
from torchbnp import DPMixture, HDPMixture
from torchbnp.inference.search import Search


@pytest.fixture
def records(monkeypatch):
    """Every record that any search makes. A search fails at ``records.fail_at`` of them."""

    class Records(list):
        fail_at, error = None, KeyboardInterrupt

    made, accept = Records(), Search._accept

    def counting(search, action, state):
        if len(made) == made.fail_at:
            made.fail_at = None
            raise made.error
        made.append(action)
        accept(search, action, state)

    monkeypatch.setattr(Search, "_accept", counting)
    return made


def test_an_interrupted_fit_leaves_a_usable_model(records):
    x, _ = planted([400, 300, 200], dim=2)
    model, records.fail_at = DPMixture(), 5
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, seed=0)
    assert (model.converged, model.stop_reason) == (False, "the fit was interrupted")
    assert model.log_prob(x).mean() > DPMixture().fit(x, seed=0).log_prob(x).mean() - 0.1
    assert model.fit(x, warm_start=True, seed=0).num_components == 3


@pytest.mark.parametrize("share", [0.2, 0.6, 0.95])
def test_a_crashed_fit_resumes_where_it_was(records, tmp_path, share, device):
    x, groups, _, _ = planted_groups([500] * 4, 4, 2, concentration=10)
    x = torch.tensor(x, device=device)
    whole = HDPMixture().fit(x, groups, seed=0, restarts=2)
    total, options = len(records), {"checkpoint": tmp_path / "fit.pt", "seed": 0, "restarts": 2}
    records.fail_at, records.error = total + int(share * total), MemoryError
    with pytest.raises(MemoryError):
        HDPMixture().fit(x, groups, checkpoint_every=0, **options)
    model = HDPMixture().fit(x, groups, **options)
    assert len(records) < 2.2 * total
    assert model.converged
    torch.testing.assert_close(model.group_counts, whole.group_counts, atol=0.1, rtol=0)

    records.clear()
    assert torch.equal(HDPMixture().fit(x, groups, **options).means, model.means)
    assert not records
    assert [path.name for path in tmp_path.iterdir()] == ["fit.pt"]


def test_an_interrupt_saves_the_latest_step(records, tmp_path):
    x, _ = planted([100, 80, 50], dim=2)
    model, records.fail_at = DPMixture(), 4
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, checkpoint=tmp_path / "fit.pt")
    assert DPMixture().fit(x, checkpoint=tmp_path / "fit.pt").history[:4] == model.history


def test_a_fit_that_ran_out_of_steps_goes_on(tmp_path):
    x, _ = planted([100, 80, 50], dim=2)
    with pytest.warns(UserWarning, match="not converged"):
        first = DPMixture().fit(x, checkpoint=tmp_path / "fit.pt", max_steps=2)
    second = DPMixture().fit(x, checkpoint=tmp_path / "fit.pt")
    assert (second.converged, second.history[:2]) == (True, first.history)


def test_a_file_of_anything_else_is_refused_and_kept(tmp_path):
    x, path = planted([30, 30], dim=2)[0], tmp_path / "fit.pt"
    DPMixture().fit(x, checkpoint=path)
    kept = path.read_bytes()
    for model, rows, message in [
        (DPMixture(), x[1:], "number of rows"),
        (DPMixture(), x + 1e-4, "data's moments differ"),
        (DPMixture(), -x, "data's moments differ"),
        (DPMixture(), x[:, ::-1], "data's moments differ"),
        (DPMixture("diag"), x, "settings"),
        (DPMixture(concentration=3), x, "settings"),
    ]:
        with pytest.raises(ValueError, match=f"another fit: its {message}"):
            model.fit(rows, checkpoint=path)
    assert path.read_bytes() == kept
    torch.save({"weights": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        DPMixture().fit(x, checkpoint=path)
    with pytest.raises(FileNotFoundError, match="folder does not exist"):
        DPMixture().fit(np.ones(3), checkpoint=tmp_path / "absent" / "fit.pt")


def test_a_loader_resumes_with_new_noise_but_not_with_other_data(tmp_path, records):
    def standardised(seed):
        x = planted([500] * 3, dim=3, seed=seed)[0]
        return (x - x.mean(0)) / x.std(0)

    x, options = standardised(0), {"checkpoint": tmp_path / "fit.pt", "seed": np.int64(0)}
    DPMixture().fit(np.split(x, 3), **options)
    records.clear()
    DPMixture().fit(np.split(np.random.default_rng(0).normal(x, 0.05), 5), **options)
    assert not records
    with pytest.raises(ValueError, match="data's moments differ"):
        DPMixture().fit(np.split(standardised(1), 3), **options)
