"""Forest plots of the models' scores with confidence intervals."""

from dataclasses import replace

import numpy as np
import pandas as pd

from bids_app.reports._drawing import svg
from bids_app.reports._drawing.axes import build_linear_axis, build_row_axis, format_number
from bids_app.reports._drawing.chart import Chart, add_legend
from bids_app.reports._drawing.colors import BLUE, GRAY, MUTED_COLOR, ORANGE
from bids_app.reports._drawing.svg import PAGE_WIDTH, Drawing
from bids_app.reports.glossary import get_column_label
from bids_app.reports.page import Figure
from bids_app.reports.report_data import RECONSTRUCTION, ReportData

ROLE_COLORS = {"model": BLUE, "reference": MUTED_COLOR, "confound": ORANGE}
CHANCE_LEVELS = {"auc": 0.5, "r": 0.0, "r2": 0.0, "demeaned_r": 0.0, "avgrank": 0.5}
COLUMN_COUNT = 3
FOREST_CAPTION = (
    "A dot is the mean over the folds and its line the 95% confidence interval. A dashed line "
    "marks the chance level."
)


def plot_prediction_scores(results: ReportData) -> Figure | None:
    """Plot each model's scores for the target."""
    if results.get_table("scores").empty:
        return None
    target = results.summary["target"]
    chance = {"balanced_accuracy": 1 / len(results.classes)} if results.classes else {}
    metric_note = (
        "A lower Brier score is better."
        if results.classes
        else f"The error is in the units of {target}, and lower is better."
    )
    return Figure(
        _draw_forest_plot(results, results.get_table("scores"), CHANCE_LEVELS | chance),
        f"Prediction of {target} in held-out participants. {FOREST_CAPTION} {metric_note} "
        "To compare two models, use the paired tests below, not the overlap of their intervals.",
    )


def plot_reconstruction_scores(results: ReportData) -> Figure | None:
    """Plot each model's scores for SC prediction."""
    if results.get_table(RECONSTRUCTION).empty:
        return None
    chance = {metric: level for metric, level in CHANCE_LEVELS.items() if metric != "r"}
    return Figure(
        _draw_forest_plot(results, results.get_table(RECONSTRUCTION), chance),
        f"{FOREST_CAPTION} The error (of SC scaled from 0 to 1) and r mostly reflect the group "
        "average, so the mean SC scores well on them. The other three measure individual "
        "variation: r after removing that mean, and how well a prediction identifies its "
        "participant in the test fold. Chance for top-1 identification is 1 / fold size.",
    )


def _draw_forest_plot(
    results: ReportData, scores: pd.DataFrame, chance: dict[str, float]
) -> Drawing:
    models = sorted(
        scores["model"].unique(),
        key=lambda model: list(ROLE_COLORS).index(results.get_model_role(model)),
    )
    colors = [ROLE_COLORS[results.get_model_role(model)] for model in models]
    y_axis = build_row_axis(models)
    margin = max(map(svg.estimate_text_width, y_axis.ticks.values())) + 14
    charts = []
    for index, (metric, metric_scores) in enumerate(scores.groupby("metric", sort=False)):
        metric_scores = metric_scores.set_index("model").reindex(models)
        is_first_column = index % COLUMN_COUNT == 0
        left, chance_level = margin if is_first_column else 14, chance.get(str(metric), np.nan)
        chart = Chart(
            build_linear_axis(
                get_column_label(str(metric)),
                metric_scores[["mean", "ci_low", "ci_high"]],
                chance_level,
                ticks=5,
            ),
            y_axis if is_first_column else replace(y_axis, ticks={}),
            width=(PAGE_WIDTH - margin + 14) / COLUMN_COUNT - 14 + left,
            height=21 * len(models) + 54,
            left=left,
            right=62,
        )
        for row in range(1, len(models), 2):
            x_limits = [chart.x_axis.low, chart.x_axis.high]
            chart.add_rectangle(x_limits, [row - 0.5, row + 0.5], GRAY, fill_opacity=0.1)
        chart.add_reference_line(x=chance_level)
        for row, (color, (model, score)) in enumerate(
            zip(colors, metric_scores.iterrows(), strict=True)
        ):
            mean, low, high = (format_number(score[name]) for name in ("mean", "ci_low", "ci_high"))
            chart.add_line([score["ci_low"], score["ci_high"]], [row, row], color, 2)
            chart.add_points(
                [score["mean"]], [row], color, 4, [f"{model}: {mean} ({low} to {high})"], 1
            )
            chart.add_margin_label(row, mean)
        charts.append(chart.render())
    chart_rows = (
        svg.stack_horizontally(*charts[i : i + COLUMN_COUNT], gap=0)
        for i in range(0, len(charts), COLUMN_COUNT)
    )
    legend = {role.capitalize(): color for role, color in ROLE_COLORS.items() if color in colors}
    return add_legend(svg.stack_vertically(*chart_rows), legend, margin)
