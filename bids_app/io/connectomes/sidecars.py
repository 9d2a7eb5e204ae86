"""The sidecars and motion tables that describe a BOLD run's connectome."""

from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_app.errors import UnusableDataError
from bids_app.io.connectomes.matrices import remove_configuration_hash
from bids_app.io.connectomes.runs import DERIVATIVE_ENTITIES, RunFiles
from bids_app.io.description import PIPELINE_NAME
from bids_app.io.files import read_json
from bids_app.io.inheritance import iterate_candidates
from bids_app.io.names import parse_name

SIDECAR_ENDINGS = ("relmat.json", "conmat.json", "timeseries.json", "bold.json")
TABLE_ENDINGS = ("outliers.tsv", "motion.tsv", "qc.tsv", "qc.csv")


def find_associated_files(run: RunFiles, roots: list[Path]) -> list[Path]:
    """Return a run's sidecars and tables by precedence: from its dataset, then from `roots`."""
    if run.stage != "func":
        return []
    run_entities = parse_name(run.path.name)
    subdirectories = run.path.parts[len(run.root.parts) : -1]
    roots = [run.root] if run.pipeline == PIPELINE_NAME else [run.root, *roots]
    endings = SIDECAR_ENDINGS + TABLE_ENDINGS
    return [
        path
        for root in dict.fromkeys(roots)
        for path, entities in iterate_candidates(root, subdirectories, endings)
        if _is_associated(path.name, entities, run_entities, is_same_dataset=root == run.root)
    ]


def read_metadata(associated_paths: list[Path]) -> Mapping[str, Any]:
    """Merge the JSON sidecars among `associated_paths`; earlier ones take precedence."""
    sidecars = (read_json(path) for path in associated_paths if path.name.endswith(SIDECAR_ENDINGS))
    objects = (sidecar for sidecar in sidecars if isinstance(sidecar, dict))
    return ChainMap(*({k: v for k, v in sidecar.items() if v is not None} for sidecar in objects))


def read_column(
    associated_paths: list[Path], ending: str | tuple[str, ...], *columns: str
) -> np.ndarray | None:
    """Read the first of `columns` that the run's table with this ending has."""
    for path in (path for path in associated_paths if path.name.endswith(ending)):
        try:
            table = pd.read_csv(
                path,
                sep="," if path.suffix == ".csv" else "\t",
                usecols=lambda name: remove_configuration_hash(name) in columns,
                dtype=float,
            ).rename(columns=remove_configuration_hash)
        except (OSError, ValueError) as error:
            raise UnusableDataError(f"{path} cannot be read: {error}. Copy it again.") from error
        return next((table[name].to_numpy() for name in columns if name in table), None)
    return None


def _is_associated(
    name: str, entities: dict[str, str], run_entities: dict[str, str], is_same_dataset: bool
) -> bool:
    """Return whether the file `name` describes the connectome that has `run_entities`."""
    source, run_source = _get_source_entities(entities), _get_source_entities(run_entities)
    if name.endswith("bold.json"):  # acquisition metadata applies to any pipeline's output
        return source <= run_source
    if entities.get("hash") not in (None, run_entities.get("hash")):
        return False
    if name.endswith(TABLE_ENDINGS):  # never that of a concatenation
        return is_same_dataset and source == run_source
    has_same_denoising = entities.get("desc") in (None, run_entities.get("desc"))
    return is_same_dataset and has_same_denoising and source <= run_source


def _get_source_entities(entities: dict[str, str]) -> set[tuple[str, str]]:
    return {(key, label) for key, label in entities.items() if key not in DERIVATIVE_ENTITIES}
