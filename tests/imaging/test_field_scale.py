"""The search for a field's factor, on similarity curves with a known peak."""

import math

import pytest

from bids_app.imaging.distortion.field_scale import estimate_field_scale

TRUE_DISPLACEMENT_MM = 6.0


def estimate_scale(true_scale, **options):
    stated_mm = TRUE_DISPLACEMENT_MM / abs(true_scale)

    def compute_similarity(scale):
        return 1 / (1 + ((scale - true_scale) * stated_mm / 15) ** 2)

    return estimate_field_scale(compute_similarity, stated_mm, **options)


@pytest.mark.parametrize("scale", [1, -1, 0.5, 2, 1 / 3, math.tau, -1 / math.tau])
def test_estimate_field_scale_common_error_returns_exact_factor(scale):
    assert estimate_scale(scale) == scale


def test_estimate_field_scale_uncommon_error_returns_peak():
    assert estimate_scale(64.7) == pytest.approx(64.7, rel=0.05)
    assert estimate_scale(64.7, extra_factors=[64.7]) == 64.7


def test_estimate_field_scale_small_error_returns_one():
    assert estimate_scale(1.2) == 1


def test_estimate_field_scale_flat_similarity_returns_one():
    assert estimate_field_scale(lambda scale: 1 + 0.002 * math.sin(2 * scale), 5.0) == 1


def test_estimate_field_scale_undistorted_image_returns_zero():
    assert estimate_field_scale(lambda scale: 1 / (1 + 0.1 * scale**2), 5.0) == 0
