"""Streaming writer of 4D NIfTI files that may not fit in memory."""

from collections.abc import Iterable
from pathlib import Path

import nibabel as nib
import numpy as np
from nibabel.openers import Opener

from bids_app.imaging.volume import Volume
from bids_app.io.files import write_atomically


def write_series(
    path: Path, volumes: Iterable[np.ndarray], length: int, grid: Volume, repetition_time: float
) -> None:
    """Write a 4D image as float32, one volume at a time.

    Parameters
    ----------
    path : Path
        The output file.
    volumes : iterable of ndarray
        Arrays of shape (x, y, z).
    length : int
        Number of volumes.
    grid : Volume
        Defines the shape and the voxel-to-world affine.
    repetition_time : float
        In seconds.
    """
    header = nib.Nifti1Header()
    header.set_data_shape((*grid.data.shape, length))
    header.set_qform(grid.voxel_to_world, code="aligned")
    header.set_sform(grid.voxel_to_world, code="aligned")
    header.set_zooms((*grid.voxel_mm, repetition_time))
    header.set_xyzt_units("mm", "sec")
    with write_atomically(path) as temporary_path, Opener(str(temporary_path), "wb") as file:
        header.write_to(file)
        for volume in volumes:
            file.write(volume.astype(np.float32).tobytes(order="F"))
