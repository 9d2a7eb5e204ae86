"""The head phantom from which all participants derive: the template brain with skull and scalp."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from scipy import ndimage

from bids_app.atlases import Atlas, find_atlas, load_atlas, load_template
from bids_app.imaging.sampling import build_world_grid, sample_volume
from bids_app.imaging.volume import Volume

TEMPLATE = "MNI152NLin2009cAsym"
VOXEL_MM = 2.0
CORNER_MM, SHAPE = (-96, -130, -96), (97, 115, 102)  # the template's brain, with room for a scalp
TISSUE_INTENSITIES = np.array([0.32, 0.74, 1.0])  # CSF, GM and WM intensity, relative to WM
LAYERS_MM = (0, 2, 4, 7, 9, 13, 15)  # from the brain, through CSF, skull and scalp, to the air
LAYERS_T1W = (0.2, 0.2, 0.1, 0.15, 0.8, 1.0, 0.0)
LAYERS_CSF = (1, 0.5, 0, 0, 0, 0, 0)


@dataclass(frozen=True)
class Phantom:
    """Maps on one grid in template space. Tissue maps are partial volume fractions."""

    t1w: Volume
    csf: Volume
    gray: Volume
    white: Volume
    labels: Volume


@cache
def load_dk82() -> Atlas:
    """Return the atlas that defines the ground-truth regions."""
    with tempfile.TemporaryDirectory() as directory:
        return load_atlas(find_atlas("DK82", None), TEMPLATE, Path(directory))


def get_region_indices(names: Iterable[str]) -> list[int]:
    """Return the row indices of the named regions in the atlas's table."""
    return list(map(load_dk82().names.index, names))


@cache
def build_phantom() -> Phantom:
    """Build the phantom. Tissue classes follow template intensity, and the atlas in deep nuclei."""
    voxel_to_world = np.diag([VOXEL_MM] * 3 + [1])
    voxel_to_world[:3, 3] = CORNER_MM
    grid = Volume(np.empty(SHAPE), voxel_to_world)
    points = build_world_grid(grid)
    t1w = sample_volume(load_template(TEMPLATE), points).numpy()
    labels = sample_volume(load_dk82().labels, points, "nearest").numpy()

    brain_mask = t1w > 0
    t1w /= np.percentile(t1w[brain_mask], 90)
    csf, gray, white = (
        np.interp(t1w, TISSUE_INTENSITIES, weights) * brain_mask for weights in np.eye(3)
    )
    nuclei_mask = np.isin(labels, load_dk82().table.query("lobe == 'subcortical'")["index"])
    gray, white = gray + white * nuclei_mask, white * ~nuclei_mask

    is_outside = ndimage.gaussian_filter(1.0 * brain_mask, 2) < 0.5
    distance_mm = ndimage.distance_transform_edt(is_outside, VOXEL_MM)
    t1w = np.where(brain_mask, t1w, np.interp(distance_mm, LAYERS_MM, LAYERS_T1W))
    csf = np.where(brain_mask, csf, np.interp(distance_mm, LAYERS_MM, LAYERS_CSF))
    maps = (t1w, csf, gray, white, labels)
    return Phantom(*(grid.with_data(data.astype(np.float32)) for data in maps))
