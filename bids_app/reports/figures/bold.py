"""Time series figures of a BOLD run."""

from dataclasses import replace

import numpy as np

from bids_app.imaging.tissue_labels import Tissue
from bids_app.reports._drawing import svg
from bids_app.reports._drawing.axes import Axis, build_linear_axis
from bids_app.reports._drawing.chart import Chart, add_legend
from bids_app.reports._drawing.colors import BLUE, GREEN, ORANGE, PURPLE, SKY, TEXT_COLOR, VERMILION
from bids_app.reports._drawing.matrices import find_label_ranges
from bids_app.reports._drawing.rasters import encode_webp
from bids_app.reports._drawing.svg import PAGE_WIDTH, Drawing
from bids_app.reports.page import Figure
from bids_app.reports.scan import ScanSection

TISSUE_STYLES = {
    Tissue.CSF: ("CSF", PURPLE),
    Tissue.GRAY: ("Gray matter", GREEN),
    Tissue.WHITE: ("White matter", SKY),
}
CENSORED_COLOR, RETAINED_COLOR, CENTRAL_COLOR = "#f7cfa8", "#dcecf6", "#9cc8e4"
CARPET_Z = 2.5  # limit of the gray scale, in standard deviations
CARPET_ROWS = 150  # one for each pixel
BOXPLOT_VOLUMES = 120  # with more, single curves cannot be distinguished
LEFT_MARGIN = 62


def plot_carpet(scan: ScanSection) -> Figure | None:
    """Plot FD, DVARS and censoring above carpet plots before and after denoising."""
    plot_data = scan.plot_data
    if "carpet" not in plot_data:
        return None
    fd, censored, tissue_labels = plot_data["fd"], plot_data["censored"], plot_data["carpet_tissue"]
    repetition_time = float(plot_data["repetition_time"])
    time_axis = build_linear_axis("Time (s)", [0, len(fd) * repetition_time], pad=0, ticks=12)
    threshold = scan.record.settings.get("fd_threshold") or np.nan
    carpets = {"Before denoising": "carpet", "After denoising": "carpet_clean"}
    parts = [
        _draw_trace(time_axis, censored, "FD (mm)", fd, BLUE, threshold),
        _draw_trace(time_axis, censored, "DVARS", plot_data["dvars"], TEXT_COLOR, np.nan),
        *(
            _draw_carpet(time_axis, label, plot_data[name], tissue_labels)
            for label, name in carpets.items()
        ),
    ]
    footer = Chart(time_axis, Axis("", 0, 1, {}), PAGE_WIDTH, 50, left=LEFT_MARGIN).render()
    parts.append(Drawing(PAGE_WIDTH, 38, footer.translate(0, -12)))
    legend = {f"Censored: {censored.sum()} of {len(fd)} volumes": CENSORED_COLOR}
    legend |= dict(TISSUE_STYLES[code] for code in TISSUE_STYLES if code in tissue_labels)
    return Figure(
        add_legend(svg.stack_vertically(*parts, gap=0), legend, LEFT_MARGIN),
        "Framewise displacement (FD, dashed at the censoring threshold) and the change of signal "
        "between volumes (DVARS). In the carpets each row is a voxel, from black at "
        f"z = \N{MINUS SIGN}{CARPET_Z} to white at z = {CARPET_Z}. Vertical bands that coincide "
        "with motion should be gone after denoising.",
    )


def plot_functional_boxplot(scan: ScanSection) -> Figure | None:
    """Plot the functional boxplot of one region's voxel time series."""
    plot_data = scan.plot_data
    if "curves" not in plot_data:
        return None
    order = np.argsort(-plot_data["curves_depth"], kind="stable")
    curves = plot_data["curves"][order, :BOXPLOT_VOLUMES]
    is_retained = plot_data["curves_kept"][order] > 0
    seconds = np.arange(curves.shape[1]) * float(plot_data["repetition_time"])
    time_axis = build_linear_axis("Time (s)", seconds, pad=0, ticks=12)
    chart = Chart(
        time_axis, build_linear_axis("Signal change (%)", curves), PAGE_WIDTH, 270, left=LEFT_MARGIN
    )
    for band_curves, color in (
        (curves[is_retained], RETAINED_COLOR),
        (curves[: (len(curves) + 1) // 2], CENTRAL_COLOR),
    ):
        chart.add_band(seconds, band_curves.min(0), band_curves.max(0), color)
    for curve in curves[~is_retained]:
        chart.add_line(seconds, curve, VERMILION, 0.7, stroke_opacity=0.6)
    chart.add_line(seconds, curves[0], TEXT_COLOR, 1.8)
    legend = {
        "Deepest voxel": TEXT_COLOR,
        "Deepest half": CENTRAL_COLOR,
        "Retained": RETAINED_COLOR,
        "Trimmed": VERMILION,
    }
    return Figure(
        add_legend(chart.render(), legend, LEFT_MARGIN),
        f"A functional boxplot of {len(curves)} voxels of {plot_data['curves_region']}, over the "
        f"first {curves.shape[1]} volumes. The {is_retained.sum()} retained curves lie within "
        f"the bands and enter the trimmed mean; {(~is_retained).sum()} are trimmed. Gaps are "
        " censored volumes.",
    )


def _hide_labels(time_axis: Axis) -> Axis:
    return replace(time_axis, label="", ticks=dict.fromkeys(time_axis.ticks, ""))


def _draw_trace(
    time_axis: Axis,
    censored: np.ndarray,
    label: str,
    values: np.ndarray,
    color: str,
    threshold: float,
) -> Drawing:
    y_axis = build_linear_axis(label, values, [0, threshold], pad=0.08, ticks=3)
    repetition_time = time_axis.high / len(values)
    chart = Chart(_hide_labels(time_axis), y_axis, PAGE_WIDTH, 84, left=LEFT_MARGIN)
    for start, stop in find_label_ranges(censored.tolist()):
        if censored[start]:
            chart.add_rectangle(
                [start * repetition_time, stop * repetition_time],
                [y_axis.low, y_axis.high],
                CENSORED_COLOR,
            )
    chart.add_reference_line(y=threshold)
    chart.add_line((np.arange(len(values)) + 0.5) * repetition_time, values, color, 1.2)
    return chart.render()


def _draw_carpet(
    time_axis: Axis, label: str, voxels: np.ndarray, tissue_labels: np.ndarray
) -> Drawing:
    order = np.argsort(tissue_labels, kind="stable")[:: 1 + (len(tissue_labels) - 1) // CARPET_ROWS]
    # Whole pixels for each volume, so that the browser does not blur one into the next.
    z = np.nan_to_num(voxels[order]).repeat(max(1, 600 // voxels.shape[1]), axis=1)
    z = z[:, :: 1 + z.shape[1] // 2400]
    chart = Chart(
        _hide_labels(time_axis),
        Axis(label, len(z), 0, {}),
        PAGE_WIDTH,
        CARPET_ROWS + 12,
        left=LEFT_MARGIN,
    )
    chart.add_image(encode_webp(0.5 + z / (2 * CARPET_Z), quality=50))
    for start, stop in find_label_ranges(tissue_labels[order].tolist()):
        name, color = TISSUE_STYLES.get(tissue_labels[order][start], ("Other", ORANGE))
        chart.add_rectangle(
            [-0.014 * time_axis.high, -0.004 * time_axis.high], [start, stop], color, tooltip=name
        )
    return chart.render()
