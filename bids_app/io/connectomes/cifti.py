"""Parcellated CIFTI files, XCP-D's default output. nibabel is imported only to read one."""

from pathlib import Path

import numpy as np

from bids_app.errors import MissingInputError

CIFTI_EXTENSIONS = (".ptseries.nii", ".pconn.nii")
PLACEHOLDER_STEP = 1.0  # written by Connectome Workbench and XCP-D if the TR is unknown


def read_parcellated_cifti(path: Path) -> tuple[tuple[str, ...], np.ndarray, float | None]:
    """Read a `.ptseries.nii` or `.pconn.nii` file.

    Returns
    -------
    names : tuple of str
        The parcels' names.
    values : (volumes, parcels) or (parcels, parcels) ndarray
    repetition_time : float or None
        The step of a time series in seconds, unless it is the placeholder.

    Raises
    ------
    ValueError
        If the file is damaged, or its axes are not those of its extension.
    """
    try:
        from nibabel import cifti2
    except ImportError as error:
        raise MissingInputError(f"Reading {path} requires nibabel. Install it.") from error

    try:
        image = cifti2.Cifti2Image.from_filename(path, mmap=False)
        row_axis, column_axis = (image.header.get_axis(index) for index in (0, 1))
        values = np.ascontiguousarray(image.get_fdata(dtype=np.float32))
    except Exception as error:  # nibabel's header, XML and I/O errors share no base class
        raise ValueError(f"it is not valid CIFTI-2 ({error})") from error

    is_series = path.name.endswith(".ptseries.nii")
    expected_row_axis = cifti2.SeriesAxis if is_series else cifti2.ParcelsAxis
    has_parcel_columns = isinstance(column_axis, cifti2.ParcelsAxis)
    if not (has_parcel_columns and isinstance(row_axis, expected_row_axis)):
        raise ValueError(f"its axes are {type(row_axis).__name__} and {type(column_axis).__name__}")
    names = tuple(map(str, column_axis.name))
    if isinstance(row_axis, cifti2.SeriesAxis):
        has_step = row_axis.unit == "SECOND" and row_axis.step not in (0, PLACEHOLDER_STEP)
        return names, values, float(row_axis.step) if has_step else None
    if tuple(row_axis.name) != names:
        raise ValueError("its rows and columns are different parcels")
    return names, values, None
