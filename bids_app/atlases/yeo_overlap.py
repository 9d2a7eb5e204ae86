"""Rebuild the table of Yeo's networks: `python -m bids_app.atlases.yeo_overlap [SCHAEFER]`.

`SCHAEFER` is the name or path of a Schaefer atlas with 7 networks; the default is `Schaefer400`.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from bids_app.atlases.atlas import Atlas, load_atlas
from bids_app.atlases.parcellations import resample_to_grid
from bids_app.atlases.sources import BUILT_IN_ATLASES, find_atlas
from bids_app.atlases.templates import MNI_6
from bids_app.statistics.networks import STRUCTURE_PATTERNS, YEO_TABLE_PATH, match_patterns


def compute_network_overlap(atlas: Atlas, reference: Atlas) -> pd.DataFrame:
    """Return the `network` of `reference` that overlaps each cortical region of `atlas` most.

    `overlap` is that network's fraction of the region's voxels that are in any network.
    """
    region_mask = atlas.labels.data > 0
    parcels = resample_to_grid(reference.labels, atlas.labels)[region_mask]
    networks = reference.table.set_index("index")["network"].astype("category").reindex(parcels)
    counts = networks.groupby(atlas.labels.data[region_mask]).value_counts().unstack()
    regions = atlas.table[match_patterns(atlas.table["name"], STRUCTURE_PATTERNS).isna()]
    counts = counts.loc[regions["index"]].set_index(regions["name"])
    overlap = counts.max(axis=1) / counts.sum(axis=1)
    return pd.DataFrame({"network": counts.idxmax(axis=1), "overlap": overlap.round(2)})


def write_yeo_table(schaefer: str = "Schaefer400") -> None:
    """Write the network of each cortical region of the built-in atlases to `YEO_TABLE_PATH`."""
    with TemporaryDirectory() as directory:
        reference, *atlases = (
            load_atlas(find_atlas(spec), MNI_6, Path(directory))
            for spec in (schaefer, *BUILT_IN_ATLASES)
        )
    tables = {atlas.name: compute_network_overlap(atlas, reference) for atlas in atlases}
    pd.concat(tables, names=["atlas"]).to_csv(YEO_TABLE_PATH, sep="\t")


if __name__ == "__main__":
    write_yeo_table(*sys.argv[1:])
