"""Location of an atlas's regions in the template, and validation of its space and laterality."""

import logging

import numpy as np
import pandas as pd
from nibabel.affines import apply_affine
from scipy import ndimage

from bids_app.atlases.reference_segmentation import read_reference_table
from bids_app.atlases.sources import AtlasSource
from bids_app.errors import UnusableDataError
from bids_app.imaging.volume import Volume

MIN_HEMISPHERE_FRACTION = 0.9  # of a region's volume; a majority suffices if its name agrees
MIN_LOBE_FRACTION = 0.3  # a region with less reference overlap is white matter or a ventricle
MIN_BRAIN_FRACTION = 0.7  # some atlases extend a few millimeters beyond the template's mask
MAX_SWAPPED_FRACTION = 0.2  # an L or R in a few names may not denote a hemisphere

log = logging.getLogger(__name__)


def describe_regions(table: pd.DataFrame, labels: Volume, reference: Volume) -> pd.DataFrame:
    """Add each region's `hemisphere`, centroid `x y z` and `lobe`; unknown values are empty."""
    is_labeled = labels.data > 0
    coordinates = apply_affine(labels.voxel_to_world, np.argwhere(is_labeled))
    points = pd.DataFrame(coordinates, columns=[*"xyz"])
    regions, indices = labels.data[is_labeled], table["index"].to_numpy()
    is_right = np.sign(points["x"]) / 2 + 0.5  # 0.5 on the midline
    right_fraction = is_right.groupby(regions).mean().reindex(indices).to_numpy()
    hemispheres = np.select([right_fraction > 0.5, right_fraction < 0.5], ["R", "L"], "")
    is_lateralized = np.maximum(right_fraction, 1 - right_fraction) >= MIN_HEMISPHERE_FRACTION
    is_lateralized |= hemispheres == _parse_hemispheres(table)

    reference_labels = _sample_labeled_voxels(reference, labels)
    lobes = read_reference_table()["lobe"].astype("category").reindex(reference_labels)
    counts = lobes.groupby(regions).value_counts().unstack()
    has_lobe = counts.sum(axis=1) >= MIN_LOBE_FRACTION * points.groupby(regions).size()
    centroids = points.groupby(regions).mean().round(2)
    centroids["lobe"] = counts.idxmax(axis=1).astype(str).where(has_lobe, "")
    table = table.assign(hemisphere=np.where(is_lateralized, hemispheres, ""))
    return table.join(centroids, on="index").fillna({"lobe": ""})


def check_placement(
    source: AtlasSource, table: pd.DataFrame, labels: Volume, template: Volume
) -> None:
    """Raise if an atlas is not in its stated space, or has left and right swapped."""
    image_path, table_path = source.files[:2]
    in_brain = _sample_labeled_voxels(template, labels) > 0
    if in_brain.sum() <= MIN_BRAIN_FRACTION * len(in_brain):
        raise UnusableDataError(
            f"{1 - MIN_BRAIN_FRACTION:.0%} or more of {image_path} is outside the brain of "
            f"{source.space}. Check its header and --atlas-space."
        )
    named_hemispheres = _parse_hemispheres(table)
    is_lateralized = (named_hemispheres != "") & (table["hemisphere"] != "")
    swapped = table["name"][is_lateralized & (named_hemispheres != table["hemisphere"])].tolist()
    message = (
        f"{len(swapped)} regions are in the opposite hemisphere to their names in {table_path}: "
        f"{swapped[:3]}."
    )
    if len(swapped) > MAX_SWAPPED_FRACTION * is_lateralized.sum():
        raise UnusableDataError(f"{message} Correct the table, or the header of {image_path.name}.")
    if swapped:
        log.warning(message)


def _sample_labeled_voxels(image: Volume, labels: Volume) -> np.ndarray:
    """Return the nearest value of `image` at each nonzero voxel of `labels`."""
    to_image = np.linalg.inv(image.voxel_to_world) @ labels.voxel_to_world
    voxels = apply_affine(to_image, np.argwhere(labels.data > 0))
    return ndimage.map_coordinates(image.data, voxels.T, order=0)


def _parse_hemispheres(table: pd.DataFrame) -> np.ndarray:
    left, right = (
        table["name"].str.contains(rf"(?<![a-z\d])(?:{pattern})(?![a-z\d])", case=False)
        for pattern in ("l|lh|left", "r|rh|right")
    )
    return np.select([left & ~right, right & ~left], ["L", "R"], "")
