"""Marchenko-Pastur PCA (Veraart et al., 2016), on tiles in place of a sliding window.

Two tilings, half a tile apart, are averaged. That takes two eigendecompositions for every 125
voxels or more, where a sliding window takes one for each.
"""

import numpy as np
import torch
from torch import Tensor

from bids_app.device import compute_batch_size

MIN_TILE_WIDTH = 5
MIN_VOLUMES = 12  # with fewer, noise and signal eigenvalues cannot be separated


def denoise_mppca(data: np.ndarray, mask: np.ndarray, device: torch.device) -> float:
    """Denoise a diffusion series in place.

    Parameters
    ----------
    data : ndarray of shape (volumes, x, y, z)
        C-contiguous, with at least `MIN_VOLUMES` volumes.
    mask : ndarray of bool, shape (x, y, z)
        The voxels to denoise.
    device : torch.device

    Returns
    -------
    float
        Median over tiles of the noise standard deviation.
    """
    width = max(MIN_TILE_WIDTH, int(np.ceil(len(data) ** (1 / 3))))
    flat = torch.as_tensor(data).view(len(data), -1)
    voxel_indices = torch.as_tensor(np.flatnonzero(mask))
    # Row 0 is zero, and pads the tile voxels that are outside the mask.
    rows = np.zeros(mask.shape, np.int64)
    rows[mask] = np.arange(len(voxel_indices)) + 1
    noisy = flat.new_zeros(len(voxel_indices) + 1, len(data))
    noisy[1:] = flat[:, voxel_indices].T
    total, noise_stds = torch.zeros_like(noisy), []
    for offset in (0, width // 2):
        tiles = torch.as_tensor(_split_tiles(rows, width, offset))
        for batch in tiles.split(compute_batch_size(width**3 * len(data), device)):
            denoised, noise_std = _project_tiles(noisy[batch].to(device))
            total[batch] += denoised.cpu()
            noise_stds.append(noise_std)
    flat[:, voxel_indices] = total[1:].div_(2).T
    return float(torch.cat(noise_stds).median())


def _split_tiles(rows: np.ndarray, width: int, offset: int) -> np.ndarray:
    """Split an image into (tiles, width³) cubes, excluding empty ones."""
    padded = np.pad(rows, [(offset, -(size + offset) % width) for size in rows.shape])
    x, y, z = np.array(padded.shape) // width
    cubes = padded.reshape(x, width, y, width, z, width).transpose(0, 2, 4, 1, 3, 5)
    tiles = cubes.reshape(-1, width**3)
    return tiles[tiles.any(axis=1)]


def _project_tiles(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Project (tiles, voxels, volumes) onto their signal components; also return the noise SD."""
    volume_count = tiles.shape[2]
    voxel_counts = tiles.any(dim=2).sum(dim=1, keepdim=True)
    scales = tiles.abs().amax(dim=(1, 2)).clamp_min(1e-20)[:, None]
    scaled = tiles / scales[..., None]
    eigenvalues, eigenvectors = torch.linalg.eigh(scaled.mT @ scaled)
    # If the lowest `count` eigenvalues are noise, their mean and range imply the same variance.
    count = torch.arange(1, volume_count + 1, device=tiles.device)
    dof = (voxel_counts - (volume_count - count)).clamp_min(1)
    mean_variance = eigenvalues.cumsum(dim=1) / (count * dof)
    range_variance = (eigenvalues - eigenvalues[:, :1]) / (4 * (count * dof).sqrt())
    noise_count = ((range_variance <= mean_variance) * count).amax(dim=1, keepdim=True)
    # A tile with fewer voxels than volumes is rank deficient, and is not changed.
    noise_count *= voxel_counts >= volume_count
    signal_basis = eigenvectors * (count > noise_count)[:, None]
    noise_std = mean_variance.gather(1, (noise_count - 1).clamp_min(0)).clamp_min(0).sqrt() * scales
    return tiles @ (signal_basis @ signal_basis.mT), noise_std[noise_count > 0]
