"""The linear path from FC to each participant's residual from the mean SC."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bids_app.models.dsbgm.features import Blocks
from bids_app.models.matrices import (
    apply_in_chunks,
    compute_low_rank_approximation,
    matrix_to_vector,
    vector_to_matrix,
)
from bids_app.models.ridge import STORAGE_DTYPE, Ridge, fit_ridge, solve_dual
from bids_app.models.scans import Scan, compute_participant_weights, subsample_scans

# The regional ridges store a kernel and a matrix for each scan, so they are fitted on a subsample.
MAX_REGIONAL_SCANS = 500
MAX_REGIONAL_VALUES = 2**26
REGIONAL_PENALTY = 4.0
REGIONAL_RANK = 10  # components of a region's row of FC; a higher rank predicted SC worse
SELF_KERNEL_WEIGHT = 0.2  # of a region's own kernel; its neighbors' kernels have the remainder
NEIGHBOR_EXPONENT = 2  # of the mean log SC, which emphasizes the strongest connections
BLEND_DAMPING = 1e-5  # of the target's sum of squares; with two participants, terms are near 0
STD_OFFSET = 0.4  # of the RMS standard deviation, so that sparse edges do not get large z-scores


@dataclass(frozen=True)
class SCResidualRegressor:
    """A blend of two ridge predictions: each raw, smoothed over neighbors, and scaled by mean SC.

    The global ridge uses all of tangent-space FC. The regional ridges predict one row of SC each,
    from the leading components of the FC rows of that region and its neighbors. `mean_sc` and
    `sc_std` are (n_edges,); `training_rows` and `dual_coefficients` are (n_regions, n_scans,
    n_regions).
    """

    block_name: str
    mean_sc: Tensor
    sc_std: Tensor
    neighbor_weights: Tensor
    global_ridge: Ridge
    training_rows: Tensor
    dual_coefficients: Tensor
    blend_weights: Tensor

    @classmethod
    def fit(
        cls, blocks: Blocks, mean_sc: Tensor, residuals: Tensor, scans: Sequence[Scan]
    ) -> "SCResidualRegressor":
        """Fit `residuals`, (n_scans, n_edges)."""
        names = list(blocks)
        global_fit = fit_ridge([blocks[name] for name in names], residuals, scans)
        block_name = names[global_fit.block_indices[0]]

        max_scans = min(MAX_REGIONAL_SCANS, MAX_REGIONAL_VALUES // len(mean_sc) // 2)
        indices, subsample = subsample_scans(scans, max_scans)
        strength = vector_to_matrix(mean_sc) ** NEIGHBOR_EXPONENT
        neighbor_weights = strength / strength.sum(1, keepdim=True).clamp(1e-20)
        rows = _edges_to_rows(blocks[block_name][indices])
        rows = compute_low_rank_approximation(rows, REGIONAL_RANK)
        dual, held_out = solve_dual(
            _compute_kernels(rows, rows, neighbor_weights),
            _edges_to_rows(residuals[indices]),
            subsample,
            REGIONAL_PENALTY,
        )
        rows, dual = rows.to(STORAGE_DTYPE), dual.to(STORAGE_DTYPE)
        sc_std, no_blend = residuals.std(0), mean_sc.new_empty(0)
        model = cls(
            block_name, mean_sc, sc_std, neighbor_weights, global_fit.ridge, rows, dual, no_blend
        )

        variables = torch.stack(
            [global_fit.held_out[indices], _rows_to_edges(held_out), residuals[indices]], 1
        )
        weights = mean_sc.new_tensor(compute_participant_weights(subsample))
        moments = apply_in_chunks(model._compute_moments, variables)
        return replace(model, blend_weights=_solve_blend(torch.tensordot(weights, moments, 1)))

    def __call__(self, blocks: Blocks) -> Tensor:
        """Predict residuals, (n_scans, n_edges)."""
        features = blocks[self.block_name]
        predictions = [self.global_ridge(features), self._predict_regional(features)]
        return apply_in_chunks(self._blend, torch.stack(predictions, 1))

    def _predict_regional(self, features: Tensor) -> Tensor:
        rows, dual = self.training_rows.to(features), self.dual_coefficients.to(features)

        def predict_chunk(chunk: Tensor) -> Tensor:
            kernels = _compute_kernels(_edges_to_rows(chunk), rows, self.neighbor_weights)
            return _rows_to_edges(kernels @ dual)

        return apply_in_chunks(predict_chunk, features)

    def _compute_moments(self, variables: Tensor) -> Tensor:
        """Return each scan's cross-products of the blend terms and, last, the true residuals."""
        terms = self._compute_blend_terms(variables[:, :2])
        columns = torch.cat([terms, variables[None, :, 2]]).transpose(0, 1)
        return columns @ columns.mT

    def _blend(self, predictions: Tensor) -> Tensor:
        return torch.tensordot(self.blend_weights, self._compute_blend_terms(predictions), 1)

    def _compute_blend_terms(self, predictions: Tensor) -> Tensor:
        """Expand `predictions`, (n_scans, 2, n_edges), to (6, n_scans, n_edges)."""
        raw = predictions.transpose(0, 1).contiguous()
        offset = STD_OFFSET * self.sc_std.square().mean().sqrt().clamp(1e-20)
        smoothed = self.neighbor_weights @ vector_to_matrix(raw / (self.sc_std + offset))
        symmetrized = matrix_to_vector(smoothed + smoothed.mT) * self.sc_std
        return torch.cat([raw, symmetrized, raw * self.mean_sc])


def _edges_to_rows(edges: Tensor) -> Tensor:
    return vector_to_matrix(edges).transpose(0, 1).contiguous()


def _rows_to_edges(rows: Tensor) -> Tensor:
    matrices = rows.transpose(0, 1)
    return matrix_to_vector(matrices + matrices.mT) / 2


def _compute_kernels(rows: Tensor, training_rows: Tensor, neighbor_weights: Tensor) -> Tensor:
    """Return each region's kernel, (n_regions, n_scans, n_training_scans)."""
    variances = training_rows.square().sum(2).mean(1).clamp(1e-8)
    kernels = rows @ training_rows.mT / variances[:, None, None]
    return torch.tensordot(neighbor_weights, kernels, 1).lerp(kernels, SELF_KERNEL_WEIGHT)


def _solve_blend(moments: Tensor) -> Tensor:
    """Regress the last variable on the others, given the matrix of their cross-products."""
    gram = moments[:-1, :-1].double()
    gram.diagonal().add_(BLEND_DAMPING * moments[-1, -1] + 1e-20)
    return torch.linalg.solve(gram, moments[:-1, -1].double()).to(moments)
