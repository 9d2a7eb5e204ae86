"""Scores of cross-validated models, their intervals, and tests against chance and references.

A score is the mean over folds. Its variance comes from a jackknife over participants, or over the
cohort's groups. The folds' training sets overlap, so their scores are not independent: each
variance is multiplied by Nadeau and Bengio's factor, which does not decrease with more repeats.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import special, stats

from bids_app.evaluation import metrics
from bids_app.evaluation.chance import ChanceTest, compute_p_values
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.deconfounding import ScoringAdjustment, compute_scoring_adjustment

CONFIDENCE_LEVEL = 0.95
MAX_BLOCK_COUNT = 200  # of the jackknife; in a larger cohort, a block has several participants
CALIBRATION_BIN_COUNT = 10
METRIC_RANGES = {"mae": (0, np.inf), "r2": (-np.inf, 1), "r": (-1, 1), "demeaned_r": (-1, 1)}
PROPORTION_METRICS = (
    *("auc", "accuracy", "balanced_accuracy", "sensitivity", "specificity", "precision", "f1"),
    *("top1", "avgrank"),
)

# For each metric, (1 + blocks, repeats * folds): the full sample, then the jackknife replicates.
FoldScores = dict[str, np.ndarray]
# A model's out-of-fold results, each (repeats, scans, ...): `prediction` and `probability`, or
# each scan's metrics of reconstruction.
OutOfFold = dict[str, np.ndarray]


@dataclass(frozen=True)
class Evaluation:
    """The scores and tests of one cohort under one set of folds.

    Parameters
    ----------
    cohort : Cohort
        Without a target, the reconstruction of SC is scored.
    folds : ndarray of shape (n_repeats, n_scans)
        The fold indices from `make_folds`; all 0 for an independent test cohort.
    fixed_adjustment : ScoringAdjustment, optional
        The adjustment from a larger cohort that contains this one. By default it is fitted.
    """

    cohort: Cohort
    folds: np.ndarray
    fixed_adjustment: ScoringAdjustment | None = None

    @property
    def fold_count(self) -> int:
        """The number of folds in each repeat."""
        return int(self.folds.max()) + 1

    @property
    def variance_correction_factor(self) -> float:
        """The factor on standard errors for k folds; 1 for an independent test cohort."""
        k = self.fold_count
        return float(np.sqrt(1 + k / (k - 1))) if k > 1 else 1.0

    @cached_property
    def adjustment(self) -> ScoringAdjustment:
        """The target and the weight factors that keep the nuisance terms out of the scores."""
        return self.fixed_adjustment or compute_scoring_adjustment(self.cohort)

    def tabulate_scoring(self) -> pd.DataFrame:
        """Return each scan's `weight` in the scores and, if numeric, its `adjusted_truth`."""
        table = pd.DataFrame({"weight": self._weights[0]})
        return table if self.cohort.classes else table.assign(adjusted_truth=self.adjustment.target)

    def iterate_test_sets(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the repeat and the test scans of every fold."""
        for repeat, folds in enumerate(self.folds):
            for fold in range(folds.max() + 1):
                yield repeat, np.flatnonzero(folds == fold)

    def gather_folds(self, fold_results: Sequence[dict[str, np.ndarray]]) -> OutOfFold:
        """Combine the folds' results, ordered as `iterate_test_sets`, to (repeats, scans, ...)."""
        indices = [repeat * self.folds.shape[1] + test for repeat, test in self.iterate_test_sets()]
        order = np.argsort(np.concatenate(indices)).reshape(self.folds.shape)
        return {
            name: np.concatenate([result[name] for result in fold_results])[order]
            for name in fold_results[0]
        }

    def score(self, results: OutOfFold) -> FoldScores:
        """Score one model in every fold.

        Parameters
        ----------
        results : dict of ndarray of shape (n_repeats, n_scans, ...)
            `prediction` and, for classes, `probability`; or the metrics of reconstruction.

        Returns
        -------
        scores : dict of ndarray of shape (1 + n_blocks, n_repeats * n_folds)
            By metric. Row 0 is of the full sample, and the others are jackknife replicates.
        """
        scores = [
            self._score_fold({name: values[repeat, test] for name, values in results.items()}, test)
            for repeat, test in self.iterate_test_sets()
        ]
        return {name: np.stack([fold[name] for fold in scores], 1) for name in scores[0]}

    def tabulate(self, scores: dict[str, FoldScores]) -> pd.DataFrame:
        """Return each model's scores, their standard deviation over folds, and their intervals."""
        rows = []
        for model in scores:
            for metric, values in scores[model].items():
                mean, margin, _ = self._estimate_mean(metric, values)
                margin *= not self._is_fixed_at_chance(metric, values)
                interval = np.clip(
                    [mean - margin, mean + margin], *METRIC_RANGES.get(metric, (0, 1))
                )
                rows.append((model, metric, mean, pd.Series(values[0]).std(), *interval))
        return pd.DataFrame(rows, columns=["model", "metric", "mean", "sd", "ci_low", "ci_high"])

    def compare(self, metric: str, scores: np.ndarray, reference: np.ndarray | float) -> dict:
        """Return the paired difference of two scores, its interval and its two-sided p."""
        difference, margin, p = self._estimate_mean(metric, scores - reference)
        interval = {"ci_low": difference - margin, "ci_high": difference + margin}
        return {"metric": metric, "difference": difference} | interval | {"p": p}

    def compare_with_chance(
        self, results: OutOfFold, scores: FoldScores, chance_test: ChanceTest | None
    ) -> dict:
        """Return the AUC or r minus its chance level, its interval, and the one-sided p-value.

        The p-value is that of the predictions averaged over all repeats, and NaN without a
        `chance_test`.
        """
        metric = "auc" if self.cohort.classes else "r"
        comparison = self.compare(metric, scores[metric], self._chance_levels[metric])
        if self._is_fixed_at_chance(metric, scores[metric]):
            comparison |= {"difference": 0.0, "ci_low": 0.0, "ci_high": 0.0}
        return comparison | {"p": self.compute_chance_p(results, chance_test)}

    def compute_chance_p(self, results: OutOfFold, chance_test: ChanceTest | None) -> float:
        """Test whether the out-of-fold predictions follow the target, given the nuisance terms."""
        if chance_test is None:
            return np.nan
        correlations = chance_test.compute_correlations(self._pool_predictions(results)[..., None])
        p_values, _ = compute_p_values(correlations.mean(axis=1), self.variance_correction_factor)
        return max(p_values.item(), self._min_chance_p)

    @cached_property
    def _min_chance_p(self) -> float:
        """Twice the probability of ranking every fold of one repeat correctly by guessing.

        Stratified folds of two or three participants allow far fewer outcomes than there are
        permutations of the cohort.
        """
        rows = np.column_stack([self.folds[0], self.cohort.y, self.cohort.participant_indices])
        labels = np.unique(rows, axis=0)[:, :2]
        _, counts = np.unique(labels, axis=0, return_counts=True)
        _, fold_sizes = np.unique(labels[:, 0], return_counts=True)
        log_count = special.gammaln(fold_sizes + 1).sum() - special.gammaln(counts + 1).sum()
        return float(min(2 * np.exp(-log_count), 1))

    def compute_calibration(self, results: OutOfFold) -> pd.DataFrame:
        """Return the observed frequency of each class in each bin of predicted probability."""
        repeat_count, _, class_count = results["probability"].shape
        weights = np.tile(np.repeat(self._weights[0], class_count), repeat_count) / repeat_count
        probability = results["probability"].ravel()
        observed = np.tile((self.cohort.y[:, None] == np.arange(class_count)).ravel(), repeat_count)
        labels = np.resize(self.cohort.classes, len(probability))
        bins = (probability * CALIBRATION_BIN_COUNT).astype(int).clip(max=CALIBRATION_BIN_COUNT - 1)
        terms = {"probability": probability * weights, "observed": observed * weights}
        sums = pd.DataFrame(terms | {"people": weights}).groupby([labels, bins]).sum()
        sums[list(terms)] = sums[list(terms)].div(sums["people"], axis=0)
        return sums[sums["people"] > 0].droplevel(1).rename_axis("class").reset_index()

    def _pool_predictions(self, results: OutOfFold) -> np.ndarray:
        """Standardize the predictions within each fold, and average them over repeats.

        Probabilities enter as ranks, like in the AUC. The result is (scans, outputs).
        """
        pooled = np.zeros((self.folds.shape[1], len(self.cohort.classes) or 1))
        for repeat, test in self.iterate_test_sets():
            if self.cohort.classes:
                values = stats.rankdata(results["probability"][repeat, test], axis=0)
            else:
                values = results["prediction"][repeat, test, None].astype(float)
            std = values.std(axis=0)
            varying_mask = std > metrics.EPSILON * np.abs(values).max(axis=0)
            pooled[test] += (values - values.mean(axis=0)) / np.where(varying_mask, std, np.inf)
        return pooled / len(self.folds)

    @property
    def _chance_levels(self) -> dict[str, float]:
        if self.cohort.classes:
            return {"auc": 0.5, "balanced_accuracy": 1 / len(self.cohort.classes)}
        return {"r": 0.0} if self.cohort.target else {"avgrank": 0.5}

    def _is_fixed_at_chance(self, metric: str, scores: np.ndarray) -> bool:
        """Return whether the score is at chance in every fold and replicate, as a constant's is."""
        deviations = np.abs(scores - self._chance_levels.get(metric, np.inf))
        return not np.any(deviations > metrics.EPSILON)

    @cached_property
    def _weights(self) -> np.ndarray:
        """The scans' weights, then those of each jackknife replicate: (1 + blocks, scans)."""
        scored_mask = (
            np.ones(len(self.cohort.scans), bool) if self.cohort.target else self.cohort.has_sc
        )
        scored_cohort = self.cohort.select(scored_mask)
        blocks = scored_cohort.groups % MAX_BLOCK_COUNT
        weights = np.zeros((blocks.max() + 2, len(scored_mask)))
        weights[:, scored_mask] = scored_cohort.weights * (
            blocks != np.arange(-1, blocks.max() + 1)[:, None]
        )
        return weights * self.adjustment.weight_factors if self.cohort.target else weights

    def _score_fold(self, results: dict[str, np.ndarray], test: np.ndarray) -> FoldScores:
        weights = self._weights[:, test]
        if self.cohort.target is None:
            return {
                name: metrics.compute_weighted_mean(values, weights)
                for name, values in results.items()
            }
        y_true, y_pred = self.adjustment.target[test], results["prediction"]
        if self.cohort.task == "regression":
            return metrics.compute_regression_metrics(y_true, y_pred, weights)
        return metrics.compute_classification_metrics(
            y_true, y_pred, results["probability"], weights
        )

    def _estimate_mean(self, metric: str, scores: np.ndarray) -> tuple[float, float, float]:
        """Return the mean over folds, the half-width of its interval, and the p of a mean of 0."""
        mean, *jackknife_estimates = metrics.compute_weighted_mean(scores, np.ones(1))
        degrees_of_freedom = len(jackknife_estimates) - 1
        standard_error = np.sqrt(degrees_of_freedom * pd.Series(jackknife_estimates).var(ddof=0))
        if metric in PROPORTION_METRICS:  # a perfect score has no variance; allow for one error
            strata = self.cohort.y if metric == "auc" else np.zeros(self.folds.shape[1], int)
            stratum_sizes = np.bincount(strata, self._weights[0])
            standard_error = np.maximum(
                standard_error, 1 / stratum_sizes[stratum_sizes > 0].min(initial=np.inf)
            )
        standard_error *= self.variance_correction_factor
        t = np.inf if abs(mean) > metrics.EPSILON else 0
        if standard_error:
            t = abs(mean) / standard_error
        margin = special.stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2) * standard_error
        return mean, margin, 2 * special.stdtr(degrees_of_freedom, -t)
