"""Slice mosaic of the subcortical nuclei, before and after their segmentation."""

import numpy as np
from markupsafe import Markup

from bids_app.imaging.tissue_labels import NUCLEUS_TYPES
from bids_app.reports._drawing.chart import add_legend
from bids_app.reports._drawing.slices import SliceMosaic
from bids_app.reports._drawing.svg import build_element
from bids_app.reports.figures.anatomy import REGION_COLORS
from bids_app.reports.page import Figure
from bids_app.reports.scan import ScanSection


def plot_nuclei(scan: ScanSection) -> Figure | None:
    """Plot the contours of the warped atlas's nuclei against those of the segmented nuclei."""
    if "nuclei" not in scan.plot_data:
        return None
    before, after = scan.plot_data["nuclei_warped"], scan.plot_data["nuclei"]
    mosaic = SliceMosaic.from_mask(before | after)
    image = mosaic.draw_image(scan.plot_data["nuclei_t1w"])
    colors = dict(zip(map(str.capitalize, NUCLEUS_TYPES), REGION_COLORS, strict=True))

    def draw_nuclei(labels: np.ndarray) -> Markup:
        return mosaic.draw_contours(
            {
                color: np.isin(labels, [left_label, left_label + len(NUCLEUS_TYPES)])
                for left_label, color in enumerate(colors.values(), 1)
            }
        )

    upper_layer = build_element("g", image, draw_nuclei(after), class_="upper")
    return Figure(
        add_legend(mosaic.render(image, draw_nuclei(before), upper_layer), colors),
        "Before: the nuclei of the Desikan-Killiany atlas, as warped. After: as segmented. The "
        "outlines should exclude the ventricles and the internal capsule. The pallidum is almost "
        "as bright as white matter.",
        compared_labels=("Before", "After"),
    )
