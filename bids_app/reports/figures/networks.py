"""Figures of the cohort's connectomes: means, structural balance, saliency and edge weights."""

import numpy as np
import pandas as pd

from bids_app.evaluation.saliency import TOP_REGION_COUNT
from bids_app.reports._drawing import svg
from bids_app.reports._drawing.axes import build_linear_axis, build_row_axis
from bids_app.reports._drawing.brains import Node, draw_network, has_coordinates
from bids_app.reports._drawing.chart import Chart, draw_colorbar
from bids_app.reports._drawing.colors import (
    GRAY,
    HEAT,
    ColorScale,
    build_diverging_scale,
    build_sc_scale,
)
from bids_app.reports._drawing.matrices import (
    HOVER_HINT,
    draw_matrices,
    fill_matrix,
    get_off_diagonal,
)
from bids_app.reports._drawing.svg import PAGE_WIDTH, Drawing
from bids_app.reports.figures.swarms import draw_by_target
from bids_app.reports.glossary import format_count, format_p_value
from bids_app.reports.page import Figure
from bids_app.reports.report_data import ReportData

MIN_RELATIVE_SALIENCY = 0.1  # paler regions would be invisible, so they are drawn gray
AT_CHANCE_CAVEAT = "The model was not shown to beat chance, so these {} should not be interpreted. "
BALANCE_PANELS = {
    **{f"share_{k}": ("share", k, "Balanced fraction", f"Order {k}") for k in (1, 2, 3)},
    **{f"ratio_{k}": ("ratio", k, "Balanced / unbalanced", f"Order {k}") for k in (1, 2, 3)},
}


def plot_mean_connectomes(results: ReportData) -> Figure | None:
    """Plot mean FC and, if available, mean predicted and mean measured SC."""
    matrices, panels = results.matrices, {}
    if (fc := matrices.get("mean_fc")) is not None:
        panels["Mean FC"] = (fc, build_diverging_scale("FC (Pearson r)", get_off_diagonal(fc)))
    titles = {"mean_predicted_sc": "Mean predicted SC", "mean_sc": "Mean measured SC"}
    if sc_matrices := {title: matrices[name] for name, title in titles.items() if name in matrices}:
        scale = build_sc_scale("SC (units of the input)", *sc_matrices.values())
        panels |= {title: (sc, scale) for title, sc in sc_matrices.items()}
    caution = (
        " The means would look alike even for a model that ignores FC: judge it by its scores. One "
        "that predicts log SC gives typical values, which lie below the mean of skewed counts."
    )
    caption = HOVER_HINT + (caution if "mean_predicted_sc" in matrices else "")
    return Figure(draw_matrices(panels, results.get_table("regions")), caption) if panels else None


def plot_balance(results: ReportData) -> Figure | None:
    """Plot each scan's balanced fractions and balance ratios against the target."""
    scans, table, charts = results.get_table("balance_scans"), results.get_table("balance"), []
    if scans.empty:
        return None
    scans = scans.assign(truth=results.get_table("scans")["truth"])
    p_column = "p_fdr" if "p_fdr" in table else "p"  # release 0.2.1 saved no corrected p
    for column, (measure, order, label, title) in BALANCE_PANELS.items():
        tests = table[p_column][(table["measure"] == measure) & (table["order"] == order)]
        title += f": {format_p_value(tests.iloc[0])}" if tests.count() == len(tests) == 1 else ""
        charts.append(draw_by_target(results, scans, column, label, title, height=230))
    caption = (
        "A path of 1, 2 or 3 edges is balanced if an even number of them is negative; at order 1 "
        "the ratio is that of positive to negative edges. Each dot is a scan; black marks are a "
        "class's median and quartiles. The dots are unadjusted; the table lists what each test "
        "is adjusted for."
    )
    if p_column == "p_fdr" and table[p_column].notna().any():
        caption += " Each p is corrected for the false discovery rate."
    if infinite_count := np.isinf(scans["ratio_1"]).sum():
        omitted = format_count(infinite_count, "scan")
        caption += f" Not shown: the ratios of {omitted} with no negative edge."
    return Figure(svg.arrange_in_grid(charts), caption)


def plot_edge_weights(results: ReportData) -> Figure | None:
    """Plot the linear model's weight on each FC edge, for each class."""
    table, regions = results.get_table("edge_weights"), results.get_table("regions")
    if table.empty:
        return None
    scale = build_diverging_scale("Weight", table["weight"].to_numpy())
    panels = {}
    for name, edges in table.groupby("class", sort=False, dropna=False):
        outcome = f"a higher {results.summary['target']}" if pd.isna(name) else name
        matrix = fill_matrix(edges[["region_a", "region_b"]], edges["weight"], regions["name"])
        panels[f"Positive weights favor {outcome}"] = (matrix + matrix.T, scale)
    model = table["model"].iloc[0]
    caveat = "" if results.beats_chance(model) else AT_CHANCE_CAVEAT.format("weights")
    return Figure(
        draw_matrices(panels, regions),
        f"{caveat}The linear weight of {model} on each FC edge feature, averaged over the folds, "
        "in units of the root mean square weight. A weight can serve to cancel noise, so it is no "
        f"test of a difference. {HOVER_HINT}",
    )


def plot_saliency(results: ReportData, modality: str = "") -> Figure | None:
    """Plot each class's saliency, or that of one `modality`, and chart its top regions."""
    table = results.get_table(f"saliency_{modality}" if modality else "saliency")
    if table.empty:
        return None
    scale = ColorScale(HEAT, 0, max(table["saliency"].max(), 1e-12), "Saliency")
    parts = [
        _draw_class_saliency(str(name), saliency, results.get_table("regions"), scale)
        for name, saliency in table.groupby("class", sort=False)
    ]
    model = results.summary["steps"]["saliency"]["model"]
    if not results.beats_chance(model):
        caveat = AT_CHANCE_CAVEAT.format("regions")
    elif "significant" in table and table["significant"].any():
        caveat = "Only regions in color and with a star pass the permutation test, family-wise. "
    else:
        caveat = "No region was shown to pass a permutation test, so none should be interpreted. "
    source = f" through its {modality.upper()}" if modality else ""
    return Figure(
        svg.stack_vertically(*parts, draw_colorbar(scale), gap=8),
        f"{caveat}Saliency is a region's contribution to the held-out output of {model}{source}. "
        "The percentage is the fraction of folds with the region in their top "
        f"{TOP_REGION_COUNT}. Saliency shows what the model uses, which need not be "
        "where the effect is largest.",
    )


def _draw_class_saliency(
    name: str, saliency: pd.DataFrame, regions: pd.DataFrame, scale: ColorScale
) -> Drawing:
    saliency = saliency.dropna(subset="saliency").sort_values("rank")
    is_significant = saliency.get("significant", pd.Series(False, saliency.index))
    saliency = saliency.assign(
        color=np.where(is_significant, scale.to_hex(saliency["saliency"].to_numpy()), GRAY)
    )
    top = saliency.head(TOP_REGION_COUNT)
    draw_overview = _draw_glass_brain if has_coordinates(regions, top["region"]) else _draw_profile
    overview = draw_overview(saliency, regions, scale)
    width = PAGE_WIDTH - overview.width - svg.GAP
    left = width - 150
    names = [f"{rank}. {region}" for rank, region in zip(top["rank"], top["region"], strict=True)]
    x_axis = build_linear_axis("Saliency", top["saliency"], [0, scale.high], ticks=2)
    chart = Chart(
        x_axis, build_row_axis(names, max_length=int(left / 6.4)), width, 260, left=left, right=58
    )
    for position, (_, region) in enumerate(top.iterrows()):
        chart.add_rectangle(
            [0, region["saliency"]], [position - 0.36, position + 0.36], region["color"]
        )
        chart.add_margin_label(
            position, f"{region['stability']:.0%}{' *' if is_significant.iloc[position] else ''}"
        )
    return svg.stack_vertically(
        svg.draw_title(name), svg.stack_horizontally(overview, chart.render()), gap=0
    )


def _draw_glass_brain(saliency: pd.DataFrame, regions: pd.DataFrame, scale: ColorScale) -> Drawing:
    nodes = {
        region: Node(color, 8.5, str(rank))
        if rank <= TOP_REGION_COUNT
        else Node(color, 2 + 3 * fraction**2)
        for region, rank, color, fraction in zip(
            saliency["region"],
            saliency["rank"],
            saliency["color"],
            saliency["saliency"] / scale.high,
            strict=True,
        )
        if rank <= TOP_REGION_COUNT or fraction > MIN_RELATIVE_SALIENCY
    }
    return draw_network(regions, nodes)


def _draw_profile(saliency: pd.DataFrame, regions: pd.DataFrame, scale: ColorScale) -> Drawing:
    """Draw saliency against region number, for an atlas without coordinates."""
    numbers = pd.Index(regions["name"]).get_indexer(saliency["region"]) + 1
    x_axis = build_linear_axis("Region, in the order of the atlas", [1, len(regions)], pad=0.02)
    chart = Chart(
        x_axis,
        build_linear_axis("Saliency", saliency["saliency"], [0, 1.08 * scale.high]),
        600,
        260,
    )
    for position, (_, region) in zip(numbers, saliency.iterrows(), strict=True):
        is_top = region["rank"] <= TOP_REGION_COUNT
        color = region["color"] if is_top else GRAY
        chart.add_rectangle(
            [position - 0.4, position + 0.4], [0, region["saliency"]], color, region["region"]
        )
        if is_top:
            chart.add_label(
                position, region["saliency"] + 0.05 * scale.high, str(region["rank"]), "middle"
            )
    return chart.render()
