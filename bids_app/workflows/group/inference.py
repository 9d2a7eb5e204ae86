"""Measures of each scan, and the tests of edges, networks and these measures against the target."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bids_app.device import select_device
from bids_app.evaluation.balance import build_mean_fc_terms
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.families import (
    Family,
    build_coupling_family,
    iterate_direction_families,
    iterate_edge_families,
    iterate_graph_families,
)
from bids_app.evaluation.inference import FamilyResult, fit_family, summarize_families
from bids_app.evaluation.scan_measures import ScanMeasures, measure_coupling, measure_graphs
from bids_app.models.bebop.readout import ACQUISITION_COVARIATES, compute_acquisition_covariates
from bids_app.resources import get_single_process_threads
from bids_app.statistics.contrasts import build_contrasts
from bids_app.statistics.glm import SIGN_FLIP
from bids_app.statistics.graph import DENSITIES
from bids_app.statistics.nbs import EXPONENTS, SCORE_WEIGHTS, THRESHOLD_STEP
from bids_app.statistics.networks import assign_networks
from bids_app.statistics.permutations import DesignError
from bids_app.workflows.group.analysis_writer import AnalysisWriter
from bids_app.workflows.group.group_data import GroupData

MEASURE_DESCRIPTIONS = {
    "graph_measures": "Graph measures of each scan and region. Rows with no region hold the "
    "whole-brain measures and the means over regions.",
    "coupling": "Spearman's correlation between each region's nonzero SC and its FC. Rows with no "
    "region hold the mean over regions.",
}
TESTS_DESCRIPTION = (
    "Linear-model tests of the target. estimate is class minus against, or the slope; with an "
    "interaction, its difference from the reference group's. FC is Fisher's z and SC is "
    "log(1 + count). Intervals are 95%, and not corrected. P-values are corrected within each "
    "family of summary.tsv."
)
SUMMARY_DESCRIPTION = (
    "Each family of tests. p is its smallest corrected p-value, and p_study is also corrected for "
    "the number of rows. detectable_effect is the median effect size with 80% power."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CohortMeasures:
    """The graph measures of FC and of SC, and their coupling."""

    graphs: list[ScanMeasures]
    coupling: ScanMeasures | None


def write_scan_measures(data: GroupData, writer: AnalysisWriter) -> CohortMeasures:
    """Measure every scan that passed quality control, on the regions of the analysis."""
    region_mask = data.full_cohort.regions["name"].isin(data.cohort.region_names)
    cohort = data.full_cohort.select_regions(region_mask.to_numpy())
    log.info("Computing the graph measures of %d scans.", len(cohort.scans))
    graphs = measure_graphs(cohort, get_single_process_threads(writer.settings))
    if graphs:
        table = pd.concat(graph.tabulate(cohort.region_names) for graph in graphs)
        writer.directory.write_table(
            "graph_measures", table, MEASURE_DESCRIPTIONS["graph_measures"]
        )
        networks = assign_networks(cohort.regions)
        writer.steps["graph_measures"] = {
            "measures": [graph.measure.upper() for graph in graphs],
            "densities": DENSITIES,
            "uses_networks": bool(networks.notna().all() and networks.nunique() > 1),
        }
    if coupling := measure_coupling(cohort):
        table = coupling.tabulate(cohort.region_names).drop(columns="measure")
        writer.directory.write_table("coupling", table, MEASURE_DESCRIPTIONS["coupling"])
        writer.steps["graph_coupling"] = {"scan_count": len(coupling.scans)}
    return CohortMeasures(graphs, coupling)


def write_inference(
    cohort: Cohort, measures: CohortMeasures, directions: np.ndarray | None, writer: AnalysisWriter
) -> None:
    """Write the tables of `statistics/`. A family that cannot be tested is skipped with its cause.

    Parameters
    ----------
    cohort : Cohort
        A cohort with a target.
    measures : CohortMeasures
        From `write_scan_measures`.
    directions : ndarray of shape (n_scans, n_regions, n_regions), or None
        BEBOP's antisymmetric directions.
    writer : AnalysisWriter
    """
    settings, results = writer.settings, []
    device = select_device(settings.local_device)
    tables, failures = defaultdict(list), defaultdict(list)
    families = _iterate_families(
        cohort, measures, directions, adjust_mean_fc=settings.adjust == "auto"
    )
    log.info("Testing edges, networks and graph measures against %s.", cohort.target)
    for family in families:
        if not family.values.size:
            continue
        try:
            result = fit_family(family, settings.permutations, settings.random_seed, device)
        except DesignError as error:
            failures[str(error)].append(f"{family.measure} {family.name}")
            continue
        results.append(result)
        tables[family.table_name].append(result.tests)
        if result.skip_reason and settings.permutations:
            _record_skip("family-wise correction", result.skip_reason, writer)
    for reason, names in failures.items():
        is_total = not results and "statistics" not in writer.skipped
        _record_skip("statistics" if is_total else f"tests of {', '.join(names)}", reason, writer)
    if not results:
        return
    if assign_networks(cohort.regions).isna().all():
        writer.skipped["network tests"] = "The atlas's table has no network or lobe column."
    for name, parts in tables.items():
        writer.directory.write_table(f"statistics/{name}", pd.concat(parts), TESTS_DESCRIPTION)
    summary = summarize_families(results)
    writer.directory.write_table("statistics/summary", summary, SUMMARY_DESCRIPTION)
    writer.steps["inference"] = _describe_inference(cohort, results, summary)


def _iterate_families(
    cohort: Cohort, measures: CohortMeasures, directions: np.ndarray | None, *, adjust_mean_fc: bool
) -> Iterator[Family]:
    """Yield one family at a time, because the edges of a large cohort take gigabytes."""
    sc_cohort = cohort.select(cohort.has_sc)
    for graph in measures.graphs:
        selected = cohort if graph.measure == "fc" else sc_cohort
        if selected.scans:
            yield from iterate_edge_families(graph.measure, selected)
            is_adjusted = adjust_mean_fc and graph.measure == "fc"
            confounds = build_mean_fc_terms(selected) if is_adjusted else None
            yield from iterate_graph_families(selected, graph, confounds)
    if measures.coupling and sc_cohort.scans:
        yield build_coupling_family(sc_cohort, measures.coupling)
    if directions is not None:
        mapped_mask = np.isfinite(directions).any(axis=(1, 2))
        mapped = cohort.select(mapped_mask)
        timing = compute_acquisition_covariates(mapped.scans)
        confounds = pd.DataFrame(timing, columns=ACQUISITION_COVARIATES)
        yield from iterate_direction_families(mapped, directions[mapped_mask], confounds)


def _record_skip(step: str, reason: str, writer: AnalysisWriter) -> None:
    if step not in writer.skipped:
        writer.skipped[step] = reason
        log.warning("Skipped the %s. %s", step, reason)


def _describe_inference(
    cohort: Cohort, results: list[FamilyResult], summary: pd.DataFrame
) -> dict[str, Any]:
    """Return the values of the methods text and the headline."""
    design = results[0].design
    contrast = build_contrasts(design)[0]
    terms = {term for result in results for term in result.design.nuisance_terms}
    families = summary.drop_duplicates(["measure", "family"])
    sc_rows = summary[summary["measure"] == "sc"]
    return {
        "target": cohort.target,
        "classes": cohort.classes,
        "interaction": cohort.interaction,
        "interaction_classes": design.moderator_classes,
        "within_participants": design.within_participants,
        "confounds": [name for name in cohort.confounds if name in terms],
        "covariates": [name for name in cohort.covariates if name in terms],
        "adjusts_mean_fc": "mean_fc" in terms,
        "has_family_blocks": bool(design.blocks.families.max() < design.blocks.participants.max()),
        "has_clusters": contrast.clusters is not None,
        "has_variance_groups": bool(contrast.variance_groups.any()),
        "max_variance_inflation": max(
            result.tests["variance_inflation"].max() for result in results
        ),
        "sign_flip_families": [
            f"{result.summary['measure'][0]} {result.summary['family'][0]}"
            for result in results
            if result.tests["resampling"].eq(SIGN_FLIP).any()
        ],
        "families": (families["measure"] + " " + families["family"]).tolist(),
        "sc_participant_count": max(sc_rows["participant_count"], default=0),
        "networks": assign_networks(cohort.regions).dropna().unique().tolist(),
        "correction_count": int(summary["p"].count()),
        "nbs_exponents": EXPONENTS,
        "nbs_weights": SCORE_WEIGHTS,
        "nbs_step": THRESHOLD_STEP,
    }
