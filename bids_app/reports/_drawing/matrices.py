"""Connectivity matrices, ordered by network, or else by hemisphere and lobe."""

import base64
import json
from collections.abc import Mapping
from itertools import groupby, pairwise

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bids_app.reports._drawing import svg
from bids_app.reports._drawing.axes import Axis, compute_ticks
from bids_app.reports._drawing.chart import Chart, draw_colorbar
from bids_app.reports._drawing.colors import TEXT_COLOR, ColorScale
from bids_app.reports._drawing.rasters import encode_png
from bids_app.reports._drawing.svg import Drawing

HEMISPHERES = {"L": "Left", "R": "Right"}
LOBES = ("frontal", "insula", "temporal", "parietal", "occipital", "cingulate", "subcortical")
MAX_REGIONS_WITH_VALUES = 250  # tooltips of larger matrices omit values, to limit the file size
LEFT_MARGIN = 92
HOVER_HINT = "Hover over a matrix for the region names."


def sort_regions(regions: pd.DataFrame) -> pd.DataFrame:
    """Sort an atlas table by hemisphere, then lobe. The index keeps each region's row number.

    With only coordinates, the sign of x gives the hemisphere, and anterior regions come first.
    """
    columns = ["name", "hemisphere", "lobe", "network", "x", "y"]
    table = regions.reset_index(drop=True).reindex(columns=columns)
    side = table["hemisphere"].map(HEMISPHERES)
    if side.isna().all():
        side = np.sign(table["x"]).map({-1: "Left", 1: "Right"})
    rank = table["lobe"].map({lobe: rank for rank, lobe in enumerate(LOBES)})
    table = table.assign(hemisphere=side, rank=-table["y"] if table["lobe"].isna().all() else rank)
    return table.sort_values(["hemisphere", "rank", "lobe"]).astype(object).fillna("")


def group_regions(regions: pd.DataFrame) -> pd.DataFrame:
    """Sort like `sort_regions`, but first by network if most regions have one.

    The columns `block` and `section` label the fine and the coarse divisions of a matrix.
    """
    table = sort_regions(regions)
    networks = table["network"]
    if (networks != "").mean() <= 0.5 or networks.equals(table["lobe"]):
        lobes = table["hemisphere"].str[:1] + " " + table["lobe"]
        blocks = lobes.where(table["lobe"] != "", table["hemisphere"])
        return table.assign(block=blocks, section=table["hemisphere"])
    table = table.assign(block=networks.replace("", "other"), section="")
    ranks = {name: rank for rank, name in enumerate(networks[networks != ""].sort_index().unique())}
    return table.sort_values("block", key=lambda blocks: blocks.map(ranks), kind="stable")


def find_label_ranges(labels: pd.Series | list) -> list[tuple[int, int]]:
    """Return the start and stop of each run of equal labels."""
    stops = np.cumsum([len(list(run)) for _, run in groupby(labels)]).tolist()
    return list(pairwise([0, *stops]))


def get_off_diagonal(matrix: np.ndarray) -> np.ndarray:
    """Return the entries that join two different regions."""
    return matrix[~np.eye(len(matrix), dtype=bool)]


def fill_matrix(endpoints: pd.DataFrame, values: pd.Series, names: ArrayLike) -> np.ndarray:
    """Return a matrix over `names` with `values` at the row and column names of `endpoints`."""
    matrix = np.zeros((np.size(names), np.size(names)))
    rows, columns = (pd.Index(names).get_indexer(endpoints[end]) for end in endpoints)
    matrix[rows, columns] = values
    return matrix


def draw_matrix(
    matrix: np.ndarray,
    regions: pd.DataFrame,
    scale: ColorScale,
    title: str = "",
    width: float = 540,
    directed: bool = False,
) -> Drawing:
    """Draw a (regions, regions) matrix with a colorbar and a tooltip for each cell."""
    table, size = group_regions(regions), len(matrix)
    values = matrix[np.ix_(table.index, table.index)]
    blocks = find_label_ranges(list(zip(table["section"], table["block"], strict=True)))
    side = width - LEFT_MARGIN - 14
    x_axis, y_axis = _build_axes(table, blocks, side, directed)
    chart = Chart(x_axis, y_axis, width, side + (28 if title else 8) + 42, title, left=LEFT_MARGIN)
    tooltip_data = {"names": table["name"].tolist(), "label": scale.label, "directed": directed}
    if size <= MAX_REGIONS_WITH_VALUES:
        tooltip_data["values"] = base64.b64encode(values.astype("<f4").tobytes()).decode()
    chart.add_image(
        encode_png(values, scale),
        image_rendering="optimizeSpeed",
        style="image-rendering:pixelated",
        data_matrix=json.dumps(tooltip_data),
    )
    for edges, line_width in ((blocks, 0.3), (find_label_ranges(table["section"]), 0.9)):
        for edge in sorted({0, *(stop for _, stop in edges)}):
            x, y = [edge, edge, np.nan, 0, size], [0, size, np.nan, edge, edge]
            chart.add_line(x, y, TEXT_COLOR, line_width, stroke_opacity=0.6, pointer_events="none")
    return svg.stack_vertically(chart.render(), draw_colorbar(scale, width, LEFT_MARGIN), gap=0)


def draw_matrices(
    matrices: Mapping[str, tuple[np.ndarray, ColorScale]],
    regions: pd.DataFrame,
    directed: bool = False,
) -> Drawing:
    """Draw titled matrices in a grid of two or three columns."""
    width = 540 if len(matrices) in (1, 2, 4) else 364
    drawings = [
        draw_matrix(matrix, regions, scale, title, width, directed)
        for title, (matrix, scale) in matrices.items()
    ]
    return svg.arrange_in_grid(drawings, gap=4)


def _build_axes(
    table: pd.DataFrame, blocks: list[tuple[int, int]], side_pixels: float, directed: bool
) -> tuple[Axis, Axis]:
    """Label x by section and y by block, or by region number if the atlas has neither."""
    size = len(table)
    numeric_ticks = {n - 0.5: f"{n:g}" for n in compute_ticks(1, size, min(size - 1, 6))}
    section_ticks = {
        (start + stop) / 2: table["section"].iloc[start]
        for start, stop in find_label_ranges(table["section"])
    }
    block_ticks: dict[float, str] = {}
    for start, stop in blocks:
        center, text = (start + stop) / 2, table["block"].iloc[start]
        if (center - max(block_ticks, default=-size)) / size * side_pixels >= svg.FONT_SIZE - 1:
            block_ticks[center] = svg.truncate_label(text, 14)
    label = "Region (from row to column)" if directed else "Region"
    return (
        Axis(
            label,
            0,
            size,
            section_ticks if any(section_ticks.values()) else numeric_ticks,
            grid=False,
        ),
        Axis("", size, 0, block_ticks if any(block_ticks.values()) else numeric_ticks, grid=False),
    )
