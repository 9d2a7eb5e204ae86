"""Rigid registration of a participant's anatomy to their echo-planar image."""

from dataclasses import dataclass, replace
from math import nan
from typing import Literal

import numpy as np
import torch
from nibabel.affines import from_matvec

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.grids import resample_to_voxel_size
from bids_app.imaging.registration.affine import LEVELS, register_affine
from bids_app.imaging.registration.boundaries import BoundaryModel, EdgeImage
from bids_app.imaging.sampling import build_world_grid, sample_volume, transform_points
from bids_app.imaging.volume import Volume

MIN_CONTRAST = 0.01  # of `EdgeImage`; real scans have 0.04 or more
RETRY_QUALITY = 0.3  # scans of the same participant have 0.35 or more
# Another participant's scan reaches 0.38 through the structures common to all brains. Its mirror
# image has those too, so only a match of the individual folding exceeds the mirror image's.
MIRROR_TEST_QUALITY = 0.55  # above this, the mirror image is not registered
MIN_MIRROR_RATIO = 1.25  # measured: at most 1.1 for another participant, 2 for the same one
MAX_SYMMETRY = 0.72  # of a T1w, whose own mirror image matches about half as well as it does
RETRY_HEIGHTS_MM = (20, -20, 40, -40)  # the center of a slab is not that of the brain


@dataclass(frozen=True)
class Coregistration:
    """A rigid 4 x 4 matrix, and how well it fits.

    `quality` is the correlation of the image's edges with those that the anatomy predicts, or NaN
    if the image has no tissue contrast. `mirror_quality` is that of the image with left and right
    swapped, or NaN if not measured or if the anatomy is symmetric. `overlap` is the brains' Dice
    coefficient in the field of view. `affine_mirror_ratio` is the ratio of the two qualities when
    both images may also be sheared and scaled, or NaN if not measured.
    """

    anatomy_to_reference: np.ndarray
    quality: float
    overlap: float
    mirror_quality: float = nan
    affine_mirror_ratio: float = nan


def coregister(
    reference: Volume, anatomy: Anatomy, device: torch.device | str = "cpu"
) -> Coregistration:
    """Register `anatomy` to `reference` by mutual information, then by tissue boundaries.

    Parameters
    ----------
    reference : Volume
        A BOLD or b = 0 volume.
    anatomy : Anatomy
        The processed T1w.
    device : torch.device or str
        Where to compute.

    Returns
    -------
    Coregistration
        The transform from the anatomy's world to the reference's, with its quality.
    """
    image = EdgeImage.from_volume(reference, device)
    model = BoundaryModel(anatomy, image.mask.voxel_mm, device)
    fits = [_register_once(image, anatomy, model, None)]
    for height_mm in RETRY_HEIGHTS_MM:
        if fits[-1].quality < RETRY_QUALITY:
            offset = from_matvec(np.eye(3), [0.0, 0.0, height_mm])
            fits.append(
                _register_once(image, anatomy, model, fits[0].anatomy_to_reference @ offset)
            )
    best = max(fits, key=lambda fit: fit.quality)
    if not best.quality < MIRROR_TEST_QUALITY:
        return best
    return _compare_with_mirror(best, image, anatomy, model)


def refine_coregistration(
    reference: Volume, anatomy: Anatomy, initial: np.ndarray, device: torch.device | str = "cpu"
) -> Coregistration:
    """Refine the nearly correct `initial` by tissue boundaries alone. See `coregister`."""
    image = EdgeImage.from_volume(reference, device)
    model = BoundaryModel(anatomy, image.mask.voxel_mm, device)
    return _register_boundaries(image, anatomy, model, initial)


def _compare_with_mirror(
    fit: Coregistration, image: EdgeImage, anatomy: Anatomy, model: BoundaryModel
) -> Coregistration:
    """Add the mirror image's quality. If it is close, test for symmetry and distortion."""
    mirror = _reflect_image(image, fit.anatomy_to_reference, model)
    mirror_fits = [_register_once(mirror, anatomy, model, start) for start in (np.eye(4), None)]
    mirror_fit = max(mirror_fits, key=lambda candidate: candidate.quality)
    compared = replace(fit, mirror_quality=mirror_fit.quality)
    if fit.quality >= MIN_MIRROR_RATIO * mirror_fit.quality:
        return compared
    if _compute_symmetry(anatomy, model, image) > MAX_SYMMETRY:
        return fit
    quality, mirror_quality = (
        _register_once(candidate, anatomy, model, rigid.anatomy_to_reference, dof=12).quality
        for candidate, rigid in ((image, fit), (mirror, mirror_fit))
    )
    baseline = max(mirror_quality, mirror_fit.quality, 1e-6)
    return replace(compared, affine_mirror_ratio=quality / baseline)


def _reflect_image(
    image: EdgeImage, anatomy_to_image: np.ndarray, model: BoundaryModel
) -> EdgeImage:
    """Reflect `image` about the anatomy's midsagittal plane, into the anatomy's world."""
    midline_x = model.points[:, 0].mean().item()
    reflection = from_matvec(np.diag([-1.0, 1.0, 1.0]), [2 * midline_x, 0.0, 0.0])
    return image.transform(reflection @ np.linalg.inv(anatomy_to_image))


def _compute_symmetry(anatomy: Anatomy, model: BoundaryModel, image: EdgeImage) -> float:
    """Return the quality of the T1w's mirror image, relative to its own, at `image`'s scale."""
    t1w = resample_to_voxel_size(anatomy.brain, image.mask.voxel_mm.mean())
    t1w_image = EdgeImage.from_volume(t1w, image.edges.device)
    mirror_fit = _register_once(_reflect_image(t1w_image, np.eye(4), model), anatomy, model, None)
    return mirror_fit.quality / max(model.register(t1w_image, np.eye(4))[1], 1e-6)


def _register_once(
    image: EdgeImage,
    anatomy: Anatomy,
    model: BoundaryModel,
    initial: np.ndarray | None,
    dof: Literal[6, 12] = 6,
) -> Coregistration:
    device = image.edges.device
    matrix = register_affine(
        anatomy.brain, image.normalized, dof=dof, initial=initial, levels=LEVELS[:2], device=device
    ).fixed_to_moving
    return _register_boundaries(image, anatomy, model, matrix)


def _register_boundaries(
    image: EdgeImage, anatomy: Anatomy, model: BoundaryModel, matrix: np.ndarray
) -> Coregistration:
    device, quality = image.edges.device, nan
    if image.contrast > MIN_CONTRAST:
        matrix, quality = model.register(image, matrix)
    points = transform_points(np.linalg.inv(matrix), build_world_grid(image.mask, device))
    brain = sample_volume(anatomy.mask, points, "nearest").cpu().numpy() > 0
    overlap = 2 * (brain & image.mask.data).sum() / (brain.sum() + image.mask.data.sum())
    return Coregistration(matrix, quality, float(overlap))
