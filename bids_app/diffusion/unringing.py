"""Gibbs ringing removal by local subvoxel shifts (Kellner et al., 2016).

Ringing vanishes where the image is sampled at the zero crossings of its oscillation. Each voxel is
therefore interpolated from the subvoxel shift of its line that has the least total variation on one
side of it. All shifts of many lines are one matrix product.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

SHIFTS = (0, 1 / 8, -1 / 8, 1 / 4, -1 / 4, 3 / 8, -3 / 8, 1 / 2, -1 / 2)  # ties favor the first
INDEX_MASK = 15  # the low bits of a total variation that store its index in `SHIFTS`
WINDOW = 3  # differences on each side, starting one voxel away
MARGIN = WINDOW + 1
BATCH_VOXELS = {"cpu": 2**15, "cuda": 2**22}  # on a CPU, all shifts of a batch stay in the cache


def remove_gibbs_ringing(data: np.ndarray, slice_axis: int, device: torch.device) -> None:
    """Remove Gibbs ringing from each slice of a series, in place.

    Parameters
    ----------
    data : ndarray of shape (volumes, x, y, z)
        Magnitude images in float32, not yet interpolated.
    slice_axis : int
        The voxel axis that is not Fourier-encoded.
    device : torch.device
    """
    for volume in torch.as_tensor(data).movedim(1 + slice_axis, 1):
        slices = volume.to(device).contiguous()
        first = _filter_first_axis(slices)
        corrected = _unring_lines(first.transpose(0, 1)).transpose(0, 1)
        corrected += _unring_lines((slices - first).permute(2, 0, 1)).permute(1, 2, 0)
        volume.copy_(corrected.clamp_min_(0))


def _filter_first_axis(slices: Tensor) -> Tensor:
    """Return the component of (slices, m, n) that rings along m; the remainder rings along n."""
    shape = slices.shape[1:]
    rows = 1 + torch.cos(2 * torch.pi * torch.fft.fftfreq(shape[0], device=slices.device))[:, None]
    columns = 1 + torch.cos(2 * torch.pi * torch.fft.rfftfreq(shape[1], device=slices.device))
    gains = (columns + 1e-6) / (rows + columns + 2e-6)
    return torch.fft.irfft2(torch.fft.rfft2(slices) * gains, shape)


def _unring_lines(lines: Tensor) -> Tensor:
    """Remove ringing along the first axis of `lines`."""
    size = len(lines)
    shifter = _build_shift_matrix(size, lines.device)
    batches = lines.reshape(size, -1).split(max(BATCH_VOXELS[lines.device.type] // size, 1), dim=1)
    shifted = ((shifter @ batch).unflatten(0, (len(SHIFTS), -1)) for batch in batches)
    return torch.cat([_interpolate_smoothest(batch) for batch in shifted], dim=1).view(lines.shape)


@cache
def _build_shift_matrix(size: int, device: torch.device) -> Tensor:
    """Return the sinc interpolation of a periodic line at each shift, padded by `MARGIN` voxels."""
    shifts = np.array(SHIFTS)[:, None]
    ramps = np.exp(2j * np.pi * np.fft.rfftfreq(size) * shifts)
    if size % 2 == 0:
        ramps[1:, -1] = 0  # the phase of the Nyquist frequency is unknown
    offsets = np.arange(-MARGIN, size + MARGIN)[:, None] - np.arange(size)
    matrix = np.fft.irfft(ramps, size)[:, offsets % size].reshape(-1, size)
    return torch.as_tensor(matrix, dtype=torch.float32, device=device)


def _interpolate_smoothest(shifted: Tensor) -> Tensor:
    """Reduce padded (shifts, voxels, lines) to (voxels, lines), from each voxel's best shift."""
    differences = shifted.diff(dim=1).abs_()
    variation = (differences[:, :-2] + differences[:, 1:-1]).add_(differences[:, 2:])
    # Non-negative floats sort as their bits do, and `amin` is many times faster than `argmin`.
    indices = torch.arange(len(SHIFTS), dtype=torch.int32, device=shifted.device)[:, None, None]
    keys = variation.view(torch.int32).bitwise_and_(~INDEX_MASK).add_(indices).amin(dim=0)
    best = (torch.minimum(keys[: -MARGIN - 1], keys[MARGIN + 1 :]) & INDEX_MASK).long()
    shifts = shifted.new_tensor(SHIFTS).take(best)
    line_count = shifted.shape[2]
    centers = torch.arange(best.numel(), device=best.device).view_as(best) + MARGIN * line_count
    centers += best * shifted.stride(0)
    neighbors = centers - shifts.sign().long() * line_count
    return torch.lerp(shifted.take(centers), shifted.take(neighbors), shifts.abs())
