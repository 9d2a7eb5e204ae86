"""Quality figures of a cohort."""

import pandas as pd

from bids_app.qc.metrics import QUALITY_METRICS
from bids_app.reports._drawing import svg
from bids_app.reports._drawing.axes import Axis, build_linear_axis, format_number
from bids_app.reports._drawing.chart import MAX_POINTS, Chart, add_legend
from bids_app.reports._drawing.colors import BLUE, VERMILION
from bids_app.reports._drawing.edges import draw_edge_scatter, draw_histogram, get_upper_triangle
from bids_app.reports._drawing.svg import Drawing
from bids_app.reports.figures.swarms import compute_jitter, draw_by_target
from bids_app.reports.glossary import STAGE_LABELS, get_column_label
from bids_app.reports.page import Figure
from bids_app.reports.report_data import ReportData
from bids_app.reports.tables import flag_outliers, select_metric_columns

QC_FC_LABEL = "Correlation of FC with mean FD (r)"


def plot_quality_metrics(results: ReportData) -> Figure | None:
    """Plot the distributions of the main quality metrics over all scans."""
    if results.quality.empty:
        return None
    charts = []
    for stage in STAGE_LABELS:
        scans = results.quality[results.quality["stage"] == stage]
        charts += [
            _draw_strip_plot(stage, scans, column)
            for column, metric in QUALITY_METRICS.items()
            if stage in metric.plotted_stages and column in select_metric_columns(scans)
        ]
    if not charts:
        return None
    return Figure(
        add_legend(svg.arrange_in_grid(charts, gap=12), {"Scan": BLUE, "Outlier": VERMILION}, 14),
        f"Each dot is a scan, included or not. Up to {MAX_POINTS:,} dots have a tooltip.",
    )


def plot_motion_effects(results: ReportData) -> Figure | None:
    """Plot head motion by target, the QC-FC distribution and its distance dependence."""
    scans, charts, caption = results.get_table("scans"), [], ""
    if scans["truth"].notna().any() and scans["mean_fd"].notna().any():
        title = f"Motion by {results.summary['target']}"
        charts.append(draw_by_target(results, scans, "mean_fd", get_column_label("mean_fd"), title))
        caption = "Motion that is associated with the target can mimic a neural effect. "
    if "motion_fc" in results.matrices:
        qc_fc = get_upper_triangle(results.matrices["motion_fc"])
        title = f"Median |r| = {format_number(pd.Series(qc_fc).abs().median(), 2)}"
        value_axis = build_linear_axis(QC_FC_LABEL, qc_fc, -qc_fc)
        charts.append(draw_histogram(qc_fc, value_axis, 356, 290, title))
        caption += (
            "For each pair of regions, FC is correlated with mean framewise displacement (FD) "
            "across participants (QC-FC). In well-denoised data, these correlations center on 0"
        )
        if "distance" in results.matrices:
            distance = get_upper_triangle(results.matrices["distance"])
            distance_axis = build_linear_axis("Distance between regions (mm)", distance)
            charts.append(draw_edge_scatter(distance, qc_fc, distance_axis, value_axis, 356, 290))
            caption += " and do not change with distance"
        caption += "."
    return Figure(svg.stack_horizontally(*charts), caption) if charts else None


def _draw_strip_plot(stage: str, scans: pd.DataFrame, column: str) -> Drawing:
    values, names = scans[column].to_numpy(float), scans["name"].to_numpy()
    value_axis = build_linear_axis(
        f"{STAGE_LABELS[stage]}: {get_column_label(column)}", values, ticks=4
    )
    chart = Chart(value_axis, Axis("", -0.5, 0.5, {}), 266, 112, left=14)
    jitter, is_outlier = compute_jitter(len(values)), flag_outliers(scans[column]).to_numpy()
    for mask, color in ((~is_outlier, BLUE), (is_outlier, VERMILION)):
        chart.add_points(values[mask], jitter[mask], color, tooltips=names[mask].tolist())
    return chart.render()
