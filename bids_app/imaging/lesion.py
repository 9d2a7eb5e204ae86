"""Registration and validation of lesion masks."""

import torch

from bids_app.imaging.grids import compute_volume_ml
from bids_app.imaging.registration.affine import register_affine
from bids_app.imaging.volume import Volume

MAX_LESION_FRACTION = 0.5  # of the brain mask; a larger lesion indicates an inverted mask
RESAMPLING_TOLERANCE_ML = 1.0  # resampling alone loses less than this


def register_lesion(
    lesion: Volume,
    source: tuple[Volume, Volume],
    target: tuple[Volume, Volume],
    device: torch.device | str = "cpu",
) -> Volume:
    """Transform a lesion mask rigidly between two T1w images of one participant.

    Parameters
    ----------
    lesion : Volume
        Mask in the world coordinates of `source`.
    source, target : tuple of (Volume, Volume)
        A T1w and its brain mask.
    device : torch.device or str
        Compute device.

    Returns
    -------
    Volume
        The same voxels, with an affine to the world coordinates of `target`.
    """
    fixed, moving = (head.with_data(head.data * mask.data) for head, mask in (source, target))
    source_to_target = register_affine(fixed, moving, dof=6, device=device).fixed_to_moving
    return Volume(lesion.data, source_to_target @ lesion.voxel_to_world)


def is_implausible_lesion(lesion: Volume, resampled: Volume, brain_mask: Volume) -> bool:
    """Return whether `lesion`, once `resampled`, covers most of the brain or is mostly off-grid."""
    retained_ml = compute_volume_ml(resampled)
    return bool(
        resampled.data[brain_mask.data].mean() > MAX_LESION_FRACTION
        or compute_volume_ml(lesion) - retained_ml > retained_ml + RESAMPLING_TOLERANCE_ML
    )
