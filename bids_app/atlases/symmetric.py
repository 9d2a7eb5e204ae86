"""Resample labels from ICBM 2009a symmetric, the space of abagen's atlas, to the default template.

Both templates are fixed, so their registration is stored with the package and no run repeats it.
`python -m bids_app.atlases.spaces` regenerates that file.
"""

from pathlib import Path

import numpy as np
from scipy import ndimage
from threadpoolctl import threadpool_limits

from bids_app.imaging.volume import Volume
from bids_app.io.files import read_arrays

MNI_2009A_SYMMETRIC = "MNI152NLin2009aSym"
SYMMETRIC_T1W = "nilearn/datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
SYMMETRIC_FIELD_PATH = Path(__file__).with_name("symmetric_field.npz")
NODE_SPACING_MM = 4
DISPLACEMENT_UNIT_MM = 0.1


def resample_from_symmetric(labels: Volume, field_path: Path = SYMMETRIC_FIELD_PATH) -> Volume:
    """Resample labels to MNI152NLin2009cAsym at 1 mm, by nearest neighbor.

    Parameters
    ----------
    labels : Volume
        Labels in ICBM 2009a symmetric.
    field_path : Path
        An `.npz` file. `displacement`, of shape (3, x, y, z) and in `DISPLACEMENT_UNIT_MM`, maps
        points of the asymmetric template to the symmetric one. Its nodes lie on RAS axes,
        `NODE_SPACING_MM` apart, and the first is at `origin_mm`.
    """
    field = read_arrays(field_path)
    node_counts = field["displacement"].shape[1:]
    node_voxels = np.indices(node_counts) * NODE_SPACING_MM
    nodes = node_voxels + field["displacement"] * DISPLACEMENT_UNIT_MM
    voxel_to_world = np.eye(4)
    voxel_to_world[:3, 3] = field["origin_mm"]
    to_labels = np.linalg.inv(labels.voxel_to_world) @ voxel_to_world
    # BLAS rounds differently with several threads, which would move voxels between regions.
    with threadpool_limits(1):
        nodes = np.tensordot(to_labels[:3, :3], nodes, 1) + to_labels[:3, 3, None, None, None]
        coordinates = nodes.astype(np.float32)
        for node_count in node_counts:  # each product upsamples axis 1 and moves it to the end
            coordinates = np.tensordot(coordinates, _build_upsampling_matrix(node_count), (1, 1))
    data = ndimage.map_coordinates(labels.data, coordinates, np.int32, 0, "grid-constant")
    return Volume(data, voxel_to_world)


def _build_upsampling_matrix(node_count: int) -> np.ndarray:
    """Return the (voxels, nodes) weights of linear interpolation along one axis."""
    positions = np.arange((node_count - 1) * NODE_SPACING_MM + 1) / NODE_SPACING_MM
    return (1 - np.abs(positions[:, None] - np.arange(node_count))).clip(0).astype(np.float32)
