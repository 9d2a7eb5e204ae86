"""Readers and writers of NIfTI images."""

import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from bids_app.errors import UnusableDataError
from bids_app.imaging.overflow import correct_int16_overflow
from bids_app.imaging.volume import Series, Volume
from bids_app.io.files import require_file, write_atomically

MAX_VOLUME_VOXELS = 640**3  # a head at 0.4 mm
MAX_SERIES_VOXELS = 10**10  # 5,000 volumes of a head at 1.6 mm
# Names of images that are signed by definition. Phase also wraps, as overflowed integers do.
SIGNED_IMAGE_PATTERN = re.compile(r"_part-(phase|real|imag)_|_(phase(diff|1|2)?|fieldmap)\.")

log = logging.getLogger(__name__)


def open_series(path: Path) -> Series:
    """Validate an image's header and return a series whose voxels are read on demand.

    NaN is read as 0, and uint16 intensities that were stored as int16 are read as unsigned.

    Parameters
    ----------
    path : Path
        A 3D or 4D NIfTI file.

    Returns
    -------
    Series
        Its `read(start, stop)` returns float32 data of shape (n_volumes, x, y, z).
    """
    with _translate_read_errors(path):
        image: Any = nib.load(require_file(path), mmap=False, keep_file_open=True)
    _check_header(path, image)
    shape, volume_count = image.shape[:3], int(np.prod(image.shape[3:]))
    voxels = image.dataobj.reshape((*shape, volume_count)) if image.ndim != 4 else image.dataobj
    # With an intercept, the writer chose to use the negative half of the integer range.
    may_overflow = image.dataobj.inter == 0 and not SIGNED_IMAGE_PATTERN.search(path.name)
    is_overflow_logged = False

    def read_volumes(start: int, stop: int) -> np.ndarray:
        nonlocal is_overflow_logged
        data = np.empty((min(stop, volume_count) - start, *shape), np.float32)
        # One volume at a time, so that nibabel's scaling stays in the cache.
        with _translate_read_errors(path):
            for index, volume in enumerate(data, start):
                volume[...] = voxels[..., index]
                volume[~np.isfinite(volume)] = 0
                overflowed = may_overflow and correct_int16_overflow(volume, image.dataobj.slope)
                if overflowed and not is_overflow_logged:
                    log.warning("%s: negative values from int16 overflow are read as uint16.", path)
                    is_overflow_logged = True
        return data

    return Series(read_volumes, volume_count, shape, image.affine)


def read_volume(path: Path) -> Volume:
    """Read an image with a single volume, as float32."""
    series = open_series(path)
    if series.volume_count != 1:
        raise UnusableDataError(
            f"{path} has {series.volume_count} volumes. Provide a single volume."
        )
    return Volume(series.read(0, 1)[0], series.voxel_to_world)


def read_derivative_volume(path: Path) -> Volume:
    """Read an image that `write_volume` wrote, in its stored data type and without a copy."""
    with _translate_read_errors(path):
        image: Any = nib.load(require_file(path), mmap=False)
        return Volume(np.asarray(image.dataobj), image.affine)


def write_volume(path: Path, volume: Volume, repetition_time: float | None = None) -> None:
    """Write a NIfTI image atomically, in the data type of `volume` (uint8 for a mask).

    Parameters
    ----------
    path : Path
        The output file.
    volume : Volume
        Data of shape (x, y, z) or (x, y, z, n_volumes).
    repetition_time : float, optional
        In seconds, for 4D data.
    """
    data = volume.data.astype(np.uint8) if volume.data.dtype == bool else volume.data
    image = nib.Nifti1Image(data, volume.voxel_to_world)
    image.set_qform(volume.voxel_to_world, code="aligned")
    image.header.set_xyzt_units("mm", "sec")
    if repetition_time:
        image.header.set_zooms((*volume.voxel_mm, repetition_time))
    with write_atomically(path) as temporary_path:
        image.to_filename(temporary_path)


def _check_header(path: Path, image: nib.Nifti1Image) -> None:
    if not isinstance(image, nib.Nifti1Pair) or image.get_data_dtype().kind not in "uif":
        raise UnusableDataError(f"{path} is not a NIfTI image of real numbers. Convert it to one.")
    if image.header["qform_code"] == 0 and image.header["sform_code"] == 0:
        raise UnusableDataError(
            f"{path} has neither a qform nor an sform, so left and right are unknown. Convert it "
            "again from DICOM."
        )
    if image.ndim < 3 or min(image.shape) < 1 or not abs(np.linalg.det(image.affine)) > 0:
        raise UnusableDataError(
            f"{path} is not a 3D or 4D image with an invertible affine (its shape is "
            f"{image.shape}). Convert it again from DICOM."
        )
    size = np.array(image.shape, float)
    if size[:3].prod() > MAX_VOLUME_VOXELS or size.prod() > MAX_SERIES_VOXELS:
        raise UnusableDataError(
            f"{path} has shape {image.shape}, which exceeds the limits of {MAX_VOLUME_VOXELS:,} "
            f"voxels per volume and {MAX_SERIES_VOXELS:,} per series. Check its header, or "
            "resample it."
        )


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, ValueError, zlib.error, ImageFileError, HeaderDataError) as error:
        raise UnusableDataError(
            f"{path} is empty, truncated or not NIfTI ({error}). Copy or convert it again."
        ) from error
