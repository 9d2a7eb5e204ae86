"""The diffusion tensor, by weighted least squares on the logarithm of the signal."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_app.device import compute_batch_size
from bids_app.diffusion.gradients import GradientTable, compute_quadratic_terms

MAX_TENSOR_B = 1500  # beyond it, the decay in tissue is far from exponential
MIN_ATTENUATION = 1e-3  # lower bound, so that the logarithm is finite
SYMMETRIC_INDICES = [[0, 3, 4], [3, 1, 5], [4, 5, 2]]


@dataclass(frozen=True)
class TensorFit:
    """Each voxel's FA, mean diffusivity in µm²/ms, and (voxels, 3) principal eigenvector."""

    fa: np.ndarray
    diffusivity: np.ndarray
    axes: np.ndarray


def select_tensor_volumes(gradients: GradientTable) -> np.ndarray:
    """Return the mask of volumes up to `MAX_TENSOR_B`, plus any higher shells that a fit needs."""
    volume_mask = gradients.bvals <= MAX_TENSOR_B
    for shell in gradients.shells:
        if not gradients[volume_mask].supports_tensor_fit:
            volume_mask[shell] = True
    return volume_mask


def fit_tensors(signal: np.ndarray, gradients: GradientTable, device: torch.device) -> TensorFit:
    """Fit diffusion tensors, with weights from the prediction of an ordinary least-squares fit.

    Parameters
    ----------
    signal : ndarray of shape (voxels, volumes)
    gradients : GradientTable
    device : torch.device

    Returns
    -------
    TensorFit
    """
    volume_mask = select_tensor_volumes(gradients)
    decay = -gradients.bvals[:, None] / 1000 * compute_quadratic_terms(gradients.directions)
    terms = np.column_stack([decay, np.ones(len(decay))])[volume_mask]
    design = torch.as_tensor(terms, dtype=torch.float32, device=device)
    batches = torch.as_tensor(signal).split(
        compute_batch_size(len(terms) + design.shape[1] ** 2, device)
    )
    elements = torch.cat(
        [_fit_weighted_least_squares(batch[:, volume_mask].to(device), design) for batch in batches]
    )

    tensors = elements.T[torch.tensor(SYMMETRIC_INDICES)]
    diffusivity = elements[:, :3].mean(dim=1)
    power = tensors.square().sum(dim=(0, 1)).clamp_min(1e-6)
    fa = (1.5 * (1 - 3 * diffusivity**2 / power)).clamp(0, 1).sqrt() * (diffusivity > 0.01)
    return TensorFit(
        *(
            values.cpu().numpy()
            for values in (fa, diffusivity, compute_principal_eigenvectors(tensors))
        )
    )


def compute_principal_eigenvectors(tensors: Tensor) -> Tensor:
    """Return the (n, 3) eigenvectors of the largest eigenvalues of symmetric (3, 3, n) matrices.

    Power iteration by repeated squaring is many times faster than `eigh`.
    """
    norm = tensors.square().sum(dim=(0, 1)).sqrt() + 1e-12
    powers = tensors / norm + torch.eye(3, device=tensors.device)[..., None]
    for _ in range(12):
        powers = (powers[:, None] * powers).sum(dim=2)
        powers = powers / (powers[0, 0] + powers[1, 1] + powers[2, 2])
    max_indices = powers.diagonal().argmax(dim=1)
    axes = powers[max_indices, :, torch.arange(len(max_indices), device=max_indices.device)]
    return torch.nn.functional.normalize(axes, dim=1)


def _fit_weighted_least_squares(signal: Tensor, design: Tensor) -> Tensor:
    max_signal = signal.amax(dim=1, keepdim=True).clamp_min(1e-20)
    log_signal = (signal / max_signal).clamp_min(MIN_ATTENUATION).log()
    weights = torch.exp(2 * log_signal @ (design @ torch.linalg.pinv(design)))
    weights = weights / weights.mean(dim=1, keepdim=True)
    products = (design[:, :, None] * design[:, None]).flatten(1)
    normal = (weights @ products).unflatten(1, (7, 7))
    solution = torch.linalg.solve_ex(normal, (weights * log_signal) @ design).result
    return solution[:, :6].nan_to_num(0, 0, 0)
