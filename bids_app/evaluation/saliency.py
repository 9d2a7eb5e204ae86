"""Ranking and testing of regions by their out-of-fold saliency."""

import numpy as np
import pandas as pd

from bids_app.evaluation.chance import ChanceTest, compute_p_values
from bids_app.evaluation.metrics import compute_weighted_mean
from bids_app.evaluation.scores import Evaluation
from bids_app.statistics.permutations import ALPHA

TOP_REGION_COUNT = 10  # the number that the DSBGM paper lists for each class


def rank_regions(
    evaluation: Evaluation,
    saliency: np.ndarray,
    chance_test: ChanceTest | None = None,
    beats_chance: bool = False,
) -> pd.DataFrame:
    """Rank the regions by their saliency, for each class.

    Parameters
    ----------
    evaluation : Evaluation
    saliency : ndarray of shape (n_repeats, n_scans, n_classes, n_regions)
        Out-of-fold saliency. For a numeric target, `n_classes` is 1.
    chance_test : ChanceTest, optional
        Without it, the p-values are NaN.
    beats_chance : bool
        Whether the model's predictions are significant.

    Returns
    -------
    table : DataFrame
        One row for each class and region. `saliency` is the mean over the class's participants, or
        the covariance with a standardized numeric target. `stability` is the fraction of folds
        with the region in their top 10. `p` and `p_fwe` test the association of saliency with the
        target. A region is `significant` if `p_fwe` is below 0.05 and `beats_chance` is true.
    """
    cohort = evaluation.cohort
    y, factors = evaluation.adjustment.target, evaluation.adjustment.weight_factors
    weights = cohort.weights * factors if factors.any() else cohort.weights
    p, p_fwe = _test_regions(evaluation, saliency, chance_test)
    tables = []
    for class_index, name in enumerate(cohort.classes or [cohort.target]):
        values = saliency[:, :, class_index].swapaxes(1, 2)
        class_weights = weights * (y == class_index) if cohort.classes else weights
        if not cohort.classes:
            centered = y - compute_weighted_mean(y, weights)
            values = values * centered / np.sqrt(compute_weighted_mean(centered**2, weights))
        fold_means = pd.DataFrame(
            compute_weighted_mean(values[repeat][:, test], class_weights[test])
            for repeat, test in evaluation.iterate_test_sets()
        ).dropna(how="all")
        mean = pd.Series(compute_weighted_mean(values, class_weights).mean(0))
        rank = mean.rank(ascending=False, method="first", na_option="bottom").astype(int)
        stability = (
            fold_means.rank(axis=1, ascending=False, method="first") <= TOP_REGION_COUNT
        ).mean()
        columns = {
            "saliency": mean,
            "stability": stability,
            "rank": rank,
            "top10": rank <= TOP_REGION_COUNT,
        }
        columns |= {"p": p[class_index], "p_fwe": p_fwe[class_index]}
        columns["significant"] = beats_chance & (p_fwe[class_index] < ALPHA)
        table = pd.DataFrame({"class": name, "region": cohort.region_names} | columns)
        tables.append(table.sort_values("rank"))
    return pd.concat(tables, ignore_index=True)


def _test_regions(
    evaluation: Evaluation, saliency: np.ndarray, chance_test: ChanceTest | None
) -> np.ndarray:
    """Return the uncorrected and the family-wise p-values, as (2, classes, regions)."""
    shape = (2, *saliency.shape[2:])
    if chance_test is None:
        return np.full(shape, np.nan)
    correlations = chance_test.compute_correlations(np.nan_to_num(saliency).mean(0, dtype=float))
    statistics = correlations.reshape(len(correlations), -1)
    return np.reshape(compute_p_values(statistics, evaluation.variance_correction_factor), shape)
