"""Assignment of regions to networks, and mean connectivity within and between networks."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.statistics.connectivity import EdgeFeatures
from bids_app.statistics.linalg import average_within

# Schaefer's names, as in "7Networks_LH_Vis_1", or "LH_Vis_1" in XCP-D's 4S atlases.
SCHAEFER_NAME = re.compile(
    r"(?:\d+Networks_)?[LR]H_((?:Vis|SomMot|DorsAttn|SalVentAttn|Limbic|Cont|Default|TempPar)"
    r"(?:[ABC]|Cent|Peri)?)_"
)
STRUCTURE_PATTERNS = {
    "cerebellum": r"cerebel|vermis|\bcrus\b|^(?:left|right) (?:i iv|vi{0,3}[ab]?|i?x)\b",
    "brainstem": r"brain ?stem|midbrain|\bpons\b|medulla",
    "subcortical": r"thalam|caudate|putamen|pallid|accumbens|amygdala|\bhippocampus|striatum"
    r"|diencephalon|ventral ?dc",
}
# The first match counts: "temporal occipital fusiform" is temporal, "occipital fusiform" is not.
LOBE_PATTERNS = {
    "cingulate": r"cingul|subcallosal",
    "insula": r"insula",
    "occipital": r"(?<!temporo)(?<!temporal )occipital|\bcune|calcarine|lingual",
    "temporal": r"temporal|heschl|planum|fusiform|parahippocamp|entorhinal|bankssts",
    "parietal": r"parietal|postcentral|precune|supramarginal|\bangular",
    "frontal": r"frontal|central|\bpars|motor area|juxtapositional|rolandic|rectus|olfactory",
}
YEO_TABLE_PATH = Path(__file__).with_name("yeo_networks.tsv")  # from atlases/yeo_overlap.py
MIN_MATCH_FRACTION = 0.9  # of the cortical names; fewer matches are coincidences
HEMISPHERE_WORDS = {"l": "l", "lh": "l", "left": "l", "r": "r", "rh": "r", "right": "r"}
OPTIONAL_WORDS = {"ctx", "cortex", "gyrus", "division", "part"}


@dataclass(frozen=True)
class NetworkFeatures:
    """`values` (scans, pairs), and the two network names of each pair; equal within a network."""

    values: np.ndarray
    pairs: list[tuple[str, str]]


def assign_networks(regions: pd.DataFrame) -> pd.Series:
    """Assign each region to a network.

    Parameters
    ----------
    regions : DataFrame
        With a column `name`, and optionally `network` and `lobe`.

    Returns
    -------
    Series
        The first that is known of: `network`; the network in a Schaefer name; the structure that
        the name denotes (cerebellum, brainstem or subcortical); Yeo's network of largest overlap,
        if the names are those of Desikan-Killiany or Harvard-Oxford; `lobe`; the lobe that the
        name denotes, if the names are anatomical. Otherwise NaN.

    Examples
    --------
    >>> names = ["ctx-lh-cuneus", "ctx-rh-precentral", "Left-Putamen"]
    >>> assign_networks(pd.DataFrame({"name": names})).tolist()
    ['Vis', 'SomMot', 'subcortical']
    """
    table = regions.reindex(columns=["name", "network", "lobe"]).reset_index(drop=True)
    table = table.astype("string").replace(["", "n/a"], pd.NA)
    names = table["name"].fillna("")
    networks = table["network"].fillna(names.str.extract(SCHAEFER_NAME, expand=False))
    networks = networks.fillna(match_patterns(names, STRUCTURE_PATTERNS))
    names = names[networks.isna()]
    networks = networks.fillna(_match_yeo_table(names)).fillna(table["lobe"])
    if _is_recognized(lobes := match_patterns(names, LOBE_PATTERNS)):
        networks = networks.fillna(lobes)
    return pd.Series(networks.to_numpy(object, na_value=np.nan), regions.index, object, "network")


def match_patterns(names: pd.Series, patterns: dict[str, str]) -> pd.Series:
    """Return the key of the first pattern found in each name, ignoring case and separators."""
    texts = (re.sub(r"[-_.\s]+", " ", name.lower()) for name in names.fillna(""))
    labels = [
        next((key for key in patterns if re.search(patterns[key], text)), None) for text in texts
    ]
    return pd.Series(labels, names.index, "string")


def average_networks(features: EdgeFeatures, networks: pd.Series) -> NetworkFeatures:
    """Average each scan's finite edge values within each network and between each pair.

    Networks are in order of first appearance. Regions without a network, and pairs without an
    edge, are omitted.

    Parameters
    ----------
    features : EdgeFeatures
    networks : Series of shape (regions,)
        From `assign_networks`.

    Returns
    -------
    NetworkFeatures
    """
    codes, names = pd.factorize(networks)
    endpoints = np.sort(codes[np.column_stack(features.edges)], axis=1)
    pairs, groups = np.unique(endpoints, axis=0, return_inverse=True)
    means = average_within(features.values.T, groups).T
    assigned_mask = pairs[:, 0] >= 0
    pair_names = [(names[first], names[second]) for first, second in pairs[assigned_mask]]
    return NetworkFeatures(means[:, assigned_mask], pair_names)


def _match_yeo_table(names: pd.Series) -> pd.Series:
    """Look up `names` in the one built-in atlas that they belong to; NA if there is none."""
    keys = [_normalize_name(name) for name in names]
    for lookup in _read_yeo_lookups():
        matches = [lookup.get(key, lookup.get(("", key[1]))) for key in keys]
        if _is_recognized(networks := pd.Series(matches, names.index, "string")):
            return networks
    return pd.Series(pd.NA, names.index, "string")


@cache
def _read_yeo_lookups() -> list[dict[tuple[str, str], str]]:
    return [
        dict(zip(map(_normalize_name, table["name"]), table["network"], strict=True))
        for _, table in pd.read_table(YEO_TABLE_PATH).groupby("atlas")
    ]


def _normalize_name(name: str) -> tuple[str, str]:
    """Return the hemisphere ("l", "r" or "") and the remaining words, without separators."""
    words = re.findall(r"[a-z\d]+", re.sub(r"\(.*\)", "", name.lower()))
    hemisphere = "".join(HEMISPHERE_WORDS.get(word, "") for word in words)
    return hemisphere, "".join(
        word for word in words if word not in HEMISPHERE_WORDS and word not in OPTIONAL_WORDS
    )


def _is_recognized(matches: pd.Series) -> bool:
    return bool(matches.count() >= MIN_MATCH_FRACTION * len(matches))
