"""Slice mosaics with contours and label overlays."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from contourpy import contour_generator
from markupsafe import Markup

from bids_app.reports._drawing import svg
from bids_app.reports._drawing.rasters import encode_webp
from bids_app.reports._drawing.svg import Drawing, build_element, draw_text

LEFT_RIGHT, POSTERIOR_ANTERIOR = ("L", "R"), ("P", "A")
# By view count: the orientation labels of each view, in rows. Records up to 0.2.1 have 6 views.
LAYOUTS = {
    6: [[LEFT_RIGHT] * 5 + [POSTERIOR_ANTERIOR]],
    12: [[LEFT_RIGHT] * 6, [LEFT_RIGHT] * 3 + [POSTERIOR_ANTERIOR] * 3],
}
ORIENTATION_LABEL_COLOR = "#c9ced6"
MARGIN = 7  # pixels around the brain, so that an outline that misses it still shows
MAX_INTENSITY = 0.9  # so that outlines stand out on the brightest tissue
MIN_POINTS_TO_DECIMATE = 16  # a longer contour keeps its shape with every second point
CONTOUR_PRECISION = 4  # outlines are stored in whole quarters of a pixel


@dataclass(frozen=True)
class Tile:
    """The `crop` of one view, its `target` in the mosaic, and its orientation labels."""

    crop: tuple[slice, slice]
    target: tuple[slice, slice]
    sides: tuple[str, str]


@dataclass(frozen=True)
class SliceMosaic:
    """The views of `imaging.views` in rows, each cropped to the brain. `shape` is in pixels."""

    tiles: list[Tile]
    shape: tuple[int, int]

    @classmethod
    def from_mask(cls, brain: np.ndarray) -> Self:
        """Crop to the nonzero pixels of `brain`, of shape (views, rows, columns)."""
        layout = LAYOUTS[len(brain)]
        row_masks = np.split(brain > 0, len(layout))
        column_crops = [[_find_extent(view.max(0)) for view in views] for views in row_masks]
        width = max(sum(map(_get_length, crops)) for crops in column_crops)
        tiles, top = [], 0
        for views, crops, labels in zip(row_masks, column_crops, layout, strict=True):
            rows = _find_extent(views.max((0, 2)))
            gap = (width - sum(map(_get_length, crops))) // len(crops)
            bottom, left = top + _get_length(rows), gap // 2
            for columns, sides in zip(crops, labels, strict=True):
                right = left + _get_length(columns)
                tiles.append(Tile((rows, columns), (slice(top, bottom), slice(left, right)), sides))
                left = right + gap
            top = bottom
        return cls(tiles, (top, width))

    @property
    def zoom(self) -> float:
        """Page pixels for each pixel of a view."""
        return svg.PAGE_WIDTH / self.shape[1]

    def concatenate(self, views: np.ndarray) -> np.ndarray:
        """Arrange (views, rows, columns, ...) in one (rows, columns, ...) image."""
        mosaic = np.zeros(self.shape + views.shape[3:], views.dtype)
        for view, tile in zip(views, self.tiles, strict=True):
            mosaic[tile.target] = view[tile.crop]
        return mosaic

    def draw_image(self, views: np.ndarray, **attributes: object) -> Markup:
        """Draw a grayscale or RGB image, saturated at the 99.3rd percentile of nonzero values."""
        values = np.nan_to_num(self.concatenate(views).astype(np.float32))
        vmax = np.percentile(values[values > 0], 99.3) if (values > 0).any() else 1
        intensities = (values / vmax).clip(0, 1)
        pixels = intensities if values.ndim == 3 else _adjust_gamma(intensities)
        return svg.draw_image(
            encode_webp(pixels), 0, 0, svg.PAGE_WIDTH, len(values) * self.zoom, **attributes
        )

    def draw_contours(self, masks: Mapping[str, np.ndarray], width: float = 1.0) -> Markup:
        """Draw the contour of each (views, rows, columns) mask of {color: mask}."""
        paths = (
            build_element("path", d=build_contour_path(self.concatenate(mask)), stroke=color)
            for color, mask in masks.items()
        )
        return self._build_overlay(
            *paths, fill="none", stroke_width=CONTOUR_PRECISION * width / self.zoom
        )

    def draw_labels(
        self, labels: np.ndarray, colors: Mapping[int, str], tooltips: Mapping
    ) -> Markup:
        """Draw each label as a translucent, outlined patch with a tooltip."""
        mosaic = self.concatenate(labels)
        paths = (
            build_element(
                "path",
                d=build_contour_path(mosaic == label),
                fill=color,
                stroke=color,
                data_tip=tooltips.get(label),
            )
            for label, color in colors.items()
        )
        width = CONTOUR_PRECISION * 0.8 / self.zoom
        return self._build_overlay(
            *paths, fill_opacity=0.42, fill_rule="evenodd", stroke_width=width
        )

    def render(self, *layers: Markup) -> Drawing:
        """Stack the layers, and add the orientation labels."""
        style = {"fill": ORIENTATION_LABEL_COLOR, "font_size": 11}
        letters: list[Markup] = []
        for tile in self.tiles:
            rows, columns = tile.target
            positions = columns.start * self.zoom + 18, columns.stop * self.zoom - 18
            letters += (
                draw_text(x, rows.stop * self.zoom - 12, letter, "middle", **style)
                for x, letter in zip(positions, tile.sides, strict=True)
            )
        body = build_element("g", *layers, *letters, class_="slices")
        return Drawing(svg.PAGE_WIDTH, self.shape[0] * self.zoom, body)

    def _build_overlay(self, *paths: Markup, **style: object) -> Markup:
        scale = f"scale({self.zoom / CONTOUR_PRECISION:.5f})"
        return build_element(
            "g", *paths, transform=scale, stroke_linejoin="round", class_="overlay", **style
        )


def build_contour_path(mask: np.ndarray) -> str:
    """Return SVG path data for the contour of a 2D mask, in 1 / `CONTOUR_PRECISION` pixels."""
    if not mask.any():
        return ""
    rows, columns = _find_extent(mask.max(1), 0), _find_extent(mask.max(0), 0)
    padded = np.pad(mask[rows, columns], 1).astype(float)
    origin = np.array([columns.start, rows.start]) - 0.5
    loops = []
    for loop in contour_generator(z=padded).lines(0.5):
        ring = np.asarray(loop)[:-1] + origin
        smooth = (np.vstack([ring[1:], ring[:1]]) + ring) / 2
        smooth = smooth[:: 1 if len(ring) < MIN_POINTS_TO_DECIMATE else 2]
        steps = np.diff((smooth * CONTOUR_PRECISION).round().astype(int), axis=0, prepend=0)
        x, y, *rest = steps.ravel().tolist()
        loops.append(f"M{x} {y}l{' '.join(map(str, rest))}z")
    return "".join(loops).replace(" -", "-")


def _adjust_gamma(intensities: np.ndarray) -> np.ndarray:
    """Apply the gamma that maps the median tissue intensity to mid-gray, in any contrast."""
    tissue = intensities[intensities > 0.05]
    median = np.clip(np.median(tissue), 0.2, 0.62) if tissue.size else 0.5
    return MAX_INTENSITY * intensities ** (np.log(0.5) / np.log(median))


def _get_length(extent: slice) -> int:
    return extent.stop - extent.start


def _find_extent(profile: np.ndarray, margin: int = MARGIN) -> slice:
    indices = np.flatnonzero(profile) if profile.any() else np.array([0, len(profile) - 1])
    return slice(max(indices[0] - margin, 0), min(indices[-1] + margin + 1, len(profile)))
