"""Gibbs unringing, the bias field, streamline weights and mean FA, against planted truth."""

from types import SimpleNamespace

import numpy as np
import pytest
from dipy.denoise.gibbs import gibbs_removal

from benchmarks.diffusion import bundles, implementations, phantom
from benchmarks.diffusion.implementations import CPU
from bids_app.diffusion.bias import estimate_bias_field
from bids_app.diffusion.fibers import Fibers
from bids_app.diffusion.propagation import TrackingTissue
from bids_app.diffusion.tensor import fit_tensors
from bids_app.diffusion.tracking import build_tracking_field, track_streamlines
from bids_app.diffusion.unringing import remove_gibbs_ringing
from bids_app.diffusion.weighting import fit_streamline_weights
from bids_app.imaging.volume import Volume
from bids_app.qc.checks import QCStatus
from bids_app.qc.diffusion import describe_bias_field, describe_unringing, describe_weights

BOX = Volume(np.ones((70, 24, 8), bool), np.eye(4))
X, Y, _ = np.argwhere(BOX.data).T
IS_LONG, IS_SHORT = (Y < 8) & (X < 60), (Y >= 16) & (X < 20)  # each has a cross-section of 64 mm²


def simulate_ringing(shape):
    """Return an ellipse of 100 on a background of 20 with truncated k-space, and its interior."""
    x, y = np.meshgrid(*(np.linspace(-1, 1, 8 * size) for size in shape), indexing="ij")
    radius = np.hypot(x / 0.7, y / 0.55)
    frequencies = (np.fft.fftfreq(size, 1 / size).round().astype(int) for size in shape)
    spectrum = np.fft.fft2(20 + 80.0 * (radius < 1))[np.ix_(*frequencies)]
    return np.fft.ifft2(spectrum / 64).real.astype(np.float32), radius[::8, ::8] < 0.85


def unring_image(image, slice_axis=2):
    data = np.expand_dims(image, (0, 1 + slice_axis)).copy()
    remove_gibbs_ringing(data, slice_axis, CPU)
    return data.squeeze()


def make_slab_field(seed_mask=IS_LONG | IS_SHORT):
    """Return a field of two slabs of fibers along x, whose FA rises with x."""
    count = BOX.data.size
    fibers = Fibers(np.tile([1.0, 0, 0], (count, 1, 1)), np.ones((count, 1)), np.zeros((count, 1)))
    labels = np.reshape(TrackingTissue.WHITE * (IS_LONG | IS_SHORT), BOX.data.shape)
    return build_tracking_field(BOX, fibers, seed_mask, BOX.with_data(labels), 0, 0.2 + X / 100)


@pytest.mark.parametrize("shape", [(64, 64), (57, 70)])
@pytest.mark.parametrize("slice_axis", [0, 1, 2])
def test_remove_gibbs_ringing_truncated_ellipse_becomes_flat(shape, slice_axis):
    image, interior = simulate_ringing(shape)
    corrected = unring_image(image, slice_axis)
    assert corrected[interior].std() < 0.3 * image[interior].std()
    assert corrected[interior].mean() == pytest.approx(100, abs=0.2)


def test_remove_gibbs_ringing_removed_signal_matches_dipy():
    image = simulate_ringing((64, 64))[0]
    expected = gibbs_removal(image.astype(float), inplace=False) - image
    assert np.corrcoef((unring_image(image) - image).ravel(), expected.ravel())[0, 1] > 0.9


@pytest.mark.parametrize(("stripe", "expected"), [(0, QCStatus.PASS), (0.5, QCStatus.CHECK)])
def test_describe_unringing_stripes_warn(stripe, expected):
    image, interior = simulate_ringing((64, 64))
    image *= 1 + stripe * np.resize(np.float32([1, -1]), 64)
    corrected = SimpleNamespace(
        unringing=[Volume(data, np.eye(4)) for data in (image, unring_image(image))],
        acquisitions=[SimpleNamespace(mask=Volume(interior, np.eye(4)))],
    )
    assert describe_unringing(corrected).status is expected


@pytest.mark.parametrize(
    ("amplitude", "expected"), [(0, QCStatus.PASS), (0.3, QCStatus.PASS), (1.5, QCStatus.CHECK)]
)
def test_estimate_bias_field_planted_field_is_recovered_without_tissue_contrast(
    amplitude, expected
):
    grid, table = phantom.make_grid(), phantom.make_gradient_table([(1000, 20)])
    mask = grid.with_data(phantom.make_tissue_and_regions(grid)[0].data > 0)
    points = phantom.get_world_points(grid)[mask.data]
    planted = np.exp(amplitude * (points[:, 0] / 40 + (points[:, 1] / 40) ** 2))
    signal = phantom.add_rician_noise(phantom.simulate_signal(points, table), snr=60).T
    tensors = fit_tensors(signal, table, CPU)
    bias = estimate_bias_field(signal[:, 0] * planted, tensors, mask)
    assert np.log(bias / planted).std() < 0.03 + 0.1 * np.log(planted).std()
    assert describe_bias_field(bias).status is expected


def test_track_streamlines_mean_fa_is_mean_along_path():
    streamlines = track_streamlines(make_slab_field(), np.arange(2000), 2000)
    is_long = streamlines.steps > 40
    assert np.median(streamlines.mean_fa[is_long]) == pytest.approx(0.2 + 0.295, abs=0.01)
    assert np.median(streamlines.mean_fa[~is_long]) == pytest.approx(0.2 + 0.095, abs=0.01)


def test_fit_streamline_weights_slabs_get_cross_section_regardless_of_length():
    field, densities = make_slab_field(), (0.5 * IS_LONG + 1.0 * IS_SHORT)[:, None]
    fit = fit_streamline_weights(field, BOX, densities)
    for seed_count in (5_000, 20_000):
        streamlines = track_streamlines(fit.field, np.arange(seed_count), seed_count)
        is_long = streamlines.steps > 40
        assert is_long.mean() > 2 / 3  # counts follow the volume
        areas = streamlines.weights[is_long].sum(), streamlines.weights[~is_long].sum()
        np.testing.assert_allclose(areas, [32, 64], rtol=0.15)
    unweighted = track_streamlines(field, np.arange(seed_count), seed_count)
    np.testing.assert_array_equal(streamlines.ends, unweighted.ends)
    assert describe_weights(fit).status is QCStatus.PASS


def test_fit_streamline_weights_result_is_independent_of_thread_count():
    densities = (0.5 * IS_LONG + 1.0 * IS_SHORT)[:, None]
    first, second = (fit_streamline_weights(make_slab_field(), BOX, densities, n) for n in (1, 3))
    np.testing.assert_array_equal(first.field.fibers.values, second.field.fibers.values)


def test_describe_weights_untracked_white_matter_warns():
    fit = fit_streamline_weights(
        make_slab_field(IS_SHORT), BOX, (IS_LONG | IS_SHORT)[:, None] * 1.0
    )
    assert describe_weights(fit).status is QCStatus.CHECK


def test_fit_streamline_weights_bundle_phantom_has_lower_error_than_counts():
    scan, regions = bundles.simulate_scan()
    fit = implementations.fit_connectomap_weights(
        scan, implementations.fit_connectomap_fibers(scan)
    )
    connectome = bundles.compute_connectome(fit.field, regions, 30_000)
    count_error = bundles.compute_size_error(connectome.counts)
    assert bundles.compute_size_error(connectome.weights) < 0.75 * count_error
