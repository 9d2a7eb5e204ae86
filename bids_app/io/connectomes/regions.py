"""The region table of a cohort, and alignment of each file's regions to it."""

import re
from collections import Counter
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.errors import InvalidDatasetError, UnusableDataError
from bids_app.io.connectomes.matrices import (
    LabeledArray,
    get_name_indices,
    remove_configuration_hash,
)
from bids_app.io.tables import find_column, read_table

REGION_COLUMNS = ["index", "name", "hemisphere", "x", "y", "z", "lobe", "network"]
NUMERIC_COLUMNS = ["index", "x", "y", "z"]
# connectomap's column, then XCP-D's.
NETWORK_COLUMNS = ("network", "network_label", "community", "community_yeo")
# Locations of an atlas table: connectomap's, then those of XCP-D and QSIRecon releases.
TABLE_PATTERNS = (
    "atlas-{0}_dseg.tsv",
    "atlases/atlas-{0}/atlas-{0}_*dseg.tsv",
    "sourcedata/atlases/tpl-*/tpl-*_atlas-{0}_*dseg.tsv",
)
IMAGE_PATTERNS = tuple(re.sub(r"\*?dseg.tsv", "*dseg.nii.gz", name) for name in TABLE_PATTERNS)


def find_atlas_image(roots: list[Path], atlas: str) -> Path | None:
    """Return the template-space label image stored next to the table of `atlas`, if any."""
    return _find_first_match(roots, IMAGE_PATTERNS, atlas)


def read_atlas_table(roots: list[Path], atlas: str) -> pd.DataFrame:
    """Read the first table of `atlas` in the datasets; it is empty if there is none."""
    if not (path := _find_first_match(roots, TABLE_PATTERNS, atlas)):
        return pd.DataFrame(columns=["index"])
    table = read_table(path).rename(columns=remove_configuration_hash)
    if not find_column(table, "index"):
        raise InvalidDatasetError(f"{path} has no column index. Add each region's label value.")
    spellings = {find_column(table, name): name for name in [*REGION_COLUMNS, "label"]}
    table = table.rename(columns=spellings)
    if column := find_network_column(table):
        table["network"] = table[column]
    return table


def find_network_column(table: pd.DataFrame) -> str | None:
    """Return the column of an atlas table that names each region's network, if there is one."""
    return next(filter(None, (find_column(table, name) for name in NETWORK_COLUMNS)), None)


def get_cifti_labels(atlas_table: pd.DataFrame) -> dict[str, str]:
    """Return the `label` of each CIFTI parcel name, where XCP-D's atlas table has both."""
    for column in ("cifti_label", "label_7network"):
        if {column, "label"} <= set(atlas_table.columns):
            labels = atlas_table["label"]
            return dict(zip(atlas_table[column].fillna(labels), labels, strict=True))
    return {}


def resolve_region_table(files: list[LabeledArray], atlas_table: pd.DataFrame) -> pd.DataFrame:
    """Return the regions that most files name, in the order of `atlas_table` if it fits them."""
    name_lists = [file.names for file in files if not _is_numbered(file.names)]
    names = Counter(name_lists or [file.names for file in files]).most_common(1)[0][0]
    table = atlas_table
    if len(table) > len(names):
        table = table[table["index"] != "0"]
    for column in (name for name in ("label", "name") if name in table):
        is_distinct = table[column].nunique() == len(table) == len(names)
        if is_distinct and (set(table[column]) == set(names) or not name_lists):
            regions = table.assign(name=table[column]).reindex(columns=REGION_COLUMNS)
            for name in NUMERIC_COLUMNS:
                regions[name] = pd.to_numeric(regions[name], errors="coerce")
            return (regions if name_lists else regions.sort_values("index")).reset_index(drop=True)
    return pd.DataFrame({"name": names}).reindex(columns=REGION_COLUMNS)


def align_regions(file: LabeledArray, names: tuple[str, ...], square: bool) -> LabeledArray:
    """Reorder a file's regions to match `names`; raise if they are different regions.

    Regions numbered from 0, as by giga_connectome, are matched by position if none is missing.

    Parameters
    ----------
    file : LabeledArray
        A matrix or regional signals.
    names : tuple[str, ...]
        Region names in the required order.
    square : bool
        Whether to reorder the rows as well as the columns.
    """
    if file.names == names:
        return file
    if set(file.names) == set(names):
        indices = get_name_indices(file.names, names)
    elif _is_numbered(file.names) and len(file.names) == len(names):
        indices = np.argsort(list(map(int, file.names)))
    else:
        unmatched_names = ", ".join(sorted(set(file.names) ^ set(names))[:4])
        raise UnusableDataError(
            f"{file.path} is on another atlas than the analysis: it has {len(file.names)} "
            f"regions, {len(names)} are expected, and the unmatched names include "
            f"{unmatched_names}. Regenerate it with the same atlas, or exclude the scan with "
            "--exclude."
        )
    values = file.values[indices] if square else file.values
    return replace(file, names=names, values=np.ascontiguousarray(values[:, indices]))


def _is_numbered(names: tuple[str, ...]) -> bool:
    return names[0].isdigit() and set(names) == set(map(str, range(len(names))))


def _find_first_match(roots: list[Path], patterns: tuple[str, ...], atlas: str) -> Path | None:
    matches = (root.glob(pattern.format(atlas)) for root in roots for pattern in patterns)
    return next(chain.from_iterable(map(sorted, matches)), None)
