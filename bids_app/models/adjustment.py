"""Centering, imputation and covariate regression, fitted on the training scans."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from bids_app.device import compute_batch_size
from bids_app.errors import UnusableDataError
from bids_app.models.scans import Scan, compute_participant_weights

CENTERING_TOLERANCE = 1e-10  # relative to its mean, the rounding error of a constant covariate
# No training participant has a leverage above 1. Far above it, the slopes' estimation error
# dominates the correction, as for a new site whose scans are much longer than any in training.
MAX_LEVERAGE = 4.0


@dataclass(frozen=True)
class CovariateResidualizer:
    """The training mean of some features, (...), and their slopes on covariates, (covariates, ...).

    Calling it returns the residuals. Missing features and covariates are imputed by their mean.
    `precision` is the pseudo-inverse of the covariates' weighted Gram matrix, which gives a scan's
    leverage. Models saved by 0.2.1 and earlier have none, and extrapolate without a limit.
    """

    mean: Tensor
    slopes: Tensor
    covariate_mean: Tensor
    precision: Tensor | None = None

    @classmethod
    def fit(cls, features: Tensor, scans: Sequence[Scan]) -> "CovariateResidualizer":
        """Fit by weighted least squares, with a total weight of 1 for each participant.

        Parameters
        ----------
        features : Tensor of shape (n_scans, ...)
            NaN marks a missing value.
        scans : sequence of Scan
            The training scans, with the `covariates` from `evaluation.covariates`, if any.

        Returns
        -------
        CovariateResidualizer
        """
        mean = compute_participant_mean(features, scans)
        covariates = _stack_covariates(scans)
        covariate_mean = compute_participant_mean(covariates, scans)
        root_weights = covariates.new_tensor(compute_participant_weights(scans)).sqrt()
        design = (covariates - covariate_mean).nan_to_num() * root_weights[:, None]
        design *= design.norm(dim=0) > CENTERING_TOLERANCE * covariate_mean.abs()
        inverse = torch.linalg.pinv(design, rtol=CENTERING_TOLERANCE)
        regression = (inverse * root_weights).to(features)
        slopes = sum_over_scans(regression, features, lambda chunk: (chunk - mean).nan_to_num_())
        return cls(mean, slopes, covariate_mean, inverse @ inverse.T)

    def __call__(self, features: Tensor, scans: Sequence[Scan]) -> Tensor:
        """Return the residuals of `features`, (scans, ...)."""
        residuals = (features - self.mean).contiguous()
        if len(self.slopes):
            covariates = _stack_covariates(scans)
            if covariates.shape[1] != len(self.slopes):
                raise UnusableDataError(
                    f"The model was trained with {len(self.slopes)} covariate columns, but these "
                    f"scans have {covariates.shape[1]}. Give them the same covariates."
                )
            design = (covariates - self.covariate_mean.cpu()).nan_to_num()
            if self.precision is not None:
                leverage = (design @ self.precision.cpu() * design).sum(1, keepdim=True)
                design /= (leverage / MAX_LEVERAGE).clamp(min=1)
            flat_slopes = self.slopes.reshape(len(self.slopes), -1)
            residuals.view(len(scans), -1).addmm_(design.to(features), flat_slopes, alpha=-1)
        return residuals.nan_to_num_()


def compute_participant_mean(values: Tensor, scans: Sequence[Scan]) -> Tensor:
    """Average (scans, ...) values with equal participant weights, omitting NaN; 0 if all are."""
    weights = values.new_tensor(compute_participant_weights(scans))
    total_weights = sum_over_scans(weights, values, lambda chunk: (~chunk.isnan()).to(chunk.dtype))
    return (sum_over_scans(weights, values, torch.nan_to_num) / total_weights).nan_to_num()


def sum_over_scans(weights: Tensor, values: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Return `weights`, (..., scans), times the elementwise `function` of `values`, (scans, ...).

    Chunks keep the temporaries in the CPU cache; allocating them whole costs more than the sum.
    """
    chunk_size = compute_batch_size(values[0].numel(), values.device)
    chunks = zip(weights.split(chunk_size, -1), values.split(chunk_size), strict=True)
    terms = (torch.tensordot(factors, function(chunk), 1) for factors, chunk in chunks)
    return reduce(Tensor.add_, terms)


def _stack_covariates(scans: Sequence[Scan]) -> Tensor:
    rows = [() if scan.covariates is None else scan.covariates for scan in scans]
    return torch.from_numpy(np.array(rows, float))
