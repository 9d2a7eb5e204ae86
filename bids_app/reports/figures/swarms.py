"""Strip and scatter plots of a per-scan value against the target."""

import numpy as np
import pandas as pd

from bids_app.reports._drawing.axes import build_category_axis, build_linear_axis
from bids_app.reports._drawing.chart import Chart
from bids_app.reports._drawing.colors import BLUE, TEXT_COLOR
from bids_app.reports._drawing.svg import Drawing, truncate_label
from bids_app.reports.report_data import ReportData

WIDTH = 356
MAX_LABEL_LENGTH = 42  # characters that fit under a chart of that width


def compute_jitter(count: int) -> np.ndarray:
    """Return `count` deterministic, evenly distributed offsets in [-0.3, 0.3]."""
    golden_ratio = (np.sqrt(5) - 1) / 2
    return 0.6 * ((0.5 + np.arange(count) * golden_ratio) % 1 - 0.5)


def draw_by_target(
    results: ReportData,
    scans: pd.DataFrame,
    column: str,
    label: str,
    title: str,
    height: float = 290,
) -> Drawing:
    """Draw a column of `scans` by class with quartiles, or against a continuous target."""
    values, participant_ids = scans[column].replace(np.inf, np.nan), scans["participant_id"]
    y_true = scans["truth"]
    y_axis = build_linear_axis(label, values)
    target = truncate_label(results.summary["target"] or "", MAX_LABEL_LENGTH)
    if y_true.notna().any() and not results.classes:
        chart = Chart(
            build_linear_axis(target, y_true.astype(float), ticks=5), y_axis, WIDTH, height, title
        )
        chart.add_points(y_true.astype(float), values, tooltips=participant_ids.tolist())
        return chart.render()
    colors = results.class_colors if y_true.notna().any() else {"All": BLUE}
    groups = y_true.map(str, na_action="ignore").astype(object).fillna("All")
    x_axis = build_category_axis(list(colors), target)
    chart = Chart(x_axis, y_axis, WIDTH, height, title)
    for index, (name, color) in enumerate(colors.items()):
        class_values = values[groups == name].dropna()
        chart.add_points(
            index + compute_jitter(len(class_values)),
            class_values,
            color,
            tooltips=participant_ids[class_values.index].tolist(),
        )
        low, median, high = class_values.quantile([0.25, 0.5, 0.75])
        chart.add_line([index, index], [low, high], TEXT_COLOR, 2)
        chart.add_line([index - 0.2, index + 0.2], [median, median], TEXT_COLOR, 2.5)
    return chart.render()
