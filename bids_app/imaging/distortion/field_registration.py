"""Register a measured field to the scan that it is to correct, and verify its scale."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from bids_app.imaging.distortion.displacement import Distortion, PhaseEncoding
from bids_app.imaging.distortion.field_scale import estimate_field_scale
from bids_app.imaging.registration.affine import AffineRegistration, register_affine
from bids_app.imaging.sampling import build_world_grid, sample_volume, transform_points
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.imaging.volume import Volume

# A field is smooth, so no finer level is needed.
COARSE_LEVELS = ((8.0, 6_000),)
FINE_LEVELS = ((4.0, 20_000),)
# Minimum of `compute_amplitude`. A head has about 150 Hz at 3 T; noise and motion give about 10.
MIN_FIELD_HZ = 15.0


@dataclass(frozen=True)
class MeasuredField:
    """A field, and an `undistorted` image in its world; without one, the headers align the field.

    `extra_factors` are scale errors that the metadata suggest (see `estimate_field_scale`).
    `is_signed` is False if the field's sign is arbitrary.
    """

    field_hz: Volume
    undistorted: Volume | None = None
    extra_factors: tuple[float, ...] = ()
    is_signed: bool = True


@dataclass(frozen=True)
class FieldFit:
    """The measured field times `scale`, on a scan's grid, and its `amplitude_hz` in the brain."""

    distortion: Distortion
    scale: float
    amplitude_hz: float

    @property
    def is_flat(self) -> bool:
        """Whether the field is too weak to be that of a head, and must not be applied."""
        return self.amplitude_hz < MIN_FIELD_HZ


def compute_amplitude(field_hz: Volume, mask: np.ndarray) -> float:
    """Return the 99th percentile of the field's absolute deviation from its median in `mask`."""
    values = field_hz.data[mask]
    return float(np.percentile(abs(values - np.median(values)), 99))


def resample_field(
    field_hz: Volume, grid: Volume, grid_to_field: np.ndarray, device: torch.device | str = "cpu"
) -> Volume:
    """Resample a field to `grid`, extrapolating with its border values."""
    points = transform_points(grid_to_field, build_world_grid(grid, device))
    return grid.with_data(sample_volume(field_hz, points, outside="border").cpu().numpy())


def fit_field(
    measured: MeasuredField,
    reference: Volume,
    encoding: PhaseEncoding,
    t1w: Volume | None = None,
    device: torch.device | str = "cpu",
) -> FieldFit:
    """Find the position and scale of a field at which it undistorts `reference`.

    Parameters
    ----------
    measured : MeasuredField
        The field, on any grid.
    reference : Volume
        An uncorrected volume of the scan.
    encoding : PhaseEncoding
        The scan's phase encoding.
    t1w : Volume, optional
        Used to verify the scale if `measured` has no undistorted image.
    device : torch.device or str
        Where to compute.

    Returns
    -------
    FieldFit
        Its `scale` is 0 if `reference` matches the undistorted image best without correction.
    """
    brain_mask, target = compute_epi_mask(reference).data, measured.undistorted or t1w

    def resample_scaled(scale: float, reference_to_target: np.ndarray) -> Volume:
        scaled = measured.field_hz.with_data(scale * measured.field_hz.data)
        reference_to_field = reference_to_target if measured.undistorted else np.eye(4)
        return resample_field(scaled, reference, reference_to_field, device)

    if target is None:
        field_hz = resample_scaled(1, np.eye(4))
        return FieldFit(Distortion(field_hz), 1, compute_amplitude(field_hz, brain_mask))

    def register_corrected(scale: float, initial: np.ndarray) -> AffineRegistration:
        corrected = Distortion(resample_scaled(scale, initial)).correct(reference, encoding, device)
        return register_affine(
            corrected, target, dof=6, initial=initial, levels=FINE_LEVELS, device=device
        )

    start = register_affine(
        reference, target, dof=6, levels=COARSE_LEVELS, device=device
    ).fixed_to_moving
    register_from_start = cache(lambda scale: register_corrected(scale, start))
    amplitude_hz = compute_amplitude(resample_scaled(1, start), brain_mask)
    scale = estimate_field_scale(
        lambda scale: register_from_start(scale).similarity,
        amplitude_hz * encoding.displacement_mm_per_hz,
        is_signed=encoding.is_signed and measured.is_signed,
        extra_factors=measured.extra_factors,
    )
    refined = register_corrected(scale, register_from_start(scale).fixed_to_moving)
    field_hz = resample_scaled(scale, refined.fixed_to_moving)
    return FieldFit(Distortion(field_hz), scale, compute_amplitude(field_hz, brain_mask))
