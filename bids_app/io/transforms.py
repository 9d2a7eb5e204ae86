"""Transforms in ITK's formats, which ANTs and nitransforms apply. ITK's world is LPS+.

As in fMRIPrep, a file named `from-A_to-B_mode-image` resamples images of A into B, and so maps
points of B to A.
"""

from pathlib import Path

import h5py
import numpy as np
from nibabel.affines import from_matvec

from bids_app.imaging.registration.normalization import Normalization
from bids_app.imaging.volume import Volume
from bids_app.io.files import require_file, write_atomically, write_text

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # also its inverse
RAS_TO_LPS_SIGNS = np.array([-1, -1, 1], np.float32)
AFFINE_TYPE, WARP_TYPE = "AffineTransform_float_3_3", "DisplacementFieldTransform_float_3_3"
COMPOSITE_TYPE = "CompositeTransform_float_3_3"

Step = np.ndarray | Volume  # a 4 x 4 matrix, or (x, y, z, 3) displacements in mm


def write_affine(path: Path, fixed_to_moving: np.ndarray) -> None:
    """Write an affine transform as ITK text.

    Parameters
    ----------
    path : Path
        The output file.
    fixed_to_moving : ndarray of shape (4, 4)
        Maps RAS+ world coordinates of the fixed image to those of the moving image, and so
        resamples the moving image on the fixed grid.
    """
    parameters = " ".join(f"{value:.10g}" for value in _encode_step(fixed_to_moving)[1])
    write_text(
        path,
        "#Insight Transform File V1.0\n#Transform 0\n"
        f"Transform: {AFFINE_TYPE}\nParameters: {parameters}\nFixedParameters: 0 0 0\n",
    )


def write_normalization(to_template: Path, from_template: Path, mapping: Normalization) -> None:
    """Write a spatial normalization as two ITK composite transforms.

    Parameters
    ----------
    to_template, from_template : Path
        The `.h5` files that resample images to and from the template.
    mapping : Normalization
        The affine and, optionally, the displacement fields.
    """
    # ITK applies the last step of a composite first.
    _write_composite(to_template, [mapping.affine, mapping.warp_from_template])
    _write_composite(from_template, [mapping.warp_to_template, np.linalg.inv(mapping.affine)])


def read_normalization(to_template: Path, from_template: Path) -> Normalization:
    """Read the output of `write_normalization`."""
    with (
        h5py.File(require_file(to_template)) as forward_file,
        h5py.File(require_file(from_template)) as inverse_file,
    ):
        values = forward_file["TransformGroup/1/TransformParameters"][:].astype(float)
        affine = RAS_TO_LPS @ from_matvec(values[:9].reshape(3, 3), values[9:]) @ RAS_TO_LPS
        if "TransformGroup/2" not in forward_file:
            return Normalization(affine)
        warp_to_template = _read_warp(inverse_file["TransformGroup/1"])
        return Normalization(affine, warp_to_template, _read_warp(forward_file["TransformGroup/2"]))


def _write_composite(path: Path, steps: list[Step | None]) -> None:
    with (
        write_atomically(path) as temporary_path,
        h5py.File(temporary_path, "w", locking=False) as file,
    ):
        string_dtype = h5py.string_dtype("ascii")
        file["TransformGroup/0/TransformType"] = np.array([COMPOSITE_TYPE], string_dtype)
        for number, step in enumerate((step for step in steps if step is not None), 1):
            transform_type, parameters, fixed_parameters = _encode_step(step)
            group = file.create_group(f"TransformGroup/{number}")
            group["TransformType"] = np.array([transform_type], string_dtype)
            group["TransformParameters"] = parameters.astype(np.float32)
            group["TransformFixedParameters"] = fixed_parameters


def _encode_step(step: Step) -> tuple[str, np.ndarray, np.ndarray]:
    if isinstance(step, np.ndarray):
        matrix = RAS_TO_LPS @ step @ RAS_TO_LPS
        return AFFINE_TYPE, np.append(matrix[:3, :3], matrix[:3, 3]), np.zeros(3)
    grid = RAS_TO_LPS @ step.voxel_to_world
    directions = (grid[:3, :3] / step.voxel_mm).ravel()
    fixed_parameters = np.concatenate([step.data.shape[:3], grid[:3, 3], step.voxel_mm, directions])
    return WARP_TYPE, (step.data * RAS_TO_LPS_SIGNS).transpose(2, 1, 0, 3).ravel(), fixed_parameters


def _read_warp(group: h5py.Group) -> Volume:
    shape, origin, voxel_mm, *directions = group["TransformFixedParameters"][:].reshape(-1, 3)
    parameters = group["TransformParameters"][:]
    vectors = parameters.reshape(*shape[::-1].astype(int), 3) * RAS_TO_LPS_SIGNS
    grid = RAS_TO_LPS @ from_matvec(np.array(directions) * voxel_mm, origin)
    return Volume(np.ascontiguousarray(vectors.transpose(2, 1, 0, 3)), grid)
