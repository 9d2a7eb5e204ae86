"""Slice mosaics of masks, atlas regions and registrations."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from bids_app.imaging.tissue_labels import Tissue
from bids_app.reports._drawing.chart import add_legend
from bids_app.reports._drawing.colors import ORANGE, PURPLE, SKY, VERMILION, YELLOW
from bids_app.reports._drawing.slices import SliceMosaic
from bids_app.reports._drawing.svg import Drawing
from bids_app.reports.page import Figure
from bids_app.reports.scan import ScanSection

REGION_COLORS = (ORANGE, SKY, "#2fd0a2", YELLOW, "#7f8cff", VERMILION, PURPLE)  # visible on gray


def plot_tissue(scan: ScanSection) -> Figure | None:
    """Plot the brain mask and tissue contours on the T1w."""
    if "mask" not in scan.plot_data or "tissue" not in scan.plot_data:
        return None
    mask, tissue_labels = scan.plot_data["mask"], scan.plot_data["tissue"]
    t1w = scan.plot_data.get("head", scan.plot_data["t1w"])
    mosaic = SliceMosaic.from_mask(mask)
    contours = {
        YELLOW: tissue_labels >= Tissue.GRAY,
        SKY: tissue_labels == Tissue.WHITE,
        VERMILION: mask > 0,
    }
    legend = {"Brain mask": VERMILION, "Pial boundary": YELLOW, "White matter": SKY}
    return Figure(
        add_legend(
            mosaic.render(mosaic.draw_image(t1w), mosaic.draw_contours(contours, 0.75)), legend
        ),
        "The mask should include the whole brain and no skull, and each tissue outline should "
        "follow an intensity edge. Only the brain and its rim are shown, never the face.",
    )


def plot_regions(scan: ScanSection) -> Figure | None:
    """Plot the regions of the first atlas on the T1w."""
    if "regions" not in scan.plot_data:
        return None
    atlas, labels = scan.record.atlases[0], scan.plot_data["regions"]
    names = scan.read_regions(atlas).set_index("index")["name"].to_dict()
    visible_labels = np.unique(labels[labels > 0]).tolist()
    colors = {
        index: REGION_COLORS[i % len(REGION_COLORS)] for i, index in enumerate(visible_labels)
    }
    mosaic = SliceMosaic.from_mask(scan.plot_data["mask"])
    return Figure(
        mosaic.render(
            mosaic.draw_image(scan.plot_data["t1w"]), mosaic.draw_labels(labels, colors, names)
        ),
        f"The regions of {atlas} on the participant's T1w. They should lie on gray matter. Colors "
        "only distinguish adjacent regions; hover over a region for its name.",
    )


def plot_normalization(scan: ScanSection) -> Figure | None:
    """Plot the T1w in template space against the template, with its tissue contours."""
    if "normalised" not in scan.plot_data:
        return None
    template, normalized = scan.plot_data["template"], scan.plot_data["normalised"]
    mosaic = SliceMosaic.from_mask(template)
    layers = mosaic.draw_image(normalized), mosaic.draw_image(template, class_="upper")
    caption = (
        "Flicker between the two: the brain's edge, the ventricles and the main sulci should "
        "not move."
    )
    if "normalized_tissue" in scan.plot_data:
        drawing = _render_with_tissue_contours(mosaic, layers, scan.plot_data["normalized_tissue"])
        caption = f"The outlines are the participant's, and should follow the template. {caption}"
    else:  # a record of release 0.2.1 or earlier
        drawing = mosaic.render(*layers)
    return Figure(drawing, caption, compared_labels=("Participant", "Template"))


def plot_coregistration(scan: ScanSection) -> Figure | None:
    """Plot a BOLD or diffusion reference image against the anatomy."""
    if "epi" not in scan.plot_data:
        return None
    return _plot_epi_comparison(
        scan,
        "t1w",
        ("Anatomy", "BOLD" if scan.record.stage == "func" else "b = 0"),
        "The outlines are those of the anatomy: the T1w, or the template if there is no T1w. "
        "They should follow the same structures in both images.",
    )


def plot_distortion(scan: ScanSection) -> Figure | None:
    """Plot a BOLD or diffusion image before and after susceptibility distortion correction."""
    if "epi_uncorrected" not in scan.plot_data:
        return None
    return _plot_epi_comparison(
        scan,
        "epi_uncorrected",
        ("Before", "After"),
        "After the correction the image should fit the anatomy's outlines better, especially in "
        "the orbitofrontal and temporal cortex and the brainstem.",
    )


def _plot_epi_comparison(
    scan: ScanSection, background_key: str, names: tuple[str, str], caption: str
) -> Figure:
    tissue_labels = scan.plot_data["tissue"]
    mosaic = SliceMosaic.from_mask(tissue_labels)
    layers = (
        mosaic.draw_image(scan.plot_data[background_key]),
        mosaic.draw_image(scan.plot_data["epi"], class_="upper"),
    )
    return Figure(_render_with_tissue_contours(mosaic, layers, tissue_labels), caption, names)


def _render_with_tissue_contours(
    mosaic: SliceMosaic, layers: Sequence[Markup], tissue_labels: np.ndarray
) -> Drawing:
    masks = {SKY: tissue_labels == Tissue.WHITE, VERMILION: tissue_labels > 0}
    drawing = mosaic.render(*layers, mosaic.draw_contours(masks))
    return add_legend(drawing, {"Brain": VERMILION, "White matter": SKY})
