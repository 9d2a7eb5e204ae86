"""fMRIPrep's confounds tables: a reader for any version, and the sidecar of the current one."""

import re
from pathlib import Path

import pandas as pd

from bids_app.errors import InvalidDatasetError, MissingInputError
from bids_app.functional.strategies import MOTION_COLUMNS, SIGNAL_COLUMNS
from bids_app.io.files import read_json
from bids_app.io.outputs import get_sidecar_path
from bids_app.io.scans import BoldRun
from bids_app.io.tables import parse_numbers, read_table

NON_STEADY_PREFIX = "non_steady_state_outlier"
DERIVATIVE_COLUMNS = ("framewise_displacement", "dvars", "std_dvars")
# Keys are lowercase without underscores, so that they also match version 1.0's CamelCase.
CANONICAL_NAMES = {
    name.replace("_", ""): name for name in (*SIGNAL_COLUMNS, *DERIVATIVE_COLUMNS)
} | {
    "x": "trans_x",
    "y": "trans_y",
    "z": "trans_z",
    "non-stddvars": "dvars",
    "acompcor": "a_comp_cor_",
    "wcompcor": "w_comp_cor_",
    "ccompcor": "c_comp_cor_",
    "nonsteadystateoutlier": NON_STEADY_PREFIX,
}
PREFIX_BY_MASK = {"WM": "w_comp_cor_", "CSF": "c_comp_cor_"}


def read_confounds(run: BoldRun, volume_count: int) -> pd.DataFrame:
    """Read the motion, tissue, CompCor and non-steady-state columns of a preprocessed run.

    Parameters
    ----------
    run : BoldRun
        A run that fMRIPrep preprocessed.
    volume_count : int
        Number of volumes of the image, which the table must match.

    Returns
    -------
    DataFrame of shape (volume_count, n_confounds)
        Only the first row may contain NaN.
    """
    image, path = run.echoes[0].path, run.confounds
    if path is None:
        raise MissingInputError(
            f"{image} has no desc-confounds_timeseries.tsv in its directory, so its head motion "
            "is unknown. Copy that file too; fMRIPrep writes it only at --level full."
        )
    text = read_table(path)
    if len(text) != volume_count:
        raise InvalidDatasetError(
            f"{path} has {len(text)} rows, but {image.name} has {volume_count} volumes. If "
            "volumes were removed from either, use the original files and --dummy-scans."
        )
    names = _map_column_names(list(text), path)
    table = pd.DataFrame({new: parse_numbers(text[old], path) for old, new in names.items()})
    table = table.dropna(axis=1, how="all")  # fMRIPrep writes n/a for an empty tissue mask
    incomplete_columns = [name for name in table if table[name][1:].isna().any()]
    absent_columns = [name for name in MOTION_COLUMNS if name not in table]
    if missing_columns := absent_columns + incomplete_columns:
        raise InvalidDatasetError(
            f"{path} lacks values of {', '.join(missing_columns[:6])}. Restore fMRIPrep's "
            "original table."
        )
    return table


def describe_components(confounds: pd.DataFrame) -> dict[str, dict[str, object]]:
    """Return fMRIPrep's sidecar entries of the CompCor columns, by which nilearn selects them."""
    return {
        name: {"Method": "aCompCor", "Mask": mask, "Retained": True}
        for mask, prefix in (PREFIX_BY_MASK | {"combined": "a_comp_cor_"}).items()
        for name in confounds
        if name.startswith(prefix)
    }


def _map_column_names(columns: list[str], path: Path) -> dict[str, str]:
    """Map the supported columns to fMRIPrep's current names.

    In older versions, only the sidecar specifies the tissue of an `a_comp_cor` column.
    """
    metadata = read_json(get_sidecar_path(path)) if get_sidecar_path(path).exists() else {}
    families: dict[str, dict[int, str]] = {}
    names = {}
    for column in columns:
        match = re.fullmatch(r"(\D+)(\d*)", column.lower().replace("_", ""))
        if not match or not (name := CANONICAL_NAMES.get(match[1])):
            continue
        if match[2]:
            family = PREFIX_BY_MASK.get(metadata.get(column, {}).get("Mask"), name)
            families.setdefault(family, {})[int(match[2])] = column
        else:
            names[column] = name
    for family, members in families.items():
        names |= {members[old]: f"{family}{new:02}" for new, old in enumerate(sorted(members))}
    return names
