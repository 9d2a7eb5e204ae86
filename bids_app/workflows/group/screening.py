"""Missing regions and near-duplicate scans, both of which could leak the target to a model."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.duplicates import build_signature_index, find_duplicate_pairs
from bids_app.evaluation.missing_regions import (
    MAX_MISSING_SCAN_FRACTION,
    MIN_REGION_FRACTION,
    get_missing_mask,
    select_shared_regions,
)
from bids_app.io.analyses import AnalysisDirectory
from bids_app.io.saved_models import match_training_scans
from bids_app.reports.glossary import format_count, format_list

MAX_LOGGED_REGIONS = 5

log = logging.getLogger(__name__)


def tabulate_region_coverage(cohort: Cohort) -> pd.DataFrame:
    """Return the cohort's regions, with their `missing_scans` and whether they are `shared`."""
    if not cohort.has_fc.any():
        return cohort.regions.assign(missing_scans=0, shared=True)
    missing_mask = get_missing_mask([scan.fc for scan in cohort.scans])
    return cohort.regions.assign(
        missing_scans=missing_mask.sum(axis=0), shared=select_shared_regions(missing_mask)
    )


def drop_unshared_regions(cohort: Cohort, region_coverage: pd.DataFrame) -> Cohort:
    """Return the cohort without the regions that `region_coverage` does not mark as `shared`."""
    if dropped_names := list(region_coverage["name"][~region_coverage["shared"]]):
        log.warning(
            "Dropped %d of %d regions (%s) for all scans, as missing in over %.0f%% of them. See "
            "region_coverage.tsv.",
            len(dropped_names),
            len(region_coverage),
            format_list(dropped_names, max_items=MAX_LOGGED_REGIONS),
            100 * MAX_MISSING_SCAN_FRACTION,
        )
    return cohort.select_regions(region_coverage["shared"].to_numpy())


def link_duplicates(cohort: Cohort) -> tuple[Cohort, pd.DataFrame]:
    """Put participants who share a near-duplicate scan in one group, and list the pairs."""
    pairs = np.empty((0, 2), int)
    if cohort.has_fc.any():
        pairs = find_duplicate_pairs(build_signature_index([scan.fc for scan in cohort.scans]))
    participants, names = cohort.participant_indices, cohort.table["name"].to_numpy()
    pairs = pairs[participants[pairs[:, 0]] != participants[pairs[:, 1]]]
    duplicates = pd.DataFrame(
        {"name": names[pairs[:, 1]], "duplicate_of": names[pairs[:, 0]], "found_in": "cohort"}
    )
    if not len(pairs):
        return cohort, duplicates
    log.warning(
        "Found %s of near-duplicate scans under different participant IDs, such as %s and %s. "
        "Each pair stays in one fold and is permuted as one unit. See duplicates.tsv.",
        format_count(len(pairs), "pair"),
        *names[pairs[0]],
    )
    return cohort.link_scans(pairs), duplicates


def tabulate_training_matches(cohort: Cohort, source: AnalysisDirectory) -> pd.DataFrame:
    """Return the rows of `duplicates.tsv` for scans that match the training set of `source`."""
    matches = match_training_scans(cohort.scans, source).drop(columns="fc_hash")
    matches = cohort.table[["name"]].join(matches).dropna(subset="found_in")
    if len(matches):
        log.warning(
            "%d scans are near-duplicates of training scans, or belong to training participants. "
            "Each is predicted by the fold that held its participant out, and is not scored. See "
            "duplicates.tsv.",
            len(matches),
        )
    return matches


def write_screening(
    cohort: Cohort,
    region_coverage: pd.DataFrame,
    duplicates: pd.DataFrame,
    analysis: AnalysisDirectory,
) -> dict[str, Any]:
    """Write the tables of region coverage and near-duplicates; return the methods text's values."""
    analysis.write_table(
        "region_coverage",
        region_coverage.assign(included=region_coverage["name"].isin(cohort.region_names)),
        "Every region of the atlas: the number of training scans that lack it, whether enough "
        "of them have it, and whether it is included in the analysis.",
    )
    analysis.write_table(
        "duplicates",
        duplicates,
        "Each scan whose FC nearly equals that of a scan of another participant in this cohort, "
        "or that matches a training scan or a training participant.",
    )
    return {
        "dropped_regions": len(region_coverage) - len(cohort.regions),
        "atlas_regions": len(region_coverage),
        "max_missing_scans": MAX_MISSING_SCAN_FRACTION,
        "min_regions": MIN_REGION_FRACTION,
        "near_duplicates": int((duplicates["found_in"] == "cohort").sum()),
    }
