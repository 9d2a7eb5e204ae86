"""Tangent-space FC: the matrix logarithm of each scan's FC, whitened by the training mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bids_app.models.adjustment import compute_participant_mean
from bids_app.models.log_euclidean import embed_log_euclidean
from bids_app.models.matrices import (
    apply_in_chunks,
    apply_to_eigenvalues,
    find_missing_regions,
    matrix_to_vector,
    stack_fc,
)
from bids_app.models.scans import Scan

# Whitening needs an eigendecomposition for each scan, fold and shrinkage, at a cost cubic in the
# number of regions. Larger atlases use the identity as the reference: one for each scan.
MAX_WHITENED_REGIONS = 256


def fit_tangent_reference(scans: Sequence[Scan], device: torch.device) -> Tensor:
    """Return the mean FC of `scans`, or the identity above `MAX_WHITENED_REGIONS` regions."""
    if (n_regions := len(scans[0].fc)) > MAX_WHITENED_REGIONS:
        return torch.eye(n_regions, device=device)
    return compute_participant_mean(stack_fc(scans, device), scans)


def is_identity(matrix: Tensor) -> bool:
    """Return whether `matrix` is exactly the identity."""
    return bool((matrix == torch.eye(len(matrix), device=matrix.device)).all())


def embed_scans(scans: Sequence[Scan], reference: Tensor, shrinkage: float) -> Tensor:
    """Return the FC of `scans` in the tangent space at `reference`, as (n_scans, n_edges)."""
    if is_identity(reference):
        return embed_log_euclidean(scans, shrinkage, reference.device)
    return TangentSpace(reference, shrinkage).embed(stack_fc(scans, reference.device))


@dataclass(frozen=True)
class TangentSpace:
    """The tangent space at the `mean` FC, (n_regions, n_regions), after shrinkage."""

    mean: Tensor
    shrinkage: float

    def embed(self, fc: Tensor) -> Tensor:
        """Return `log(M^-1/2 C M^-1/2)`, (n_scans, n_edges), for shrunk `fc` C and mean M."""
        whitening = self._compute_mean_power(-0.5)
        # A lower bound for any correlation matrix, so it affects only indefinite input.
        min_eigenvalue = self.shrinkage / self._eigendecomposition[0][-1]

        def compute_log(eigenvalues: Tensor) -> Tensor:
            return eigenvalues.maximum(min_eigenvalue).log()

        def embed_chunk(chunk: Tensor) -> Tensor:
            whitened = whitening @ self.impute(chunk) @ whitening
            return matrix_to_vector(apply_to_eigenvalues(whitened, compute_log))

        return apply_in_chunks(embed_chunk, fc)

    def impute(self, fc: Tensor) -> Tensor:
        """Return shrunk `fc`, giving a missing region its conditional distribution in the mean.

        Imputing each edge with its mean would not give a positive definite matrix.
        """
        shrunk = self._shrink(torch.where(fc.isnan(), self.mean, fc))
        missing_mask = find_missing_regions(fc)
        incomplete = missing_mask.any(1)
        missing = torch.diag_embed(missing_mask[incomplete].to(fc.dtype))
        observed = torch.eye(fc.shape[-1], device=fc.device) - missing
        precision = self._compute_mean_power(-1)
        residual_covariance = torch.linalg.inv(missing @ precision @ missing + observed) - observed
        regression = observed - residual_covariance @ precision @ observed
        shrunk[incomplete] = regression @ shrunk[incomplete] @ regression.mT + residual_covariance
        return shrunk

    def _compute_mean_power(self, exponent: float) -> Tensor:
        eigenvalues, eigenvectors = self._eigendecomposition
        return (eigenvectors * eigenvalues**exponent) @ eigenvectors.T

    @cached_property
    def _eigendecomposition(self) -> tuple[Tensor, Tensor]:
        eigenvalues, eigenvectors = torch.linalg.eigh(self._shrink(self.mean))
        return eigenvalues.clamp(self.shrinkage), eigenvectors

    def _shrink(self, fc: Tensor) -> Tensor:
        return fc.lerp(torch.eye(fc.shape[-1], device=fc.device), self.shrinkage)
