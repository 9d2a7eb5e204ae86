"""Region fitting on two adjacent gyri that are separated by a narrow sulcus."""

import numpy as np
import pytest

from bids_app.imaging.segmentation.regions import (
    Structure,
    fit_regions,
    label_deep_gray_matter,
    segment_cortex,
)
from bids_app.imaging.tissue_labels import Tissue
from bids_app.imaging.volume import Volume
from tests.imaging.brains import INTENSITIES

CSF, GRAY, WHITE = Tissue
GYRUS = [GRAY] * 3 + [WHITE] * 3 + [GRAY] * 3
PROFILE = np.array([CSF] * 4 + GYRUS + [CSF] + GYRUS + [CSF] * 4 + [GRAY] * 5)  # then cerebellum
FIRST_GYRUS, SECOND_GYRUS = slice(4, 13), slice(14, 23)


def extrude_profile(profile):
    return Volume(np.tile(np.asarray(profile)[:, None, None], (1, 20, 20)), np.eye(4))


def make_shifted_labels(first, second, cerebellum=0):
    """Label the gyri with a registration error of 2 mm, which crosses the sulcus."""
    return extrude_profile([0] * 6 + [first] * 10 + [second] * 9 + [0] * 2 + [cerebellum] * 5)


def fit_labels(labels, cortical, parenchyma=(), device="cpu"):
    tissue = extrude_profile(PROFILE)
    structures = make_shifted_labels(Structure.CORTEX, Structure.CORTEX, Structure.HINDBRAIN)
    cortex = segment_cortex(extrude_profile(INTENSITIES[PROFILE]), tissue, structures, device)
    return fit_regions(labels, tissue, cortex, np.array(cortical), np.array(parenchyma)).data


def test_fit_regions_shifted_labels_match_gray_matter_of_gyri():
    expected = np.zeros(len(PROFILE), int)
    expected[FIRST_GYRUS], expected[SECOND_GYRUS] = 70, 2035
    fitted = fit_labels(make_shifted_labels(70, 2035), [70, 2035])
    np.testing.assert_array_equal(fitted, extrude_profile(expected * (PROFILE == GRAY)).data)


def test_fit_regions_unlabeled_cortex_stays_unlabeled():
    fitted = fit_labels(make_shifted_labels(0, 5), [5])
    assert not fitted[FIRST_GYRUS].any()
    assert (fitted[SECOND_GYRUS] == 5).mean() == pytest.approx(2 / 3)


def test_fit_regions_single_voxel_region_is_retained():
    labels = make_shifted_labels(1, 2)
    labels.data[11, 10, 10] = 3
    assert np.argwhere(fit_labels(labels, [1, 2, 3]) == 3).tolist() == [[11, 10, 10]]


def test_fit_regions_noncortical_parenchyma_loses_only_csf():
    labels = extrude_profile([8] * 4 + [0] * 21 + [9] * 7)
    fitted = fit_labels(labels, [], parenchyma=[9])
    np.testing.assert_array_equal(fitted, extrude_profile([8] * 4 + [0] * 23 + [9] * 5).data)


def test_label_deep_gray_matter_bright_nuclei_become_gray_and_csf_is_unchanged():
    deep = extrude_profile([Structure.DEEP_GRAY] * 3 + [Structure.CORTEX])
    relabeled = label_deep_gray_matter(extrude_profile([CSF, GRAY, WHITE, WHITE]), deep)
    assert relabeled.data[:, 0, 0].tolist() == [CSF, GRAY, GRAY, WHITE]


@pytest.mark.usefixtures("gpu")
def test_fit_regions_cuda_matches_cpu():
    labels = make_shifted_labels(1, 2)
    np.testing.assert_array_equal(
        fit_labels(labels, [1, 2], device="cuda"), fit_labels(labels, [1, 2])
    )
