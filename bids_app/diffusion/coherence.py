"""Fiber coherence test of a gradient table (Jeurissen et al., 2014).

With the correct table, a step along a fiber leads to a voxel with the same orientation. A flipped
or swapped axis transforms all fitted fibers equally, so one fit serves all 24 candidate tables.
"""

from dataclasses import dataclass
from itertools import permutations, product

import numpy as np
import torch
from scipy.special import fdtri
from torch import Tensor

from bids_app.device import compute_batch_size
from bids_app.diffusion.gradients import GradientTable, compute_quadratic_terms, extract_rotation
from bids_app.diffusion.tensor import SYMMETRIC_INDICES, compute_principal_eigenvectors
from bids_app.imaging.filters import gaussian_filter
from bids_app.imaging.sampling import sample_image
from bids_app.imaging.volume import Volume

STEP_MM = 8  # about the width of a tract, so that a perpendicular step exits it
ANISOTROPIC_FRACTION = 0.25  # of the brain's voxels; selects deep white matter
MAX_VOXELS = 8000
BLOCK_MM = 12  # blocks of this size are treated as independent samples
MIN_GAIN = 0.1  # correcting a real table increases coherence by 0.2 or more
MIN_INCORRECT_T = 4  # among 23 alternative tables, noise alone occasionally gives t = 3
MIN_CONCLUSIVE_T = 2
MIN_EQUIVALENT_COSINE = 0.97
F_TEST_ALPHA = 1e-3  # significance level in each voxel
MIN_RESIDUAL_DOF = 10  # required to distinguish anisotropy from noise

# Each order of the voxel axes with each sign, the identity first. Negating all changes nothing.
AXIS_TRANSFORMS = np.array(
    [
        np.eye(3)[list(order)] * signs
        for order in permutations(range(3))
        for signs in product([1, -1], repeat=3)
        if signs.count(-1) < 2
    ]
)


@dataclass(frozen=True)
class CoherenceResult:
    """The comparison of a gradient table with its axis flips and permutations.

    Attributes
    ----------
    best_transform : ndarray of shape (3, 3)
        The world-space matrix that gives the most coherent table.
    is_conclusive : bool
        Whether that table is significantly better than all that give other fiber orientations.
    is_incorrect : bool
        Whether the input table is significantly worse than the best.
    gain : float
        Relative increase of coherence from the input table to the best.
    significant_fraction : float
        Fraction of voxels in which the directions explain significant variance; NaN with too few
        volumes.
    """

    best_transform: np.ndarray
    is_conclusive: bool
    is_incorrect: bool
    gain: float
    significant_fraction: float

    @property
    def is_confirmed(self) -> bool:
        """Whether the input table is conclusively the best."""
        return self.is_conclusive and np.allclose(self.best_transform, np.eye(3))


def check_coherence(
    data: np.ndarray, mask: Volume, gradients: GradientTable, device: torch.device
) -> CoherenceResult:
    """Compare a gradient table with its flips and permutations of the voxel axes.

    Parameters
    ----------
    data : ndarray of shape (volumes, x, y, z)
    mask : Volume
        Brain mask on the grid of `data`.
    gradients : GradientTable
    device : torch.device

    Returns
    -------
    CoherenceResult
    """
    field, significant_fraction = _fit_anisotropy(data, mask.data, gradients, device)
    field = gaussian_filter(field, 1.5 / mask.voxel_mm)
    power = field.square().sum(dim=0).cpu().numpy()
    is_anisotropic = power >= np.quantile(power[mask.data], 1 - ANISOTROPIC_FRACTION)
    voxels = np.argwhere(is_anisotropic & mask.data)
    voxels = voxels[:: len(voxels) // MAX_VOXELS + 1]
    elements = field[:, *voxels.T]
    axes = compute_principal_eigenvectors(elements[torch.tensor(SYMMETRIC_INDICES)]).cpu().numpy()

    frame = extract_rotation(mask.voxel_to_world)
    corrections = frame @ AXIS_TRANSFORMS @ frame.T
    rotated_axes = axes @ corrections.mT
    steps = rotated_axes @ np.linalg.inv(mask.voxel_to_world)[:3, :3].T
    steps *= max(STEP_MM, 1.5 * mask.voxel_mm.max())
    neighbors = sample_image(field, field.new_tensor(np.stack([voxels + steps, voxels - steps])))
    axis_terms = field.new_tensor(compute_quadratic_terms(axes).T)
    # The neighbors' anisotropy along the voxel's principal axis, relative to the voxel's.
    ratios = (neighbors * axis_terms[:, None, None]).sum(dim=0) / (elements * axis_terms).sum(dim=0)
    scores = ratios.nan_to_num().clamp(0, 1).amin(dim=0).cpu().numpy()

    blocks = np.unique(voxels * mask.voxel_mm // BLOCK_MM, axis=0, return_inverse=True)[1].ravel()
    totals = np.stack([np.bincount(blocks, row) for row in scores])
    best_index = totals.sum(axis=1).argmax()
    is_equivalent = (
        np.abs((rotated_axes * rotated_axes[best_index]).sum(axis=2)).mean(axis=1)
        > MIN_EQUIVALENT_COSINE
    )
    best_index = 0 if is_equivalent[0] else best_index
    gain = float((totals[best_index].sum() + 1e-6) / (totals[0].sum() + 1e-6) - 1)
    t_values = _compute_t_statistics(totals[best_index] - totals)
    is_conclusive = bool(np.all(is_equivalent | (t_values > MIN_CONCLUSIVE_T)))
    is_incorrect = bool(gain > MIN_GAIN and t_values[0] > MIN_INCORRECT_T)
    return CoherenceResult(
        corrections[best_index], is_conclusive, is_incorrect, gain, significant_fraction
    )


def describe_correction(matrix: np.ndarray) -> str:
    """Format the axis permutation nearest to a 3 x 3 matrix, as `(x, -z, y) for (x, y, z)`."""
    sources = np.abs(matrix).argmax(axis=1)
    names = (
        "-" * int(row[source] < 0) + "xyz"[source]
        for row, source in zip(matrix, sources, strict=True)
    )
    return f"({', '.join(names)}) for (x, y, z)"


def _fit_anisotropy(
    data: np.ndarray, mask: np.ndarray, gradients: GradientTable, device: torch.device
) -> tuple[Tensor, float]:
    """Fit each voxel's deviation from its shell means as a traceless quadratic form.

    This needs no b = 0 volume, and no logarithm, which would amplify noise. Returns the (6, x, y,
    z) elements, and the fraction of `mask` in which an F test of the form is significant.
    """
    volumes = np.flatnonzero(gradients.dwi_mask)
    table = gradients[volumes]
    # Terms of b alone: each shell's mean, and a trend for b-values that form no shells.
    shell_masks = [np.isin(range(len(table)), shell) for shell in table.shells]
    radial_design = np.column_stack([*shell_masks, np.vander(table.bvals / 1000, 3)])
    centering = np.eye(len(table)) - radial_design @ np.linalg.pinv(radial_design, rtol=1e-3)
    residual_dof = round(centering.trace()) - 5
    # The trace is isotropic, so centering removes it and the fit sets it to 0.
    design = -centering @ compute_quadratic_terms(table.directions)
    centering, design, pseudoinverse = (
        torch.as_tensor(matrix, dtype=torch.float32, device=device)
        for matrix in (centering, design, np.linalg.pinv(design, rtol=1e-3))
    )
    flat, voxel_indices = data.reshape(len(data), -1), np.flatnonzero(mask)
    scale = np.abs(flat[volumes[0], voxel_indices]).mean() + 1e-20
    elements, f_ratios = [], []
    for batch in np.array_split(
        voxel_indices, len(voxel_indices) // compute_batch_size(len(data), device) + 1
    ):
        signal = centering @ torch.as_tensor(flat.take(batch, axis=1)[volumes] / scale).to(device)
        elements.append(pseudoinverse @ signal)
        fitted = design @ elements[-1]
        f_ratios.append(fitted.square().sum(dim=0) / (signal - fitted).square().sum(dim=0))
    field = pseudoinverse.new_zeros(6, mask.size)
    field[:, voxel_indices] = torch.cat(elements, dim=1)
    is_significant = torch.cat(f_ratios) * residual_dof / 5 > fdtri(
        5, max(residual_dof, 1), 1 - F_TEST_ALPHA
    )
    significant_fraction = (
        float(is_significant.float().mean()) if residual_dof >= MIN_RESIDUAL_DOF else np.nan
    )
    return field.unflatten(1, mask.shape), significant_fraction


def _compute_t_statistics(differences: np.ndarray) -> np.ndarray:
    """Return the one-sample t statistic of each row."""
    errors = differences.std(axis=1) / np.sqrt(max(differences.shape[1] - 1, 1e-6))
    return differences.mean(axis=1) / np.maximum(errors, 1e-12)
