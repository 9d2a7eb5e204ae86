"""Inference of the slice axis of images as converted, and after reorientation."""

from itertools import permutations

import nibabel as nib
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from bids_app.io.fieldmaps import list_phase_encodings
from bids_app.io.scans import ImageFile
from bids_app.io.slices import infer_slice_axis

TILT = Rotation.from_euler("xyz", [35, -10, 20], degrees=True).as_matrix()
DICOM_ORIENTATION = {"ImageOrientationPatientDICOM": (TILT.T[:2] * [-1, -1, 1]).ravel().tolist()}


def write_image(path, shape, voxel_mm, order=(0, 1, 2), slice_dim=None):
    """Write an image that was sliced along its third axis, with its axes stored in `order`."""
    affine = nib.affines.from_matvec((TILT * voxel_mm)[:, order])
    image = nib.Nifti1Image(np.ones(shape, np.int16).transpose(order), affine)
    image.header.set_dim_info(slice=slice_dim)
    nib.save(image, path)
    return path


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize(
    ("shape", "voxel_mm", "sidecar", "has_slice_dim"),
    [
        ((8, 8, 8), (2, 2, 2), DICOM_ORIENTATION, False),
        ((8, 8, 8), (2, 2, 2), {}, True),
        ((6, 8, 9), (2, 2, 2), {"SliceTiming": [0] * 9}, False),
        ((6, 8, 9), (2, 2, 3), {}, False),
        ((6, 8, 9), (2.5, 2.5, 2), {}, False),
        ((8, 8, 5), (2, 2, 2), {}, False),
    ],
)
def test_infer_slice_axis_reoriented_image_returns_acquired_axis(
    tmp_path, order, shape, voxel_mm, sidecar, has_slice_dim
):
    expected = order.index(2)
    slice_dim = expected if has_slice_dim else None
    path = write_image(tmp_path / "dwi.nii", shape, voxel_mm, order, slice_dim)
    assert infer_slice_axis(ImageFile(path, sidecar)) == expected


@pytest.mark.parametrize(
    ("shape", "sidecar", "expected"),
    [
        ((5, 9, 7), {}, 2),  # cropped
        ((9, 6, 6), {}, 2),  # a rectangular field of view
        ((8, 8, 5), {"SliceEncodingDirection": "j-"}, 1),
        ((9, 5, 7), {"PhaseEncodingDirection": "k-"}, 1),
        ((8, 8, 5), {"ImageOrientationPatientDICOM": "n/a", "SliceTiming": [0, 1]}, 2),
        ((8, 8, 5), {"ImageOrientationPatientDICOM": [0, 1, 0, 0, 0, -1]}, 2),  # resampled
    ],
)
def test_infer_slice_axis_isotropic_image_follows_sidecar_or_last_axis(
    tmp_path, shape, sidecar, expected
):
    path = write_image(tmp_path / "dwi.nii", shape, (2, 2, 2))
    assert infer_slice_axis(ImageFile(path, sidecar)) == expected


def test_list_phase_encodings_reoriented_image_returns_in_plane_axes(tmp_path):
    path = write_image(tmp_path / "bold.nii", (8, 8, 5), (3, 3, 4), order=(2, 0, 1))
    assert [encoding.axis for encoding in list_phase_encodings(ImageFile(path, {}))] == [1, 2]
