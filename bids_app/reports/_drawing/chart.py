"""A chart with two axes and its marks: lines, bands, rectangles, points and images."""

from collections.abc import Mapping, Sequence

import numpy as np
from markupsafe import Markup
from numpy.typing import ArrayLike

from bids_app.reports._drawing import svg
from bids_app.reports._drawing.axes import Axis, build_linear_axis, build_log_axis
from bids_app.reports._drawing.colors import (
    BLUE,
    GRAY,
    LIGHT_GRAY,
    MUTED_COLOR,
    TEXT_COLOR,
    ColorScale,
)
from bids_app.reports._drawing.rasters import encode_png
from bids_app.reports._drawing.svg import Drawing, build_element, draw_text

TITLE_CHARACTER_WIDTH = 8.5  # pixels in DejaVu Sans Bold, the fallback where Arial is missing
MAX_POINTS = 2000  # with tooltips; more would overlap and inflate the file
MAX_SAMPLED_POINTS = 4000  # more only darken the same pixels
SAMPLED_LAYER_COUNT = 8  # opacity accumulates between paths, but not within one


class Chart:
    """An SVG chart. Marks are specified in data coordinates, and drawn in call order.

    `width` and `height` are in pixels and include the labels. Charts with equal `left` are aligned.
    """

    def __init__(
        self,
        x: Axis,
        y: Axis,
        width: float = 356,
        height: float = 290,
        title: str = "",
        left: float | None = None,
        right: float = 14,
    ) -> None:
        self.x_axis, self.y_axis, self.title = x, y, title
        self.width, self.height = width, height
        widest_tick = max(map(svg.estimate_text_width, y.ticks.values()), default=0)
        self.left = left or widest_tick + (36 if y.label else 12)
        self.right = width - right
        self.top = 28 if title else 8
        self.bottom = height - (42 if x.label else 24 if any(x.ticks.values()) else 4)
        tick_width = max(map(svg.estimate_text_width, x.ticks.values()), default=0)
        is_crowded = not x.grid and tick_width * len(x.ticks) > self.right - self.left
        self.slant_height = 0.68 * tick_width if is_crowded else 0  # added by rotated tick labels
        self.height += self.slant_height
        self.marks: list[Markup] = []

    def to_pixel_x(self, values: ArrayLike) -> np.ndarray:
        """Return the pixel column of each value."""
        return self.left + self.x_axis.normalize(values) * (self.right - self.left)

    def to_pixel_y(self, values: ArrayLike) -> np.ndarray:
        """Return the pixel row of each value."""
        return self.bottom - self.y_axis.normalize(values) * (self.bottom - self.top)

    def add_line(
        self, x: ArrayLike, y: ArrayLike, color: str = BLUE, width: float = 1.6, **style: object
    ) -> None:
        """Draw a line through the points, with a gap at each NaN."""
        path = svg.build_path_data(self.to_pixel_x(x), self.to_pixel_y(y))
        stroke = {"stroke": color, "stroke_width": width, "stroke_linejoin": "round"}
        self.marks.append(build_element("path", d=path, fill="none", **stroke | style))

    def add_reference_line(self, x: ArrayLike | None = None, y: ArrayLike | None = None) -> None:
        """Draw a dashed line. With only `x` or only `y`, it spans the chart."""
        x_values = [self.x_axis.low, self.x_axis.high] if x is None else np.broadcast_to(x, 2)
        y_values = [self.y_axis.low, self.y_axis.high] if y is None else np.broadcast_to(y, 2)
        self.add_line(x_values, y_values, MUTED_COLOR, 1, stroke_dasharray="4 3")

    def add_band(self, x: np.ndarray, low: np.ndarray, high: np.ndarray, color: str) -> None:
        """Shade between two curves, with a gap at each NaN."""
        finite_indices = np.flatnonzero(np.isfinite(low + high))
        segments = np.split(finite_indices, np.flatnonzero(np.diff(finite_indices) > 1) + 1)
        path = "".join(
            svg.build_path_data(
                self.to_pixel_x([*x[segment], *x[segment][::-1]]),
                self.to_pixel_y([*low[segment], *high[segment][::-1]]),
            )
            for segment in segments
        )
        self.marks.append(build_element("path", d=path, fill=color))

    def add_rectangle(
        self, x: ArrayLike, y: ArrayLike, color: str, tooltip: str = "", **style: object
    ) -> None:
        """Fill the rectangle between two x and two y."""
        (left, right), (top, bottom) = np.sort(self.to_pixel_x(x)), np.sort(self.to_pixel_y(y))
        box = {"x": left, "y": top, "width": right - left, "height": bottom - top}
        self.marks.append(
            build_element("rect", fill=color, data_tip=tooltip or None, **box | style)
        )

    def add_points(
        self,
        x: ArrayLike,
        y: ArrayLike,
        color: str = BLUE,
        radius: float | None = None,
        tooltips: Sequence[str] | None = None,
        opacity: float = 0.65,
    ) -> None:
        """Draw the finite points with tooltips. The default radius decreases with their count."""
        if np.size(x) > MAX_POINTS:
            self.add_sampled_points(x, y, color)
            return
        radius = radius or float(np.interp(np.size(x), [10, 500], [3.6, 2]))
        circles = (
            build_element("circle", cx=pixel_x, cy=pixel_y, r=radius, data_tip=tooltip)
            for pixel_x, pixel_y, tooltip in zip(
                self.to_pixel_x(x),
                self.to_pixel_y(y),
                [None] * np.size(x) if tooltips is None else tooltips,
                strict=True,
            )
            if np.isfinite(pixel_x + pixel_y)
        )
        self.marks.append(build_element("g", *circles, fill=color, fill_opacity=opacity))

    def add_sampled_points(self, x: ArrayLike, y: ArrayLike, color: str = BLUE) -> None:
        """Draw a seeded random sample of the points, without tooltips."""
        points = np.column_stack([self.to_pixel_x(x), self.to_pixel_y(y)])
        points = np.random.default_rng(0).permutation(points[np.isfinite(points).all(1)])
        layers = np.array_split(points[:MAX_SAMPLED_POINTS].round(1), SAMPLED_LAYER_COUNT)
        paths = (
            build_element(
                "path", d="".join(f"M{pixel_x:g} {pixel_y:g}h.1" for pixel_x, pixel_y in layer)
            )
            for layer in layers
        )
        stroke = {"stroke_width": 3.4, "stroke_linecap": "round", "stroke_opacity": 0.22}
        self.marks.append(build_element("g", *paths, stroke=color, **stroke))

    def add_image(self, data_uri: str, **attributes: object) -> None:
        """Stretch an image over the whole chart."""
        width, height = self.right - self.left, self.bottom - self.top
        self.marks.append(
            svg.draw_image(data_uri, self.left, self.top, width, height, **attributes)
        )

    def add_label(
        self, x: float, y: float, text: str, anchor: str = "start", **style: object
    ) -> None:
        """Draw text at a point."""
        self.marks.append(
            draw_text(float(self.to_pixel_x(x)), float(self.to_pixel_y(y)), text, anchor, **style)
        )

    def add_margin_label(self, y: float, text: str) -> None:
        """Draw text in the right margin."""
        self.marks.append(
            draw_text(self.right + 10, float(self.to_pixel_y(y)), text, fill=MUTED_COLOR)
        )

    def render(self) -> Drawing:
        """Return the marks, over the grid and within the labeled axes."""
        title = svg.truncate_label(
            self.title, int((self.width - self.left) / TITLE_CHARACTER_WIDTH)
        )
        heading = draw_text(self.left, 10, title, font_size=13, font_weight="bold")
        frame = build_element(
            "path", d=f"M{self.left:g} {self.bottom:g}H{self.right:g}", stroke=GRAY
        )
        parts = [*self._draw_x_labels(), *self._draw_y_labels(), frame, *self.marks, heading]
        return Drawing(self.width, self.height, Markup().join(parts))

    def _draw_x_labels(self) -> list[Markup]:
        center, y = (self.left + self.right) / 2, self.bottom + 13
        parts = [draw_text(center, y + 19 + self.slant_height, self.x_axis.label, "middle")]
        for x, text in zip(
            self.to_pixel_x(list(self.x_axis.ticks)), self.x_axis.ticks.values(), strict=True
        ):
            anchor, rotation = (
                ("end", f"rotate(-45 {x:g} {y:g})") if self.slant_height else ("middle", None)
            )
            parts.append(draw_text(x, y, text, anchor, fill=MUTED_COLOR, transform=rotation))
            if self.x_axis.grid:
                parts.append(
                    build_element(
                        "path", d=f"M{x:.1f} {self.top}V{self.bottom:g}", stroke=LIGHT_GRAY
                    )
                )
        return parts

    def _draw_y_labels(self) -> list[Markup]:
        parts = [svg.draw_vertical_text(9, (self.top + self.bottom) / 2, self.y_axis.label)]
        color = MUTED_COLOR if self.y_axis.grid else TEXT_COLOR
        for y, text in zip(
            self.to_pixel_y(list(self.y_axis.ticks)), self.y_axis.ticks.values(), strict=True
        ):
            parts.append(draw_text(self.left - 8, y, text, "end", fill=color))
            if self.y_axis.grid:
                parts.append(
                    build_element(
                        "path", d=f"M{self.left:g} {y:.1f}H{self.right:g}", stroke=LIGHT_GRAY
                    )
                )
        return parts


def draw_legend(
    colors: Mapping[str, str], width: float = svg.PAGE_WIDTH, left: float = 0
) -> Drawing:
    """Draw a legend of {label: color}, wrapped at `width`."""
    x, y, max_x, parts = left, 9.0, left, []
    for name, color in colors.items():
        text = svg.truncate_label(name, 48)
        length = svg.estimate_text_width(text) + 30
        if x > left and x + length > width:
            x, y = left, y + 18
        parts.append(build_element("rect", x=x, y=y - 5, width=10, height=10, rx=2, fill=color))
        parts.append(draw_text(x + 15, y, text))
        x += length
        max_x = max(max_x, x)
    return Drawing(max_x, y + 9, Markup().join(parts))


def add_legend(drawing: Drawing, colors: Mapping[str, str], left: float = 0) -> Drawing:
    """Append a legend below a drawing."""
    return svg.stack_vertically(drawing, draw_legend(colors, drawing.width, left), gap=6)


def draw_colorbar(scale: ColorScale, width: float = 260, left: float = 14) -> Drawing:
    """Draw a horizontal colorbar."""
    values = np.linspace(scale.low, scale.high, 128)[None]
    axis = build_linear_axis(scale.label, values, pad=0, ticks=5)
    if scale.logarithmic:
        axis, values = build_log_axis(scale.label, scale.high), 10**values - 1
    chart = Chart(axis, Axis("", 0, 1, {}), width, height=59, left=left)
    chart.add_image(encode_png(values, scale))
    return chart.render()
