"""Multiplicative bias field, modeled as the exponential of a discrete cosine expansion."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bids_app.imaging.filters import filter_axes
from bids_app.imaging.sampling import to_tensor
from bids_app.imaging.volume import Volume

COSINE_COUNT = 7  # per axis of the brain's bounding box: the shortest wavelength is about 50 mm
SAMPLE_SPACING_MM = 3.0
MODEL_FREE_REGULARIZATION = 3e-4  # without a tissue model, less would also remove tissue contrast


@dataclass(frozen=True)
class BiasField:
    """Coefficients, and the (voxels, cosines) basis along each axis of a grid."""

    coefficients: Tensor
    bases: list[Tensor]

    @classmethod
    def create_uniform(cls, image: Tensor) -> Self:
        """Return the identity field on the grid of an (x, y, z) image."""
        orders = torch.arange(COSINE_COUNT, device=image.device)
        positions = [(torch.arange(size, device=image.device) + 0.5) / size for size in image.shape]
        bases = [torch.cos(torch.pi * position[:, None] * orders) for position in positions]
        return cls(image.new_zeros(COSINE_COUNT, COSINE_COUNT, COSINE_COUNT), bases)

    def correct(self, image: Tensor, slices: tuple[slice, ...] = (slice(None),) * 3) -> Tensor:
        """Divide `image[slices]` by the field."""
        bases = [basis[axis_slice] for basis, axis_slice in zip(self.bases, slices, strict=True)]
        return image[slices] * torch.exp(-filter_axes(self.coefficients, bases))

    def update(
        self, residuals: Tensor, weights: Tensor, slices: tuple[slice, ...], regularization: float
    ) -> Self:
        """Fit the relative `residuals` at `slices` by least squares with a bending energy penalty.

        The basis is separable, so the normal matrix requires only three small matrix products.
        """
        bases = [basis[axis_slice] for basis, axis_slice in zip(self.bases, slices, strict=True)]
        products = [(basis[:, :, None] * basis[:, None]).flatten(1).T for basis in bases]
        normal = (
            filter_axes(weights, products).reshape([COSINE_COUNT] * 6).permute(0, 2, 4, 1, 3, 5)
        )
        squares = torch.arange(COSINE_COUNT, device=weights.device) ** 2
        bending = (squares[:, None, None] + squares[:, None] + squares) ** 2
        # In single precision, the sum and the solution would vary with the number of threads.
        penalty = regularization * weights.double().sum().float() * (bending + 0.01)
        gradient = filter_axes(weights * residuals, [basis.T for basis in bases])
        step = torch.linalg.solve(
            (normal.reshape(COSINE_COUNT**3, -1) + penalty.flatten().diag()).double(),
            (gradient - penalty * self.coefficients).flatten().double(),
        ).to(gradient)
        return replace(self, coefficients=self.coefficients + step.view_as(gradient))


def get_sampling_slices(volume: Volume) -> tuple[slice, ...]:
    """Return the slices that subsample `volume` to about `SAMPLE_SPACING_MM`."""
    strides = np.maximum(np.rint(SAMPLE_SPACING_MM / volume.voxel_mm), 1).astype(int).tolist()
    return tuple(slice(stride // 2, None, stride) for stride in strides)


def correct_bias_field(brain: Volume) -> Volume:
    """Approximately correct the bias field of a skull-stripped image of any contrast."""
    image, slices = to_tensor(brain.data), get_sampling_slices(brain)
    brain_mask = image[slices] > 0
    log_intensity = torch.where(
        brain_mask, (image[slices] / image[slices][brain_mask].median()).log(), 0
    )
    field = BiasField.create_uniform(image).update(
        log_intensity, brain_mask.float(), slices, MODEL_FREE_REGULARIZATION
    )
    return brain.with_data(field.correct(image).numpy())
