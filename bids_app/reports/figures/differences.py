"""Figures of the significant edges and network pairs. Only this module uses nilearn."""

import io
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup

from bids_app.reports._drawing import svg
from bids_app.reports._drawing.brains import has_coordinates
from bids_app.reports._drawing.colors import DIVERGING, MUTED_COLOR, ColorScale
from bids_app.reports._drawing.matrices import HOVER_HINT, draw_matrices, fill_matrix
from bids_app.reports._drawing.svg import PAGE_WIDTH, Drawing
from bids_app.reports.differences import (
    describe_sign,
    get_effect_size_name,
    select_significant_tests,
)
from bids_app.reports.glossary import MEASURE_LABELS
from bids_app.reports.page import Figure
from bids_app.reports.report_data import ReportData
from bids_app.statistics.permutations import ALPHA

MAX_DRAWN_EDGES = 100  # more would hide the brain
MAX_CONTRASTS = 6
POINTS_PER_INCH = 72
MATPLOTLIB_STYLE: dict[Any, Any] = {
    "savefig.bbox": "standard",
    "svg.fonttype": "none",  # text stays editable
    "svg.hashsalt": "connectomap",  # equal figures give equal files
    "text.parse_math": False,
    "font.size": svg.FONT_SIZE,
}


def plot_glass_brains(results: ReportData) -> Figure | None:
    """Plot the strongest significant edges of each measure and contrast on a glass brain."""
    regions, drawings = results.get_table("regions").set_index("name"), []
    coordinates = regions.reindex(columns=["x", "y", "z"]).dropna()
    for title, tests, scale in _iterate_contrasts(results, "edges"):
        is_located = tests[["region_a", "region_b"]].isin(list(coordinates.index)).all(axis=1)
        is_undirected = tests["measure"] != "direction"  # a line cannot show a direction's sign
        if len(drawn := tests[is_located & is_undirected].head(MAX_DRAWN_EDGES)):
            draw = partial(_draw_connectome, drawn, coordinates, scale)
            title += f": {len(drawn):,} of {len(tests):,} significant edges"
            drawings += [svg.draw_title(title), _render_matplotlib(draw, PAGE_WIDTH, 330)]
    if not drawings:
        return None
    caption = (
        f"The significant edges with the smallest p, up to {MAX_DRAWN_EDGES}. The network-based "
        "statistic supports a connected set of edges, and not each edge of it."
    )
    caption = _extend_caption(caption, results, is_matrix=False)
    return Figure(svg.stack_vertically(*drawings, gap=4), caption)


def plot_edge_matrices(results: ReportData) -> Figure | None:
    """Plot the effect sizes of all significant edges."""
    regions = results.get_table("regions")
    panels = {
        title: (_fill_matrix(tests, "region", pd.Index(regions["name"])), scale)
        for title, tests, scale in _iterate_contrasts(results, "edges")
    }
    if not panels:
        return None
    caption = f"All edges that are significant by p_fwe or p_nbs; others are white. {HOVER_HINT}"
    if not has_coordinates(regions, regions["name"]):
        caption += " The glass brain omits regions without x, y and z in the atlas's table."
    return Figure(draw_matrices(panels, regions), _extend_caption(caption, results))


def plot_network_matrices(results: ReportData) -> Figure | None:
    """Plot the effect sizes of the significant means within and between networks."""
    drawings, width = [], (PAGE_WIDTH - svg.GAP) / 2
    for title, tests, scale in _iterate_contrasts(results, "networks"):
        names = pd.Index(results.summary["steps"]["inference"]["networks"])
        draw = partial(_draw_networks, _fill_matrix(tests, "network", names), names, scale, title)
        drawings.append(_render_matplotlib(draw, width, 470))
    if not drawings:
        return None
    caption = "Significant means within (diagonal) and between networks; others are white."
    return Figure(svg.arrange_in_grid(drawings), _extend_caption(caption, results))


def _iterate_contrasts(
    results: ReportData, name: str
) -> Iterator[tuple[str, pd.DataFrame, ColorScale]]:
    """Yield a title, the significant t-tests and a color scale for each measure and contrast."""
    if (tests := select_significant_tests(results, name)).empty:
        return
    step = results.summary["steps"]["inference"]
    label = get_effect_size_name(step)
    tests = tests.query("test == 't'").sort_index()
    contrasts = tests.groupby(["measure", "class", "interaction_class"], sort=False, dropna=False)
    for (measure, target_class, group), rows in list(contrasts)[:MAX_CONTRASTS]:
        title = MEASURE_LABELS[measure]
        title += f", {target_class} minus {rows['against'].iloc[0]}" * pd.notna(target_class)
        title += f", {group} minus {step['interaction_classes'][0]}" if pd.notna(group) else ""
        limit = rows["effect_size"].abs().max()
        yield title, rows.sort_values("p"), ColorScale(DIVERGING, -limit, limit, label)


def _extend_caption(caption: str, results: ReportData, *, is_matrix: bool = True) -> str:
    if is_matrix and "direction edges" in results.summary["steps"]["inference"]["families"]:
        caption += " A positive direction means that the row drives the column."
    caption += f" {describe_sign(results)} P-values are corrected within each family of tests."
    if results.get_table("statistics/summary")["p_study"].min() > ALPHA:
        caption += " None passes the study-wide correction, so these results are exploratory."
    return caption


def _fill_matrix(tests: pd.DataFrame, node: str, names: pd.Index) -> np.ndarray:
    """Return the effect sizes as a matrix over `names`: symmetric, or antisymmetric directions."""
    matrix = fill_matrix(tests[[f"{node}_a", f"{node}_b"]], tests["effect_size"], names)
    sign = -1 if tests["measure"].iloc[0] == "direction" else 1
    return np.where(matrix != 0, matrix, sign * matrix.T)


def _draw_connectome(
    tests: pd.DataFrame, coordinates: pd.DataFrame, scale: ColorScale, figure: Any
) -> None:
    from nilearn.plotting import plot_connectome

    nodes = pd.Index(pd.unique(tests[["region_a", "region_b"]].to_numpy().ravel()))
    plot_connectome(
        _fill_matrix(tests, "region", nodes),
        coordinates.loc[nodes].to_numpy(float),
        node_color=MUTED_COLOR,
        node_size=18,
        edge_cmap=_build_colormap(scale),
        edge_vmin=scale.low,
        edge_vmax=scale.high,
        edge_kwargs={"linewidth": 1.8},
        figure=figure,
        axes=(0, 0, 0.9, 1),
        colorbar=False,
    )
    _add_colorbar(figure, scale, (0.92, 0.12, 0.012, 0.76))


def _draw_networks(
    matrix: np.ndarray, names: pd.Index, scale: ColorScale, title: str, figure: Any
) -> None:
    from nilearn.plotting import plot_matrix

    axes = figure.add_axes((0.24, 0.22, 0.6, 0.7))
    colors = {"cmap": _build_colormap(scale), "vmin": scale.low, "vmax": scale.high}
    labels = [svg.truncate_label(name, 18) for name in names]
    plot_matrix(matrix, labels=labels, axes=axes, colorbar=False, auto_fit=False, **colors)
    axes.set_xticks(range(len(names)), labels, rotation=50, ha="right", rotation_mode="anchor")
    axes.tick_params(labelsize=min(svg.FONT_SIZE, 300 / len(names)))
    axes.set_yticks(range(len(names)), labels, rotation=0, va="center")
    axes.set_title(svg.truncate_label(title, 50), fontweight="bold", fontsize=13)
    _add_colorbar(figure, scale, (0.86, 0.22, 0.022, 0.7))


def _build_colormap(scale: ColorScale) -> Any:
    from matplotlib.colors import LinearSegmentedColormap

    return LinearSegmentedColormap.from_list("diverging", scale.colormap, 255)


def _add_colorbar(figure: Any, scale: ColorScale, box: tuple[float, ...]) -> None:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    mappable = ScalarMappable(Normalize(scale.low, scale.high), _build_colormap(scale))
    figure.colorbar(mappable, figure.add_axes(box), label=scale.label)


def _render_matplotlib(draw: Callable[[Any], None], width: float, height: float) -> Drawing:
    """Call `draw` with a figure of this size in pixels, and return its SVG elements."""
    import matplotlib
    import matplotlib.figure

    with matplotlib.rc_context(MATPLOTLIB_STYLE), io.StringIO() as file:
        figure = matplotlib.figure.Figure((width / POINTS_PER_INCH, height / POINTS_PER_INCH))
        draw(figure)
        figure.savefig(file, format="svg")
        body = file.getvalue().partition("</metadata>")[2].rpartition("</svg>")[0]
    body = re.sub(r"<style.*?</style>", "", body, flags=re.DOTALL)  # it would style the whole page
    return Drawing(width, height, svg.build_element("g", Markup(body), stroke_linejoin="round"))
