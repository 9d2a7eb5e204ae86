"""Coregistration to another participant's brain fails, although deep structures match."""

from dataclasses import replace

import numpy as np

from bids_app.imaging.registration.coregistration import coregister
from bids_app.imaging.volume import Volume
from bids_app.qc.checks import QCStatus
from bids_app.qc.coregistration import WARNING_QUALITY, check_coregistration
from tests.functional import phantom

B0_INTENSITIES = (0, 3000, 1200, 700)  # outside, CSF, gray and white matter


def build_anatomy(cortex):
    """Give the phantom symmetric deep structures, within the folds of `cortex`."""
    anatomy = phantom.make_anatomy()
    points = phantom.get_world_points(phantom.ANATOMY_SHAPE, anatomy.mask.voxel_to_world)
    is_deep = np.linalg.norm(points / [46, 56, 40], axis=-1) < 0.5
    tissue = np.where(is_deep, anatomy.tissue.data, cortex)
    brain = np.choose(tissue, np.float32([0, 250, 650, 1000]))
    return replace(
        anatomy, tissue=anatomy.tissue.with_data(tissue), brain=anatomy.brain.with_data(brain)
    )


def simulate_b0(noise_std=0):
    image = phantom.simulate_epi(intensities=B0_INTENSITIES)
    noise = np.random.default_rng(0).normal(0, noise_std, image.data.shape) * (image.data > 300)
    return image.with_data(image.data + noise)


def test_coregister_other_participant_fails():
    other = build_anatomy(phantom.make_anatomy().tissue.data[:, ::-1, ::-1])
    result = coregister(simulate_b0(), other)
    assert result.quality > WARNING_QUALITY  # so the correlation alone would pass
    assert check_coregistration(result).status is QCStatus.FAIL
    assert "cortical folds differ" in check_coregistration(result).reason


def test_coregister_noisy_scan_of_same_participant_passes_mirror_test():
    result = coregister(simulate_b0(noise_std=300), phantom.make_anatomy())
    assert result.quality > result.mirror_quality
    assert check_coregistration(result).status is QCStatus.PASS


def test_coregister_swapped_left_and_right_fails():
    image = simulate_b0()
    check = check_coregistration(
        coregister(Volume(image.data[::-1], image.voxel_to_world), phantom.make_anatomy())
    )
    assert check.status is QCStatus.FAIL
    assert "left and right are swapped" in check.reason
