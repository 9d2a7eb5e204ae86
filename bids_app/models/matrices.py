"""Operations on stacks of symmetric matrices and on their vectorized upper triangles."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from bids_app.device import compute_batch_size
from bids_app.models.scans import Scan


def stack_fc(scans: Sequence[Scan], device: torch.device) -> Tensor:
    """Return FC, (n_scans, n_regions, n_regions), with a unit diagonal and NaN where missing."""
    fc = torch.as_tensor(np.stack([scan.fc for scan in scans], dtype=np.float32), device=device)
    fc.diagonal(dim1=1, dim2=2).fill_(1)
    return fc


def stack_sc_edges(scans: Sequence[Scan], device: torch.device) -> Tensor:
    """Return SC, (n_scans, n_edges), with NaN where missing."""
    missing = np.full(scans[0].fc.shape, np.nan)
    matrices = [missing if scan.sc is None else scan.sc for scan in scans]
    return matrix_to_vector(torch.from_numpy(np.stack(matrices, dtype=np.float32))).to(device)


def find_missing_regions(fc: Tensor) -> Tensor:
    """Return a mask, (n_scans, n_regions), of the regions whose edges in `fc` are all NaN."""
    return fc.isnan().sum(-1) == fc.shape[-1] - 1


def matrix_to_vector(matrices: Tensor) -> Tensor:
    """Return the upper triangles of `matrices`, (..., n_regions, n_regions), as (..., n_edges)."""
    n_regions = matrices.shape[-1]
    rows, columns = torch.triu_indices(n_regions, n_regions, 1, device=matrices.device)
    return matrices.flatten(-2).index_select(-1, rows * n_regions + columns)


def vector_to_matrix(edges: Tensor) -> Tensor:
    """Return symmetric matrices with a zero diagonal from `edges`, (..., n_edges)."""
    n_regions = math.isqrt(2 * edges.shape[-1]) + 1
    rows, columns = torch.triu_indices(n_regions, n_regions, 1, device=edges.device)
    upper = edges.new_zeros(*edges.shape[:-1], n_regions, n_regions)
    upper[..., rows, columns] = edges
    return upper + upper.mT


def apply_to_eigenvalues(matrices: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `function` to the eigenvalues of symmetric `matrices`."""
    eigenvalues, eigenvectors = torch.linalg.eigh(matrices)
    return (eigenvectors * function(eigenvalues).unsqueeze(-2)) @ eigenvectors.mT


def compute_partial_correlation(precision: Tensor) -> Tensor:
    """Return the partial correlations, (n_scans, n_edges), of `precision` matrices."""
    scale = precision.diagonal(dim1=1, dim2=2).sqrt()
    return -matrix_to_vector(precision / scale[:, None] / scale[:, :, None])


def compute_leading_components(values: Tensor, rank: int) -> Tensor:
    """Return `rank` leading left singular vectors of `values`, (..., n_scans, n_features)."""
    return torch.linalg.eigh(values @ values.mT).eigenvectors[..., -rank:]


def compute_low_rank_approximation(values: Tensor, rank: int) -> Tensor:
    """Project centered `values`, (..., n_scans, n_features), onto `rank` principal components."""
    if values.shape[-2] > values.shape[-1]:  # decompose the smaller Gram matrix
        return compute_low_rank_approximation(values.mT, rank).mT
    components = compute_leading_components(values, rank)
    return components @ (components.mT @ values)


def apply_in_chunks(function: Callable[[Tensor], Tensor], matrices: Tensor) -> Tensor:
    """Apply `function` to chunks along the first axis of `matrices`, which bounds memory use."""
    chunk_size = compute_batch_size(matrices[0].numel(), matrices.device)
    return torch.cat([function(chunk) for chunk in matrices.split(chunk_size)])
