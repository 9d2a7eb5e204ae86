"""The files of `group/` shared by all analyses: quality metrics and stacked connectomes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.sessions import Connectome, count_missing_regions
from bids_app.io.connectomes.runs import StageRunKey
from bids_app.io.connectomes.selection import RunSelection, get_failure_reason
from bids_app.io.files import write_atomically, write_json
from bids_app.io.names import get_participant_id, parse_ids
from bids_app.io.outputs import get_sidecar_path
from bids_app.io.tables import write_table

QUALITY = "One row per scan: its processing status, inclusion and quality metrics."
STACK_DESCRIPTION = (
    "fc (Pearson's r) and sc (in the input's units), each (scans, regions, regions), NaN where "
    "missing; participant_id and session_id of each scan; the names of the regions."
)
HARMONIZED_DESCRIPTION = (
    "fc (Pearson's r), harmonized across sites by ComBat on Fisher's z, with the effects of the "
    "covariates preserved; participant_id and session_id of each scan; the names of the regions. "
    "For export: it was fitted on all scans, so do not cross-validate on it."
)


def tabulate_quality(
    selection: RunSelection,
    connectomes: Sequence[Connectome],
    exclusion_reasons: dict[StageRunKey, str],
) -> pd.DataFrame:
    """Build the quality table, with one row per scan and stage.

    Parameters
    ----------
    selection : RunSelection
        The selected runs, and connectomap's records.
    connectomes : sequence of Connectome
        The runs that were read.
    exclusion_reasons : dict
        The reason for each excluded run, by stage and name.
    """
    metrics = {key: record.result.metrics for key, record in selection.records.items()}
    for run in connectomes:
        counts = {"missing_regions": count_missing_regions(run.matrix)}
        metrics[run.stage, run.name] = run.metrics | counts
    sources = {run.key: run.path.name for run in selection.runs}
    rows = []
    keys = {*metrics, *exclusion_reasons}
    for key in sorted(keys, key=lambda key: (get_participant_id(key[1]), key)):
        (stage, name), record = key, selection.records.get(key)
        row = dict(zip(("participant_id", "session_id"), parse_ids(name), strict=True)) | {
            "stage": stage,
            "name": name,
            "status": record.status if record else "done" if key in metrics else None,
            "verdict": record and str(record.result.status),
            "reason": exclusion_reasons.get(key) or (record and get_failure_reason(record)) or None,
            "included": key not in exclusion_reasons,
            "source": sources.get(key),
        }
        rows.append(row | metrics.get(key, {}))
    return pd.DataFrame(rows)


def write_quality(root: Path, quality: pd.DataFrame, provenance: dict[str, Any]) -> None:
    """Write the quality table."""
    path = root / "group" / "quality.tsv"
    write_json(get_sidecar_path(path), {"Description": QUALITY} | provenance)
    write_table(path, quality)


def stack_connectomes(cohort: Cohort) -> dict[str, Any]:
    """Collect the connectomes and identifiers of a cohort.

    Parameters
    ----------
    cohort : Cohort
        The scans of an analysis.

    Returns
    -------
    dict of list
        `regions`, and for each scan its `participant_id`, `session_id` and `fc` of shape
        (n_regions, n_regions). If any scan has SC, also `sc`, which is NaN for the other scans.
    """
    ids = cohort.table[["participant_id", "session_id"]].fillna("n/a")
    arrays: dict[str, Any] = {name: ids[name].tolist() for name in ids}
    arrays["regions"] = cohort.region_names
    arrays["fc"] = [scan.fc for scan in cohort.scans]
    if cohort.has_sc.any():
        missing = np.full_like(cohort.scans[0].fc, np.nan)
        arrays["sc"] = [missing if scan.sc is None else scan.sc for scan in cohort.scans]
    return arrays


def write_stack(root: Path, cohort: Cohort, provenance: dict[str, Any]) -> None:
    """Write all scans' FC and SC to one `.npz` file, uncompressed since floats compress poorly."""
    path = root / "group" / f"atlas-{cohort.atlas}_connectomes.npz"
    _write_stack_file(path, cohort, {"Description": STACK_DESCRIPTION} | provenance)


def write_harmonized_stack(analysis: Path, cohort: Cohort, provenance: dict[str, Any]) -> None:
    """Write the harmonized FC of `cohort` to the directory `analysis`, like `write_stack`."""
    path = analysis / f"atlas-{cohort.atlas}_desc-combat_connectomes.npz"
    _write_stack_file(path, cohort, {"Description": HARMONIZED_DESCRIPTION} | provenance)


def _write_stack_file(path: Path, cohort: Cohort, metadata: dict[str, Any]) -> None:
    write_json(get_sidecar_path(path), metadata)
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **stack_connectomes(cohort))
