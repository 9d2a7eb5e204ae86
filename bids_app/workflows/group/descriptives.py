"""Outputs that require no training: the sample, mean matrices and structural balance."""

import numpy as np

from bids_app.evaluation.balance import compare_balance, compute_balance
from bids_app.evaluation.cohort import ID_COLUMNS, Cohort
from bids_app.evaluation.confounds import compute_motion_correlation
from bids_app.evaluation.sessions import compute_mean_matrix
from bids_app.statistics.glm import SIGN_FLIP
from bids_app.statistics.networks import assign_networks
from bids_app.workflows.group.analysis_writer import AnalysisWriter
from bids_app.workflows.group.group_data import GroupData

MIN_DISTINCT_FD_COUNT = 3  # two values always correlate perfectly


def write_descriptives(data: GroupData, writer: AnalysisWriter) -> None:
    """Write the included and excluded scans, the regions, and the cohort's mean matrices."""
    cohort, directory, matrices = data.cohort, writer.directory, writer.matrices
    scans = cohort.table.reindex(
        columns=[*cohort.table.columns.drop("truth", errors="ignore"), "truth"]
    )
    scans["has_sc"] = cohort.has_sc
    scans = scans.join(cohort.covariates.drop(columns=scans.columns, errors="ignore"))
    directory.write_table(
        "scans", scans, "The analyzed scans, one for each participant and session."
    )
    excluded = data.excluded.sort_values(["participant_id", "name"])
    directory.write_table(
        "excluded", excluded, "The excluded participants, scans and runs, with the reasons."
    )
    regions = cohort.regions.assign(network=assign_networks(cohort.regions))
    directory.write_table("regions", regions, "The regions, in the order of every matrix.")
    writer.steps["selection"] = {
        "max_mean_fd_mm": writer.settings.max_mean_fd,
        "min_minutes": writer.settings.min_minutes,
        "pipelines": data.selection.pipelines,
        "sc_measure": data.selection.sc_measure,
        "is_sc_only": cohort.is_sc_only,
        "scan_count": len(cohort.scans),
        "motion_count": int(cohort.table["mean_fd"].count()),
        "duration_count": int(cohort.table["minutes"].count()),
    }
    if cohort.has_fc.any():
        matrices["mean_fc"] = compute_mean_matrix(
            (scan.fc for scan in cohort.scans), cohort.weights
        )
    sc_cohort = cohort if cohort.scans else data.full_cohort
    if sc_matrices := [scan.sc for scan in sc_cohort.scans if scan.sc is not None]:
        matrices["mean_sc"] = compute_mean_matrix(
            sc_matrices, sc_cohort.select(sc_cohort.has_sc).weights
        )
    if cohort.table["mean_fd"].nunique() >= MIN_DISTINCT_FD_COUNT:
        matrices["motion_fc"] = compute_motion_correlation(cohort)
    centroids = cohort.regions[["x", "y", "z"]].to_numpy(float)
    if np.isfinite(centroids).any():
        matrices["distance"] = np.linalg.norm(centroids[:, None] - centroids, axis=2)


def write_balance(cohort: Cohort, writer: AnalysisWriter) -> None:
    """Write each scan's balance, and its tests against the target."""
    balance = compute_balance(cohort)
    ids = cohort.table[ID_COLUMNS].assign(
        **{"class": cohort.table["truth"] if cohort.classes else None}
    )
    description = (
        "Simple paths of each order: the balanced fraction, and the balanced/unbalanced ratio."
    )
    writer.directory.write_table("balance_scans", ids.join(balance), description)
    settings = writer.settings
    tests = compare_balance(
        cohort,
        balance,
        settings.permutations,
        settings.random_seed,
        adjust_mean_fc=settings.adjust == "auto",
    )
    description = "Means of balance, and t-tests of each class against the first, or of the slope."
    writer.directory.write_table("balance", tests, description)
    terms = tests["adjusted_for"].dropna()
    writer.steps["balance"] = {
        "tested": bool(tests["p"].notna().any()),
        "adjusted_for": terms.iloc[0] if len(terms) else None,
        "permutations": settings.permutations if tests["p_fwe"].notna().any() else 0,
        "has_sign_flips": bool(tests["resampling"].eq(SIGN_FLIP).any()),
    }
