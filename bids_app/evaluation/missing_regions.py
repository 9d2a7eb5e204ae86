"""Selection of the regions common to a cohort, and of the runs that cover them."""

from collections.abc import Sequence

import numpy as np

from bids_app.evaluation.sessions import Connectome

MAX_MISSING_SCAN_FRACTION = 0.1  # a region that more scans lack is dropped for all
MIN_REGION_FRACTION = 0.8  # of the shared regions; a run with fewer is excluded


def get_missing_mask(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Return the mask of each FC matrix's missing regions, (n_matrices, n_regions)."""
    return np.isnan([matrix.diagonal() for matrix in matrices])


def select_shared_regions(missing_mask: np.ndarray) -> np.ndarray:
    """Select the regions to analyze.

    Scans with under half the median region count are ignored, since they are excluded anyway. A
    region that a single scan lacks is retained. If the missing regions are scattered, the threshold
    is raised to retain at least half of the regions that the majority of scans have.

    Parameters
    ----------
    missing_mask : ndarray of shape (n_scans, n_regions)

    Returns
    -------
    region_mask : ndarray of shape (n_regions,)
    """
    region_counts = (~missing_mask).sum(axis=1)
    counted_scans = missing_mask[2 * region_counts >= np.median(region_counts)]
    missing_counts = counted_scans.sum(axis=0)
    minority_counts = missing_counts[2 * missing_counts <= len(counted_scans)]
    median_count = np.median(minority_counts if minority_counts.size else missing_counts)
    max_count = max(MAX_MISSING_SCAN_FRACTION * len(counted_scans), median_count, 1)
    return (missing_counts <= max_count) & (missing_counts < len(counted_scans))


def find_incomplete_runs(
    runs: Sequence[Connectome], region_mask: np.ndarray | None = None
) -> dict[tuple[str, str], str]:
    """Return the reason to exclude each BOLD run with too few regions, by its stage and name.

    `region_mask` marks the required regions; by default, those that the runs share. A run with no
    region at all is left to `find_low_quality_runs`.
    """
    runs = [run for run in runs if run.stage == "func" and not np.isnan(run.matrix).all()]
    if not runs:
        return {}
    missing_mask = get_missing_mask([run.matrix for run in runs])
    if region_mask is None:
        region_mask = select_shared_regions(missing_mask)
    region_counts, required_count = (~missing_mask[:, region_mask]).sum(axis=1), region_mask.sum()
    return {
        (run.stage, run.name): (
            f"Only {count} of the analysis's {required_count} regions have a signal; "
            f"{MIN_REGION_FRACTION:.0%} are required."
        )
        for run, count in zip(runs, region_counts, strict=True)
        if count < MIN_REGION_FRACTION * required_count
    }
