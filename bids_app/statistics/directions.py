"""Family-wise test of a cohort's directions against surrogates, between regions and networks."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats

from bids_app.device import compute_batch_size
from bids_app.models.bebop.pooling import PooledDirections
from bids_app.statistics.glm import compute_permutation_p
from bids_app.statistics.linalg import sum_within
from bids_app.statistics.permutations import MIN_PERMUTATION_COUNT, encode_labels
from bids_app.statistics.regional_bias import estimate_asymmetry_probability

PRIOR_VARIANCES = np.r_[0, 2.0 ** np.arange(-1, 9)]  # of a pair's expected z; the first is the null
NULL_PSEUDOCOUNT = 3  # keeps the prior conservative where there are few pairs
EM_ITERATIONS = 200
MIN_ASYMMETRY_PROBABILITY = 0.8  # in symmetric simulations, the largest is usually near 0
MIN_BLOCK_COUNT = 6  # the smallest two-sided p-value of n blocks is 2 / 2**n


@dataclass(frozen=True)
class DirectionResult:
    """A table of the pairs of regions and one of the pairs of networks, sorted by `p_fwe`.

    The columns are `from`, `to`, `direction`, `surrogate_direction`, `excess`, `p_fwe` and
    `confidence`.

    Each pair has one row, oriented so that `excess` is not negative. `p_fwe` is 1 for regions that
    are not connected, and for a direction that a difference between the regions can explain.
    `confidence` is the probability that the orientation is correct.
    If no test is possible, `p_fwe` is NaN and `skip_reason` says why.
    """

    regions: pd.DataFrame
    networks: pd.DataFrame
    connected_pair_count: int
    skip_reason: str | None


def infer_directions(
    pooled: PooledDirections,
    names: list[str],
    networks: pd.Series | None = None,
    families: np.ndarray | None = None,
    permutation_count: int = 1000,
    seed: int = 0,
    required_signs: np.ndarray | None = None,
) -> DirectionResult:
    """Test the excess of each direction over its surrogates, by flipping participants' signs.

    An arrow's statistic is the smaller of those of its excess and of its bound under unequal
    noise. One maximum statistic corrects for the pairs of regions and of networks together. An
    arrow is withheld unless it probably exceeds the bias from unequal regional input strengths.

    Parameters
    ----------
    pooled : PooledDirections
        From `pool_directions`.
    names : list of str
        The name of each region.
    networks : Series of shape (n_regions,), optional
        The network of each region, or NaN. A pair of networks averages its connected pairs.
    families : ndarray of shape (n_participants,), optional
        Labels of related participants, whose signs are flipped together.
    permutation_count : int, default=1000
        Number of random sign flips.
    seed : int, default=0
        Seed of the sign flips.
    required_signs : ndarray of shape (n_regions, n_regions), optional
        A second estimate of direction. An arrow with the opposite sign is withheld.

    Returns
    -------
    DirectionResult
    """
    scores = np.array([pooled.excess, pooled.lower_excess, pooled.upper_excess])
    if families is not None:
        scores = np.array([sum_within(values, encode_labels(families)) for values in scores])
    means = np.array([pooled.direction, pooled.surrogate_direction])
    network_table, network_scores, averaging = _average_networks(
        means, scores, pooled.pairs, networks
    )
    all_excess = np.hstack([scores[0], network_scores[0]])
    skip_reason = _get_skip_reason(len(all_excess), permutation_count)
    null_maxima = (
        None if skip_reason else compute_sign_flip_maxima(all_excess, permutation_count, seed)
    )

    probability = estimate_asymmetry_probability(pooled, scores[0], averaging)
    if required_signs is not None:
        pair_signs = np.nan_to_num(required_signs[pooled.pairs])
        probability *= np.r_[pair_signs, pair_signs @ averaging] * all_excess.sum(axis=0) >= 0
    region_probability, network_probability = np.split(probability, [scores.shape[2]])

    rows, columns = np.nonzero(np.triu(np.isfinite(pooled.direction), 1))
    region_table = _build_table(np.array(names, object), rows, columns, means[:, rows, columns])
    results = np.zeros((2, len(names), len(names)))
    results[:, *pooled.pairs] = _score_pairs(scores, region_probability)
    return DirectionResult(
        _finalize_table(region_table, results[:, rows, columns], null_maxima),
        _finalize_table(
            network_table, _score_pairs(network_scores, network_probability), null_maxima
        ),
        scores.shape[2],
        skip_reason,
    )


def normalize_scores(scores: np.ndarray) -> np.ndarray:
    """Scale each column of (..., n_blocks, n_features) to unit norm; its sum is then a z-score."""
    return scores / np.maximum(np.linalg.norm(scores, axis=-2, keepdims=True), 1e-12)


def compute_sign_flip_maxima(scores: np.ndarray, permutation_count: int, seed: int) -> np.ndarray:
    """Return the largest absolute z of `scores`, (n_blocks, n_features), under each sign flip.

    The z-score is a monotonic function of the one-sample t statistic.
    """
    normalized = normalize_scores(scores)
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], (permutation_count, len(scores)))
    size = compute_batch_size(max(1, scores.shape[1]), "cpu")
    batches = np.split(signs, range(size, permutation_count, size))
    return np.concatenate([np.abs(batch @ normalized).max(axis=1, initial=0) for batch in batches])


def estimate_sign_confidence(z: np.ndarray) -> np.ndarray:
    """Return the posterior probability that the effect has the sign of `z`; 0.5 for no effect.

    The prior is a scale mixture of normal distributions, fitted to all of `z` (Stephens, 2017).
    """
    log_density = stats.norm.logpdf(z[:, None], scale=np.sqrt(1 + PRIOR_VARIANCES))
    likelihood = special.softmax(log_density, axis=1)
    counts = np.ones(len(PRIOR_VARIANCES))
    for _ in range(EM_ITERATIONS):
        responsibilities = likelihood * counts / (likelihood @ counts)[:, None]
        counts = responsibilities.sum(axis=0)
        counts[0] += NULL_PSEUDOCOUNT
    shrinkage = np.sqrt(PRIOR_VARIANCES / (1 + PRIOR_VARIANCES))
    return (responsibilities * special.ndtr(np.abs(z)[:, None] * shrinkage)).sum(axis=1)


def _get_skip_reason(block_count: int, permutation_count: int) -> str | None:
    if block_count < MIN_BLOCK_COUNT:
        return (
            f"The test requires at least {MIN_BLOCK_COUNT} independent participants; "
            f"there are {block_count}."
        )
    if permutation_count < MIN_PERMUTATION_COUNT - 1:
        return (
            f"The test requires at least {MIN_PERMUTATION_COUNT - 1} permutations; "
            f"{permutation_count} were requested."
        )
    return None


def _score_pairs(scores: np.ndarray, asymmetry_probability: np.ndarray) -> np.ndarray:
    """Return each pair's z after allowing for regional biases, and its confidence less 0.5."""
    z, lower_z, upper_z = normalize_scores(scores).sum(axis=1)
    magnitude = np.minimum(np.abs(z), np.where(z > 0, lower_z, -upper_z)).clip(min=0)
    confidence_gain = np.minimum(
        estimate_sign_confidence(magnitude) - 0.5, asymmetry_probability / 2
    )
    return np.array(
        [magnitude * (asymmetry_probability >= MIN_ASYMMETRY_PROBABILITY), confidence_gain]
    )


def _average_networks(
    means: np.ndarray,
    scores: np.ndarray,
    pairs: tuple[np.ndarray, np.ndarray],
    networks: pd.Series | None,
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return the table and the scores of the pairs of networks that connected regions join.

    The third result, (n_pairs, n_network_pairs), has the signed weights of their means.
    """
    codes, names = pd.factorize(
        pd.Series([None] * means.shape[1]) if networks is None else networks
    )
    endpoints = codes[np.column_stack(pairs)]
    between_mask = (endpoints >= 0).all(axis=1) & (endpoints[:, 0] != endpoints[:, 1])
    reversed_mask = endpoints[:, 0] > endpoints[:, 1]
    endpoints = np.sort(endpoints, axis=1)
    network_pairs = np.unique(endpoints[between_mask], axis=0)
    membership = (endpoints[:, None] == network_pairs).all(axis=2)
    averaging = np.where(reversed_mask, -1, 1)[:, None] * membership / membership.sum(axis=0)
    oriented = np.where(reversed_mask, scores[[0, 2, 1]], scores)  # negation swaps the bounds
    rows, columns = network_pairs.T
    table = _build_table(names.to_numpy(object), rows, columns, means[:, *pairs] @ averaging)
    return table, oriented @ averaging, averaging


def _build_table(
    names: np.ndarray, rows: np.ndarray, columns: np.ndarray, means: np.ndarray
) -> pd.DataFrame:
    """Tabulate the real and surrogate `means`, (2, n_pairs), with a nonnegative excess."""
    forward_mask = means[0] >= means[1]
    direction, surrogate_direction = np.where(forward_mask, means, -means)
    return pd.DataFrame(
        {
            "from": names[np.where(forward_mask, rows, columns)],
            "to": names[np.where(forward_mask, columns, rows)],
            "direction": direction,
            "surrogate_direction": surrogate_direction,
            "excess": direction - surrogate_direction,
        }
    )


def _finalize_table(
    table: pd.DataFrame, results: np.ndarray, null_maxima: np.ndarray | None
) -> pd.DataFrame:
    z, confidence_gain = results
    p_values = np.nan if null_maxima is None else compute_permutation_p(z, null_maxima)
    table = table.assign(p_fwe=p_values, confidence=0.5 + confidence_gain)
    return table.iloc[np.argsort(-z, kind="stable")].reset_index(drop=True)
