"""The figure and the methods text of the subcortical nuclei."""

from types import SimpleNamespace

import numpy as np
import pytest

from bids_app.imaging.views import VIEWS
from bids_app.reports._drawing.slices import SliceMosaic, build_contour_path
from bids_app.reports.figures.nuclei import plot_nuclei
from bids_app.reports.step_descriptions import describe_steps


def test_plot_nuclei_segmentation_is_in_upper_layer():
    before, after = np.zeros((2, len(VIEWS), 40, 40), np.uint8)
    before[:, 10:30, 10:30], after[:, 15:25, 15:25] = 1, 8
    plot_data = {"nuclei_t1w": 500.0 + before, "nuclei_warped": before, "nuclei": after}
    figure = plot_nuclei(SimpleNamespace(plot_data=plot_data))
    lower_layer, upper_layer = figure.drawing.body.split('class="upper"')
    mosaic = SliceMosaic.from_mask(before)
    assert build_contour_path(mosaic.concatenate(before > 0)) in lower_layer
    assert build_contour_path(mosaic.concatenate(after > 0)) in upper_layer


def test_plot_nuclei_record_without_nuclei_has_no_figure():
    assert plot_nuclei(SimpleNamespace(plot_data={})) is None


@pytest.mark.parametrize("local_warp", [True, False])
def test_describe_steps_nucleus_segmentation_mentions_only_executed_warp(local_warp):
    text = " ".join(describe_steps({"nucleus_segmentation": {"local_warp": local_warp}}))
    assert "hippocampus" in text
    assert ("local warp" in text) == local_warp
