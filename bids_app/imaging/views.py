"""Coordinates of the report slices. Images sampled at them can be overlaid."""

import numpy as np
import torch
from torch import Tensor

from bids_app.imaging.sampling import transform_points
from bids_app.imaging.volume import Volume

SLICE_PIXELS = 144
FOV_SCALE = 1.1
# Each view: horizontal world axis, vertical world axis, slice position as a fraction of the brain.
# Records store no layout: a change needs a new view count in `reports._drawing.slices.LAYOUTS`.
VIEWS = [
    *((0, 1, fraction) for fraction in (0.22, 0.33, 0.45, 0.56, 0.68, 0.8)),
    *((0, 2, fraction) for fraction in (0.28, 0.52, 0.72)),
    *((1, 2, fraction) for fraction in (0.2, 0.46, 0.68)),
]


def compute_slice_coordinates(mask: Volume, device: torch.device | str = "cpu") -> Tensor:
    """Return the world coordinates of the axial, coronal and sagittal `VIEWS` through `mask`.

    The shape is (views, rows, columns, 3). Row 0 is the top, and the brain's left is on the left.
    """
    voxels = torch.as_tensor(np.argwhere(mask.data[::2, ::2, ::2]) * 2.0)
    mask_points = transform_points(mask.voxel_to_world, voxels)
    low, high = mask_points.amin(0), mask_points.amax(0)
    offsets = torch.linspace(-0.5, 0.5, SLICE_PIXELS) * FOV_SCALE * (high - low).max()
    points = ((low + high) / 2).repeat(len(VIEWS), SLICE_PIXELS, SLICE_PIXELS, 1)
    for view, (horizontal, vertical, fraction) in zip(points, VIEWS, strict=True):
        normal = 3 - horizontal - vertical
        view[..., horizontal] += offsets
        view[..., vertical] -= offsets[:, None]
        view[..., normal] = low[normal] + fraction * (high - low)[normal]
    return points.to(device, torch.float32)
