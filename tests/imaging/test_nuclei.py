"""Segmentation of the nuclei, on the template and on copies with planted changes."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

from bids_app.atlases import find_atlas, load_atlas
from bids_app.atlases.priors import load_priors
from bids_app.atlases.templates import MNI_2009C
from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.registration.normalization import Normalization
from bids_app.imaging.sampling import build_world_grid, sample_volume
from bids_app.imaging.segmentation.nuclei import NUCLEI, segment_nuclei
from bids_app.imaging.segmentation.nucleus_regions import match_nuclei, replace_nuclei
from bids_app.imaging.tissue_labels import NUCLEUS_NAMES
from bids_app.imaging.volume import Volume
from bids_app.qc.checks import QCStatus
from bids_app.qc.nuclei import check_nuclei
from tests.imaging import brains

THALAMUS, CAUDATE, PUTAMEN, PALLIDUM, ACCUMBENS, HIPPOCAMPUS, AMYGDALA = range(1, 8)  # left
CSF_INTENSITY = 250


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("atlases")


@pytest.fixture(scope="module")
def priors(cache_directory):
    return load_priors(MNI_2009C, cache_directory).nuclei


@pytest.fixture(scope="module")
def prior_labels(priors):
    probabilities = priors.probabilities[NUCLEI]
    return priors.image.with_data((probabilities.argmax(0) + 1) * (probabilities.max(0) > 0.5))


@pytest.fixture(scope="module")
def brain(priors):
    """The template around the nuclei, with white matter near 1000."""
    return priors.image.with_data(1000 * priors.image.data / np.quantile(priors.image.data, 0.9))


def make_anatomy(brain, lesion=False, nonlinear=False):
    mask = brain.with_data(np.ones(brain.data.shape, bool))
    tissue = np.where(lesion, 0, 1 + np.digitize(brain.data, [500, 870]))
    warp = Volume(np.zeros((2, 2, 2, 3), np.float32), np.eye(4)) if nonlinear else None
    normalization = Normalization(np.eye(4), warp, warp)
    return Anatomy(brain, mask, brain.with_data(tissue), {}, normalization, has_t1w=True)


def compute_dice(actual, expected):
    return (
        2 * (actual == expected)[expected > 0].sum() / ((actual > 0).sum() + (expected > 0).sum())
    )


def test_segment_nuclei_template_gives_adult_volumes_in_correct_hemispheres(brain, priors):
    nuclei = segment_nuclei(make_anatomy(brain), priors)
    assert check_nuclei(nuclei, nonlinear=True).status == QCStatus.PASS
    # Typical adult volumes, times 1.3: the template is larger than the average brain.
    expected_ml = 1.3 * np.array([7.5, 3.7, 5.0, 1.8, 0.55, 4.0, 1.6])
    volumes_ml = np.bincount(nuclei.labels.data.ravel())[1:].reshape(2, 7) / 1000
    np.testing.assert_allclose(volumes_ml, [expected_ml] * 2, rtol=0.3)
    x = build_world_grid(brain)[..., 0].numpy()
    sides = np.sign(ndimage.mean(x, nuclei.labels.data, range(1, 15)))
    assert sides.tolist() == [-1] * 7 + [1] * 7


def test_segment_nuclei_residual_warp_is_recovered(brain, priors):
    points = build_world_grid(brain)
    points = points + 2 * torch.sin(points.roll(1, -1) / 10)
    labels = segment_nuclei(make_anatomy(brain), priors).labels
    expected = sample_volume(labels, points, "nearest").numpy()
    deformed = brain.with_data(sample_volume(brain, points, outside="border").numpy())
    without_warp, with_warp = (
        compute_dice(segment_nuclei(anatomy, priors).labels.data, expected)
        for anatomy in (make_anatomy(deformed), make_anatomy(deformed, nonlinear=True))
    )
    assert with_warp > max(0.88, without_warp + 0.05)


def test_segment_nuclei_white_matter_at_border_is_excluded(brain, priors):
    putamen = segment_nuclei(make_anatomy(brain), priors).labels.data == PUTAMEN
    core = ndimage.binary_erosion(putamen)
    atrophied = brain.with_data(np.where(putamen & ~core, 1000, brain.data))
    actual = segment_nuclei(make_anatomy(atrophied), priors).labels.data == PUTAMEN
    assert actual[core].mean() > 0.98
    assert actual[putamen & ~core].mean() < 0.75


def test_segment_nuclei_masked_lesion_does_not_affect_other_nuclei(brain, priors, prior_labels):
    lesion = ndimage.binary_dilation(prior_labels.data == PUTAMEN, iterations=2)
    lesioned = brain.with_data(np.where(lesion, 5000, brain.data))
    nuclei = segment_nuclei(make_anatomy(lesioned, lesion, nonlinear=True), priors)
    expected = segment_nuclei(make_anatomy(brain), priors).labels.data * ~lesion
    assert not nuclei.labels.data[lesion].any()
    assert compute_dice(nuclei.labels.data, expected) > 0.95
    assert check_nuclei(nuclei, nonlinear=True).status == QCStatus.PASS


def test_segment_nuclei_all_lesioned_gives_no_labels(brain, priors):
    nuclei = segment_nuclei(make_anatomy(brain, lesion=True, nonlinear=True), priors)
    assert not nuclei.labels.data.any()
    assert check_nuclei(nuclei, nonlinear=True).status == QCStatus.CHECK


def test_segment_nuclei_other_template_composes_registrations(brain, priors):
    to_study_template = brains.make_affine((5, -10, 8), (12, -7, 4))
    anatomy = make_anatomy(brain)
    actual = segment_nuclei(
        replace(anatomy, normalization=Normalization(np.linalg.inv(to_study_template))),
        replace(priors, normalization=Normalization(to_study_template)),
    )
    assert compute_dice(actual.labels.data, segment_nuclei(anatomy, priors).labels.data) > 0.999


def test_check_nuclei_unmasked_cavity_names_nucleus(brain, priors, prior_labels):
    lesioned = brain.with_data(np.where(prior_labels.data == CAUDATE, CSF_INTENSITY, brain.data))
    check = check_nuclei(segment_nuclei(make_anatomy(lesioned), priors), nonlinear=False)
    assert check.status == QCStatus.CHECK
    assert [name for name in NUCLEUS_NAMES if name in check.reason] == ["left caudate"]


def test_check_nuclei_misaligned_image_reports_correlation(brain, priors):
    shifted = brain.with_data(np.roll(brain.data, (5, 5, 5), (0, 1, 2)))
    check = check_nuclei(segment_nuclei(make_anatomy(shifted), priors), nonlinear=False)
    assert check.status == QCStatus.CHECK
    assert "At least 0.50 is expected" in check.reason


def test_match_nuclei_dk82_matches_regions_of_same_name(priors, cache_directory):
    atlas = load_atlas(find_atlas("DK82"), MNI_2009C, cache_directory)
    names = atlas.table.set_index("index")["name"][match_nuclei(atlas.labels, priors)]
    for actual, (side, nucleus) in zip(names, map(str.split, NUCLEUS_NAMES), strict=True):
        assert actual.startswith(f"{side[0].upper()}_{nucleus}")


def test_match_nuclei_divided_partial_and_oversized_regions_have_no_match(priors, prior_labels):
    y = build_world_grid(prior_labels)[..., 1].numpy()
    labels = 10 * prior_labels.data
    labels[(prior_labels.data == THALAMUS) & (y > -12)] = 11  # a small anterior subdivision
    labels[(prior_labels.data == HIPPOCAMPUS) & (y < -18)] = 0  # only the head
    labels[prior_labels.data == ACCUMBENS] = 10 * CAUDATE  # merged
    labels[(labels == 0) & (y > 15)] = 10 * AMYGDALA  # mostly outside the nucleus
    matches = match_nuclei(prior_labels.with_data(labels), priors)
    assert matches.tolist() == [0, 20, 30, 40, 20, 0, 0, *range(80, 150, 10)]


def test_replace_nuclei_takes_cortical_voxels_and_keeps_unmatched_regions():
    warped, nuclei = (
        Volume(np.reshape(values, (-1, 1, 1)), np.eye(4))
        for values in ([50, 50, 0, 7, 9, 7, 9], [0, 1, 1, 1, 1, 2, 2])
    )
    replaced = replace_nuclei(warped, nuclei, np.array([50, 0]), cortical_indices=np.array([7]))
    assert replaced.data.ravel().tolist() == [0, 50, 50, 50, 9, 7, 9]
