"""BEBOP's significant arrows, its directed maps, and the edges that it selects."""

import numpy as np
import pandas as pd

from bids_app.reports._drawing import svg
from bids_app.reports._drawing.axes import build_linear_axis, build_row_axis
from bids_app.reports._drawing.brains import Arrow, Node, draw_network, has_coordinates
from bids_app.reports._drawing.chart import Chart, add_legend
from bids_app.reports._drawing.colors import (
    BLUE,
    SEQUENTIAL,
    TEXT_COLOR,
    VERMILION,
    ColorScale,
    build_diverging_scale,
)
from bids_app.reports._drawing.matrices import HOVER_HINT, draw_matrices, get_off_diagonal
from bids_app.reports._drawing.svg import PAGE_WIDTH, Drawing
from bids_app.reports.glossary import BEBOP_MODEL, format_p_value
from bids_app.reports.headlines import describe_arrow_test, describe_direction_caveat
from bids_app.reports.page import Figure
from bids_app.reports.report_data import ReportData
from bids_app.statistics.permutations import ALPHA

MAX_DRAWN_ARROWS = 20  # with more, the labels of their regions overlap


def plot_region_arrows(results: ReportData) -> Figure | None:
    """Plot the arrows between regions that pass the test against surrogates."""
    return _plot_arrows(results, "directions", results.get_table("regions"))


def plot_network_arrows(results: ReportData) -> Figure | None:
    """Plot the arrows between networks that pass the test against surrogates, on a ring."""
    if (table := results.get_table("network_directions")).empty:
        return None
    networks = pd.DataFrame({"name": np.unique(table[["from", "to"]])})
    nodes = networks.reindex(columns=results.get_table("regions").columns)
    return _plot_arrows(results, "network_directions", nodes)


def _plot_arrows(results: ReportData, table_name: str, regions: pd.DataFrame) -> Figure | None:
    if (significant := results.select_arrows(table_name)).empty:
        return None
    table = significant.head(MAX_DRAWN_ARROWS)
    nodes, labels = _number_endpoints(table)
    widths = 1 + 1.4 * table["excess"] / table["excess"].max()
    arrows = [
        Arrow(source, target, VERMILION, width)
        for source, target, width in zip(table["from"], table["to"], widths, strict=True)
    ]
    x_axis = build_linear_axis("Direction", table["direction"], table["surrogate_direction"], [0])
    y_axis = build_row_axis(labels, max_length=90)
    chart = Chart(x_axis, y_axis, PAGE_WIDTH, 21 * len(table) + 54, right=100)
    for index, (_, row) in enumerate(table.iterrows()):
        chart.add_rectangle([0, row["direction"]], [index - 0.34, index + 0.34], VERMILION)
        chart.add_rectangle([0, row["surrogate_direction"]], [index - 0.17, index + 0.17], BLUE)
        chart.add_margin_label(index, format_p_value(row["p_fwe"]))
    brain = draw_network(regions, nodes, arrows).scale_to(PAGE_WIDTH, 370)
    drawing = svg.stack_vertically(brain, chart.render(), gap=4)
    selection = (
        f" The {len(table)} clearest of {len(significant)} are drawn."
        if len(table) < len(significant)
        else ""
    )
    return Figure(
        add_legend(drawing, {"Scans": VERMILION, "Surrogates": BLUE}, chart.left),
        f"Arrows whose excess over surrogates has a family-wise p of at most {ALPHA}.{selection} "
        f"{describe_direction_caveat(results)}",
    )


def _number_endpoints(edges: pd.DataFrame) -> tuple[dict[str, Node], list[str]]:
    """Return a numbered node for each endpoint of `edges`, and a label for each edge."""
    endpoints = edges[["from", "to"]].to_numpy()
    nodes = {
        name: Node(TEXT_COLOR, 7.5, str(index))
        for index, name in enumerate(dict.fromkeys(endpoints.ravel()), 1)
    }
    names = {name: f"{svg.truncate_label(name, 38)} ({node.label})" for name, node in nodes.items()}
    return nodes, [f"{names[source]} → {names[target]}" for source, target in endpoints]


def plot_directed_maps(results: ReportData) -> Figure | None:
    """Plot each group's mean map, and the group difference."""
    arrays = results.analysis.read_arrays(BEBOP_MODEL)
    if not arrays:
        return None
    groups = arrays["groups"].tolist()
    low, high = np.nanpercentile(
        [get_off_diagonal(group_map) for group_map in arrays["maps"]], [0.5, 99.5]
    )
    scale = ColorScale(SEQUENTIAL, low, max(high, low + 1e-6), "Mean of the scaled maps")
    matrices = {
        str(group): (group_map, scale)
        for group, group_map in zip(groups, arrays["maps"], strict=True)
    }
    if len(groups) > 1 and "difference" in arrays:
        contrast = f"{groups[-1]} \N{MINUS SIGN} {groups[0]}"
        matrices[contrast] = (
            arrays["difference"],
            build_diverging_scale("Difference", arrays["difference"]),
        )
    meaning = (
        "The value is the paper's learned distance: smaller means more similar."
        if results.has_paper_maps
        else "Larger means more strongly connected."
    )
    return Figure(
        draw_matrices(matrices, results.get_table("regions"), directed=True),
        f"Each scan's map is scaled from 0 to 1 before averaging. {meaning} A difference here is "
        f"descriptive, and has not been tested. {HOVER_HINT}",
    )


def plot_directions(results: ReportData) -> Figure | None:
    """Plot each group's mean direction matrix."""
    arrays = results.analysis.read_arrays(BEBOP_MODEL)
    if "directions" not in arrays:
        return None
    scale = build_diverging_scale("Direction (above 0: row drives column)", arrays["directions"])
    matrices = {
        str(group): (matrix, scale)
        for group, matrix in zip(arrays["groups"], arrays["directions"], strict=True)
    }
    caption = (
        "The mean of the runs' maps is descriptive, and has not been tested. "
        f"{describe_arrow_test(results)} {describe_direction_caveat(results)}"
    )
    return Figure(draw_matrices(matrices, results.get_table("regions"), directed=True), caption)


def plot_selected_edges(results: ReportData) -> Figure | None:
    """Plot the selected edges with their weights, and the significant ones as arrows."""
    table = results.get_table("edges")
    if table.empty:
        return None
    parts = [
        _draw_class_edges(results, name, edges)
        for name, edges in table.groupby("class", dropna=False, sort=False)
    ]
    is_localized = has_coordinates(results.get_table("regions"), [*table["from"], *table["to"]])
    ring_note = (
        "" if is_localized else " The atlas has no coordinates, so its regions are drawn on a ring."
    )
    return Figure(
        svg.stack_vertically(*parts, gap=28),
        "The edges with the most positive and most negative weights in a regression of the target "
        f"on the maps. Edges are selected even from noise, so only those with a family-wise p "
        f"under {ALPHA} are drawn as arrows. They differ with the target, which does not establish "
        "their direction. Stability is the fraction of random half-samples in which the edge is "
        "selected again." + ring_note,
    )


def _draw_class_edges(results: ReportData, name: object, edges: pd.DataFrame) -> Drawing:
    edges = edges.sort_values("weight", ascending=False)
    nodes, labels = _number_endpoints(edges)
    colors = np.where(edges["weight"] > 0, VERMILION, BLUE).tolist()
    widths = 1 + 1.4 * edges["weight"].abs() / (edges["weight"].abs().max() or 1)
    arrows = [
        Arrow(source, target, color, width)
        for source, target, p, color, width in zip(
            edges["from"], edges["to"], edges["p"], colors, widths, strict=True
        )
        if p < ALPHA
    ]
    y_axis = build_row_axis(labels, max_length=90)
    x_axis = build_linear_axis("Weight", edges["weight"], -edges["weight"])
    chart = Chart(x_axis, y_axis, PAGE_WIDTH, 21 * len(edges) + 54, right=200)
    for index, (_, edge) in enumerate(edges.iterrows()):
        opacity = 1 if edge["p"] < ALPHA else 0.45
        chart.add_rectangle(
            [0, edge["weight"]], [index - 0.34, index + 0.34], colors[index], fill_opacity=opacity
        )
        chart.add_margin_label(
            index, f"stability {edge['stability']:.0%}; {format_p_value(edge['p'])}"
        )
    outcome = f"a higher {results.summary['target']}" if pd.isna(name) else name
    legend = {f"Larger values favor {outcome}": VERMILION, "Smaller values favor it": BLUE}
    brain = draw_network(results.get_table("regions"), nodes, arrows).scale_to(PAGE_WIDTH, 370)
    return add_legend(svg.stack_vertically(brain, chart.render(), gap=4), legend, chart.left)
