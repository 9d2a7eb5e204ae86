"""Tests of the weighted connectome and of the files that `process_dwi` saves for other software."""

import shutil
import subprocess

import nibabel as nib
import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from benchmarks.diffusion import phantom
from bids_app.io.gradients import read_run
from bids_app.io.outputs import OutputSuffix
from bids_app.io.scans import DwiSeries, ImageFile
from tests.workflows.test_dwi import GRID, NOISY, TABLE, process_series, simulate_series, write_dwi


@pytest.fixture(scope="module")
def saved_scan(tmp_path_factory):
    directory = tmp_path_factory.mktemp("saved")
    series = simulate_series(directory, phantom.make_grid(2.5 * np.eye(3)))
    return process_series(directory, series, space=None, save=("preproc", "tractogram"))


def get_preproc_path(processed, extension):
    return processed.writer.get_path(f"space-T1w_desc-preproc_dwi{extension}")


def test_process_dwi_saved_tables_have_true_world_directions(saved_scan):
    image, bval, bvec, b_table = (
        get_preproc_path(saved_scan, extension) for extension in (".nii.gz", ".bval", ".bvec", ".b")
    )
    gradients = read_run(DwiSeries(image=ImageFile(image, {}), bval=bval, bvec=bvec)).gradients
    np.testing.assert_allclose(gradients.directions, TABLE.directions, atol=0.03)
    np.testing.assert_allclose(np.loadtxt(b_table)[:, :3], gradients.directions, atol=1e-5)
    np.testing.assert_array_equal(gradients.bvals, TABLE.bvals)


@pytest.mark.skipif(not shutil.which("dwi2tensor"), reason="MRtrix3 is not installed.")
def test_process_dwi_saved_series_gives_true_axes_in_mrtrix(saved_scan, tmp_path):
    image, bvec, bval = (
        get_preproc_path(saved_scan, name) for name in (".nii.gz", ".bvec", ".bval")
    )
    mask = saved_scan.writer.get_path("space-T1w_desc-brain_mask.nii.gz")
    for command in (
        ["dwi2tensor", image, "tensor.mif", "-fslgrad", bvec, bval, "-mask", mask],
        ["tensor2metric", "tensor.mif", "-vector", "axes.nii", "-modulate", "none"],
    ):
        subprocess.run([*command, "-quiet", "-nthreads", "0"], cwd=tmp_path, check=True)
    axes = nib.load(tmp_path / "axes.nii")
    points = nib.affines.apply_affine(axes.affine, np.moveaxis(np.indices(axes.shape[:3]), 0, -1))
    _, _, white, fractions = phantom.compute_tissue_fractions(points)
    for fraction, expected in zip(fractions, phantom.AXES, strict=True):
        assert np.median(np.abs(axes.get_fdata()[white * fraction == 1] @ expected)) > 0.99


def test_process_dwi_saved_weights_sum_to_weight_matrix(saved_scan):
    lines = nib.streamlines.load(saved_scan.writer.get_path(OutputSuffix.TRACTOGRAM)).streamlines
    weights = np.loadtxt(saved_scan.writer.get_path(OutputSuffix.STREAMLINE_WEIGHTS))
    ends = np.array([line[[0, -1]] for line in lines]) @ phantom.AXES[0]
    is_first_bundle = (np.abs(ends) > 33).all(axis=1) & (ends.prod(axis=1) < 0)
    expected = saved_scan.read_matrix(OutputSuffix.SC_WEIGHT)[0, 1]
    assert weights[is_first_bundle].sum() == pytest.approx(expected, rel=0.1)


def test_process_dwi_edge_fa_equals_fa_map_along_saved_streamlines(saved_scan):
    lines = nib.streamlines.load(saved_scan.writer.get_path(OutputSuffix.TRACTOGRAM)).streamlines
    image = nib.load(saved_scan.writer.get_path(OutputSuffix.FA))
    ends = np.array([line[[0, -1]] for line in lines]) @ phantom.AXES[0]
    points = lines[(np.abs(ends) > 33).all(axis=1) & (ends.prod(axis=1) < 0)].get_data()
    voxels = nib.affines.apply_affine(np.linalg.inv(image.affine), points)
    expected = map_coordinates(image.get_fdata(), voxels.T, order=1).mean()
    assert saved_scan.read_matrix(OutputSuffix.SC_FA)[0, 1] == pytest.approx(expected, abs=0.025)


def test_process_dwi_bias_field_does_not_change_weights(tmp_path):
    bias = np.exp(phantom.get_world_points(GRID)[..., 0] / 60).astype(np.float32)
    expected, weights = (
        process_series(tmp_path, write_dwi(tmp_path, data)).read_matrix(OutputSuffix.SC_WEIGHT)
        for data in (NOISY, NOISY * bias)
    )
    for pair in phantom.TRUE_PAIRS:
        assert weights[pair] == pytest.approx(expected[pair], rel=0.05)
