"""Tests of the drawing primitives: coordinates, colors and left-right orientation."""

import base64
import io
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from bids_app.imaging.sampling import sample_volume
from bids_app.imaging.views import compute_slice_coordinates
from bids_app.imaging.volume import Volume
from bids_app.reports._drawing.axes import build_linear_axis, format_number
from bids_app.reports._drawing.brains import Arrow, Node, draw_network
from bids_app.reports._drawing.chart import Chart
from bids_app.reports._drawing.colors import DIVERGING, HEAT, MISSING_COLOR, SEQUENTIAL, ColorScale
from bids_app.reports._drawing.rasters import encode_png
from bids_app.reports._drawing.slices import CONTOUR_PRECISION, SliceMosaic, build_contour_path
from tests.reports.derivatives import make_atlas_table


def find_elements(drawing, name):
    return ElementTree.fromstring(drawing.to_element()).findall(f".//{{*}}{name}")


def decode_image(data_uri):
    return np.asarray(
        Image.open(io.BytesIO(base64.b64decode(data_uri.split(",")[1]))).convert("RGB")
    )


def test_encode_png_limits_center_and_nan_have_expected_colors():
    image = decode_image(
        encode_png(np.array([[-9, 0], [1, np.nan]]), ColorScale(DIVERGING, -1, 1, ""))
    )
    colors = [f"#{pixel.tobytes().hex()}" for pixel in image.reshape(-1, 3)]
    assert colors == [DIVERGING[0], DIVERGING[3], DIVERGING[-1], MISSING_COLOR]


@pytest.mark.parametrize("colormap", [SEQUENTIAL, HEAT, DIVERGING[3:], DIVERGING[3::-1]])
def test_build_palette_luminance_decreases_monotonically(colormap):
    linear_rgb = (ColorScale(colormap, 0, 1, "").build_palette()[:-1:8] / 255) ** 2.2
    assert (np.diff(linear_rgb @ [0.2126, 0.7152, 0.0722]) < 0).all()


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(-1e9, 1e9).map(lambda x: round(x, 9)) | st.just(np.nan), max_size=4))
def test_build_linear_axis_any_values_spans_them_with_distinct_ticks(values):
    axis = build_linear_axis("", values)
    assert not ((axis.normalize(values) < 0) | (axis.normalize(values) > 1)).any()
    assert len(set(axis.ticks.values())) == len(axis.ticks) >= 2


def test_add_points_marker_is_aligned_with_ticks():
    chart = Chart(build_linear_axis("x", [0, 10]), build_linear_axis("y", [100, 500]))
    chart.add_points([4], [300])
    (dot,) = find_elements(chart.render(), "circle")
    ticks = {text.text: text for text in find_elements(chart.render(), "text")}
    assert dot.get("cx") == ticks["4"].get("x")
    assert float(dot.get("cy")) == pytest.approx(float(ticks["300"].get("y")) - 4)


def test_format_number_large_values_keep_integer_digits():
    values = (0.12345, -2.5, 99.99, 1234.5, np.nan)
    assert list(map(format_number, values)) == ["0.123", "\N{MINUS SIGN}2.5", "100", "1,234", "n/a"]


def test_build_contour_path_rectangle_follows_pixel_edges():
    mask = np.zeros((20, 30), bool)
    mask[3:9, 10:25] = True
    steps = np.array(re.findall(r"-?\d+", build_contour_path(mask)), int).reshape(-1, 2)
    corners = steps.cumsum(0) / CONTOUR_PRECISION
    assert [*corners.min(0), *corners.max(0)] == [10, 3, 25, 9]


def test_slice_mosaic_left_signal_is_drawn_at_label_l():
    right_to_left = np.diag([-2.0, 2, 2, 1])
    brain = Volume(np.pad(np.ones((30, 30, 30), np.float32), 5), right_to_left)
    signal = brain.with_data(brain.data * (np.arange(40) > 25)[:, None, None])
    mask, views = (
        sample_volume(v, compute_slice_coordinates(brain)).numpy() for v in (brain, signal)
    )
    mosaic = SliceMosaic.from_mask(mask)
    drawing = mosaic.render(mosaic.draw_image(views.astype(np.float32)))
    pixels = decode_image(
        find_elements(drawing, "image")[0].get("{http://www.w3.org/1999/xlink}href")
    )[..., 0]
    letters = []
    for text in find_elements(drawing, "text"):
        row, column = (int(float(text.get(axis)) / mosaic.zoom) for axis in "yx")
        letters.append((text.text, pixels[row - 60, column] > 200))
    assert letters[:18] == [("L", True), ("R", False)] * 9
    # Only the first sagittal slice is within the left third.
    assert letters[18:] == [("P", True), ("A", True)] + [("P", False), ("A", False)] * 2


@pytest.mark.parametrize("coordinates", [True, False])
def test_draw_network_left_to_right_arrow_ends_at_target_on_right(coordinates):
    regions = make_atlas_table() if coordinates else make_atlas_table().assign(x=np.nan)
    nodes = {"region1": Node(label="1"), "region2": Node(label="2")}
    drawing = draw_network(regions, nodes, [Arrow("region1", "region2", "#123456", 1)])
    dots = {c.get("data-tip"): c for c in find_elements(drawing, "circle")}  # the last view's
    left, right = ([float(dots[name].get(a)) for a in ("cx", "cy")] for name in nodes)
    head = [p.get("d") for p in find_elements(drawing, "path") if p.get("fill") == "#123456"][-1]
    assert left[0] < right[0]
    assert np.array(head[1:].split()[:2], float) == pytest.approx(right, abs=4)
