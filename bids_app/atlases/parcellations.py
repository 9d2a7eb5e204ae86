"""Reading of an atlas in its source space: a label image and a region table."""

import logging
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import ndimage

from bids_app.atlases.sources import AtlasSource
from bids_app.atlases.symmetric import resample_from_symmetric
from bids_app.errors import InvalidDatasetError, UnusableDataError
from bids_app.imaging.volume import Volume
from bids_app.io.connectomes.regions import find_network_column
from bids_app.io.images import open_series, read_volume
from bids_app.io.tables import parse_numbers, read_table

MAX_INDEX = 2**24  # images are read as float32, which represents every integer up to this
MAX_REGIONS = 5000
# BIDS's column names, then those of XCP-D's and abagen's tables.
COLUMNS = (("index", "name"), ("index", "label"), ("id", "name"), ("id", "label"))
HARVARD_OXFORD_PERCENT = 25  # the usual threshold of its maximum-probability map
BILATERAL_PATTERN = "Frontal_Medial|Subcallosal|_Cingulate_Gyrus|Precuneous"
FIRST_AAL_CEREBELLUM = 9001

log = logging.getLogger(__name__)


def read_parcellation(source: AtlasSource) -> tuple[Volume, pd.DataFrame]:
    """Return the labels, and a table with `index`, unique `name`s and any `network`, by index."""
    if source.name == "DK82":
        return _read_dk82(*source.files)
    if source.name == "HOAAL132":
        return _read_hoaal132(*source.files)
    return _read_image_and_table(*source.files)


def _read_image_and_table(image_path: Path, table_path: Path) -> tuple[Volume, pd.DataFrame]:
    volume, regions = read_volume(image_path), _read_regions(table_path)
    rounded = np.rint(volume.data)
    _check_index_range(image_path, rounded.max())
    if np.abs(volume.data - rounded).max() > 0.01 or rounded.min() < 0:
        raise UnusableDataError(
            f"{image_path} contains negative or non-integer values. Provide a label image, and "
            "resample labels only by nearest neighbor."
        )
    present_indices = set(np.unique(rounded).astype(int).tolist()) - {0}
    if not present_indices:
        raise UnusableDataError(f"{image_path} contains no region: every voxel is 0.")
    if unlisted_indices := sorted(present_indices - set(regions["index"])):
        raise UnusableDataError(
            f"{table_path} has no row for {len(unlisted_indices)} of the values in "
            f"{image_path.name}, such as {unlisted_indices[:5]}. Add the missing rows, and check "
            "that the indices are not off by one."
        )
    if absent_names := regions["name"][~regions["index"].isin(present_indices)].tolist():
        log.warning(
            "%s has no voxel of %s, which will be n/a.", image_path.name, ", ".join(absent_names)
        )
    return volume.with_data(rounded.astype(np.int32)), regions


def _read_regions(path: Path) -> pd.DataFrame:
    regions = _read_columns(path)
    regions["index"] = parse_numbers(regions["index"], path)
    regions = regions[regions["index"] != 0].sort_values("index", ignore_index=True)
    indices = regions["index"]
    _check_index_range(path, indices.max())
    if (indices % 1 != 0).any() or (indices < 0).any() or not indices.is_unique:
        raise UnusableDataError(f"{path} must give each region a unique positive integer index.")
    if len(regions) > MAX_REGIONS:
        raise UnusableDataError(f"{path} has over {MAX_REGIONS} regions. Use a coarser atlas.")
    regions = regions.astype({"index": int}).fillna({"name": "region"})
    is_duplicate = regions["name"].duplicated(keep=False) | (regions["name"] == "Node")
    regions.loc[is_duplicate, "name"] += "_" + regions["index"].astype(str)
    return regions


def _check_index_range(path: Path, max_index: float) -> None:
    if max_index >= MAX_INDEX:
        raise UnusableDataError(
            f"{path} has region indices up to {max_index:.3g}, which is too large: the maximum is "
            f"{MAX_INDEX - 1}. Renumber the regions from 1, in both the image and its table."
        )


def _read_columns(path: Path) -> pd.DataFrame:
    errors = []
    for columns in COLUMNS:
        try:
            table = read_table(path, columns)
        except InvalidDatasetError as error:
            errors.append(error)
            continue
        regions = table[list(columns)].set_axis(["index", "name"], axis=1)
        if column := find_network_column(table):
            regions["network"] = table[column].fillna("")
        return regions
    raise errors[0]


@cache
def read_desikan_killiany(image_path: Path, field_path: Path) -> Volume:
    """Return abagen's labels, with the brainstem, in MNI152NLin2009cAsym."""
    labels = resample_from_symmetric(read_volume(image_path), field_path)
    return labels.with_data(labels.data.astype(np.uint8))


def _read_dk82(image_path: Path, table_path: Path, field_path: Path) -> tuple[Volume, pd.DataFrame]:
    rows = pd.read_csv(table_path).query("label != 'brainstem'")
    volume = read_desikan_killiany(image_path, field_path)
    labels = np.where(volume.data <= len(rows), volume.data, 0).astype(np.int32)
    names = rows["hemisphere"] + "_" + rows["label"]
    return volume.with_data(labels), pd.DataFrame({"index": rows["id"], "name": names})


def _read_hoaal132(
    image_path: Path, table_path: Path, aal_image_path: Path, aal_table_path: Path
) -> tuple[Volume, pd.DataFrame]:
    map_names = pd.read_csv(table_path)["name"]
    bilateral_names = map_names.str.replace("^(Left|Right)_", "", regex=True)
    map_names = map_names.mask(map_names.str.contains(BILATERAL_PATTERN), bilateral_names)
    names = [name for name in map_names.unique() if "Lateral_Ventric" not in name]
    probabilities = open_series(image_path)
    labels = np.zeros(probabilities.shape, np.int32)
    max_probability = np.full(probabilities.shape, HARVARD_OXFORD_PERCENT - 0.5, np.float32)
    for index, name in enumerate(map_names):
        probability = probabilities.read(index, index + 1)[0]
        labels[probability > max_probability] = names.index(name) + 1 if name in names else 0
        np.maximum(max_probability, probability, out=max_probability)

    cerebellum = pd.read_csv(aal_table_path).query(f"index >= {FIRST_AAL_CEREBELLUM}")
    index_lookup = np.zeros(cerebellum["index"].max() + 1, np.int32)
    index_lookup[cerebellum["index"]] = len(names) + 1 + np.arange(len(cerebellum))
    volume = Volume(labels, probabilities.voxel_to_world)
    cerebellar_labels = index_lookup[resample_to_grid(read_volume(aal_image_path), volume)]
    names += cerebellum["name"].tolist()
    table = pd.DataFrame({"index": range(1, len(names) + 1), "name": names})
    return volume.with_data(np.where(labels > 0, labels, cerebellar_labels)), table


def resample_to_grid(labels: Volume, grid: Volume) -> np.ndarray:
    """Resample `labels` to `grid` by nearest neighbor, without importing torch."""
    to_labels = np.linalg.inv(labels.voxel_to_world) @ grid.voxel_to_world
    return ndimage.affine_transform(labels.data, to_labels, 0, grid.data.shape, np.int32, order=0)
