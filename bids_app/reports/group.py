"""The group report: findings, then figures and tables. Figures are also saved as SVG."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from bids_app.evaluation.cohort import ID_COLUMNS
from bids_app.io.analyses import AnalysisDirectory, sanitize_filename
from bids_app.io.files import read_json, write_json, write_text
from bids_app.io.records import ProvenanceRecord, get_record_path, read_record
from bids_app.reports.differences import build_difference_tables
from bids_app.reports.figures import cohort, differences, directed, networks, prediction, scores
from bids_app.reports.headlines import build_findings
from bids_app.reports.methods import MethodsText, count_processing_variants, describe_analysis
from bids_app.reports.page import Figure, Panel, build_panel, write_page
from bids_app.reports.report_data import RECONSTRUCTION, ReportData
from bids_app.reports.sample import build_demographics_table, build_site_table
from bids_app.reports.tables import Table, build_quality_tables, build_results_table

CORRECTION_NOTE = "The FWE p is Holm-corrected over the models with the same comparator."
COMPARISON_NOTE = f"Each difference is the model's score minus the comparator's. {CORRECTION_NOTE}"
BALANCE_NOTE = (
    "The column p is not corrected for multiple comparisons. The ratio_pn rows repeat the ratio of "
    "order 1, and are not separate tests."
)
WEIGHTS_NOTE = (
    "Stability is the fraction of folds in which the weight has this sign. edge_weights.tsv has "
    "all edges."
)
MAX_LISTED_WEIGHTS = 20
PLOTS: dict[str, dict[str, Callable[[ReportData], Figure | None]]] = {
    "Differences": {
        "Significant edges": differences.plot_glass_brains,
        "Significant edges by network": differences.plot_edge_matrices,
        "Significant networks": differences.plot_network_matrices,
    },
    "Sample": {},
    "Quality": {
        "Quality measures": cohort.plot_quality_metrics,
        "Motion and FC": cohort.plot_motion_effects,
    },
    "Prediction": {
        "Scores": scores.plot_prediction_scores,
        "ROC and confusion": prediction.plot_classification,
        "Predicted against true": prediction.plot_regression,
        "Learning curves": prediction.plot_learning_curves,
    },
    "Connectomes": {
        "Mean connectomes": networks.plot_mean_connectomes,
        "SC predicted from FC": scores.plot_reconstruction_scores,
    },
    "Saliency": {
        "Salient regions": networks.plot_saliency,
        "Salient regions of FC": partial(networks.plot_saliency, modality="fc"),
        "Salient regions of SC": partial(networks.plot_saliency, modality="sc"),
        "Edge weights": networks.plot_edge_weights,
    },
    "Balance": {"Structural balance": networks.plot_balance},
    "Direction": {
        "Arrows between regions": directed.plot_region_arrows,
        "Arrows between networks": directed.plot_network_arrows,
        "Group maps": directed.plot_directed_maps,
        "Mean direction": directed.plot_directions,
        "Selected edges": directed.plot_selected_edges,
    },
}


@dataclass(frozen=True)
class Section:
    """A section of the report. `panels` is keyed by the relative path of each SVG file."""

    title: str
    panels: dict[str, Panel]
    tables: list[Table]


def write_group_report(root: Path, analysis: Path) -> Path:
    """Write the `report.html`, `figures/` and `CITATION.*` of a group analysis.

    Parameters
    ----------
    root : Path
        Output directory of the BIDS App.
    analysis : Path
        Directory of the analysis, which contains `analysis.json`.

    Returns
    -------
    Path
        The HTML report. A figure that raises an exception is replaced by a note.
    """
    results = ReportData(root, AnalysisDirectory(analysis))
    methods = _build_methods_text(results)
    for path, text in methods.render_files(analysis / "CITATION").items():
        write_text(path, text)
    tables = _build_tables(results)
    sections = [Section(name, _draw_panels(name, results), tables.get(name, [])) for name in PLOTS]
    return write_page(
        analysis / "report.html",
        "group.html.j2",
        title=results.summary["target"] or "Without a target",
        summary=results.summary,
        findings=build_findings(results),
        sections=[section for section in sections if section.panels or section.tables],
        methods=methods,
        citation="CITATION",
    )


def _draw_panels(section: str, results: ReportData) -> dict[str, Panel]:
    panels = {}
    for title, plot in PLOTS[section].items():
        filename = f"figures/{sanitize_filename(title.lower())}.svg"
        if panel := build_panel(title, plot, results):
            panels[filename] = panel
        if panel and panel.figure:
            write_text(results.analysis.path / filename, panel.figure.drawing.to_document())
    return panels


def _build_tables(results: ReportData) -> dict[str, list[Table]]:
    def build_comparison_table(title: str, task: str) -> list[Table]:
        return build_results_table(
            title, results.select_rows("comparisons", task=task), COMPARISON_NOTE
        )

    applied = pd.DataFrame()
    if results.summary["applied"] and len(results.get_table("predictions")):
        applied = results.select_rows("predictions", model=results.main_model)
    return {
        "Differences": build_difference_tables(results),
        "Sample": build_demographics_table(results),
        "Quality": [
            *build_quality_tables(results),
            *build_results_table("Excluded from this analysis", results.get_table("excluded")),
        ],
        "Prediction": [
            *build_comparison_table("Tests", results.summary["task"]),
            *build_site_table(results),
            *build_results_table("Loss weight search", results.get_table("tuning")),
            *build_results_table("Predictions", applied),
        ],
        "Connectomes": build_comparison_table("Tests of predicted SC", RECONSTRUCTION),
        "Saliency": _build_weight_table(results.get_table("edge_weights")),
        "Balance": build_results_table(
            "Tests of balance", results.get_table("balance"), BALANCE_NOTE
        ),
        "Direction": [
            *build_results_table(
                "Significant arrows between regions", results.select_arrows("directions")
            ),
            *build_results_table(
                "Significant arrows between networks", results.select_arrows("network_directions")
            ),
            *build_results_table(
                "Reliability, compared with Pearson FC", results.get_table("reliability")
            ),
        ],
    }


def _build_weight_table(weights: pd.DataFrame) -> list[Table]:
    if weights.empty:
        return []
    largest = weights.sort_values("weight", key=abs, ascending=False).head(MAX_LISTED_WEIGHTS)
    return build_results_table("Largest edge weights", largest, WEIGHTS_NOTE)


def _build_methods_text(results: ReportData) -> MethodsText:
    """Describe the analysis. Its scans' provenance is cached, as they may be reprocessed later."""
    cache_path = results.analysis.path / ".methods.json"
    if not cache_path.exists():
        write_json(cache_path, count_processing_variants(_iterate_analyzed_records(results)))
    return describe_analysis(results.summary, read_json(cache_path))


def _iterate_analyzed_records(results: ReportData) -> Iterator[ProvenanceRecord]:
    """Yield the records of the analyzed runs and of their participants' T1w images."""
    if results.quality.empty:
        return
    scans, runs = results.get_table("scans")[ID_COLUMNS], results.quality.query("included")
    is_t1w = (runs["stage"] == "anat") & runs["participant_id"].isin(scans["participant_id"])
    analyzed = pd.concat([runs[is_t1w], runs[runs["stage"] != "anat"].merge(scans, on=ID_COLUMNS)])
    for stage, name in zip(analyzed["stage"], analyzed["name"], strict=True):
        if (path := get_record_path(results.root, stage, name)).exists():
            yield read_record(path).get_results(results.summary["atlas"] or "")
