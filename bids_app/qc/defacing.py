"""Face masking of the image slices that are stored for reports."""

from torch import Tensor

from bids_app.imaging.grids import resample_to_voxel_size
from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.volume import Volume

BORDER_MM = 3.0  # with the smoothing kernel, up to twice this is shown around the brain


def compute_defacing_mask(brain_mask: Volume, points: Tensor) -> Tensor:
    """Return which points are in or next to the brain, which excludes the face.

    Parameters
    ----------
    brain_mask : Volume
    points : Tensor of shape (..., 3)
        World coordinates in mm.

    Returns
    -------
    Tensor of bool, shape (...)
    """
    return sample_volume(resample_to_voxel_size(brain_mask, BORDER_MM), points) > 0.05
