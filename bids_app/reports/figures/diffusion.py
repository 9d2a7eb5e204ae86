"""Figures of a diffusion scan: corrections, color FA, streamlines and head motion."""

import numpy as np
from markupsafe import Markup

from bids_app.reports._drawing import svg
from bids_app.reports._drawing.axes import build_linear_axis
from bids_app.reports._drawing.chart import Chart
from bids_app.reports._drawing.rasters import encode_webp
from bids_app.reports._drawing.slices import ORIENTATION_LABEL_COLOR, SliceMosaic
from bids_app.reports._drawing.svg import PAGE_WIDTH, Drawing
from bids_app.reports.page import Figure
from bids_app.reports.scan import ScanSection

# The horizontal and vertical world axes of each projection, and its left and right labels.
PROJECTIONS = [(0, 1, "LR"), (0, 2, "LR"), (1, 2, "PA")]
IMAGE_SIZE = 440
POINTS_PER_SEGMENT = 24  # enough to leave no gap at `IMAGE_SIZE` pixels
COLOR_CODE = "Red is left-right, green anterior-posterior and blue superior-inferior."


def plot_unringing(scan: ScanSection) -> Figure | None:
    """Plot a b = 0 volume before and after the removal of Gibbs ringing."""
    return _plot_before_and_after(
        scan,
        ("b0_ringing", "b0_unrung"),
        "Ripples beside the ventricles and the brain's edge should fade, and edges should stay "
        "sharp. Distortion is not yet corrected.",
    )


def plot_bias_field(scan: ScanSection) -> Figure | None:
    """Plot the mean b = 0 volume before and after bias field correction."""
    return _plot_before_and_after(
        scan,
        ("b0_biased", "b0_unbiased"),
        "After the correction, white matter should be equally bright throughout the brain.",
    )


def plot_streamline_density(scan: ScanSection) -> Figure | None:
    """Plot the density of a sample of streamlines, before and after weighting."""
    return _plot_before_and_after(
        scan,
        ("density_unweighted", "density_weighted"),
        "Streamline density in white matter. Without weights it is highest in long, large tracts. "
        "With them it should be nearly uniform, as fiber density is.",
    )


def plot_color_fa(scan: ScanSection) -> Figure | None:
    """Plot FA, colored by the principal eigenvector of the tensor."""
    if "colour_fa" not in scan.plot_data:
        return None
    color_fa = scan.plot_data["colour_fa"].astype(np.float32)
    fa = np.linalg.norm(color_fa, axis=-1)
    mosaic = SliceMosaic.from_mask(scan.plot_data.get("tissue", fa))
    return Figure(
        mosaic.render(mosaic.draw_image(fa), mosaic.draw_image(color_fa, class_="upper")),
        f"{COLOR_CODE} The corpus callosum should be red, the cingulum green and the "
        "corticospinal tract blue. These hues are the field's convention; the slider shows FA "
        "without them.",
        compared_labels=("FA", "Color FA"),
    )


def plot_streamlines(scan: ScanSection) -> Figure | None:
    """Plot a sample of the streamlines in three orthogonal projections."""
    streamlines = scan.plot_data.get("streamlines", np.empty(0)).astype(np.float32)
    if not streamlines.size:
        return None
    low, high = streamlines.min((0, 1)), streamlines.max((0, 1))
    centered = (streamlines - (low + high) / 2) / (1.08 * (high - low).max()) + 0.5
    side = PAGE_WIDTH / len(PROJECTIONS)
    image = np.hstack(
        [
            _project_streamlines(centered, x_dimension, y_dimension)
            for x_dimension, y_dimension, _ in PROJECTIONS
        ]
    )
    letters = (
        svg.draw_text(side * i + x, side - 14, letter, "middle", fill=ORIENTATION_LABEL_COLOR)
        for i, (*_, sides) in enumerate(PROJECTIONS)
        for x, letter in zip((24, side - 24), sides, strict=True)
    )
    body = svg.draw_image(encode_webp(image, quality=70), 0, 0, PAGE_WIDTH, side) + Markup().join(
        letters
    )
    return Figure(
        Drawing(PAGE_WIDTH, side, body),
        f"{len(streamlines):,} of the streamlines, in axial, coronal and sagittal views. They "
        f"should fill the white matter of both hemispheres and cross the midline. {COLOR_CODE}",
    )


def plot_dwi_motion(scan: ScanSection) -> Figure | None:
    """Plot the framewise displacement of each volume."""
    if "fd" not in scan.plot_data:
        return None
    fd = scan.plot_data["fd"]
    volumes = np.arange(1, len(fd) + 1)
    x_axis = build_linear_axis("Volume", volumes, pad=0, ticks=min(12, len(fd)))
    chart = Chart(x_axis, build_linear_axis("FD (mm)", fd, 0, ticks=3), PAGE_WIDTH, 130)
    chart.add_line(volumes, fd)
    return Figure(chart.render(), "Framewise displacement (FD) from each volume to the next.")


def _plot_before_and_after(scan: ScanSection, keys: tuple[str, str], caption: str) -> Figure | None:
    if keys[0] not in scan.plot_data:
        return None
    before, after = (scan.plot_data[key] for key in keys)
    mosaic = SliceMosaic.from_mask(scan.plot_data["tissue"])
    layers = mosaic.draw_image(before), mosaic.draw_image(after, class_="upper")
    return Figure(mosaic.render(*layers), caption, ("Before", "After"))


def _project_streamlines(streamlines: np.ndarray, x_dimension: int, y_dimension: int) -> np.ndarray:
    """Rasterize (streamlines, points, 3) in the unit cube back to front, dimmed by depth."""
    proximity = streamlines[..., 3 - x_dimension - y_dimension] * (
        -1 if (x_dimension, y_dimension) == (0, 2) else 1
    )
    order = np.argsort(proximity[:, 1:], axis=None)
    starts = streamlines[:, :-1].reshape(-1, 3)[order]
    steps = np.diff(streamlines, axis=1).reshape(-1, 3)[order]
    directions = np.abs(steps) / np.abs(steps).max(1, keepdims=True).clip(1e-9)
    colors = (0.1 + 0.9 * directions) * np.linspace(0.35, 1, len(order))[:, None]
    fractions = np.linspace(0, 1, POINTS_PER_SEGMENT, dtype=np.float32)
    x, y = (
        (IMAGE_SIZE * (starts[:, [dimension]] + steps[:, [dimension]] * fractions)).astype(int)
        for dimension in (x_dimension, y_dimension)
    )
    nearest = np.zeros((IMAGE_SIZE, IMAGE_SIZE), int)
    nearest[IMAGE_SIZE - 1 - y, x] = np.arange(1, len(order) + 1)[:, None]
    return np.vstack([np.zeros(3), colors]).astype(np.float32)[nearest]
