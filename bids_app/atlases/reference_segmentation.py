"""The reference segmentation of a template, used to describe and fit any atlas."""

import numpy as np
import pandas as pd

from bids_app.atlases.parcellations import (
    FIRST_AAL_CEREBELLUM,
    read_desikan_killiany,
    resample_to_grid,
)
from bids_app.atlases.sources import find_atlas
from bids_app.imaging.volume import Volume
from bids_app.io.images import read_volume
from bids_app.statistics.networks import LOBE_PATTERNS, STRUCTURE_PATTERNS, match_patterns

# The lobes of Desikan et al., with the cingulate separate.
CORTICAL_LOBES = ("frontal", "parietal", "temporal", "occipital", "cingulate", "insula")


def read_reference_table() -> pd.DataFrame:
    """Return the `label` and `lobe` of each value of the reference segmentation."""
    table = pd.read_csv(find_atlas("DK82").files[1], index_col="id")[["label"]]
    table.loc[len(table) + 1] = "cerebellum"
    lobes = match_patterns(table["label"], STRUCTURE_PATTERNS | LOBE_PATTERNS)
    return table.assign(lobe=lobes.astype(str))


def build_reference_segmentation() -> Volume:
    """Return Desikan-Killiany with its brainstem, and AAL's cerebellum, in MNI152NLin2009cAsym."""
    image_path, _, field_path = find_atlas("DK82").files
    volume = read_desikan_killiany(image_path, field_path)
    aal_labels = resample_to_grid(read_volume(find_atlas("HOAAL132").files[2]), volume)
    labels = volume.data.astype(np.int32)
    labels[(aal_labels >= FIRST_AAL_CEREBELLUM) & (labels == 0)] = len(read_reference_table())
    return volume.with_data(labels)
