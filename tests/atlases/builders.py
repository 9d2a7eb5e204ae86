"""A small user-supplied atlas in MNI space."""

import nibabel as nib
import numpy as np
from nibabel.affines import apply_affine, from_matvec

# The left motor cortex, the left lateral ventricle and the right putamen.
CENTERS = {3: (-40, -18, 58), 40: (-8, -6, 22), 1007: (26, 4, 0)}
TABLE = "index\tname\n0\tBackground\n3\tmotor L\n40\tfluid\n1007\tdeep R\n"


def write_atlas(directory, table=TABLE, stem="atlas-Mine_dseg"):
    """Write three spheres as floats in LAS orientation, and their table; return the image path."""
    affine = from_matvec(np.diag([-2.0, 2, 2]), [60, -40, -20])
    points = apply_affine(affine, np.indices((60, 40, 50)).transpose(1, 2, 3, 0))
    spheres = [
        (np.linalg.norm(points - center, axis=-1) < 5) * index for index, center in CENTERS.items()
    ]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / f"{stem}.tsv").write_text(table, encoding="utf-8", newline="")
    image = directory / f"{stem}.nii.gz"
    nib.Nifti1Image(sum(spheres).astype(np.float32) * (1 - 1e-7), affine).to_filename(image)
    return image
