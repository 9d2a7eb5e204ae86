"""The voxel axes along which an echo-planar image was sliced and phase-encoded."""

from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np

from bids_app.io.images import open_series
from bids_app.io.scans import AXIS_KEY, ImageFile

DIRECTIONS = ("i", "i-", "j", "j-", "k", "k-")
MIN_NORMAL_COSINE = 0.99  # a smaller value means that the image was rotated or resampled
VOXEL_SIZE_TOLERANCE = 0.02  # relative; smaller differences come from rounding the field of view


def get_phase_axis(source: ImageFile) -> int | None:
    """Return the sidecar's phase-encoding axis, or None if it has no valid one."""
    return _parse_axis(
        source.metadata.get("PhaseEncodingDirection") or source.metadata.get(AXIS_KEY)
    )


def infer_slice_axis(source: ImageFile) -> int:
    """Return the voxel axis along which the slices are stacked, also in a reoriented image.

    Without `SliceEncodingDirection`, each criterion narrows the candidate axes, unless it would
    leave none. The most reliable comes first. If several axes remain, the last is returned.

    Parameters
    ----------
    source : ImageFile
        A raw image and its sidecar metadata.

    Returns
    -------
    int
        0, 1 or 2.
    """
    if (axis := _parse_axis(source.metadata.get("SliceEncodingDirection"))) is not None:
        return axis
    series, axes = open_series(source.path), np.arange(3)
    shape, voxel_mm = np.array(series.shape), nib.affines.voxel_sizes(series.voxel_to_world)
    first, second = np.roll(axes, 1), np.roll(axes, 2)  # the in-plane axes of each candidate
    criteria = (
        axes == _find_dicom_normal_axis(source, series.voxel_to_world),
        shape == np.size(source.metadata.get("SliceTiming", ())),
        axes == read_slice_dim(source.path),
        axes != get_phase_axis(source),
        np.isclose(voxel_mm[first], voxel_mm[second], rtol=VOXEL_SIZE_TOLERANCE),
        (shape[first] == shape[second]) & (shape < shape[first]),
    )
    candidate_mask = np.ones(3, bool)
    for criterion in criteria:
        if (candidate_mask & criterion).any():
            candidate_mask &= criterion
    return int(axes[candidate_mask][-1])


def read_slice_dim(path: Path) -> int | None:
    """Return the slice axis in a NIfTI header, or None if it is not set."""
    header: Any = nib.load(path).header
    return header.get_dim_info()[2]


def _parse_axis(direction: Any) -> int | None:
    return "ijk".index(direction[0]) if direction in DIRECTIONS else None


def _find_dicom_normal_axis(source: ImageFile, voxel_to_world: np.ndarray) -> int | None:
    """Return the axis nearest to the DICOM slice normal, which reorientation does not change."""
    try:
        row, column = np.array(source.metadata["ImageOrientationPatientDICOM"], float).reshape(2, 3)
    except (KeyError, TypeError, ValueError):
        return None
    normal = np.cross(row, column) * [-1, -1, 1]  # from LPS+ to RAS+
    cosines = np.abs(normal @ voxel_to_world[:3, :3]) / nib.affines.voxel_sizes(voxel_to_world)
    return int(cosines.argmax()) if cosines.max() > MIN_NORMAL_COSINE else None
