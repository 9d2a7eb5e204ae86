"""Scatter plots and histograms of edge values, with one value per pair of regions."""

import numpy as np
import pandas as pd

from bids_app.reports._drawing.axes import Axis, build_linear_axis, format_number
from bids_app.reports._drawing.chart import Chart
from bids_app.reports._drawing.colors import BLUE, TEXT_COLOR
from bids_app.reports._drawing.svg import Drawing

MEDIAN_BIN_COUNT = 12
LEFT_MARGIN = 68


def get_upper_triangle(matrix: np.ndarray) -> np.ndarray:
    """Return the upper triangle of a symmetric matrix."""
    return matrix[np.triu_indices(len(matrix), 1)]


def draw_edge_scatter(
    x: np.ndarray, y: np.ndarray, x_axis: Axis, y_axis: Axis, width: float, height: float
) -> Drawing:
    """Draw `y` against `x` with binned medians, titled with the Spearman correlation."""
    pairs = pd.DataFrame({"x": x, "y": y}).dropna()
    rho = pairs.corr("spearman").iloc[0, 1]
    title = f"Spearman \N{GREEK SMALL LETTER RHO} = {format_number(rho, 2)}"
    chart = Chart(x_axis, y_axis, width, height, title, left=LEFT_MARGIN)
    chart.add_sampled_points(x, y)
    medians = pairs.groupby(pairs["x"].rank(pct=True) * MEDIAN_BIN_COUNT // 1.0001).median()
    chart.add_line(medians["x"], medians["y"], TEXT_COLOR, 2)
    return chart.render()


def draw_histogram(
    values: np.ndarray, x_axis: Axis, width: float, height: float, title: str
) -> Drawing:
    """Draw a histogram of edge values."""
    counts, edges = np.histogram(values[np.isfinite(values)], 48, (x_axis.low, x_axis.high))
    chart = Chart(
        x_axis,
        build_linear_axis("Pairs of regions", counts, 0),
        width,
        height,
        title,
        left=LEFT_MARGIN,
    )
    for low, high, count in zip(edges[:-1], edges[1:], counts, strict=True):
        chart.add_rectangle([low, low + 0.88 * (high - low)], [0, count], BLUE, fill_opacity=0.8)
    chart.add_reference_line(x=0)
    return chart.render()
