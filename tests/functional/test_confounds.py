"""Confounds, against nilearn and plain formulas."""

import numpy as np
import pandas as pd
import pytest
from nilearn.interfaces.fmriprep.load_confounds_scrub import optimize_scrub
from nilearn.signal import create_cosine_drift
from scipy.signal import lfilter
from scipy.stats import zscore

from bids_app.errors import ExcludedError, UsageError
from bids_app.functional.confounds import (
    add_missing_confounds,
    compute_confounds,
    expand_confounds,
    scrub_volumes,
    select_confounds,
    select_tissue_voxels,
)
from bids_app.functional.filtering import BandpassFilter, build_denoising_operator
from bids_app.functional.strategies import MOTION_COLUMNS, resolve_confound_groups
from bids_app.functional.time_series import VoxelTimeSeries

VOLUME_COUNT, VOXEL_COUNT = 101, 240
BAND = BandpassFilter(0.01, 0.16, 2.0)
FULL_MASK = np.ones(VOLUME_COUNT, bool)
WHITE_MATTER_MASK, CSF_MASK = np.arange(VOXEL_COUNT) < 100, np.arange(VOXEL_COUNT) >= 200


@pytest.fixture(scope="module")
def values():
    rng = np.random.default_rng(0)
    sources = rng.normal(size=(VOLUME_COUNT, 6)) * [9, 7, 5, 4, 3, 2]
    mixed = sources @ rng.normal(size=(6, VOXEL_COUNT)) + 5 * rng.normal(
        size=(VOLUME_COUNT, VOXEL_COUNT)
    )
    return (rng.uniform(600, 800, VOXEL_COUNT) + mixed).astype(np.float32)


def compute_table(values, sample_mask=FULL_MASK, csf_mask=CSF_MASK, band=BAND):
    return compute_confounds(
        VoxelTimeSeries.from_array(values.copy()), WHITE_MATTER_MASK, csf_mask, band, sample_mask
    )


def add_motion(table):
    return expand_confounds(
        table.assign(**{name: np.arange(VOLUME_COUNT) ** 0.5 for name in MOTION_COLUMNS})
    )


def test_compute_confounds_tissue_signals_equal_voxel_means(values):
    table = compute_table(values)
    for name, voxels in {
        "white_matter": WHITE_MATTER_MASK,
        "csf": CSF_MASK,
        "global_signal": slice(None),
    }.items():
        np.testing.assert_allclose(table[name], values[:, voxels].mean(1), rtol=1e-5)


@pytest.mark.parametrize("cutoffs_hz", [(0.01, 0.16), (0, 0)])
def test_compute_confounds_compcor_matches_svd_of_filtered_data(values, cutoffs_hz):
    band = BandpassFilter(*cutoffs_hz, 2.0)
    drifts = create_cosine_drift(1 / 128, 2.0 * np.arange(VOLUME_COUNT))
    operator = build_denoising_operator(drifts[:, :0] if cutoffs_hz[0] else drifts, FULL_MASK, band)
    expected = np.linalg.svd(zscore(operator @ values[:, WHITE_MATTER_MASK]))[0][:, :5]
    actual = operator @ compute_table(values, band=band).filter(like="w_comp_cor").to_numpy()
    np.testing.assert_allclose(np.abs(actual.T @ expected), np.eye(5), atol=1e-3)


def test_compute_confounds_censored_volume_does_not_change_compcor(values):
    sample_mask, corrupted = np.arange(VOLUME_COUNT) != 40, values.copy()
    corrupted[40] *= 2
    original, perturbed = (
        compute_table(data, sample_mask).filter(like="w_comp")[sample_mask]
        for data in (values, corrupted)
    )
    assert original.corrwith(perturbed).abs().min() > 0.999


def test_compute_confounds_dvars_matches_definition(values):
    change = np.sqrt((np.diff(values, axis=0) ** 2).mean(1))
    expected = np.r_[np.nan, 1000 * change / np.median(values.mean(0))]
    np.testing.assert_allclose(compute_table(values)["dvars"], expected, rtol=1e-4)


@pytest.mark.parametrize("autocorrelation", [0, 0.5])
def test_compute_confounds_stationary_noise_gives_unit_std_dvars(autocorrelation):
    noise = lfilter(
        [7],
        [1, -autocorrelation],
        np.random.default_rng(0).normal(size=(VOLUME_COUNT, VOXEL_COUNT)),
        0,
    )
    assert compute_table(900 + noise)["std_dvars"].mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("names", "count"),
    [
        ("default", 34),
        ("dsbgm", 8),
        ("none", 0),
        ("24P", 24),
        ("27p", 27),
        ("36P", 36),
        ("acompcor", 22),
        ("acompcor_gsr", 23),
        ("gsr_only", 1),
        ("simple global_signal", 27),
        ("motion-basic motion-derivatives wm_csf-power2", 16),
    ],
)
def test_select_confounds_each_strategy_has_expected_column_count(values, names, count):
    selected = select_confounds(
        add_motion(compute_table(values)), resolve_confound_groups(names.split()), 0.01
    )
    assert selected.shape == (VOLUME_COUNT, count)
    assert not selected.isna().any(axis=None)


def test_select_confounds_no_high_pass_filter_adds_cosines(values):
    selected = select_confounds(
        add_motion(compute_table(values)), resolve_confound_groups(["default"]), 0
    )
    assert list(selected.filter(like="cosine")) == ["cosine00", "cosine01", "cosine02"]


@pytest.mark.parametrize("names", [["36"], ["aroma"], ["none", "motion"]])
def test_resolve_confound_groups_unknown_or_conflicting_names_raises(names):
    with pytest.raises(UsageError, match=names[0]):
        resolve_confound_groups(names)


def test_select_confounds_missing_tissue_raises(values):
    table = add_motion(compute_table(values, csf_mask=np.zeros(VOXEL_COUNT, bool)))
    with pytest.raises(ExcludedError, match="csf"):
        select_confounds(table, resolve_confound_groups(["simple"]), 0.01)


def test_add_missing_confounds_existing_family_is_not_extended(values):
    table = add_missing_confounds(
        pd.DataFrame({"w_comp_cor_00": np.ones(VOLUME_COUNT)}), compute_table(values)
    )
    assert (table.filter(like="w_comp_cor").to_numpy() == 1).all()
    assert table.filter(like="c_comp_cor").shape[1] == 5


@pytest.mark.parametrize("seed", range(5))
def test_scrub_volumes_random_outliers_matches_nilearn(seed):
    displacement, std_dvars = np.random.default_rng(seed).random((2, VOLUME_COUNT)) * [[1], [1.6]]
    outliers = np.flatnonzero((displacement > 0.9) | (std_dvars > 1.5))
    censored = np.flatnonzero(~scrub_volumes(displacement <= 0.9, std_dvars))
    np.testing.assert_array_equal(censored, optimize_scrub(outliers, VOLUME_COUNT, 5))


def test_select_tissue_voxels_few_pure_voxels_relaxes_only_gray_limit():
    gray = np.linspace(0, 1, 10_001)
    assert select_tissue_voxels(1 - gray, gray).sum() == 101
    assert select_tissue_voxels(0.9 - gray, 0.1 + gray).sum() == 30
    assert not select_tissue_voxels(0.6 - gray, gray).any()
