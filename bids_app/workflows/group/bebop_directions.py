"""The arrows that a cohort shares, tested against surrogates of its scans."""

import logging
from typing import Any

import numpy as np

from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.nuisance import has_site_groups
from bids_app.io.analyses import AnalysisDirectory
from bids_app.models.bebop.pooling import SURROGATE_COUNT, pool_directions
from bids_app.models.scans import Run
from bids_app.settings import GroupSettings
from bids_app.statistics.directions import MIN_ASYMMETRY_PROBABILITY, infer_directions
from bids_app.statistics.networks import assign_networks

# Hemodynamic saturation can reverse the pooled moments. The direction network allows for it, but in
# larger atlases its mean map partly restates FC, and would contradict correct arrows.
MAX_REGIONS_FOR_MAP_CHECK = 15
DESCRIPTION = (
    "Direction between {nodes}, pooled over all participants, beside that of phase-randomized "
    "surrogates. p_fwe tests the excess, family-wise over regions and networks together."
)

log = logging.getLogger(__name__)


def write_directions(
    cohort: Cohort, mean_map: np.ndarray, settings: GroupSettings, directory: AnalysisDirectory
) -> dict[str, Any]:
    """Write `directions.tsv` and `network_directions.tsv`; return the methods text's parameters.

    `mean_map`, (n_regions, n_regions), is the mean of the scans' direction maps.
    """
    checks_map = len(mean_map) <= MAX_REGIONS_FOR_MAP_CHECK
    participants = cohort.participant_indices
    _, first_scans = np.unique(participants, return_index=True)
    participant_runs: list[list[Run]] = [[] for _ in first_scans]
    for participant, scan in zip(participants, cohort.scans, strict=True):
        participant_runs[participant] += scan.runs
    families = cohort.individual_indices if has_site_groups(cohort) else cohort.groups

    result = infer_directions(
        pool_directions(participant_runs, settings.random_seed),
        cohort.region_names,
        assign_networks(cohort.regions),
        families[first_scans],
        settings.permutations,
        settings.random_seed,
        required_signs=mean_map if checks_map else None,
    )
    if result.skip_reason:
        log.warning("BEBOP's directions were not tested. %s", result.skip_reason)
    directory.write_table("directions", result.regions, DESCRIPTION.format(nodes="regions"))
    directory.write_table(
        "network_directions", result.networks, DESCRIPTION.format(nodes="networks")
    )
    return {
        "surrogates": SURROGATE_COUNT,
        "min_asymmetry_probability": MIN_ASYMMETRY_PROBABILITY,
        "checks_map": checks_map,
        "connected_pairs": result.connected_pair_count,
        "network_pairs": len(result.networks),
        "permutations": 0 if result.skip_reason else settings.permutations,
        "skip_reason": result.skip_reason,
    }
