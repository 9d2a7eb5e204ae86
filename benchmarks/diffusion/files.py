"""Write diffusion series in the formats of a DICOM converter."""

import nibabel as nib
import numpy as np

from bids_app.io.scans import DwiScan, DwiSeries, ImageFile


def compute_fsl_bvecs(directions, voxel_to_world):
    """Return (3, volumes) components along the voxel axes, x negated in neurological order."""
    axes = voxel_to_world[:3, :3] / np.linalg.norm(voxel_to_world[:3, :3], axis=0)
    vectors = axes.T @ directions.T
    if np.linalg.det(axes) > 0:
        vectors[0] *= -1
    return vectors


def write_series(stem, data, voxel_to_world, gradients, metadata=None, fieldmap=None):
    """Write (volumes, x, y, z) `data` with FSL's tables."""
    image, bval, bvec = (stem.with_suffix(suffix) for suffix in (".nii", ".bval", ".bvec"))
    stem.parent.mkdir(parents=True, exist_ok=True)
    nib.Nifti1Image(np.moveaxis(data, 0, 3), voxel_to_world).to_filename(image)
    np.savetxt(bval, gradients.bvals[None], "%g")
    np.savetxt(bvec, compute_fsl_bvecs(gradients.directions, voxel_to_world), "%.6f")
    return DwiSeries(
        image=ImageFile(image, metadata or {}), bval=bval, bvec=bvec, fieldmap=fieldmap
    )


def make_dwi_scan(*series, space=None):
    return DwiScan(name="sub-01", series=series, space=space)
