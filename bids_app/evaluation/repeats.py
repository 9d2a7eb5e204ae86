"""The default number of cross-validation repeats, which increases for an indecisive p-value."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from bids_app.evaluation.chance import ChanceTest
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.folds import make_folds
from bids_app.evaluation.scores import Evaluation, OutOfFold

INITIAL_REPEAT_COUNT = 2
EXTENDED_REPEAT_COUNT = 5
LARGE_COHORT_SIZE = 500  # participants; such a cohort is slow to train, and starts with one repeat
# Outside this range, further repeats rarely move a p-value across the borderline range.
INDECISIVE_P_RANGE = (0.003, 0.3)


def build_initial_evaluation(cohort: Cohort, fold_count: int, seed: int) -> Evaluation:
    """Return the repeats that are always trained."""
    repeat_count = 1 if cohort.participant_count >= LARGE_COHORT_SIZE else INITIAL_REPEAT_COUNT
    return _build_evaluation(cohort, fold_count, repeat_count, seed)


def extend_evaluation(
    evaluation: Evaluation, results: Iterable[OutOfFold], chance_test: ChanceTest | None, seed: int
) -> Evaluation:
    """Append repeats if the test of any model's `results` is indecisive; else return the input.

    Parameters
    ----------
    evaluation : Evaluation
        From `build_initial_evaluation`.
    results : iterable of dict
        The out-of-fold results of each headline model.
    chance_test : ChanceTest or None
        Without it, no repeat is added.
    seed : int
        The seed of the initial folds, which the new ones continue.

    Returns
    -------
    Evaluation
    """
    if chance_test is None:
        return evaluation
    low, high = INDECISIVE_P_RANGE
    low = max(low, 1 / len(chance_test.indices))  # the smallest attainable p is decisive
    if not any(low < evaluation.compute_chance_p(result, chance_test) < high for result in results):
        return evaluation
    return _build_evaluation(evaluation.cohort, evaluation.fold_count, EXTENDED_REPEAT_COUNT, seed)


def _build_evaluation(cohort: Cohort, fold_count: int, repeat_count: int, seed: int) -> Evaluation:
    """Draw the repeats, and drop any with an earlier one's partition, as a few sites can give."""
    folds = make_folds(cohort, fold_count, repeat_count, seed)
    partitions = np.array([pd.factorize(repeat)[0] for repeat in folds])
    _, first_indices = np.unique(partitions, axis=0, return_index=True)
    return Evaluation(cohort, folds[np.sort(first_indices)])
