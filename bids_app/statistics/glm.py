"""The mass-univariate linear model with Freedman-Lane permutations (Winkler et al., 2014)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from scipy import special, stats

from bids_app.device import compute_batch_size
from bids_app.statistics.contrasts import (
    Contrast,
    build_contrasts,
    index_observations,
    permute_observations,
)
from bids_app.statistics.design import Design
from bids_app.statistics.estimation import (
    ContrastFit,
    compute_critical_t,
    compute_detectable_effect,
    fit_contrast,
    project_contrast,
    summarize_fit,
)
from bids_app.statistics.heteroscedasticity import draw_sign_flips
from bids_app.statistics.linalg import average_within
from bids_app.statistics.nbs import SCORE_WEIGHTS, compute_maximum_scores, enhance_edges
from bids_app.statistics.permutations import ALPHA

PERMUTATION_BATCH_SIZE = 100
TIE_TOLERANCE = 1e-4  # relative; a permuted statistic this close to the observed one counts
PERMUTATION, SIGN_FLIP = "permutation", "sign_flip"
MIN_VARIANCE = 1e-6  # of residuals with unit norm: the rounding error of float32
RESULT_COLUMNS = [
    "target_class",
    "moderator_class",
    "test",
    "feature",
    "estimate",
    "ci_low",
    "ci_high",
    "effect_size",
    "effect_size_low",
    "effect_size_high",
    "t",
    "f",
    "df",
    "p",
    "p_fdr",
    "p_fwe",
    "p_nbs",
    "detectable_effect",
    "detectable_effect_fwe",
    "participant_count",
    "variance_inflation",
    "resampling",
]


@dataclass(frozen=True)
class GLMResult:
    """A table with `RESULT_COLUMNS`, and a row for each contrast and feature.

    `test` is "F" for an omnibus test, whose rows come first, and "t" otherwise. `feature` is the
    column index. `effect_size` is Cohen's d for classes (of the change, within participants), the
    partial correlation for a slope, and partial eta squared for F. `detectable_effect` is the
    effect size with 80% power at p <= 0.05, and `detectable_effect_fwe` at p_fwe <= 0.05.
    `variance_inflation` is 1 unless the tests are corrected for heteroscedasticity. `resampling`
    is "permutation", or with heteroscedasticity "sign_flip": the null of `p_fwe` and `p_nbs`.
    Corrections cover all features of the F-test, and all features of all t-tests together. If
    `permutation_count` is 0, `skip_reason` says why `p_fwe` and `p_nbs` are NaN.
    """

    table: pd.DataFrame
    permutation_count: int
    skip_reason: str | None


def fit_glm(
    features: np.ndarray,
    design: Design,
    permutation_count: int = 1000,
    seed: int = 0,
    *,
    edges: tuple[np.ndarray, np.ndarray] | None = None,
    one_vs_rest: bool = False,
    device: torch.device | str = "cpu",
) -> GLMResult:
    """Test the design's term on each feature.

    Parameters
    ----------
    features : ndarray of shape (samples, features)
        A value that is not finite excludes that sample from that feature alone.
    design : Design
        From `build_design`.
    permutation_count : int
        Number of permutations for the family-wise p-values.
    seed : int
        Seed of the permutations.
    edges : tuple of two ndarrays of shape (features,), optional
        The region indices that each feature connects. If given, `p_nbs` is the family-wise
        p-value of the threshold-free network-based statistic, combined over `nbs.EXPONENTS`.
    one_vs_rest : bool
        With over two classes, test each against all others, and not against the first.
    device : torch.device or str
        Where the permuted statistics are computed.

    Returns
    -------
    GLMResult

    Examples
    --------
    >>> from bids_app.statistics.design import build_design
    >>> group = np.arange(40) % 2
    >>> features = np.random.default_rng(0).normal(size=(40, 3)) + np.outer(group, [3, 0, 0])
    >>> result = fit_glm(features, build_design(np.array(["control", "patient"])[group]))
    >>> (result.table["p_fwe"] < 0.01).tolist()
    [True, False, False]
    """
    if features.ndim != 2 or len(features) != len(design.target):
        raise ValueError(
            f"features has shape {features.shape}; expected ({len(design.target)}, features)."
        )
    values = average_within(features, index_observations(design))
    permutations = permute_observations(design, permutation_count, seed)
    contrasts, tables = build_contrasts(design, one_vs_rest=one_vs_rest), []
    for is_omnibus in (True, False):
        if family := [contrast for contrast in contrasts if contrast.is_omnibus == is_omnibus]:
            tables.append(_test_family(values, family, permutations.indices, seed, edges, device))
    table = pd.concat(tables, ignore_index=True).reindex(columns=RESULT_COLUMNS)
    return GLMResult(table, len(permutations.indices), permutations.skip_reason)


def adjust_fdr(p_values: np.ndarray) -> np.ndarray:
    """Return Benjamini-Hochberg adjusted p-values. NaN does not count as a test."""
    adjusted, tested_mask = np.full(len(p_values), np.nan), np.isfinite(p_values)
    adjusted[tested_mask] = stats.false_discovery_control(p_values[tested_mask])
    return adjusted


def compute_permutation_p(
    observed: np.ndarray, null_maxima: np.ndarray, tolerance: float = TIE_TOLERANCE
) -> np.ndarray:
    """Return the fraction of permutations, the identity included, that reach each statistic."""
    smaller_counts = np.searchsorted(np.sort(null_maxima), observed * (1 - tolerance))
    return (1 + len(null_maxima) - smaller_counts) / (1 + len(null_maxima))


def combine_permutation_p(
    observed: np.ndarray, null_maxima: np.ndarray, weights: Sequence[float]
) -> np.ndarray:
    """Return family-wise p-values for the smallest p / weight of several scores (Tippett's method).

    `observed` has shape (scores, features), `null_maxima` (scores, permutations), and `weights`
    (scores,).
    """
    observed_p = [compute_permutation_p(*pair) for pair in zip(observed, null_maxima, strict=True)]
    maxima = np.column_stack([observed.max(axis=1), null_maxima])
    null_p = stats.rankdata(-maxima, "max", axis=1)[:, 1:] / maxima.shape[1]
    observed_score, null_scores = (
        np.max(np.array(weights)[:, None] / p, axis=0) for p in (observed_p, null_p)
    )
    return compute_permutation_p(observed_score, null_scores, 1e-9)


def _iterate_resampled_z(
    fit: ContrastFit,
    contrast: Contrast,
    indices: np.ndarray,
    weights: np.ndarray,
    device: torch.device | str,
) -> Iterator[np.ndarray]:
    """Yield the statistic (permutations, features) for successive batches of rows of `indices`.

    Permuting the rows of the model's basis is equivalent to permuting the null residuals by the
    inverse permutation; `weights`, which broadcast to `indices`, multiply the residuals. The tested
    sum of squares is divided by its variance under the features' missingness and group variances.
    The resulting t is mapped to z by Wallace's (1959) approximation, so that features with
    different degrees of freedom are comparable.
    """
    projection = project_contrast(contrast, np.arange(len(fit.residuals)))
    rank = projection.tested.shape[1]
    basis = np.hstack([projection.tested, projection.nuisance])
    basis_tensor = torch.tensor(basis, dtype=torch.float32, device=device)
    residuals = torch.as_tensor(fit.residuals, device=device)
    variances = None if fit.variances is None else torch.as_tensor(fit.variances, device=device)
    df = torch.tensor(
        np.nan_to_num(fit.table["residual_df"], nan=1), dtype=torch.float32, device=device
    )
    chunk_size = compute_batch_size(PERMUTATION_BATCH_SIZE * basis.shape[1], device)

    index_batches, weight_batches = (
        torch.tensor(array, device=device).split(PERMUTATION_BATCH_SIZE)
        for array in np.broadcast_arrays(indices, weights)
    )
    for batch, batch_weights in zip(index_batches, weight_batches, strict=True):
        permuted_basis = basis_tensor[batch].permute(2, 0, 1).contiguous()
        tested_weights = permuted_basis[:rank].square()
        permuted_basis *= batch_weights
        z = residuals.new_empty(len(batch), residuals.shape[1])
        for start in range(0, residuals.shape[1], chunk_size):
            chunk = slice(start, start + chunk_size)
            coordinates = permuted_basis @ residuals[:, chunk]
            signs = coordinates[0].sign() if rank == 1 and not contrast.is_omnibus else 1
            squares = coordinates.square_()
            residual_ss = (1 - squares.sum(dim=0)).clamp_(min=MIN_VARIANCE)
            if variances is not None:
                squares[:rank] /= (tested_weights @ variances[:, chunk]).clamp_(min=MIN_VARIANCE)
            ratio = squares[:rank].sum(dim=0).div_(residual_ss)
            z[:, chunk] = ratio.log1p_().mul_(df[chunk] - 0.5).sqrt_().mul_(signs)
        yield z.cpu().numpy()


def _score_permutations(
    fit: ContrastFit,
    contrast: Contrast,
    indices: np.ndarray,
    seed: int,
    edges: tuple[np.ndarray, np.ndarray] | None,
    device: torch.device | str,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the observed scores (scores, features) and their maxima (scores, permutations).

    The first score is the absolute z; with `edges`, the TFNBS scores follow. If the variances
    require it, as many sign flips replace the permutations.
    """
    identity = np.arange(indices.shape[1], dtype=indices.dtype)[None]
    weights = np.ones(1, np.float32)
    (z,) = next(_iterate_resampled_z(fit, contrast, identity, weights, device))
    if fit.requires_sign_flips:
        nuisance = project_contrast(contrast, identity[0]).nuisance
        indices, weights = identity, draw_sign_flips(contrast, nuisance, len(indices), seed)
    observed = np.vstack([np.abs(z), *(enhance_edges(z, edges) if edges else ())])
    maxima = [
        np.vstack([np.abs(z).max(axis=1), *(compute_maximum_scores(z, edges) if edges else ())])
        for z in _iterate_resampled_z(fit, contrast, indices, weights, device)
    ]
    return observed, np.hstack(maxima)


def _test_family(
    values: np.ndarray,
    contrasts: list[Contrast],
    indices: np.ndarray,
    seed: int,
    edges: tuple[np.ndarray, np.ndarray] | None,
    device: torch.device | str,
) -> pd.DataFrame:
    """Test contrasts whose p-values are corrected together."""
    fit_tables, tables, scores = [], [], []
    for contrast in contrasts:
        fit = fit_contrast(values, contrast)
        fit_tables.append(fit.table)
        columns: dict[str, object] = {
            **summarize_fit(fit.table, contrast),
            "target_class": contrast.target_class,
            "moderator_class": contrast.moderator_class,
            "test": "F" if contrast.is_omnibus else "t",
            "feature": np.arange(values.shape[1]),
            "variance_inflation": fit.variance_inflation,
        }
        if len(indices) and values.size:
            scores.append(_score_permutations(fit, contrast, indices, seed, edges, device))
            columns["resampling"] = SIGN_FLIP if fit.requires_sign_flips else PERMUTATION
        tables.append(pd.DataFrame(columns))
    table = pd.concat(tables, ignore_index=True)
    table["p_fdr"] = adjust_fdr(table["p"].to_numpy())
    if not scores:
        return table

    observed = np.hstack([contrast_scores for contrast_scores, _ in scores])
    null_maxima = np.max([maxima for _, maxima in scores], axis=0)
    untested_mask = table["p"].isna()
    table["p_fwe"] = np.where(
        untested_mask, np.nan, compute_permutation_p(observed[0], null_maxima[0])
    )
    if edges:
        p_values = combine_permutation_p(observed[1:], null_maxima[1:], SCORE_WEIGHTS)
        table["p_nbs"] = np.where(untested_mask, np.nan, p_values)
    if not contrasts[0].is_omnibus:
        feature_alpha = 2 * special.ndtr(-np.quantile(null_maxima[0], 1 - ALPHA))
        critical_t = compute_critical_t(table["df"].to_numpy(), feature_alpha)
        table["detectable_effect_fwe"] = compute_detectable_effect(
            np.concatenate(fit_tables), contrasts[0], critical_t
        )
    return table
