"""Tissue segmentation under a known bias field, and brain masking of an echo-planar image."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from bids_app.errors import UnusableDataError
from bids_app.imaging.sampling import build_world_grid
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.imaging.segmentation.tissue import WHITE_MATTER_INTENSITY, segment_tissues
from bids_app.imaging.tissue_labels import Tissue
from tests.imaging import brains

LABELS, CLEAN = brains.make_tissue_labels(), brains.make_brain()
MASK = LABELS.with_data(LABELS.data > 0)
BLURRED = CLEAN.with_data(ndimage.gaussian_filter(CLEAN.data, 1.0))
COORDINATES = build_world_grid(CLEAN) / 80
FIELD = torch.exp(0.5 * COORDINATES[..., 1] + 0.3 * COORDINATES[..., 0] ** 2).numpy()
NOISE = np.random.default_rng(0).normal(scale=3, size=FIELD.shape).astype(np.float32)
BIASED = CLEAN.with_data((CLEAN.data * FIELD + NOISE) * MASK.data)


@pytest.mark.parametrize("gain", [1e-3, 1, 1e4])
def test_segment_tissues_threefold_bias_recovers_labels_and_intensities(gain):
    brain, tissue = segment_tissues(BIASED.with_data(BIASED.data * gain), BLURRED, MASK)
    white = brain.data[LABELS.data == Tissue.WHITE]
    assert (tissue.data == LABELS.data)[MASK.data].mean() > 0.995
    assert not tissue.data[~MASK.data].any()
    assert white.mean() == pytest.approx(WHITE_MATTER_INTENSITY, rel=0.01)
    assert white.std() < 0.04 * WHITE_MATTER_INTENSITY  # the noise alone gives 0.03


def test_segment_tissues_masked_voxels_are_unlabeled_and_cause_no_bias():
    lesion = (COORDINATES - torch.tensor([0.4, 0, 0])).norm(dim=-1).numpy() < 0.3
    lesioned = BIASED.with_data(np.where(lesion, np.float32(300), BIASED.data))
    tissue = segment_tissues(lesioned, BLURRED, MASK.with_data(MASK.data & ~lesion))[1]
    assert (tissue.data == LABELS.data * ~lesion)[MASK.data].mean() > 0.995


@pytest.mark.parametrize("slices", [slice(None), slice(16, 34)], ids=["whole", "slab"])
def test_compute_epi_mask_head_excludes_scalp_and_eyes(slices):
    scalp = ndimage.binary_dilation(MASK.data, iterations=4)
    scalp &= ~ndimage.binary_dilation(MASK.data, iterations=2)
    eye = (COORDINATES - torch.tensor([0.6, 1.05, 0])).norm(dim=-1).numpy() < 0.15
    head = (brains.make_brain([0, 180, 100, 80]).data + 70 * scalp + 200 * eye) * FIELD + abs(NOISE)
    mask, expected = (
        compute_epi_mask(CLEAN.with_data(head[..., slices])).data,
        MASK.data[..., slices],
    )
    assert (mask != expected).sum() < 0.02 * expected.sum()


def test_compute_epi_mask_blank_image_raises():
    with pytest.raises(UnusableDataError, match="blank"):
        compute_epi_mask(CLEAN.with_data(CLEAN.data * 0))


@pytest.mark.usefixtures("gpu")
def test_segment_tissues_cuda_matches_cpu():
    cpu, cuda = (segment_tissues(BIASED, BLURRED, MASK, device) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(cuda[0].data, cpu[0].data, rtol=2e-3)
    assert (cuda[1].data == cpu[1].data).mean() > 0.999
