import numpy as np
import torch
from sklearn.linear_model import LinearRegression

from bids_app.models.adjustment import CovariateResidualizer
from bids_app.models.scans import Scan, assign_inner_folds, compute_participant_weights


def test_residualizer_new_scans_equals_weighted_least_squares():
    rng = np.random.default_rng(0)
    covariates = np.c_[rng.normal(50, 10, 30), np.eye(3)[np.arange(30) % 3]]  # collinear dummies
    features = covariates @ rng.normal(size=(4, 5)) + rng.normal(size=(30, 5))
    participants = rng.integers(12, size=30).astype(str)
    scans = [
        Scan(np.eye(2), person=name, covariates=row)
        for name, row in zip(participants, covariates, strict=True)
    ]

    residualizer = CovariateResidualizer.fit(torch.tensor(features[:20]), scans[:20])
    reference = LinearRegression().fit(
        covariates[:20], features[:20], compute_participant_weights(scans[:20])
    )
    expected = features[20:] - reference.predict(covariates[20:])
    np.testing.assert_allclose(
        residualizer(torch.tensor(features[20:]), scans[20:]), expected, atol=1e-8
    )


def test_residualizer_missing_value_is_imputed_by_participant_mean():
    scans = [Scan(np.eye(2), person=name) for name in "aabc"]
    features = torch.tensor([[1.0], [1.0], [5.0], [torch.nan]])
    residuals = CovariateResidualizer.fit(features, scans)(features, scans)
    assert residuals[:, 0].tolist() == [-2, -2, 2, 0]


def test_assign_inner_folds_rare_class_is_stratified_and_groups_are_intact():
    scans = [Scan(np.eye(2), person=str(index), group=str(index // 2)) for index in range(30)]
    rare_mask = np.arange(30) < 6
    folds = assign_inner_folds(scans, np.c_[rare_mask, ~rare_mask], 3, seed=0)
    assert (folds[::2] == folds[1::2]).all()
    assert np.bincount(folds[rare_mask]).tolist() == [2, 2, 2]


def test_assign_inner_folds_single_site_splits_participants():
    scans = [Scan(np.eye(2), person=str(index // 2), group="site") for index in range(12)]
    folds = assign_inner_folds(scans, None, 3, seed=0)
    assert (folds[::2] == folds[1::2]).all()
    assert np.bincount(folds).tolist() == [4, 4, 4]


def test_residualizer_constant_covariate_has_zero_slopes():
    features = torch.rand(37, 4, generator=torch.Generator().manual_seed(0))
    for value in (0.1, 0.7, 2.3):  # the mean of most such values is off by a rounding error
        scans = [Scan(np.eye(2), covariates=np.array([value]))] * 37
        assert not CovariateResidualizer.fit(features, scans).slopes.any()
