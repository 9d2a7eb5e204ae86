"""Least-squares estimates, robust standard errors and effect sizes for one contrast.

Coefficients are those of ordinary least squares on each feature's finite observations. Their
covariance is a sandwich estimate with one variance for each variance group and Satterthwaite's
degrees of freedom, which is Student's test if there is one group. With clusters it is the
leave-one-cluster-out jackknife (MacKinnon et al., 2023).
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.recfunctions import unstructured_to_structured
from scipy import special

from bids_app.device import compute_batch_size
from bids_app.statistics.contrasts import Contrast
from bids_app.statistics.heteroscedasticity import estimate_variance_inflation
from bids_app.statistics.linalg import (
    RANK_TOLERANCE,
    center_within,
    compute_basis,
    multiply_columns,
    sum_within,
)
from bids_app.statistics.permutations import ALPHA

POWER = 0.8
CONSTANT_TOLERANCE = 1e-6  # relative to a feature's norm: the precision of float32 input
FIT_COLUMNS = [
    "estimate",
    "standard_error",
    "statistic",
    "df_numerator",
    "df",
    "residual_df",
    "residual_sd",
    "slope_unit",
    "variance_explained",
    "participant_count",
]


@dataclass(frozen=True)
class Projection:
    """Orthonormal bases of a contrast on a subset of its observations, net of the intercepts.

    `tested` is orthogonal to `nuisance`. `null_df` is 1 minus each observation's leverage in the
    model without the tested term. `tested_scale` converts a single tested column's coordinate
    into its coefficient.
    """

    rows: np.ndarray
    nuisance: np.ndarray
    tested: np.ndarray
    null_df: np.ndarray
    tested_scale: float


@dataclass(frozen=True)
class ContrastFit:
    """The estimates of a contrast, and the residuals of its null model.

    `table` is a record of `FIT_COLUMNS` for each feature, NaN if it cannot be tested. `residuals`
    (observations, features) have unit norm and are 0 where missing. `variances`, of that shape,
    is each observation's variance relative to the feature's: 0 where missing, None if all are 1.
    `variance_inflation` is the factor on the variances of the estimates that `table` includes.
    `requires_sign_flips` is true if unequal variances make permutations invalid.
    """

    table: np.ndarray
    residuals: np.ndarray
    variances: np.ndarray | None
    variance_inflation: float
    requires_sign_flips: bool


def project_contrast(contrast: Contrast, rows: np.ndarray) -> Projection:
    """Orthogonalize the intercepts, the nuisance terms and the tested term on `rows`."""
    groups, tested_count = contrast.intercept_groups[rows], contrast.tested.shape[1]
    tested_sd = contrast.tested.std(axis=0)
    tested_sd[tested_sd == 0] = 1
    columns = np.hstack([contrast.tested[rows] / tested_sd, contrast.nuisance[rows]])
    tested, nuisance = np.hsplit(center_within(columns, groups), [tested_count])
    nuisance = compute_basis(nuisance)
    tested = tested - nuisance @ (nuisance.T @ tested)
    basis = compute_basis(tested)
    scale = np.nan
    if basis.shape[1] == tested_count == 1:
        basis = tested / np.linalg.norm(tested)  # keeps the sign
        scale = 1 / (np.linalg.norm(tested) * tested_sd[0])
    null_df = 1 - 1 / np.bincount(groups)[groups] - np.sum(nuisance**2, axis=1)
    return Projection(rows, nuisance, basis, null_df, scale)


def iterate_complete_blocks(values: np.ndarray) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    """Yield the finite rows of each missingness pattern, and its columns in cache-sized chunks."""
    patterns = defaultdict(list)
    for column, bits in enumerate(np.packbits(np.isfinite(values), axis=0).T):
        patterns[bits.tobytes()].append(column)
    for columns in patterns.values():
        if len(rows := np.flatnonzero(np.isfinite(values[:, columns[0]]))):
            chunk_size = compute_batch_size(len(rows), "cpu")
            yield rows, np.split(np.array(columns), range(chunk_size, len(columns), chunk_size))


def fit_contrast(values: np.ndarray, contrast: Contrast) -> ContrastFit:
    """Fit a contrast to each column of `values` (observations, features), which may have NaN."""
    table = np.full((values.shape[1], len(FIT_COLUMNS)), np.nan)
    residuals = np.zeros(values.shape, np.float32)
    is_homogeneous = not contrast.variance_groups.any() and np.isfinite(values).all()
    variances = None if is_homogeneous else np.zeros(values.shape, np.float32)
    for rows, chunks in iterate_complete_blocks(values):
        projection = project_contrast(contrast, rows)
        rank = projection.tested.shape[1]
        if rank == 0 or projection.null_df.sum() - rank < 0.5:
            continue
        groups = np.unique(contrast.variance_groups[rows], return_inverse=True)[1]
        for columns in chunks:
            chunk, errors = _fit_null_model(values, columns, contrast, projection)
            table[chunk] = _test_term(errors, contrast, projection, groups)
            errors /= np.linalg.norm(errors, axis=0)
            residuals[np.ix_(rows, chunk)] = errors
            if variances is not None:
                group_variances, _ = _pool_variances(errors, projection.null_df, groups)
                scales = (projection.null_df > RANK_TOLERANCE) * projection.null_df.sum()
                variances[np.ix_(rows, chunk)] = group_variances[groups] * scales[:, None]
    projection = project_contrast(contrast, np.arange(len(values)))
    inflation = estimate_variance_inflation(
        residuals, projection.tested, projection.null_df, contrast
    )
    factor = inflation.correction if contrast.clusters is None else 1.0  # the jackknife needs none
    table[:, FIT_COLUMNS.index("standard_error")] *= np.sqrt(factor)
    table[:, FIT_COLUMNS.index("statistic")] /= factor ** (1 if contrast.is_omnibus else 0.5)
    estimates = unstructured_to_structured(table, names=FIT_COLUMNS)
    return ContrastFit(estimates, residuals, variances, factor, inflation.requires_sign_flips)


@np.errstate(divide="ignore", invalid="ignore")
def summarize_fit(table: np.ndarray, contrast: Contrast) -> dict[str, np.ndarray]:
    """Return estimates and effect sizes with 95% intervals, and parametric two-sided p-values."""
    estimate, statistic, df = table["estimate"], table["statistic"], table["df"]
    sizes = {"df": df, "participant_count": table["participant_count"]}
    if contrast.is_omnibus:
        p = special.fdtrc(table["df_numerator"], df, statistic)
        return sizes | {"effect_size": table["variance_explained"], "f": statistic, "p": p}

    critical_t, unit = compute_critical_t(df), _get_effect_unit(table, contrast)
    margin, effect = critical_t * table["standard_error"], estimate / unit
    effect_variance = (table["standard_error"] / unit) ** 2 + effect**2 / (2 * df)
    effect_margin = critical_t * np.sqrt(effect_variance)
    return sizes | {
        "estimate": estimate,
        "ci_low": estimate - margin,
        "ci_high": estimate + margin,
        "effect_size": _convert_effect(effect, contrast),
        "effect_size_low": _convert_effect(effect - effect_margin, contrast),
        "effect_size_high": _convert_effect(effect + effect_margin, contrast),
        "detectable_effect": compute_detectable_effect(table, contrast, critical_t),
        "t": statistic,
        "p": 2 * special.stdtr(df, -np.abs(statistic)),
    }


def compute_critical_t(df: np.ndarray, alpha: float = ALPHA) -> np.ndarray:
    """Return the two-sided critical value of Student's t for each entry of `df`."""
    distinct_df, inverse = np.unique(df.round(3), return_inverse=True)
    return -special.stdtrit(distinct_df, alpha / 2)[inverse]


@np.errstate(divide="ignore", invalid="ignore")
def compute_detectable_effect(
    table: np.ndarray, contrast: Contrast, critical_t: np.ndarray
) -> np.ndarray:
    """Return the effect size at which t exceeds `critical_t` with probability `POWER`.

    The noncentral t distribution is approximated as in Abramowitz and Stegun, 26.7.10.
    """
    df = table["df"]
    t_sd = np.sqrt(1 + critical_t**2 / (2 * df))
    noncentrality = critical_t * (1 - 1 / (4 * df)) + special.ndtri(POWER) * t_sd
    effect = noncentrality * table["standard_error"] / _get_effect_unit(table, contrast)
    return _convert_effect(effect, contrast)


def _get_effect_unit(table: np.ndarray, contrast: Contrast) -> np.ndarray:
    """Return the estimate that corresponds to a Cohen's d, or for a slope a Cohen's f, of 1."""
    if contrast.effect_sd_factor is not None:
        return table["residual_sd"] * contrast.effect_sd_factor
    return table["slope_unit"]


def _convert_effect(effect: np.ndarray, contrast: Contrast) -> np.ndarray:
    """Keep Cohen's d; convert Cohen's f to a partial correlation."""
    return effect if contrast.effect_sd_factor is not None else np.sin(np.arctan(effect))


def _fit_null_model(
    values: np.ndarray, columns: np.ndarray, contrast: Contrast, projection: Projection
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `columns` that the null model does not fit exactly, and their residuals."""
    features = values.take(columns, axis=1)[projection.rows].astype(float)
    errors = center_within(features, contrast.intercept_groups[projection.rows])
    errors -= projection.nuisance @ (projection.nuisance.T @ errors)
    varies = np.linalg.norm(errors, axis=0) > CONSTANT_TOLERANCE * np.linalg.norm(features, axis=0)
    return columns[varies], errors.compress(varies, axis=1)


def _pool_variances(
    errors: np.ndarray, observation_df: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the error variances (groups, features) and each group's degrees of freedom."""
    group_df = np.maximum(np.bincount(groups, observation_df), RANK_TOLERANCE)
    return sum_within(errors**2, groups) / group_df[:, None], group_df


def _test_term(
    null_errors: np.ndarray, contrast: Contrast, projection: Projection, groups: np.ndarray
) -> np.ndarray:
    """Return `FIT_COLUMNS` for each column of the null model's residuals."""
    basis, rank = projection.tested, projection.tested.shape[1]
    coordinates = basis.T @ null_errors
    errors = null_errors - basis @ coordinates
    residual_df = np.round(projection.null_df.sum() - rank)
    residual_ss, explained_ss = np.sum(errors**2, axis=0), np.sum(coordinates**2, axis=0)
    df: np.ndarray | float
    with np.errstate(divide="ignore", invalid="ignore"):
        if contrast.clusters is None:
            covariance, df = _estimate_group_covariance(errors, projection, groups)
        else:
            covariance, df = _estimate_jackknife_covariance(errors, contrast, projection)
        standard_error = np.sqrt(covariance[:, 0, 0])
        if contrast.is_omnibus:
            precision = np.linalg.pinv(covariance, hermitian=True)
            statistic = np.einsum("if,fij,jf->f", coordinates, precision, coordinates) / rank
        else:
            statistic = coordinates[0] / standard_error
    participants = contrast.participants[projection.rows]
    if contrast.within_participants:
        participants = participants[projection.null_df > RANK_TOLERANCE]
    columns = np.broadcast_arrays(
        coordinates[0] * projection.tested_scale,
        standard_error * projection.tested_scale,
        statistic,
        rank,
        df,
        residual_df,
        np.sqrt(residual_ss / residual_df),
        np.sqrt(residual_ss) * projection.tested_scale,
        explained_ss / (explained_ss + residual_ss),
        len(np.unique(participants)),
    )
    return np.column_stack(columns)


def _estimate_group_covariance(
    errors: np.ndarray, projection: Projection, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the covariance (features, rank, rank) of the coordinates, and Satterthwaite's df."""
    basis = projection.tested
    leverage = np.sum(basis**2, axis=1)
    variances, group_df = _pool_variances(errors, projection.null_df - leverage, groups)
    grams = sum_within(multiply_columns(basis, basis), groups)
    contributions = variances * np.bincount(groups, leverage)[:, None] + np.finfo(np.float32).tiny
    df = contributions.sum(axis=0) ** 2 / np.sum(contributions**2 / group_df[:, None], axis=0)
    return (variances.T @ grams).reshape(-1, basis.shape[1], basis.shape[1]), df


def _estimate_jackknife_covariance(
    errors: np.ndarray, contrast: Contrast, projection: Projection
) -> tuple[np.ndarray, float]:
    """Return the covariance of the coordinates, scaled for Hotelling's F, and its df."""
    rank = projection.tested.shape[1]
    assert contrast.clusters is not None
    clusters = contrast.clusters[projection.rows]
    basis = np.hstack([projection.tested, projection.nuisance])
    if not contrast.within_participants:  # omitting a cluster also changes its site's intercept
        sites = contrast.intercept_groups[projection.rows]
        indicators = sites[:, None] == np.unique(sites)
        basis = np.hstack([basis, indicators / np.sqrt(indicators.sum(axis=0))])
    cluster_count = len(np.unique(clusters[projection.null_df > RANK_TOLERANCE]))
    identity = np.eye(basis.shape[1])
    grams = sum_within(multiply_columns(basis, basis), clusters).reshape(-1, *identity.shape)
    inverses = np.linalg.inv((1 + RANK_TOLERANCE) * identity - grams)[:, :rank]
    influence = np.einsum("nij,nj->in", inverses[clusters], basis)
    changes = np.stack([sum_within(weights[:, None] * errors, clusters) for weights in influence])
    df = max(cluster_count - rank, 1)
    scale = (cluster_count - 1) ** 2 / (cluster_count * df)
    covariance = scale * np.einsum("igf,jgf->fij", changes, changes)
    return covariance, df if cluster_count > rank else np.nan
