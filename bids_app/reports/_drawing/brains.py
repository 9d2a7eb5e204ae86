"""Regions and arrows on a glass brain, or on a ring for an atlas with no coordinates."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from markupsafe import Markup

from bids_app.reports._drawing import svg
from bids_app.reports._drawing.colors import GRAY, MUTED_COLOR, TEXT_COLOR
from bids_app.reports._drawing.matrices import sort_regions
from bids_app.reports._drawing.svg import Drawing, build_element, draw_text

# Silhouettes of the MNI152 brain in millimeters: the whole brain, then the cerebrum.
SAGITTAL = (
    "-48,-72 -39,-70 -34,-62 -29,-54 -21,-44 -10,-20 -60,0 -95,-15 -94,-29 -93,-38 -88,-46 "
    "-82,-54 -74,-60 -65,-63 -56,-67",
    "-5,-53 5,-52 15,-48 23,-43 26,-32 36,-32 46,-31 56,-29 66,-24 71,-15 73,-5 74,5 72,16 68,26 "
    "63,35 57,44 49,52 40,58 31,64 22,68 13,72 3,76 -7,78 -17,80 -27,81 -37,82 -48,81 -57,76 "
    "-66,71 -75,64 -81,56 -87,47 -93,39 -97,30 -102,21 -106,11 -107,1 -105,-10 -99,-18 -89,-20 "
    "-79,-20 -68,-21 -59,-24 -49,-28 -39,-30 -28,-32 -20,-38 -13,-46",
)
# These two are the right half; the left is its mirror image.
CORONAL = (
    "0,-72 5,-72 11,-67 19,-64 28,-64 37,-62 44,-59 50,-52 55,-45 55,-20 0,-20",
    "0,-31 11,-30 18,-36 19,-46 27,-52 38,-51 48,-49 57,-43 64,-35 68,-25 71,-15 72,-5 71,6 70,16 "
    "70,27 68,37 64,47 58,56 50,64 42,70 32,75 22,79 12,82 3,80 0,62",
)
AXIAL = (
    "0,-88 3,-102 13,-107 23,-105 31,-101 39,-95 46,-88 52,-81 57,-73 62,-65 66,-57 70,-48 72,-39 "
    "72,-29 71,-20 70,-11 67,-2 65,8 62,17 60,26 58,35 54,43 49,52 43,60 36,65 28,70 19,73 10,74 "
    "2,72 0,58",
)
# Each view's silhouettes, horizontal and vertical world axes, and left and right labels.
VIEWS = [(SAGITTAL, 1, 2, "PA"), (CORONAL, 0, 2, "LR"), (AXIAL, 0, 1, "LR")]
PIXELS_PER_MM, MARGIN_MM, HEIGHT_MM = 1.25, 10, 196
RING_RADIUS, RING_LABEL_WIDTH = 120, 260
MIN_LABEL_DISTANCE = 15
LABEL_ARC_FRACTION = 0.035  # of the ring, so that labeled neighbors do not overlap


@dataclass(frozen=True)
class Node:
    """The style of a region's marker. `label` is drawn inside it."""

    color: str = "#c9cfd7"
    radius: float = 2.2
    label: str = ""


@dataclass(frozen=True)
class Arrow:
    """An edge between two regions, by name."""

    source: str
    target: str
    color: str
    width: float


def draw_network(
    regions: pd.DataFrame, nodes: Mapping[str, Node], arrows: Sequence[Arrow] = ()
) -> Drawing:
    """Draw the regions of an atlas. Regions not in `nodes` have the default style."""
    if not has_coordinates(regions, [name for name, node in nodes.items() if node.label]):
        return _draw_ring(regions, nodes, arrows)
    centers = regions.set_index("name")[["x", "y", "z"]].dropna()
    return svg.stack_horizontally(
        *(_draw_view(centers, nodes, arrows, *view) for view in VIEWS), gap=0
    )


def has_coordinates(regions: pd.DataFrame, names: Iterable[str]) -> bool:
    """Return whether the atlas has coordinates for all regions in `names`."""
    return set(names) <= set(regions.dropna(subset=["x", "y", "z"])["name"])


def _draw_view(
    centers: pd.DataFrame,
    nodes: Mapping[str, Node],
    arrows: Sequence[Arrow],
    silhouettes: tuple[str, ...],
    x_dimension: int,
    y_dimension: int,
    sides: str,
) -> Drawing:
    outlines = [
        np.array([p.split(",") for p in silhouette.split()], float) for silhouette in silhouettes
    ]
    if x_dimension == 0:
        outlines = [np.vstack([half, half[-2:0:-1] * [-1, 1]]) for half in outlines]
    low, high = np.vstack(outlines).min(0), np.vstack(outlines).max(0)
    size = np.array([high[0] - low[0] + 2 * MARGIN_MM, HEIGHT_MM]) * PIXELS_PER_MM

    def to_pixels(points_mm: np.ndarray) -> np.ndarray:
        return (points_mm - (low + high) / 2) * [PIXELS_PER_MM, -PIXELS_PER_MM] + size / 2

    silhouette_paths = (
        build_element(
            "path", d=_build_rounded_path(to_pixels(outline)), fill="#f5f7f9", stroke=GRAY
        )
        for outline in outlines
    )
    letters = (
        draw_text(x, size[1] - 14, side, "middle", fill=MUTED_COLOR)
        for x, side in zip((26, size[0] - 26), sides, strict=True)
    )
    points = dict(
        zip(
            centers.index, to_pixels(centers.to_numpy()[:, [x_dimension, y_dimension]]), strict=True
        )
    )
    labeled = [name for name, node in nodes.items() if node.label]
    points |= zip(
        labeled, _separate_points(np.array([points[name] for name in labeled])), strict=True
    )
    marks = _draw_marks(points, nodes, arrows)
    return Drawing(size[0], size[1], Markup().join([*silhouette_paths, *letters, marks]))


def _separate_points(points: np.ndarray) -> np.ndarray:
    """Repel overlapping points until they are about `MIN_LABEL_DISTANCE` pixels apart."""
    points = points + 0.01 * np.arange(len(points))[:, None]  # equal points have no direction
    for _ in range(20):
        offsets = points[:, None] - points
        distances = np.linalg.norm(offsets, axis=-1, keepdims=True).clip(1e-9)
        points = (
            points + (offsets / distances * (MIN_LABEL_DISTANCE - distances).clip(0)).sum(1) / 4
        )
    return points


def _draw_ring(
    regions: pd.DataFrame, nodes: Mapping[str, Node], arrows: Sequence[Arrow]
) -> Drawing:
    """Arrange regions counterclockwise from the top, with the left hemisphere on the left."""
    names = sort_regions(regions)["name"].tolist()
    labeled = [name for name in names if nodes.get(name, Node()).label]
    arcs = np.array([1 / len(names) + LABEL_ARC_FRACTION * (name in labeled) for name in names])
    angles = 2 * np.pi * (arcs.cumsum() - arcs / 2) / arcs.sum()
    outward = dict(zip(names, -np.column_stack([np.sin(angles), np.cos(angles)]), strict=True))
    center = np.array([RING_RADIUS + RING_LABEL_WIDTH + 40, RING_RADIUS + 16])
    parts = [build_element("circle", cx=center[0], cy=center[1], r=RING_RADIUS, fill="#f5f7f9")]
    points = {name: center + RING_RADIUS * direction for name, direction in outward.items()}
    for side, anchor in ((-1, "end"), (1, "start")):
        column = [name for name in labeled if (outward[name][0] > 0) == (side > 0)]
        column.sort(key=lambda name: points[name][1])
        heights = _separate_labels([points[name][1] for name in column], 2 * center[1])
        for name, y in zip(column, heights, strict=True):
            x = center[0] + side * (RING_RADIUS + 34)
            leader = svg.build_path_data(*np.transpose([points[name], [x - side * 14, y], [x, y]]))
            parts.append(
                build_element("path", d=leader, fill="none", stroke=GRAY, stroke_width=0.6)
            )
            parts.append(draw_text(x + side * 4, y, svg.truncate_label(name, 42), anchor))
    parts.append(_draw_marks(points, nodes, arrows, center))
    return Drawing(2 * center[0], 2 * center[1], Markup().join(parts))


def _separate_labels(heights: list[float], bottom: float) -> np.ndarray:
    """Adjust ascending y positions so that labels neither overlap nor exceed `bottom`."""
    line = min(svg.FONT_SIZE + 2, bottom / (len(heights) + 1))
    stacked = line * np.arange(len(heights))
    return np.maximum.accumulate(heights - stacked).clip(max=bottom - line * len(heights)) + stacked


def _draw_marks(
    points: Mapping[str, np.ndarray],
    nodes: Mapping[str, Node],
    arrows: Sequence[Arrow],
    ring_center: np.ndarray | None = None,
) -> Markup:
    unlabeled, labeled = [], []
    for name in sorted(points, key=lambda name: nodes.get(name, Node()).radius):
        node, (x, y) = nodes.get(name, Node()), points[name]
        dot = build_element("circle", cx=x, cy=y, r=node.radius, fill=node.color, data_tip=name)
        if node.label:
            style = {"font_size": 10, "font_weight": "bold", "pointer_events": "none"}
            labeled.append(build_element("g", dot, stroke="white"))
            labeled.append(
                draw_text(x, y - 0.5, node.label, "middle", fill=_get_label_color(node), **style)
            )
        else:
            unlabeled.append(dot)
    lines = (
        _draw_arrow(
            points[arrow.source],
            points[arrow.target],
            nodes[arrow.target].radius,
            arrow,
            ring_center,
        )
        for arrow in arrows
    )
    return Markup().join([*unlabeled, *lines, *labeled])


def _draw_arrow(
    start: np.ndarray,
    end: np.ndarray,
    clearance: float,
    arrow: Arrow,
    ring_center: np.ndarray | None,
) -> Markup:
    """Draw a curved arrow, so that opposite arrows do not overlap and short ones are visible."""
    length = np.linalg.norm(end - start)
    direction = (end - start) / length if length else np.array([1.0, 0])
    control_point = (start + end) / 2 + direction[::-1] * [1, -1] * max(0.18 * length, 45 - length)
    control_point = (
        control_point if ring_center is None else 0.4 * control_point + 0.6 * ring_center
    )
    heading = (end - control_point) / np.linalg.norm(end - control_point)
    tip = end - heading * (clearance + 0.5)
    base = tip - heading * (6 + arrow.width)
    wing = heading[::-1] * [1, -1] * (2.5 + arrow.width / 2)
    shaft = "M{:.1f} {:.1f}Q{:.1f} {:.1f} {:.1f} {:.1f}".format(*start, *control_point, *base)
    head = svg.build_path_data(*np.transpose([tip, base + wing, base - wing]))
    return build_element(
        "g",
        build_element("path", d=shaft, fill="none", stroke=arrow.color, stroke_width=arrow.width),
        build_element("path", d=head, fill=arrow.color),
        data_tip=f"{arrow.source} → {arrow.target}",
    )


def _build_rounded_path(corners: np.ndarray) -> str:
    """Return the `d` of a closed curve that rounds each corner of a polygon."""
    midpoints = (corners + np.roll(corners, -1, axis=0)) / 2
    curves = (
        "Q{:.1f} {:.1f} {:.1f} {:.1f}".format(*c, *h)
        for c, h in zip(corners, midpoints, strict=True)
    )
    return "M{:.1f} {:.1f}".format(*midpoints[-1]) + "".join(curves) + "z"


def _get_label_color(node: Node) -> str:
    luminance = np.dot(list(bytes.fromhex(node.color[1:])), [0.3, 0.59, 0.11])
    return TEXT_COLOR if luminance > 150 else "white"
