"""Figures of one scan's connectomes."""

import numpy as np
import pandas as pd

from bids_app.io.outputs import OutputSuffix
from bids_app.reports._drawing import svg
from bids_app.reports._drawing.axes import Axis, build_linear_axis, build_log_axis, format_number
from bids_app.reports._drawing.chart import Chart
from bids_app.reports._drawing.colors import BLUE, DIVERGING, VERMILION, ColorScale, build_sc_scale
from bids_app.reports._drawing.edges import (
    LEFT_MARGIN,
    draw_edge_scatter,
    draw_histogram,
    get_upper_triangle,
)
from bids_app.reports._drawing.matrices import (
    HOVER_HINT,
    draw_matrix,
    find_label_ranges,
    group_regions,
)
from bids_app.reports._drawing.svg import Drawing
from bids_app.reports.glossary import format_list
from bids_app.reports.page import Figure
from bids_app.reports.scan import ScanSection

FC_SCALE = ColorScale(DIVERGING, -1, 1, "FC (Pearson r)")
WIDTH = 540


def plot_fc(scan: ScanSection, atlas: str) -> Figure | None:
    """Plot the FC matrix, regional coverage, and FC against the SC of the same session."""
    fc = scan.read_matrix(OutputSuffix.FC, atlas)
    coverage = scan.read_regional_table(OutputSuffix.COVERAGE, atlas)
    if fc is None or coverage is None:
        return None
    regions, min_coverage = scan.read_regions(atlas), scan.record.settings["min_coverage"]
    fractions = coverage.iloc[:, 0].to_numpy(float)
    missing_regions = regions["name"][np.isnan(fc).sum(1) >= len(fc) - 1].tolist()
    caption = f"{HOVER_HINT} Coverage is the fraction of a region with valid signal. " + (
        f"These regions are n/a, and gray in the matrix: {format_list(missing_regions)}."
        if missing_regions
        else "Every region has a signal."
    )
    dwi = scan.find_session_scan("dwi")
    if dwi and (sc := dwi.read_matrix(OutputSuffix.SC_COUNT, atlas)) is not None:
        edge_chart = _draw_fc_against_sc(get_upper_triangle(fc), get_upper_triangle(sc))
        caption += " Each dot is a pair of regions; FC tends to rise with SC."
    else:
        edge_chart = draw_histogram(
            get_upper_triangle(fc),
            build_linear_axis(FC_SCALE.label, [-1, 1]),
            WIDTH,
            330,
            "Distribution of FC",
        )
    charts = svg.stack_vertically(
        _draw_coverage(fractions, regions, min_coverage), edge_chart, gap=20
    )
    return Figure(
        svg.stack_horizontally(draw_matrix(fc, regions, FC_SCALE), charts, gap=20), caption
    )


def plot_local_activity(scan: ScanSection, atlas: str) -> Figure | None:
    """Plot each region's ALFF and ReHo."""
    charts = []
    for output, title, label in (
        (OutputSuffix.ALFF, "ALFF", "Signal change (%)"),
        (OutputSuffix.REHO, "ReHo", "Kendall's W"),
    ):
        if (table := scan.read_regional_table(output, atlas)) is None:
            return None
        values = table.iloc[:, 0].to_numpy(float)
        y_axis = build_linear_axis(label, values, [0], pad=0, ticks=3)
        charts.append(_draw_region_bars(values, scan.read_regions(atlas), y_axis, title))
    return Figure(
        svg.stack_horizontally(*charts, gap=20),
        "The amplitude of low-frequency fluctuations (ALFF) and regional homogeneity (ReHo). A "
        "region far above the others may contain an artifact; hover over a bar for its name.",
    )


def plot_sc(scan: ScanSection, atlas: str) -> Figure | None:
    """Plot the SC matrix, and streamline count against distance."""
    sc = scan.read_matrix(OutputSuffix.SC_COUNT, atlas)
    if sc is None:
        return None
    regions, counts = scan.read_regions(atlas), np.log10(1 + get_upper_triangle(sc))
    centers = regions[["x", "y", "z"]].to_numpy(float)
    distance = get_upper_triangle(np.linalg.norm(centers[:, None] - centers, axis=-1))
    x_axis = build_linear_axis("Distance between region centers (mm)", distance)
    chart = draw_edge_scatter(distance, counts, x_axis, _build_count_axis(counts), WIDTH, 480)
    matrix = draw_matrix(sc, regions, build_sc_scale("SC (streamlines)", sc))
    return Figure(
        svg.stack_horizontally(matrix, chart, gap=20),
        f"{HOVER_HINT} Each dot is a pair of regions, and the line joins binned medians. "
        "Counts should decrease with distance, and be higher within than between hemispheres.",
    )


def _build_count_axis(log_counts: np.ndarray) -> Axis:
    return build_log_axis("SC (streamlines)", 1.04 * np.nanmax(log_counts, initial=1))


def _draw_fc_against_sc(fc: np.ndarray, sc: np.ndarray) -> Drawing:
    counts = np.log10(1 + sc)
    return draw_edge_scatter(
        counts, fc, _build_count_axis(counts), build_linear_axis(FC_SCALE.label, fc), WIDTH, 330
    )


def _draw_coverage(fractions: np.ndarray, regions: pd.DataFrame, min_coverage: float) -> Drawing:
    y_axis = build_linear_axis("Fraction", [0, 1], pad=0, ticks=2)
    return _draw_region_bars(np.nan_to_num(fractions), regions, y_axis, "Coverage", min_coverage)


def _draw_region_bars(
    values: np.ndarray, regions: pd.DataFrame, y_axis: Axis, title: str, minimum: float = np.nan
) -> Drawing:
    """Draw a bar for each region that is not NaN, highlighted if it is under `minimum`."""
    table = group_regions(regions)
    section_ticks = {
        (start + stop) / 2: table["section"].iloc[start]
        for start, stop in find_label_ranges(table["section"])
    }
    x_axis = Axis("Region, as in the matrix", 0, len(table), section_ticks, grid=False)
    chart = Chart(x_axis, y_axis, WIDTH, 170, title, left=LEFT_MARGIN)
    for index, (name, value) in enumerate(zip(table["name"], values[table.index], strict=True)):
        if not np.isnan(value):
            chart.add_rectangle(
                [index + 0.1, index + 0.9],
                [0, max(value, 0.02 * y_axis.high)],
                VERMILION if value < minimum else BLUE,
                f"{name}: {format_number(value, 2)}",
                fill_opacity=0.75,
            )
    chart.add_reference_line(y=minimum)
    return chart.render()
