"""SVG elements and layout. All text is escaped, so a label is never parsed as markup."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup, escape

from bids_app.reports._drawing.colors import TEXT_COLOR

FONT = "Helvetica, Arial, 'Liberation Sans', sans-serif"
FONT_SIZE = 12
LETTER_WIDTH = 0.54  # a little over the mean width of a letter in that font, in em
PAGE_WIDTH = 1100
GAP = 16
INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


@dataclass(frozen=True)
class Drawing:
    """SVG elements in a box whose origin is its top left corner. Lengths are CSS pixels."""

    width: float
    height: float
    body: Markup

    def translate(self, x: float, y: float) -> Markup:
        """Return the elements, moved to (x, y)."""
        return build_element("g", self.body, transform=f"translate({x:g} {y:g})")

    def scale_to(self, width: float, height: float) -> "Drawing":
        """Scale the drawing to fit `width` and `height`, centered horizontally."""
        zoom = min(width / self.width, height / self.height)
        transform = f"translate({(width - zoom * self.width) / 2:.1f}) scale({zoom:.4f})"
        return Drawing(
            width, zoom * self.height, build_element("g", self.body, transform=transform)
        )

    def to_element(self) -> Markup:
        """Return an `svg` element, for a page."""
        return build_element(
            "svg",
            self.body,
            width=self.width,
            height=self.height,
            viewBox=f"0 0 {self.width:g} {self.height:g}",
            font_family=FONT,
            font_size=FONT_SIZE,
            xmlns="http://www.w3.org/2000/svg",
            xmlns__xlink="http://www.w3.org/1999/xlink",
        )

    def to_document(self) -> str:
        """Return a standalone SVG file, with a white background and no `data-*` attributes."""
        background = build_element("rect", width=self.width, height=self.height, fill="white")
        markup = Drawing(self.width, self.height, background + self.body).to_element()
        static_markup = re.sub(r' data-\w+="[^"]*"', "", INVALID_XML_CHARACTERS.sub(" ", markup))
        return f'<?xml version="1.0" encoding="UTF-8"?>\n{static_markup}\n'


def build_element(name: str, *children: str, **attributes: object) -> Markup:
    """Return an element. In an attribute's name `__` stands for `:` and `_` for `-`.

    >>> build_element("text", "a < b", text_anchor="end")
    Markup('<text text-anchor="end">a &lt; b</text>')
    """
    pairs = "".join(
        f' {key.rstrip("_").replace("__", ":").replace("_", "-")}="{_format_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{pairs}>{Markup().join(children)}</{name}>")


def draw_text(x: float, y: float, text: str, anchor: str = "start", **style: object) -> Markup:
    """Return a line of text whose vertical middle is at `y`."""
    return build_element(
        "text", text, x=x, y=y + 4, text_anchor=anchor, **{"fill": TEXT_COLOR} | style
    )


def draw_vertical_text(x: float, y: float, text: str, **style: object) -> Markup:
    """Return text rotated by 90 degrees, centered on (x, y)."""
    return draw_text(x, y, text, "middle", transform=f"rotate(-90 {x:g} {y:g})", **style)


def draw_title(text: str) -> Drawing:
    """Return a title for the drawing under it."""
    return Drawing(
        PAGE_WIDTH,
        20,
        draw_text(0, 10, truncate_label(text, 100), font_size=13, font_weight="bold"),
    )


def estimate_text_width(text: str) -> float:
    """Estimate the width of `text` in pixels."""
    return len(text) * LETTER_WIDTH * FONT_SIZE


def truncate_label(text: str, max_length: int) -> str:
    """Elide the middle of a long label, because region names differ at both ends."""
    if len(text) <= max_length:
        return text
    tail_length = max_length // 3
    return f"{text[: max_length - tail_length - 1]}…{text[-tail_length:]}"


def build_path_data(x: np.ndarray, y: np.ndarray) -> str:
    """Return SVG path data for a polyline, with a gap at each non-finite point."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    starts = is_finite & ~np.concatenate([[False], is_finite[:-1]])
    points = zip(
        starts[is_finite],
        x[is_finite].round(1).tolist(),
        y[is_finite].round(1).tolist(),
        strict=True,
    )
    return "".join(f"{'M' if start else ' '}{a:g} {b:g}" for start, a, b in points)


def draw_image(
    data_uri: str, x: float, y: float, width: float, height: float, **attributes: object
) -> Markup:
    """Return an image stretched over a box."""
    box = {"x": x, "y": y, "width": width, "height": height}
    return build_element(
        "image", xlink__href=data_uri, preserveAspectRatio="none", **box | attributes
    )


def stack_horizontally(*drawings: Drawing, gap: float = GAP) -> Drawing:
    """Arrange drawings from left to right."""
    lefts = np.cumsum([0, *(drawing.width + gap for drawing in drawings)])
    body = Markup().join(
        drawing.translate(left, 0) for drawing, left in zip(drawings, lefts[:-1], strict=True)
    )
    return Drawing(lefts[-1] - gap, max(drawing.height for drawing in drawings), body)


def stack_vertically(*drawings: Drawing, gap: float = GAP) -> Drawing:
    """Arrange drawings from top to bottom."""
    tops = np.cumsum([0, *(drawing.height + gap for drawing in drawings)])
    body = Markup().join(
        drawing.translate(0, top) for drawing, top in zip(drawings, tops[:-1], strict=True)
    )
    return Drawing(max(drawing.width for drawing in drawings), tops[-1] - gap, body)


def arrange_in_grid(drawings: Sequence[Drawing], gap: float = GAP) -> Drawing:
    """Arrange drawings in rows that wrap at `PAGE_WIDTH`."""
    column_count = max(
        1, int((PAGE_WIDTH + gap) // (max(drawing.width for drawing in drawings) + gap))
    )
    starts = range(0, len(drawings), column_count)
    return stack_vertically(
        *(stack_horizontally(*drawings[i : i + column_count], gap=gap) for i in starts), gap=gap
    )


def _format_attribute(value: object) -> str:
    return f"{round(value, 2):g}" if isinstance(value, float | np.floating) else escape(value)
