"""Tests of `process_dwi` on phantom scans, from NIfTI files to connectomes."""

from dataclasses import replace
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from benchmarks.diffusion import phantom
from benchmarks.diffusion.files import make_dwi_scan, write_series
from bids_app.diffusion.gradients import GradientTable
from bids_app.errors import ExcludedError, UnusableDataError
from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.registration.normalization import Normalization
from bids_app.io.outputs import DerivativeWriter, OutputSuffix
from bids_app.io.scans import FieldMap, ImageFile
from bids_app.qc.checks import QCStatus
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.dwi import process_dwi

TABLE = phantom.make_gradient_table()
GRID = phantom.make_grid()
CLEAN = phantom.simulate_signal(phantom.get_world_points(GRID), TABLE)
NOISY = phantom.add_rician_noise(CLEAN)
TISSUE, REGIONS = phantom.make_tissue_and_regions(phantom.make_grid(1.5 * np.eye(3)))
HALVES = REGIONS.with_data(np.where(REGIONS.data > 0, 10 * (2 - REGIONS.data % 2), 0))
ANATOMY = Anatomy(
    brain=TISSUE.with_data(np.float32([0, 200, 600, 1000])[TISSUE.data]),
    mask=TISSUE.with_data(TISSUE.data > 0),
    tissue=TISSUE,
    regions={"Caps": REGIONS, "Halves": HALVES},
    normalization=Normalization(np.eye(4)),
    has_t1w=True,
)
CAPS_ATLAS = SimpleNamespace(name="Caps", indices=np.arange(1, 19), names=[*"abcdefghijklmnopqr"])
HALVES_ATLAS = SimpleNamespace(name="Halves", indices=np.array([10, 20]), names=["odd", "even"])


def process_series(
    directory,
    *series,
    space="ACPC",
    atlases=(CAPS_ATLAS,),
    anatomy=ANATOMY,
    anatomy_is_raw=None,
    **options,
):
    """Process series as preprocessed, which is quick, or with `space=None` as raw."""
    options = {"device": "cpu", "streamlines": 20_000} | options
    settings = ParticipantSettings(bids_dir=directory, output_dir=directory / "out", **options)
    writer = DerivativeWriter(settings.output_dir, "dwi", "sub-01")
    scan = replace(make_dwi_scan(*series, space=space), anatomy_is_raw=anatomy_is_raw)
    result = process_dwi(scan, anatomy, list(atlases), settings, writer)

    def read_matrix(output=OutputSuffix.SC_COUNT, atlas="Caps"):
        return pd.read_table(writer.get_path(output, atlas=atlas), index_col="Node").to_numpy()

    checks = {check.name: check for check in result.checks}
    return SimpleNamespace(result=result, writer=writer, read_matrix=read_matrix, checks=checks)


def write_dwi(directory, data=NOISY, table=TABLE, grid=GRID, name="dwi", **options):
    return write_series(directory / name, data, grid.voxel_to_world, table, **options)


def simulate_series(directory, grid=GRID, table=TABLE, **options):
    data = phantom.add_rician_noise(
        phantom.simulate_signal(phantom.get_world_points(grid), table), seed=len(table)
    )
    return write_dwi(directory, data, table, grid, **options)


def assert_bundles_recovered(processed):
    counts = processed.read_matrix()
    assert min(counts[pair] for pair in phantom.TRUE_PAIRS) > 0.15 * np.triu(counts).sum()
    assert phantom.compute_valid_fraction(counts) >= 0.9


@pytest.fixture(scope="module")
def clean_scan(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    return process_series(
        directory, write_dwi(directory), atlases=(CAPS_ATLAS, HALVES_ATLAS), save=("tractogram",)
    )


def test_process_dwi_bundles_crossing_at_60_and_90_degrees_are_resolved(clean_scan):
    assert_bundles_recovered(clean_scan)
    assert clean_scan.result.status != QCStatus.FAIL
    assert clean_scan.checks["Gradient table"].status == QCStatus.PASS


def test_process_dwi_matrices_are_symmetric_with_true_lengths(clean_scan):
    for output in (OutputSuffix.SC_COUNT, OutputSuffix.SC_DENSITY, OutputSuffix.SC_LENGTH):
        matrix = clean_scan.read_matrix(output)
        np.testing.assert_array_equal(matrix, matrix.T)
        assert not matrix.diagonal().any()
    white_matter_mm = 2 * phantom.CORTEX * phantom.RADII[0]
    assert clean_scan.read_matrix(OutputSuffix.SC_LENGTH)[0, 1] == pytest.approx(
        white_matter_mm, abs=6
    )


def test_process_dwi_second_atlas_counts_same_streamlines(clean_scan):
    odd_to_even = clean_scan.read_matrix()[0::2, 1::2].sum()
    assert clean_scan.read_matrix(atlas="Halves")[0, 1] == pytest.approx(odd_to_even, rel=0.01)


def test_process_dwi_saved_tractogram_matches_counts(clean_scan):
    streamlines = nib.streamlines.load(
        clean_scan.writer.get_path(OutputSuffix.TRACTOGRAM)
    ).streamlines
    ends = np.array([line[[0, -1]] for line in streamlines]) @ phantom.AXES[0]
    whole_first_bundle = (np.abs(ends) > 33).all(axis=1) & (ends.prod(axis=1) < 0)
    assert whole_first_bundle.sum() == pytest.approx(clean_scan.read_matrix()[0, 1], rel=0.05)


def test_process_dwi_fa_map_has_native_grid_and_true_fa(clean_scan):
    image = nib.load(clean_scan.writer.get_path(OutputSuffix.FA))
    np.testing.assert_allclose(image.affine, GRID.voxel_to_world)
    _, _, white, bundles = phantom.compute_tissue_fractions(phantom.get_world_points(GRID))
    pure = white * bundles.max(axis=0) == 1
    assert np.median(image.get_fdata()[pure]) == pytest.approx(0.8, abs=0.04)


def test_process_dwi_preprocessed_input_skips_corrections(clean_scan):
    corrections = {"denoising", "dwi_motion", "distortion", "coregistration"}
    assert corrections.isdisjoint(clean_scan.result.steps)


@pytest.mark.parametrize(
    "axes",
    [
        np.diag([2.5, 2.5, 2.5]),
        np.array([[0, 0, -2.5], [-2.5, 0, 0], [0, 2.5, 0]]),
        np.array([[0, 0, 2.5], [-2.5, 0, 0], [0, 2.5, 0]]),
        Rotation.from_euler("xz", [25, 10], degrees=True).as_matrix() * [-2.2, 2.2, 3.2],
    ],
    ids=["RAS", "sagittal PSL", "sagittal PSR", "oblique and anisotropic"],
)
def test_process_dwi_any_voxel_order_needs_no_gradient_correction(tmp_path, axes):
    processed = process_series(tmp_path, simulate_series(tmp_path, phantom.make_grid(axes)))
    assert_bundles_recovered(processed)
    assert processed.checks["Gradient table"].status == QCStatus.PASS


def test_process_dwi_trace_volume_and_unnormalized_bvecs_do_not_change_sc(tmp_path, clean_scan):
    lengths = np.random.default_rng(0).uniform(0.5, 2, (len(TABLE), 1))
    trace = GradientTable(np.array([2000.0]), np.zeros((1, 3)))
    table = GradientTable.concatenate(
        [trace, GradientTable(TABLE.bvals, TABLE.directions * lengths)]
    )
    data = np.concatenate([NOISY[2:].mean(axis=0, keepdims=True), NOISY])
    processed = process_series(tmp_path, write_dwi(tmp_path, data, table))
    np.testing.assert_allclose(processed.read_matrix(), clean_scan.read_matrix(), atol=5)


def test_process_dwi_shell_encoded_in_bvec_norms_is_detected(tmp_path):
    table = phantom.make_gradient_table([(1000, 20), (2500, 30)])
    shortened = table.directions * np.sqrt(table.bvals / 2500)[:, None]
    written = GradientTable(2500.0 * table.dwi_mask, shortened)
    data = phantom.add_rician_noise(phantom.simulate_signal(phantom.get_world_points(GRID), table))
    processed = process_series(tmp_path, write_dwi(tmp_path, data, written))
    assert processed.result.steps["fibres"]["shells"] == 2
    assert_bundles_recovered(processed)


@pytest.mark.parametrize("rows", [np.diag([1, -1, 1]), np.eye(3)[[1, 0, 2]]], ids=["flip", "swap"])
def test_process_dwi_flipped_or_swapped_bvecs_are_corrected_and_reported(
    tmp_path, clean_scan, rows
):
    wrong = write_dwi(tmp_path)
    np.savetxt(wrong.bvec, rows @ np.loadtxt(wrong.bvec))
    processed = process_series(tmp_path, wrong)
    np.testing.assert_allclose(processed.read_matrix(), clean_scan.read_matrix(), atol=5)
    assert (
        "dwi.bvec has a flipped or swapped axis"
        in processed.checks["Gradient table corrected"].reason
    )


def test_process_dwi_short_series_with_flipped_bvecs_raises(tmp_path):
    wrong = TABLE.rotate(np.diag([1, -1, 1]))
    long_series = write_dwi(tmp_path, NOISY[:-3], wrong[np.arange(31)])
    short_series = write_dwi(tmp_path, NOISY[-3:], wrong[np.arange(31, 34)], name="short")
    with pytest.raises(UnusableDataError, match="one table is wrong and another may be too"):
        process_series(tmp_path, long_series, short_series)


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (np.r_[0, 1, np.random.default_rng(0).permutation(32) + 2], "no better than chance"),
        (np.roll(np.arange(34), 1), "as dark as the weighted ones"),
    ],
    ids=["shuffled", "shifted"],
)
def test_process_dwi_misordered_gradient_table_raises(tmp_path, order, message):
    with pytest.raises(UnusableDataError, match=message):
        process_series(tmp_path, write_dwi(tmp_path, table=TABLE[order]))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("directions", "model"), [(12, "one fiber"), (20, "up to two fibers")])
def test_process_dwi_few_directions_reduces_fiber_count(tmp_path, directions, model):
    processed = process_series(
        tmp_path, simulate_series(tmp_path, table=phantom.make_gradient_table([(1500, directions)]))
    )
    assert (
        f"{directions} distinct directions support {model}"
        in processed.checks["Fiber model"].reason
    )
    assert processed.read_matrix().any()


def test_process_dwi_runs_with_different_gains_give_same_sc(tmp_path, clean_scan):
    halves = np.arange(0, 34, 2), np.arange(1, 34, 2)
    runs = [
        write_dwi(tmp_path, gain * NOISY[half], TABLE[half], name=f"run-{gain}")
        for gain, half in zip([1, 40], halves, strict=True)
    ]
    assert (
        np.abs(process_series(tmp_path, *runs).read_matrix() - clean_scan.read_matrix()).sum()
        < 0.05 * clean_scan.read_matrix().sum()
    )


def test_process_dwi_regions_outside_fov_are_nan(tmp_path):
    processed = process_series(tmp_path, write_dwi(tmp_path, NOISY[..., :22]))
    heights = phantom.get_world_points(REGIONS)[..., 2]
    covered = np.array(
        [np.mean(heights[REGIONS.data == label] < 15) for label in CAPS_ATLAS.indices]
    )
    missing, is_unambiguous = (
        np.isnan(processed.read_matrix().diagonal()),
        np.abs(covered - 0.5) > 0.05,
    )
    assert missing.any()
    np.testing.assert_array_equal(missing[is_unambiguous], covered[is_unambiguous] < 0.5)
    np.testing.assert_array_equal(np.isnan(processed.read_matrix()), missing[:, None] | missing)


def test_process_dwi_no_anisotropy_raises_excluded_error(tmp_path):
    flat = CLEAN[[0] + [2] * 8]
    with pytest.raises(ExcludedError, match=r"dwi\.nii: no voxel has an FA of 0\.2"):
        process_series(tmp_path, write_dwi(tmp_path, flat, TABLE[np.arange(1, 10)]))


def test_process_dwi_shells_with_different_grids_and_poses_are_combined(tmp_path):
    def write_rotated(degrees, shift, grid, table, name):
        head = from_matvec(Rotation.from_euler("z", degrees, degrees=True).as_matrix(), shift)
        identity = np.tile(np.eye(4), (len(table), 1, 1))
        data = phantom.simulate_moving_signal(grid, table, head @ identity, identity)
        return write_dwi(tmp_path, phantom.add_rician_noise(data, seed=degrees), table, grid, name)

    low = write_rotated(12, [2, -3, 1], GRID, phantom.make_gradient_table([(1000, 16)]), "low")
    high = write_rotated(
        5,
        [0, 2, 0],
        phantom.make_grid(2.7 * np.eye(3)),
        phantom.make_gradient_table([(2500, 18)]),
        "high",
    )
    processed = process_series(tmp_path, low, high, space=None)
    assert_bundles_recovered(processed)
    assert processed.result.steps["fibres"] == {"most": 3, "shells": 2}
    assert {"denoising", "dwi_motion", "coregistration"} <= processed.result.steps.keys()


def test_process_dwi_preprocessed_scan_with_raw_t1w_is_only_coregistered(tmp_path):
    head = from_matvec(Rotation.from_euler("z", 12, degrees=True).as_matrix(), [6, -8, 3])
    identity = np.tile(np.eye(4), (len(TABLE), 1, 1))
    rotated = phantom.add_rician_noise(
        phantom.simulate_moving_signal(GRID, TABLE, head @ identity, identity)
    )
    processed = process_series(tmp_path, write_dwi(tmp_path, rotated), anatomy_is_raw=True)
    assert_bundles_recovered(processed)
    assert processed.result.steps.keys() & {"dwi_motion", "coregistration"} == {"coregistration"}


def test_process_dwi_non_shelled_bvals_recovers_bundles(tmp_path):
    bvals = np.r_[0, np.random.default_rng(0).permutation(np.linspace(500, 3000, 48))]
    table = GradientTable(bvals, phantom.make_gradient_table([(1, 48)], b0_count=1).directions)
    processed = process_series(tmp_path, simulate_series(tmp_path, table=table), space=None)
    assert_bundles_recovered(processed)
    assert processed.checks["Gradient table"].status == QCStatus.PASS
    assert processed.result.metrics["snr"] == pytest.approx(30, rel=0.15)


def test_process_dwi_b0_in_separate_series_recovers_bundles(tmp_path):
    unweighted = simulate_series(tmp_path, table=TABLE[~TABLE.dwi_mask], name="b0")
    weighted = simulate_series(tmp_path, table=TABLE[TABLE.dwi_mask])
    assert_bundles_recovered(process_series(tmp_path, weighted, unweighted, space=None))


def write_pepolar_pair(directory):
    def write_encoded(direction, sign, half):
        distorted_points = phantom.get_world_points(GRID)
        # Tissue at y appears at y + sign * (4 + 0.12 y), and dimmer where it is stretched.
        true_points = distorted_points.copy()
        true_points[..., 1] = (distorted_points[..., 1] - sign * 4) / (1 + sign * 0.12)
        data = phantom.simulate_signal(true_points, TABLE[half]) / np.float32(1 + sign * 0.12)
        metadata = {"PhaseEncodingDirection": direction, "TotalReadoutTime": 0.05}
        data = phantom.add_rician_noise(data, seed=1 + sign)
        return write_dwi(directory, data, TABLE[half], name=direction, metadata=metadata)

    pair = write_encoded("j", 1, np.arange(0, 34, 2)), write_encoded("j-", -1, np.arange(1, 34, 2))
    fieldmap = FieldMap(
        "epi", tuple(ImageFile(series.image.path, series.image.metadata) for series in pair)
    )
    return [replace(series, fieldmap=fieldmap) for series in pair]


@pytest.mark.usefixtures("gpu")
def test_process_dwi_cuda_distorted_scan_recovers_bundles(tmp_path):
    assert_bundles_recovered(
        process_series(tmp_path, *write_pepolar_pair(tmp_path), space=None, device="cuda")
    )


def test_process_dwi_pepolar_pair_is_corrected_and_combined(tmp_path):
    processed = process_series(tmp_path, *write_pepolar_pair(tmp_path), space=None)
    assert_bundles_recovered(processed)
    assert processed.result.metrics["directions"] == 32
    assert "epi_uncorrected" in processed.result.plot_data


def test_process_dwi_unrelated_anatomy_fails_without_connectome(tmp_path):
    scrambled = np.random.default_rng(0).permutation(TISSUE.data[TISSUE.data > 0])
    tissue = TISSUE.with_data(np.zeros_like(TISSUE.data))
    tissue.data[TISSUE.data > 0] = scrambled
    scrambled_anatomy = replace(
        ANATOMY, tissue=tissue, brain=tissue.with_data(tissue.data * np.float32(300))
    )
    unrelated_anatomy = replace(
        scrambled_anatomy,
        mask=TISSUE.with_data(np.abs(phantom.get_world_points(TISSUE)).max(axis=3) < 15),
    )
    processed = process_series(tmp_path, write_dwi(tmp_path), space=None, anatomy=unrelated_anatomy)
    assert processed.checks["Coregistration"].status == QCStatus.FAIL
    assert not list(tmp_path.rglob("*relmat.tsv"))
