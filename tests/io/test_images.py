"""NIfTI storage variants, invalid headers and truncated files."""

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from bids_app.errors import MissingInputError, UnusableDataError
from bids_app.imaging.volume import Volume
from bids_app.io.images import open_series, read_derivative_volume, read_volume, write_volume

DATA = np.random.default_rng(0).uniform(0, 100, (20, 24, 18)).astype(np.float32)
OBLIQUE = from_matvec(Rotation.from_rotvec([0.2, 0.1, -0.3]).as_matrix() * [-1, 2, 3], [5, 6, 7])


def write_image(image, path):
    image.to_filename(path)
    return path


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("image_class", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16, ">u2"])
@pytest.mark.parametrize("extra_axes", [(), (1,), (1, 1)])
def test_read_volume_storage_variants_are_equivalent(
    tmp_path, name, image_class, dtype, extra_axes
):
    image = image_class(DATA.reshape(DATA.shape + extra_axes), OBLIQUE, dtype=dtype)
    volume = read_volume(write_image(image, tmp_path / name))
    assert volume.data.dtype == np.float32
    np.testing.assert_allclose(volume.data, DATA, atol=0.01)
    np.testing.assert_allclose(volume.voxel_to_world, OBLIQUE, atol=1e-6)


def test_read_volume_non_finite_voxels_are_zero(tmp_path):
    data = DATA.copy()
    data[0, 0, :3] = np.nan, np.inf, -np.inf
    volume = read_volume(write_image(nib.Nifti1Image(data, OBLIQUE), tmp_path / "a.nii"))
    assert volume.data[0, 0, :4].tolist() == [0, 0, 0, DATA[0, 0, 3]]


@pytest.mark.parametrize(("qform", "sform"), [(1, 1), (0, 2), (1, 0)])
def test_read_volume_prefers_sform_unless_code_is_zero(tmp_path, qform, sform):
    image = nib.Nifti1Image(DATA, None)
    image.set_qform(np.eye(4), qform)
    image.set_sform(OBLIQUE, sform)
    volume = read_volume(write_image(image, tmp_path / "a.nii"))
    np.testing.assert_allclose(volume.voxel_to_world, OBLIQUE if sform else np.eye(4), atol=1e-6)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (nib.Nifti1Image(DATA, None), "left and right are unknown"),
        (nib.Nifti1Image(DATA[0], OBLIQUE), "not a 3D or 4D image"),
        (nib.Nifti1Image(np.stack([DATA, DATA], -1), OBLIQUE), "has 2 volumes"),
        (nib.Nifti1Image(DATA.astype(np.complex64), OBLIQUE), "real numbers"),
    ],
)
def test_read_volume_invalid_image_raises(tmp_path, image, message):
    with pytest.raises(UnusableDataError, match=rf"a\.nii .*{message}"):
        read_volume(write_image(image, tmp_path / "a.nii"))


def test_open_series_oversized_header_raises_before_reading(tmp_path):
    header = nib.Nifti1Image(DATA, OBLIQUE).header
    header.set_data_shape((3000, 3000, 3000))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(UnusableDataError, match="exceeds the limits"):
        open_series(tmp_path / "a.nii")


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("byte_count", [0, 100, 20_000])
def test_read_volume_truncated_file_raises_with_file_name(tmp_path, name, byte_count):
    path = write_image(nib.Nifti1Image(DATA, OBLIQUE), tmp_path / name)
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(UnusableDataError, match=f"{name} is empty, truncated"):
        read_volume(path)


def test_read_volume_broken_symlink_suggests_datalad_get(tmp_path):
    (tmp_path / "a.nii.gz").symlink_to(tmp_path / ".git/annex/objects/absent")
    with pytest.raises(MissingInputError, match="datalad get"):
        read_volume(tmp_path / "a.nii.gz")


def test_iterate_chunks_concatenation_equals_series(tmp_path, monkeypatch):
    data = DATA[..., None] * np.arange(7, dtype=np.float32)
    series = open_series(write_image(nib.Nifti1Image(data, OBLIQUE), tmp_path / "a.nii.gz"))
    monkeypatch.setattr("bids_app.imaging.volume.CHUNK_VOXELS", 3 * DATA.size)
    slices, chunks = zip(*series.iterate_chunks(), strict=True)
    assert slices == (slice(0, 3), slice(3, 6), slice(6, 7))
    np.testing.assert_array_equal(np.concatenate(chunks), np.moveaxis(data, 3, 0))


def test_write_volume_preserves_dtype_and_sets_qform_and_sform(tmp_path):
    path = tmp_path / "a.nii.gz"
    write_volume(path, Volume(DATA.astype(np.uint8), OBLIQUE))
    image = nib.load(path)
    np.testing.assert_allclose(image.get_qform(), OBLIQUE, atol=1e-5)
    np.testing.assert_allclose(image.get_sform(), OBLIQUE, atol=1e-5)
    np.testing.assert_array_equal(
        read_derivative_volume(path).data, DATA.astype(np.uint8), strict=True
    )
