"""The field of an opposite pair whose phase-encoding signs or readout times may be wrong.

A pair measures only the difference of its two distortions. The ratio of the readout times divides
that between the images, so only the anatomy can verify the ratio.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.distortion.displacement import Distortion, PhaseEncoding
from bids_app.imaging.distortion.field_registration import MeasuredField, compute_amplitude
from bids_app.imaging.distortion.pepolar import estimate_pepolar_field
from bids_app.imaging.registration.coregistration import coregister
from bids_app.imaging.volume import Volume

SHIFT_TOLERANCE = 0.2  # relative difference at which a pair's shifts per Hz count as unequal
HEAD_INTENSITY = 0.5  # `estimate_pepolar_field` scales the head to about 1


@dataclass(frozen=True)
class VerifiedPair:
    """The field of a pair, its amplitude in the head, and the corrected images' correlation.

    `encoding` is that of the first image, as used in the fit.
    """

    field: MeasuredField
    encoding: PhaseEncoding
    amplitude_hz: float
    correlation: float
    readout_warning: str | None = None


def fit_verified_pair(
    images: Sequence[Volume],
    encodings: Sequence[PhaseEncoding],
    anatomy: Anatomy | None = None,
    device: torch.device | str = "cpu",
) -> VerifiedPair:
    """Estimate the field from two images, taking unsigned encodings as opposite.

    Parameters
    ----------
    images : sequence of two Volume
        Images of one contrast.
    encodings : sequence of two PhaseEncoding
        Their phase encodings.
    anatomy : Anatomy, optional
        Decides between unequal readout times and equal ones. Without it, they are used as given.
    device : torch.device or str
        Where to compute.

    Returns
    -------
    VerifiedPair
        Its amplitude is under `MIN_FIELD_HZ` if both images have the same distortion.
    """
    first, second = encodings
    if first.direction @ second.direction > 0 and not (first.is_signed and second.is_signed):
        encodings = [first.scale(-1), second] if second.is_signed else [first, second.scale(-1)]
    nominal = _fit_pair(images, encodings, device)
    shifts = [encoding.displacement_mm_per_hz for encoding in encodings]
    if math.isclose(shifts[0], shifts[1], rel_tol=SHIFT_TOLERANCE):
        return nominal

    times = f"The pair's readout times, {first.readout_seconds:.3g} and "
    times += f"{second.readout_seconds:.3g} s,"
    if anatomy is None:
        return replace(nominal, readout_warning=f"{times} differ, and no T1w can confirm them.")
    equalized = [
        encoding.scale(min(shifts) / shift)
        for encoding, shift in zip(encodings, shifts, strict=True)
    ]
    ratio = max(shifts) / min(shifts)
    equal = _fit_pair(images, equalized, device, extra_factors=(ratio, 1 / ratio))
    nominal_quality, equal_quality = (
        coregister(fit.field.undistorted, anatomy, device).quality
        for fit in (nominal, equal)
        if fit.field.undistorted
    )
    if not equal_quality > nominal_quality:
        return nominal
    return replace(equal, readout_warning=f"{times} fit the T1w worse than equal ones.")


def is_worse_than_uncorrected(
    pair: VerifiedPair, image: Volume, anatomy: Anatomy, device: torch.device | str = "cpu"
) -> bool:
    """Return whether the pair's first `image` matches `anatomy` better before correction."""
    corrected = Distortion(pair.field.field_hz).correct(image, pair.encoding, device)
    before, after = (coregister(volume, anatomy, device).quality for volume in (image, corrected))
    return after < before


def _fit_pair(
    images: Sequence[Volume],
    encodings: Sequence[PhaseEncoding],
    device: torch.device | str,
    extra_factors: tuple[float, ...] = (),
) -> VerifiedPair:
    fit = estimate_pepolar_field(images, encodings, device)
    amplitude_hz = compute_amplitude(fit.field_hz, fit.image.data > HEAD_INTENSITY)
    is_signed = any(encoding.is_signed for encoding in encodings)
    field = MeasuredField(fit.field_hz, fit.image, extra_factors, is_signed)
    return VerifiedPair(field, encodings[0], amplitude_hz, fit.correlation)
