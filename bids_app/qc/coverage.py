"""Quality checks of a scan's coverage of the atlas regions."""

from collections.abc import Sequence

import numpy as np

from bids_app.qc.checks import QCCheck, QCStatus

MAX_LISTED_REGIONS = 6
MAX_MISSING_FRACTION = 0.5


def check_coverage(
    atlas_name: str, region_names: Sequence[str], coverage_mask: np.ndarray
) -> QCCheck:
    """Warn of regions outside `coverage_mask`, and list the first `MAX_LISTED_REGIONS`.

    Parameters
    ----------
    atlas_name : str
    region_names : sequence of str
    coverage_mask : ndarray of bool, shape (regions,)
        The regions that have a signal.

    Returns
    -------
    QCCheck
    """
    missing = np.array(region_names)[~coverage_mask].tolist()
    if not missing:
        return QCCheck("Coverage", QCStatus.PASS, f"The scan covers every region of {atlas_name}.")
    names = ", ".join(missing[:MAX_LISTED_REGIONS])
    if len(missing) > MAX_LISTED_REGIONS:
        names += " and others"
    reason = (
        f"{len(missing)} of {len(coverage_mask)} regions of {atlas_name} are n/a (outside the "
        f"field of view, signal dropout or lesion): {names}."
    )
    return QCCheck("Coverage", QCStatus.CHECK, reason)


def check_region_loss(masks_by_atlas: dict[str, np.ndarray]) -> QCCheck | None:
    """Return a failed check if most regions of every atlas are missing, else None."""
    if any((~mask).mean() <= MAX_MISSING_FRACTION for mask in masks_by_atlas.values()):
        return None
    counts = ", ".join(
        f"{(~mask).sum()} of {len(mask)} regions of {name}" for name, mask in masks_by_atlas.items()
    )
    reason = (
        f"Most regions have no signal: {counts}. Check the field of view and the image's affine. "
        "For a partial-brain acquisition, pass an --atlas of the regions that it covers, or lower "
        "--min-coverage."
    )
    return QCCheck("Coverage", QCStatus.FAIL, reason)
