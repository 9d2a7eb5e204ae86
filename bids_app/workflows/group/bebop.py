"""BEBOP at the group level: a directed map of every run, their reliability, and edge selection."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bids_app.errors import UnusableDataError
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.edges import RESAMPLE_COUNT, EdgeSelection, select_edges
from bids_app.evaluation.group_maps import average_maps, compute_group_maps
from bids_app.evaluation.nuisance import build_cohort_design
from bids_app.evaluation.reliability import compute_reliability
from bids_app.evaluation.sessions import correlate_time_series
from bids_app.io.analyses import AnalysisDirectory
from bids_app.models.bebop.dense import GATE_KEY
from bids_app.models.bebop.estimator import BEBOP
from bids_app.models.bebop.links import MIN_REGIONS, select_link_weights
from bids_app.models.bebop.readout import ACQUISITION_COVARIATES, compute_acquisition_covariates
from bids_app.models.bebop.signals import MIN_SAMPLES, SAMPLING_SECONDS
from bids_app.models.scans import Run, Scan, compute_participant_weights
from bids_app.progress import iterate_with_progress
from bids_app.settings import GroupSettings
from bids_app.statistics.permutations import DesignError
from bids_app.workflows.group.bebop_directions import write_directions
from bids_app.workflows.group.bebop_jobs import fit_bebop, map_runs

STRENGTH_DESCRIPTIONS = {
    "default": "Strength of the connection from row to column, scaled from 0 to 1.",
    "paper": "Distance from row to column (smaller is more similar), scaled from 0 to 1.",
}
DIRECTION_DESCRIPTION = "Antisymmetric; positive where the row drives the column."
CONFIDENCE_DESCRIPTION = "Probability that the direction's sign is correct; 0.5 means no evidence."

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BebopResult:
    """The network, the cohort's scans with their maps as `fc`, and the methods text's steps.

    `directions`, (n_scans, n_regions, n_regions), is the mean direction of each scan's runs, with
    NaN where there is none. It is None for the paper's network, which has no direction.
    """

    model: BEBOP
    scans: list[Scan]
    steps: dict[str, Any]
    directions: np.ndarray | None


def run_bebop(
    cohort: Cohort,
    settings: GroupSettings,
    directory: AnalysisDirectory,
    model: BEBOP | None = None,
) -> BebopResult:
    """Write each run's maps, their means and reliability, and the tested arrows and edges.

    Parameters
    ----------
    cohort : Cohort
    settings : GroupSettings
    directory : AnalysisDirectory
        The output analysis.
    model : BEBOP, optional
        A saved network. By default one is fitted, and edges are tested against the target.

    Returns
    -------
    BebopResult
    """
    tests_edges = cohort.target is not None and model is None
    if model is None:
        model = fit_bebop(cohort.scans, settings)
    maps = _write_maps(cohort, model, settings, directory)
    scans = [
        replace(scan, fc=strength) for scan, strength in zip(cohort.scans, maps[:, 0], strict=True)
    ]
    steps = {"bebop_maps": _describe_model(model, len(cohort.regions)), "bebop_reliability": {}}

    mapped_mask = np.isfinite(maps).any(axis=(1, 2, 3))
    if not mapped_mask.any():
        raise UnusableDataError(
            "BEBOP needs a run with two or more regions that vary, and at least "
            f"{MIN_SAMPLES * SAMPLING_SECONDS:g} s after censoring. Remove it from --models."
        )
    if unmapped_ids := list(cohort.table["participant_id"][~mapped_mask]):
        log.warning(
            "%d scans have no BEBOP map, such as one of %s. They are excluded from its means "
            "and edges, and their features are imputed in its predictions.",
            len(unmapped_ids),
            unmapped_ids[0],
        )
    cohort, (strengths, directions) = cohort.select(mapped_mask), maps[mapped_mask].swapaxes(0, 1)
    directory.write_arrays("bebop", compute_group_maps(cohort, strengths, directions))
    _write_reliability(cohort, strengths, directions, model, settings, directory)
    has_direction = model.preset != "paper"
    if has_direction:
        mean_map = average_maps(directions, compute_participant_weights(cohort.scans))
        steps["bebop_directions"] = write_directions(cohort, mean_map, settings, directory)
    if tests_edges:
        steps["bebop_edges"] = _write_edges(cohort, strengths, settings, directory)
    return BebopResult(model, scans, steps, maps[:, 1] if has_direction else None)


def _write_maps(
    cohort: Cohort, model: BEBOP, settings: GroupSettings, directory: AnalysisDirectory
) -> np.ndarray:
    """Write each run's maps; return the mean strength and direction of each scan's runs."""
    statistics = {
        "bebop": STRENGTH_DESCRIPTIONS[model.preset],
        "direction": DIRECTION_DESCRIPTION,
        "confidence": CONFIDENCE_DESCRIPTION,
    }
    region_count = len(cohort.regions)
    means = np.full((len(cohort.scans), 2, region_count, region_count), np.nan, np.float32)
    run_maps = map_runs(model, [run for scan in cohort.scans for run in scan.runs], settings)
    for mean, scan in zip(means, iterate_with_progress(cohort.scans, "BEBOP maps"), strict=True):
        runs = list(zip(scan.runs, run_maps, strict=False))  # consumes only this scan's maps
        for run, maps in runs:
            if np.isnan(maps.strength).all():
                log.warning("%s is too short or has too few regions for a BEBOP map.", run.name)
            for (stat, description), matrix in zip(statistics.items(), maps, strict=True):
                directory.write_map(
                    run.name, cohort.atlas, stat, matrix, cohort.region_names, description
                )
        if runs:
            mean[:] = average_maps(np.array([maps[:2] for _, maps in runs]), np.ones(len(runs)))
    return means


def _write_reliability(
    cohort: Cohort,
    strengths: np.ndarray,
    directions: np.ndarray,
    model: BEBOP,
    settings: GroupSettings,
    directory: AnalysisDirectory,
) -> None:
    def compute_measures(runs: list[Run]) -> dict[str, np.ndarray]:
        strength, direction, _ = map(np.array, zip(*map_runs(model, runs, settings), strict=True))
        fc = np.array([correlate_time_series(run.signals) for run in runs])
        return {"bebop": strength, "direction": direction, "pearson": fc}

    fc = np.array([scan.fc for scan in cohort.scans], np.float32)
    measures = {"bebop": strengths, "direction": directions, "pearson": fc}
    table = compute_reliability(
        cohort.participant_indices,
        [scan.runs[0] for scan in cohort.scans],
        measures,
        compute_measures,
    )
    directory.write_table(
        "reliability",
        table,
        "Split-half and between-session reliability of the maps, and of Pearson FC.",
    )


def _write_edges(
    cohort: Cohort, strengths: np.ndarray, settings: GroupSettings, directory: AnalysisDirectory
) -> dict[str, Any]:
    """Select edges, adjusted for the nuisance terms and for differences in acquisition."""
    timing = compute_acquisition_covariates(cohort.scans)
    adjusted_for: tuple[str, ...] = ()
    try:
        design = build_cohort_design(cohort, pd.DataFrame(timing, columns=ACQUISITION_COVARIATES))
    except DesignError as error:
        selection = EdgeSelection.from_skip_reason(str(error))
    else:
        adjusted_for = design.nuisance_terms
        selection = select_edges(
            cohort, strengths, design, settings.permutations, settings.random_seed
        )
    if selection.skip_reason:
        log.warning("BEBOP's edges were not tested. %s", selection.skip_reason)
    description = "The edges most associated with the target; p is family-wise."
    directory.write_table("edges", selection.table, description)
    return {
        "count": len(selection.table),
        "permutations": 0 if selection.skip_reason else settings.permutations,
        "resamples": RESAMPLE_COUNT,
        "has_sign_flips": selection.has_sign_flips,
        "adjusted_for": list(adjusted_for),
        "skip_reason": selection.skip_reason,
    }


def _describe_model(model: BEBOP, region_count: int) -> dict[str, Any]:
    description = {"preset": model.preset, "sampling_seconds": SAMPLING_SECONDS}
    if model.preset == "paper":
        training = {"epochs": len(model.history_), "trials": model.tune}
        return description | training | model.hyperparameters_ | model.accuracies_
    return description | {
        "has_dense_gate": GATE_KEY in model.weights_,
        "uses_link_network": region_count >= MIN_REGIONS
        and bool(select_link_weights(model.weights_)),
    }
