"""Permutation tests of fixed out-of-fold results against the target, given the nuisance terms.

The statistic is a partial correlation: the nuisance terms are removed from both the target and the
results. The target's residuals are permuted within the design's exchangeability blocks, and
residualized again (Winkler et al., 2014).
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.deconfounding import build_spline_design, center_columns, encode_target
from bids_app.statistics.design import Design
from bids_app.statistics.linalg import RANK_TOLERANCE, compute_basis
from bids_app.statistics.permutations import DesignError, generate_permutations

# A p-value between these limits can cross ALPHA with another random seed.
BORDERLINE_P_RANGE = (0.01, 0.1)
PERMUTATION_CHUNK_SIZE = 250  # bounds the memory of the permuted targets
MAX_CORRELATION = 1 - 1e-9  # keeps Fisher's z finite
TIE_TOLERANCE = 1e-6


@dataclass(frozen=True)
class ChanceTest:
    """The permutations of one cohort's target, shared by all models.

    `root_weights` is (scans, 1); `basis` spans the weighted intercept and nuisance terms; row 0 of
    `indices` is the identity, and the other rows are permutations.
    """

    design: Design
    target: np.ndarray
    root_weights: np.ndarray
    basis: np.ndarray
    indices: np.ndarray

    @classmethod
    def from_cohort(cls, cohort: Cohort, permutation_count: int, seed: int) -> "ChanceTest":
        """Draw the permutations of a cohort's target.

        Parameters
        ----------
        cohort : Cohort
            A cohort with a target.
        permutation_count, seed : int
            Number and seed of the permutations.

        Raises
        ------
        DesignError
            If the design allows no valid test.
        """
        design = build_spline_design(cohort)
        permutations = generate_permutations(cohort.y, design.blocks, permutation_count, seed)
        if permutations.skip_reason:
            raise DesignError(permutations.skip_reason)
        root_weights = np.sqrt(cohort.weights)[:, None]
        nuisance = center_columns(design.nuisance, design)
        basis = compute_basis(np.hstack([root_weights, root_weights * nuisance]))
        indices = np.vstack([np.arange(len(root_weights), dtype=np.int32), permutations.indices])
        return cls(design, encode_target(cohort), root_weights, basis, indices)

    def compute_correlations(self, values: np.ndarray) -> np.ndarray:
        """Correlate (scans, outputs, features) with each output of the target.

        Returns
        -------
        ndarray of shape (1 + permutations, outputs, features)
            Fisher's z of the partial correlations; the observed ones come first.
        """
        residuals = self._residualize(values.reshape(len(values), -1)).reshape(values.shape)
        correlations = [
            targets @ residuals.swapaxes(0, 1) for targets in self._iterate_permuted_targets()
        ]
        stacked = np.concatenate(correlations, axis=1).swapaxes(0, 1)
        return np.arctanh(stacked.clip(-MAX_CORRELATION, MAX_CORRELATION))

    def compute_association_p(self, columns: np.ndarray) -> float:
        """Test the fraction of the target's variance that `columns` (scans, terms) explain."""
        basis = compute_basis(self._residualize(columns))
        fractions = np.concatenate(
            [
                np.sum((chunk @ basis) ** 2, axis=(0, 2))
                for chunk in self._iterate_permuted_targets()
            ]
        )
        return float(np.mean(fractions >= fractions[0] - TIE_TOLERANCE))

    def _residualize(self, columns: np.ndarray) -> np.ndarray:
        """Return weighted residuals of unit norm; a column with no residual becomes 0."""
        return self._project_out(self.root_weights * center_columns(columns, self.design))

    def _project_out(self, columns: np.ndarray) -> np.ndarray:
        residuals = columns - self.basis @ (self.basis.T @ columns)
        norms = np.linalg.norm(residuals, axis=0)
        min_norms = RANK_TOLERANCE * np.linalg.norm(columns, axis=0) + TIE_TOLERANCE**2
        return residuals / np.where(norms > min_norms, norms, np.inf)

    def _iterate_permuted_targets(self) -> Iterator[np.ndarray]:
        """Yield the permuted residuals of the target, as (outputs, permutations, scans)."""
        residuals = self._residualize(self.target) / self.root_weights
        for start in range(0, len(self.indices), PERMUTATION_CHUNK_SIZE):
            permuted = residuals[self.indices[start : start + PERMUTATION_CHUNK_SIZE].T]
            columns = self.root_weights * permuted.reshape(len(permuted), -1)
            yield self._project_out(columns).reshape(permuted.shape).T


def compute_p_values(
    statistics: np.ndarray, correction_factor: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return one-sided p-values, uncorrected and family-wise, with a variance-corrected null.

    Parameters
    ----------
    statistics : ndarray of shape (1 + permutations, tests)
        The observed statistics, then those of each permutation.
    correction_factor : float
        The factor on the null's standard deviation. The models are not trained again for each
        permutation, which leaves the null too narrow.
    """
    centered = statistics - statistics[1:].mean(axis=0)
    observed, null = centered[0] - TIE_TOLERANCE, centered[1:]

    def compute_tail_fraction(null: np.ndarray) -> np.ndarray:
        # In small cohorts the null is discrete, and the corrected count can be too low. There a
        # model learns and reproduces a pattern of either sign, which doubles the plain count.
        counts = np.maximum(
            np.sum(correction_factor * null >= observed, axis=0),
            2 * np.sum(null >= observed, axis=0),
        )
        return np.minimum((1 + counts) / (1 + len(null)), 1)

    return compute_tail_fraction(null), compute_tail_fraction(null.max(axis=1, keepdims=True))
