"""Tests of `process_bold` on raw phantom runs, from NIfTI files to connectomes."""

from dataclasses import replace
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel import orientations
from nibabel.affines import apply_affine
from scipy import ndimage, stats

from bids_app.errors import ExcludedError
from bids_app.functional.strategies import MOTION_COLUMNS
from bids_app.imaging.grids import get_mask_coordinates
from bids_app.io.outputs import OutputSuffix
from bids_app.io.scans import FieldMap
from bids_app.qc.checks import QCStatus
from bids_app.workflows.participant import bold_alignment
from tests.functional import phantom
from tests.functional.phantom import (
    GRID,
    NAMES,
    SHAPE,
    compute_planted_signals,
    make_anatomy,
    make_rigid_matrix,
)
from tests.workflows.bold_runs import ATLAS, make_bold_run, process_run, write_image_file

NO_CONFOUNDS = {"confounds": ("none",)}
POINTS = phantom.get_world_points(SHAPE, GRID)
FRAME_TIMES = 2.0 * np.arange(100)


@pytest.fixture(scope="module")
def clean_data():
    return phantom.simulate_series()


@pytest.fixture(scope="module")
def default_run(clean_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("default")
    return process_run(
        directory, make_bold_run(write_image_file(directory / "bold.nii", clean_data))
    )


@pytest.fixture(scope="module")
def unregressed_run(clean_data, tmp_path_factory):
    """The run without confound regression, which preserves the planted signals."""
    directory = tmp_path_factory.mktemp("plain")
    return process_run(
        directory,
        make_bold_run(write_image_file(directory / "bold.nii", clean_data)),
        save=("bold",),
        **NO_CONFOUNDS,
    )


@pytest.fixture
def write_bold(tmp_path):
    return lambda data, **metadata: write_image_file(tmp_path / "bold.nii", data, **metadata)


def test_process_bold_no_confounds_recovers_planted_signals_in_percent(unregressed_run):
    assert list(unregressed_run.read_table(OutputSuffix.TRIMMED_SIGNALS)) == NAMES
    assert unregressed_run.correlate_with_planted().min() > 0.97
    assert (
        unregressed_run.signals.std(0) / compute_planted_signals(FRAME_TIMES).std(0) > 0.5
    ).all()
    assert (
        unregressed_run.signals.std(0) / compute_planted_signals(FRAME_TIMES).std(0) < 1
    ).all()  # partial volumes


def test_process_bold_fc_equals_correlation_of_saved_signals(unregressed_run):
    np.testing.assert_allclose(
        unregressed_run.fc, np.corrcoef(unregressed_run.signals.T), atol=1e-5
    )
    np.testing.assert_allclose(
        unregressed_run.fc, np.corrcoef(compute_planted_signals(FRAME_TIMES).T), atol=0.15
    )
    assert unregressed_run.fc.min() < 0


def test_process_bold_defaults_records_executed_steps(default_run):
    sidecar, steps = default_run.read_sidecar(OutputSuffix.FC), default_run.result.steps
    assert sidecar["RepetitionTime"] == 2 and sidecar["Minutes"] == pytest.approx(200 / 60)
    assert len(sidecar["Regressors"]) == 34
    assert set(sidecar["Regressors"]) < set(default_run.read_table(OutputSuffix.CONFOUNDS))
    assert sidecar["DegreesOfFreedom"] == pytest.approx(2 * 200 * 0.15 - 34, abs=2)
    assert default_run.get_check("Degrees of freedom").status is QCStatus.CHECK
    assert not {"slice_timing", "distortion", "smoothing"} & set(steps)
    assert "no SliceTiming" in default_run.get_check("Slice timing").reason


def test_process_bold_plot_data_excludes_voxels_far_from_brain(default_run):
    plot_data = default_run.result.plot_data
    assert plot_data["carpet"].shape == plot_data["carpet_clean"].shape == (300, 100)
    for epi_slice, tissue in zip(plot_data["epi"], plot_data["tissue"], strict=True):
        assert epi_slice[tissue > 0].min() > 0
        assert ndimage.distance_transform_edt(tissue == 0)[epi_slice != 0].max() < 12  # of 0.85 mm


@pytest.mark.parametrize(
    ("order", "header_seconds"),
    [([[0, -1], [1, -1], [2, 1]], 0), ([[2, -1], [0, -1], [1, 1]], 2000)],
)
def test_process_bold_voxel_order_and_header_tr_do_not_change_fc(
    clean_data, unregressed_run, write_bold, tmp_path, order, header_seconds
):
    grid = GRID @ orientations.inv_ornt_aff(order, SHAPE)
    image = write_bold(
        orientations.apply_orientation(clean_data, order), grid=grid, header_seconds=header_seconds
    )
    np.testing.assert_allclose(
        process_run(tmp_path, make_bold_run(image), **NO_CONFOUNDS).fc,
        unregressed_run.fc,
        atol=0.002,
    )


def test_process_bold_oblique_grid_with_offset_origin_recovers_regions(write_bold, tmp_path):
    shape = (36, 36, 24)
    grid = make_rigid_matrix([0, 0, 0, 25, 0, 10]) @ phantom.make_centered_grid(
        shape, np.array([-3.5, 3.5, 5])
    )
    image = write_bold(
        phantom.simulate_series(shape=shape, grid=grid),
        grid=make_rigid_matrix([100, 0, 0, 0, 20, 0]) @ grid,
    )
    assert (
        process_run(tmp_path, make_bold_run(image), **NO_CONFOUNDS).correlate_with_planted().min()
        > 0.97
    )


def test_process_bold_planted_motion_is_estimated_corrected_and_censored(
    clean_data, write_bold, tmp_path
):
    planted = np.zeros((100, 6))
    planted[40:], planted[70] = [1.5, -1, 2, 2, 0, -1.5], [0, 3, 0, 0, 3, 0]
    moved = clean_data.copy()
    for volume in range(40, 100):
        moved[..., volume] = phantom.move_head(
            clean_data[..., volume], make_rigid_matrix(planted[volume])
        )
    processed = process_run(tmp_path, make_bold_run(write_bold(moved)), **NO_CONFOUNDS)
    confounds = processed.read_table(OutputSuffix.CONFOUNDS)
    estimated = confounds[list(MOTION_COLUMNS)] * np.repeat([1, 180 / np.pi], 3)
    np.testing.assert_allclose(
        estimated, planted, atol=0.15
    )  # rotations of a small, round head are imprecise
    assert np.flatnonzero(np.isnan(processed.signals).any(1)).tolist() == [40, 70, 71]
    assert confounds.filter(like="motion_outlier").idxmax().tolist() == [40, 70, 71]
    assert processed.result.metrics["minutes"] == pytest.approx(97 * 2 / 60)
    assert np.isfinite(processed.fc).all()
    before, after = moved[phantom.sample_with_blur(make_anatomy().mask.data, POINTS) > 0.5][
        :, 39:41
    ].T
    uncorrected = 1000 * np.sqrt(np.mean((after - before) ** 2)) / np.median(before)
    assert confounds["dvars"][40] < 0.4 * uncorrected


def test_process_bold_non_steady_state_volumes_are_dropped(
    clean_data, unregressed_run, write_bold, tmp_path
):
    dummy_volumes = clean_data[..., :3] * np.float32([1.5, 1.2, 1.05])
    processed = process_run(
        tmp_path,
        make_bold_run(write_bold(np.concatenate([dummy_volumes, clean_data], 3))),
        **NO_CONFOUNDS,
    )
    assert processed.read_sidecar(OutputSuffix.FC)["DummyScans"] == 3
    np.testing.assert_allclose(processed.signals, unregressed_run.signals, atol=1e-4)


def test_process_bold_blank_volume_censors_only_that_volume(clean_data, write_bold, tmp_path):
    image = write_bold(
        clean_data * (np.arange(100) != 50), SliceTiming=np.linspace(0, 1, 24).tolist()
    )
    processed = process_run(tmp_path, make_bold_run(image), fd_threshold=0, **NO_CONFOUNDS)
    assert np.flatnonzero(np.isnan(processed.signals).any(1)).tolist() == [50]
    assert processed.correlate_with_planted().min() > 0.85


def test_process_bold_reversed_slice_axis_corrects_slice_timing(write_bold, tmp_path):
    delays = (np.arange(24) % 2 + np.arange(24) // 2 / 12).round(4)  # interleaved
    order = [[2, 1], [1, 1], [0, -1]]
    data = orientations.apply_orientation(phantom.simulate_series(slice_seconds=delays), order)
    grid = GRID @ orientations.inv_ornt_aff(order, SHAPE)
    run = make_bold_run(
        write_bold(data, grid=grid, SliceTiming=delays.tolist(), SliceEncodingDirection="i-")
    )
    correlations = process_run(tmp_path, run, **NO_CONFOUNDS).correlate_with_planted(
        delays.max() / 2
    )
    ignored = process_run(tmp_path, run, ignore=("slicetiming",), **NO_CONFOUNDS)
    assert (
        correlations.min() > 0.97
        and correlations.mean() > ignored.correlate_with_planted(delays.max() / 2).mean()
    )
    assert "slice_timing" not in ignored.result.steps


def test_process_bold_multi_echo_uses_t2star_weights(clean_data, unregressed_run, tmp_path):
    times, mean = np.array([0.012, 0.03, 0.048]), clean_data.mean(3, keepdims=True)
    decay = np.exp(-times / 0.03)
    echoes = [
        write_image_file(
            tmp_path / f"{time}.nii",
            attenuation * (mean + (clean_data - mean) * time / 0.03),
            EchoTime=time,
        )
        for time, attenuation in zip(times.tolist(), decay.tolist(), strict=True)
    ]
    weights = times * decay
    gain = (weights * decay * times / 0.03).sum() / (weights * decay).sum()
    signals = process_run(tmp_path, make_bold_run(*echoes), **NO_CONFOUNDS).signals
    np.testing.assert_allclose(signals.std(0), gain * unregressed_run.signals.std(0), rtol=0.03)


def test_process_bold_low_contrast_run_is_registered_with_sbref(clean_data, write_bold, tmp_path):
    flat = (
        clean_data
        - (phantom.simulate_epi().data - phantom.simulate_epi(None, (0, 900, 900, 900)).data)[
            ..., None
        ]
    )
    sbref = write_image_file(
        tmp_path / "sbref.nii", phantom.simulate_epi(make_rigid_matrix([2, 0, -1, 0, 0, 0])).data
    )
    without_sbref = process_run(tmp_path, make_bold_run(write_bold(flat)), **NO_CONFOUNDS)
    assert without_sbref.get_check("Coregistration").status is QCStatus.CHECK
    with_sbref = process_run(tmp_path, make_bold_run(write_bold(flat), sbref=sbref), **NO_CONFOUNDS)
    assert with_sbref.get_check("Coregistration").status is QCStatus.PASS
    assert with_sbref.correlate_with_planted().min() > 0.97


def test_process_bold_fieldmap_corrects_shear(unregressed_run, clean_data, write_bold, tmp_path):
    """Tissue appears at y - 0.15 x: it is sheared, which no rigid motion can undo."""
    shear = np.eye(4)
    shear[1, 0] = -0.15
    distorted = phantom.simulate_series(grid=np.linalg.inv(shear) @ GRID)
    field_hz = write_image_file(tmp_path / "hz.nii", 0.15 * POINTS[..., 0] / 4 / 0.05, Units="Hz")
    magnitude = write_image_file(tmp_path / "magnitude.nii", clean_data[..., 0]).path
    image = write_bold(distorted, PhaseEncodingDirection="j-", TotalReadoutTime=0.05)
    run = make_bold_run(image, fieldmap=FieldMap("fieldmap", (field_hz,), magnitude))
    corrected = process_run(tmp_path, run, **NO_CONFOUNDS)
    ignored = process_run(tmp_path / "ignored", run, ignore=("fieldmaps",), **NO_CONFOUNDS)
    amplitude_ratios = [
        (processed.signals.std(0) / unregressed_run.signals.std(0)).mean()
        for processed in (corrected, ignored)
    ]
    assert (
        amplitude_ratios[0] > 0.95 > amplitude_ratios[1]
        and corrected.correlate_with_planted().min() > 0.97
    )
    assert "epi_uncorrected" in corrected.result.plot_data
    assert "distortion" not in ignored.result.steps


def test_process_bold_low_coverage_regions_are_missing(clean_data, write_bold, tmp_path):
    dropout_mask = (POINTS[..., 0] < 0) & (POINTS[..., 1] > 0)
    slab = np.where(dropout_mask[..., None], clean_data / 20, clean_data)[:, :, 10:]
    image = write_bold(slab, grid=GRID @ make_rigid_matrix([0, 0, 10, 0, 0, 0]))
    # A second atlas that is covered prevents the run from failing the coverage check.
    covered = SimpleNamespace(name="Covered", names=["R_front2"], indices=np.array([8]))
    anatomy = replace(
        make_anatomy(), regions=dict.fromkeys(["Eight", "Covered"], make_anatomy().regions["Eight"])
    )
    processed = process_run(
        tmp_path, make_bold_run(image), anatomy, atlases=(ATLAS, covered), **NO_CONFOUNDS
    )
    coverage = processed.read_table(OutputSuffix.COVERAGE).set_index("Node")["coverage"]
    present = ["L_back2", "R_back2", "R_front2"]
    assert (coverage[present] > 0.95).all() and coverage["L_front2"] < 0.1
    heights = get_mask_coordinates(
        make_anatomy().mask.with_data(make_anatomy().regions["Eight"].data == 5)
    )[:, 2]
    assert coverage["R_back1"] == pytest.approx((heights > -7).float().mean().item(), abs=0.05)
    has_signal = np.isin(NAMES, present)
    np.testing.assert_array_equal(np.isfinite(processed.fc), np.outer(has_signal, has_signal))
    assert processed.get_check("Coverage").status is QCStatus.CHECK


def test_process_bold_global_noise_is_regressed_out(clean_data, write_bold, tmp_path):
    respiration = np.sin(2 * np.pi * 0.07 * FRAME_TIMES, dtype=np.float32)
    processed = process_run(
        tmp_path, make_bold_run(write_bold(clean_data * (1 + 0.02 * respiration)))
    )
    assert np.abs(np.corrcoef(respiration, processed.signals.T)[0, 1:]).max() < 0.15


def test_process_bold_task_is_regressed_only_if_requested(clean_data, write_bold, tmp_path):
    onsets, oversampled_times = np.arange(10, 200, 30), np.arange(0, 200, 0.1)
    response = stats.gamma.pdf(oversampled_times, 6) - stats.gamma.pdf(oversampled_times, 16) / 6
    evoked = (
        np.convolve((oversampled_times % 30 >= 10) & (oversampled_times % 30 < 22), response)[
            10:2000:20
        ]
        / 10
    )
    active = clean_data * (1 + 0.04 * evoked * (POINTS[..., :1] < -8)).astype(np.float32)
    pd.DataFrame({"onset": onsets, "duration": 12}).to_csv(tmp_path / "events.tsv", sep="\t")
    run = make_bold_run(write_bold(active), events=tmp_path / "events.tsv")
    for regressed in (False, True):
        processed = process_run(
            tmp_path, run, regress_task=regressed, dummy_scans=4, **NO_CONFOUNDS
        )
        assert processed.result.steps["task"] == {"regressed": regressed}
        r = np.corrcoef(evoked[4:], processed.signals[:, :4].T)[0, 1:]
        assert np.abs(r).max() < 0.1 if regressed else r.min() > 0.6


def test_process_bold_cutoff_above_nyquist_applies_highpass_only(clean_data, write_bold, tmp_path):
    processed = process_run(
        tmp_path, make_bold_run(write_bold(clean_data[..., :40], RepetitionTime=4)), **NO_CONFOUNDS
    )
    sidecar = processed.read_sidecar(OutputSuffix.FC)
    assert (sidecar["Filter"], sidecar["HighPassHz"], sidecar["LowPassHz"]) == (
        "highpass",
        0.01,
        None,
    )
    assert processed.result.steps["temporal_filter"]["above_nyquist"]


@pytest.mark.parametrize(
    ("volumes", "options", "reason"),
    [
        (1, {}, "1 steady volumes"),
        (20, NO_CONFOUNDS, "20 steady volumes"),
        (100, {"dummy_scans": 200}, "0 steady volumes"),
        (60, {}, "degrees of freedom after the filter and 34 regressors"),
        (60, {"fd_threshold": 1e-5}, "Censoring leaves 1 of 60"),
    ],
)
def test_process_bold_too_few_volumes_raises_excluded_error(
    clean_data, write_bold, tmp_path, volumes, options, reason
):
    with pytest.raises(ExcludedError, match=reason):
        process_run(tmp_path, make_bold_run(write_bold(clean_data[..., :volumes])), **options)
    assert not (tmp_path / "out").exists()


def test_process_bold_unrelated_anatomy_fails_with_plot_data_only(write_bold, tmp_path):
    noise = np.random.default_rng(0).uniform(500, 1000, (*SHAPE, 1)) * np.ones(30)
    result = process_run(tmp_path, make_bold_run(write_bold(noise))).result
    assert result.status is QCStatus.FAIL and "epi" in result.plot_data
    assert not (tmp_path / "out").exists()


def test_process_bold_dsbgm_preset_smooths_and_uses_mean_signals(clean_data, write_bold, tmp_path):
    processed = process_run(tmp_path, make_bold_run(write_bold(clean_data)), preset="dsbgm")
    assert processed.read_sidecar(OutputSuffix.FC)["Regressors"] == [
        *MOTION_COLUMNS,
        "white_matter",
        "csf",
    ]
    np.testing.assert_allclose(
        processed.fc, processed.read_table(OutputSuffix.MEAN_SIGNALS).corr(), atol=1e-5
    )
    assert (
        processed.result.steps["smoothing"] == {"fwhm_mm": 8}
        and "censoring" not in processed.result.steps
    )


def test_process_bold_second_atlas_and_streaming_do_not_change_fc(
    clean_data, default_run, write_bold, tmp_path, monkeypatch
):
    monkeypatch.setattr(bold_alignment, "MAX_IN_MEMORY_VALUES", 0)
    eight_labels = make_anatomy().regions["Eight"]
    anatomy = replace(
        make_anatomy(),
        regions={
            "Eight": eight_labels,
            "Two": eight_labels.with_data((eight_labels.data + 3) // 4),
        },
    )
    two_regions = SimpleNamespace(name="Two", names=["left", "right"], indices=np.array([1, 2]))
    processed = process_run(
        tmp_path, make_bold_run(write_bold(clean_data)), anatomy, atlases=(two_regions, ATLAS)
    )
    np.testing.assert_allclose(processed.fc, default_run.fc, atol=1e-4)
    left = processed.read_table(OutputSuffix.MEAN_SIGNALS).filter(like="L_").mean(axis=1)
    assert processed.read_table(OutputSuffix.MEAN_SIGNALS, "Two")["left"].corr(left) > 0.98


def test_process_bold_saved_series_matches_signals_in_template_space(unregressed_run):
    image = nib.load(
        unregressed_run.writer.get_path(OutputSuffix.CLEAN_BOLD, space="MNI152NLin2009cAsym")
    )
    assert image.shape[3] == 100 and image.header.get_zooms()[3] == 2
    labels = make_anatomy().regions["Eight"]
    to_image = np.linalg.inv(image.affine) @ labels.voxel_to_world
    voxels = apply_affine(to_image, np.argwhere(labels.data == 2)).round().astype(int)
    signal = np.asarray(image.dataobj)[tuple(voxels.T)].mean(0)
    assert np.corrcoef(signal, unregressed_run.signals[:, 1])[0, 1] > 0.98


@pytest.mark.usefixtures("gpu")
def test_process_bold_cuda_matches_cpu(clean_data, unregressed_run, write_bold, tmp_path):
    processed = process_run(
        tmp_path,
        make_bold_run(write_bold(clean_data)),
        device="cuda",
        save=("bold",),
        **NO_CONFOUNDS,
    )
    np.testing.assert_allclose(processed.fc, unregressed_run.fc, atol=0.01)
