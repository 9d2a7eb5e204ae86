import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from bids_app.models import ridge
from bids_app.models.ridge import fit_ridge, solve_dual
from bids_app.models.scans import Scan, compute_participant_weights

PARTICIPANTS = np.array([0, 0, 1, 2, 3, 3, 3, 4, 5, 6, 7, 7, 8, 9])
SCANS = [Scan(np.eye(2), person=str(index)) for index in PARTICIPANTS]


def test_solve_dual_held_out_predictions_equal_leave_one_participant_out():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(14, 20)), rng.normal(size=(14, 2))
    weights = compute_participant_weights(SCANS)
    dual, held_out = solve_dual(torch.tensor(x @ x.T), torch.tensor(y), SCANS, 3.0)

    np.testing.assert_allclose(x.T @ dual.numpy(), Ridge(3.0).fit(x, y, weights).coef_.T)
    for participant in range(10):
        train = participant != PARTICIPANTS
        reference = Ridge(3.0).fit(x[train], y[train], weights[train])
        expected = reference.predict(x[~train]) - np.average(y[train], 0, weights[train])
        np.testing.assert_allclose(held_out[~train], expected)


@pytest.mark.parametrize("n_outputs", [1, 200])
@pytest.mark.parametrize("max_search_scans", [40, 1500])
def test_fit_ridge_one_informative_block_selects_it(monkeypatch, n_outputs, max_search_scans):
    monkeypatch.setattr(ridge, "MAX_SEARCH_SCANS", max_search_scans)
    torch.manual_seed(0)
    blocks = torch.randn(3, 80, 10)
    blocks -= blocks.mean(1, keepdim=True)
    targets = blocks[1] @ torch.randn(10, n_outputs)
    fit = fit_ridge(list(blocks), targets, [Scan(np.eye(2))] * 80)
    assert fit.block_indices == [1]
    assert (fit.ridge(blocks[1]) - targets).norm() < 0.05 * targets.norm()


def test_fit_ridge_repeated_scans_random_labels_scores_at_chance():
    torch.manual_seed(0)
    features = (torch.randn(60, 1, 300) + 0.1 * torch.randn(60, 2, 300)).flatten(0, 1)
    labels = torch.tensor([1.0, -1.0]).repeat(30).repeat_interleave(2)[:, None]
    scans = [Scan(np.eye(2), person=str(index // 2)) for index in range(120)]
    fit = fit_ridge([features - features.mean(0)], labels, scans)
    assert torch.cat([fit.held_out, labels], 1).T.corrcoef()[0, 1].abs() < 0.4
