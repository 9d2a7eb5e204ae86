"""The slice figures, from records of the current release and of those with six views."""

from types import SimpleNamespace

import numpy as np
import pytest

from bids_app.imaging.views import VIEWS
from bids_app.reports._drawing.slices import LAYOUTS, SliceMosaic
from bids_app.reports.figures.anatomy import plot_normalization
from tests.reports.derivatives import make_plot_data
from tests.reports.test_drawing import find_elements


def get_orientation_labels(figure):
    return "".join(t.text for t in find_elements(figure.drawing, "text") if len(t.text) == 1)


def test_layouts_current_views_label_their_horizontal_axes():
    labels = [sides for row in LAYOUTS[len(VIEWS)] for sides in row]
    assert labels == [[("L", "R"), ("P", "A")][horizontal] for horizontal, _, _ in VIEWS]


@pytest.mark.parametrize("view_count", list(LAYOUTS))
def test_slice_mosaic_unequal_views_keeps_every_brain_pixel(view_count):
    views = np.zeros((view_count, 144, 144), int)
    for index, view in enumerate(views):
        view[10 + index : 90, 5 * index : 100] = index + 1
    mosaic = SliceMosaic.from_mask(views).concatenate(views)
    assert np.bincount(mosaic.ravel())[1:].tolist() == (views > 0).sum((1, 2)).tolist()


def test_plot_normalization_six_view_record_draws_one_row_without_contours():
    figure = plot_normalization(SimpleNamespace(plot_data=make_plot_data("anat")))
    assert get_orientation_labels(figure) == "LR" * 5 + "PA"
    assert not find_elements(figure.drawing, "path")


def test_plot_normalization_current_record_draws_contours_on_template():
    plot_data = {name: np.tile(views, (2, 1, 1)) for name, views in make_plot_data("anat").items()}
    plot_data["normalized_tissue"] = plot_data["tissue"]
    figure = plot_normalization(SimpleNamespace(plot_data=plot_data))
    assert get_orientation_labels(figure) == "LR" * 9 + "PA" * 3
    assert [bool(path.get("d")) for path in find_elements(figure.drawing, "path")] == [True] * 2
    assert figure.compared_labels == ("Participant", "Template")
