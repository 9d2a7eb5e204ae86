"""uint16 intensities stored as int16, and signed data that must be read unchanged."""

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

from bids_app.io.images import open_series

SHAPE = (24, 24, 20)


def make_smooth_noise(seed=0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=SHAPE), 1.5)
    return field / np.abs(field).max()


def write_and_read(path, stored, slope=1.0, intercept=0.0):
    image = nib.Nifti1Image(stored, np.eye(4))
    image.header.set_slope_inter(slope, intercept)
    image.to_filename(path)
    series = open_series(path)
    return np.moveaxis(series.read(0, series.volume_count), 0, -1).reshape(stored.shape)


@pytest.mark.parametrize("slope", [1.0, 0.37])
@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_open_series_overflowed_volumes_restores_unsigned_values(tmp_path, caplog, slope, dtype):
    magnitude = np.pad(1 + make_smooth_noise(), 2)
    peaks = [20_000, 33_000, 50_000, 90_000]  # no overflow, a few voxels, many, saturation
    volumes = [magnitude * peak / magnitude.max() for peak in peaks]
    unsigned = np.stack(volumes, axis=-1).clip(0, 65535).astype(np.uint16)
    actual = write_and_read(tmp_path / "bold.nii", unsigned.view(np.int16).astype(dtype), slope)
    np.testing.assert_allclose(actual, unsigned * slope, rtol=1e-6)
    assert caplog.text.count("int16 overflow") == 1


@pytest.mark.parametrize(
    "signed",
    [
        make_smooth_noise() * 32767,
        np.maximum(make_smooth_noise() * 32767, -300),
        np.where(make_smooth_noise() > 0, 900, -32768),
        np.angle(np.exp(12j * make_smooth_noise())) / np.pi * 32767,
        np.random.default_rng(0).integers(-32768, 32768, SHAPE),
    ],
    ids=["demeaned", "ringing", "fill value", "wrapped phase", "uniform noise"],
)
def test_open_series_signed_data_is_unchanged(tmp_path, signed):
    stored = signed.astype(np.int16)
    np.testing.assert_array_equal(write_and_read(tmp_path / "image.nii", stored), stored)


@pytest.mark.parametrize(("name", "intercept"), [("a_phasediff.nii", 0), ("a_T1w.nii", 32768)])
def test_open_series_phase_name_or_intercept_is_unchanged(tmp_path, name, intercept):
    stored = np.where(make_smooth_noise() > 0, 30_000, -30_000).astype(np.int16)
    actual = write_and_read(tmp_path / name, stored, intercept=intercept)
    np.testing.assert_array_equal(actual, stored.astype(int) + intercept)


@pytest.mark.parametrize(
    "name",
    [
        "xa30/sub-01/anat/sub-01_T1w.nii.gz",
        "xa30/sub-01/func/sub-01_task-fa_bold.nii.gz",
        "xa30/sub-01/dwi/sub-01_dir-AP_dwi.nii.gz",
    ],
)
@pytest.mark.parametrize("percentile", [50, 90, 99.9])
def test_open_series_overflowed_real_scan_is_restored(real_data, tmp_path, name, percentile):
    data = nib.load(real_data / "images/bids" / name).get_fdata(dtype=np.float32)
    gain = 32767 / np.percentile(data[data > 0.3 * np.percentile(data, 98)], percentile)
    unsigned = (data * gain).clip(0, 65535).astype(np.uint16)
    actual = write_and_read(tmp_path / "image.nii", unsigned.view(np.int16))
    assert (actual != unsigned).mean() < 1e-5
