"""Correct diffusion acquisitions for noise, ringing, motion, dropout and distortion."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from scipy.ndimage import binary_dilation

from bids_app.diffusion.acquisition import Acquisition
from bids_app.diffusion.denoising import MIN_VOLUMES, denoise_mppca
from bids_app.diffusion.dropout import replace_dropouts
from bids_app.diffusion.motion import estimate_dwi_motion
from bids_app.diffusion.unringing import remove_gibbs_ringing
from bids_app.imaging.distortion.field_registration import (
    COARSE_LEVELS,
    FINE_LEVELS,
    FieldFit,
    MeasuredField,
    fit_field,
)
from bids_app.imaging.distortion.field_scale import estimate_field_scale
from bids_app.imaging.grids import restore_grid
from bids_app.imaging.registration.affine import LEVELS, AffineRegistration, register_affine
from bids_app.imaging.volume import Volume


@dataclass(frozen=True)
class CorrectedDwi:
    """Acquisitions in the world of the first; see `resample_acquisitions`.

    Attributes
    ----------
    acquisitions : list of Acquisition
        Denoised and unrung, with their motion and distortion.
    reference : Volume
        The corrected mean b = 0 volume of the first acquisition.
    distorted_reference : Volume or None
        The same before distortion correction, if there was any.
    field_fit : FieldFit or None
        The field's fit to the first acquisition.
    relative_scales : list of float
        For each additional acquisition, the factor that was applied to its phase encoding.
    displacements : list of ndarray
        Each acquisition's framewise displacement, in mm.
    dropouts : list of bool
        For each slice that was tested, whether it had signal dropout.
    snr : float
        At b = 0; NaN if there are too few volumes to estimate the noise.
    unringing : tuple of Volume
        The first b = 0 volume, before and after the removal of Gibbs ringing.
    """

    acquisitions: list[Acquisition]
    reference: Volume
    distorted_reference: Volume | None
    field_fit: FieldFit | None
    relative_scales: list[float]
    displacements: list[np.ndarray]
    dropouts: list[bool]
    snr: float
    unringing: tuple[Volume, Volume]


def correct_acquisitions(
    acquisitions: Sequence[Acquisition],
    field: MeasuredField | None = None,
    *,
    t1w: Volume | None = None,
    grid: Volume | None = None,
    device: torch.device | str = "cpu",
) -> CorrectedDwi:
    """Estimate all corrections. Those of noise, ringing and dropout modify `data` in place.

    Parameters
    ----------
    acquisitions : sequence of Acquisition
        The first must have a b = 0 volume. With a `field`, each needs an `encoding`.
    field : MeasuredField, optional
        The off-resonance field. Without it, distortion is not corrected.
    t1w : Volume, optional
        Verifies the scale of a `field` that has no undistorted image.
    grid : Volume, optional
        The grid that the first acquisition was cropped from, for the reference volumes.
    device : torch.device or str
        Where to compute.

    Returns
    -------
    CorrectedDwi
    """
    device = torch.device(device)
    noise_stds = [_denoise_acquisition(acquisition, device) for acquisition in acquisitions]
    unringings = [_unring_acquisition(acquisition, device) for acquisition in acquisitions]
    motions = [estimate_dwi_motion(item, item.phase_axis, device) for item in acquisitions]
    primary, *others = (
        replace(acquisition, motion=motion.matrices)
        for acquisition, motion in zip(acquisitions, motions, strict=True)
    )
    dropouts = [replace_dropouts(item, item.slice_axis, device) for item in (primary, *others)]

    reference, fit = compute_reference(primary, grid, device), None
    if field:
        if not all(acquisition.encoding for acquisition in acquisitions) or not primary.encoding:
            raise ValueError("With a field, each acquisition needs an encoding.")
        fit = fit_field(field, reference, primary.encoding, t1w, device)
    if fit is None or fit.is_flat:
        others = [_align_acquisition(other, primary, device) for other in others]

    b0_median = np.median(primary.data[primary.gradients.bvals.argmin()][primary.mask.data])
    corrected = CorrectedDwi(
        [primary, *others],
        reference,
        None,
        fit,
        [],
        [motion.displacement for motion in motions],
        list(chain(*dropouts)),
        float(b0_median / (noise_stds[0] or np.nan)),
        unringings[0],
    )
    if field and fit and not fit.is_flat:
        return apply_distortion(corrected, fit, field.extra_factors, device)
    return corrected


def apply_distortion(
    corrected: CorrectedDwi, fit: FieldFit, extra_factors: Sequence[float], device: torch.device
) -> CorrectedDwi:
    """Give each acquisition, which must have an `encoding`, the field of the first one."""
    primary = replace(corrected.acquisitions[0], distortion=fit.distortion)
    scaled = [
        _apply_field(other, primary, fit, extra_factors, device)
        for other in corrected.acquisitions[1:]
    ]
    return replace(
        corrected,
        acquisitions=[primary, *(_align_acquisition(item, primary, device) for item, _ in scaled)],
        reference=compute_reference(primary, corrected.reference, device),
        distorted_reference=corrected.reference,
        field_fit=fit,
        relative_scales=[scale for _, scale in scaled],
    )


def compute_reference(
    acquisition: Acquisition, grid: Volume | None, device: torch.device
) -> Volume:
    """Return the mean of the lowest shell, on the `grid` that `acquisition` was cropped from."""
    mean = _compute_mean(acquisition, acquisition.gradients.shells[0], device)
    return restore_grid(mean, grid) if grid else mean


def _denoise_acquisition(acquisition: Acquisition, device: torch.device) -> float:
    """Denoise in place, and return the noise SD; NaN if there are too few volumes."""
    if len(acquisition.data) < MIN_VOLUMES:
        return np.nan
    return denoise_mppca(
        acquisition.data, binary_dilation(acquisition.mask.data, iterations=2), device
    )


def _unring_acquisition(acquisition: Acquisition, device: torch.device) -> tuple[Volume, Volume]:
    """Remove Gibbs ringing in place, and return the volume of lowest b before and after."""
    b0 = acquisition.data[acquisition.gradients.bvals.argmin()]
    before = acquisition.mask.with_data(b0.copy())
    remove_gibbs_ringing(acquisition.data, acquisition.slice_axis, device)
    return before, before.with_data(b0.copy())


def _apply_field(
    acquisition: Acquisition,
    primary: Acquisition,
    fit: FieldFit,
    extra_factors: Sequence[float],
    device: torch.device,
) -> tuple[Acquisition, float]:
    """Give `acquisition` the field, at the sign and scale at which it matches `primary`."""
    encoding = acquisition.encoding
    assert encoding
    aligned = replace(
        _align_acquisition(acquisition, primary, device, COARSE_LEVELS), distortion=fit.distortion
    )

    def compute_similarity(scale: float) -> float:
        scaled = replace(aligned, encoding=encoding.scale(scale))
        return _register_shells(scaled, primary, device, FINE_LEVELS, np.eye(4)).similarity

    scale = estimate_field_scale(
        compute_similarity,
        fit.amplitude_hz * encoding.displacement_mm_per_hz,
        is_signed=encoding.is_signed,
        extra_factors=extra_factors,
    )
    return replace(aligned, encoding=encoding.scale(scale)), scale


def _align_acquisition(
    acquisition: Acquisition, primary: Acquisition, device: torch.device, levels: tuple = LEVELS
) -> Acquisition:
    """Move `acquisition` into the world of `primary`."""
    primary_to_acquisition = _register_shells(acquisition, primary, device, levels).fixed_to_moving
    return replace(acquisition, motion=acquisition.motion @ primary_to_acquisition)


def _register_shells(
    acquisition: Acquisition,
    primary: Acquisition,
    device: torch.device,
    levels: tuple,
    initial: np.ndarray | None = None,
) -> AffineRegistration:
    """Register the lowest shell of `acquisition` to the shell of `primary` that is nearest in b."""
    shell = acquisition.gradients.shells[0]
    bval, table = acquisition.gradients.bvals[shell].mean(), primary.gradients
    nearest = min(table.shells, key=lambda volumes: abs(table.bvals[volumes].mean() - bval))
    fixed, moving = (
        _compute_mean(primary, nearest, device),
        _compute_mean(acquisition, shell, device),
    )
    return register_affine(fixed, moving, dof=6, initial=initial, levels=levels, device=device)


def _compute_mean(acquisition: Acquisition, volumes: np.ndarray, device: torch.device) -> Volume:
    full_mask = acquisition.mask.with_data(np.ones_like(acquisition.mask.data))
    return acquisition.average_volumes(volumes, full_mask, device)
