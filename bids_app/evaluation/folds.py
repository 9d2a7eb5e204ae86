"""Stratified, grouped cross-validation folds, common to all models."""

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold

from bids_app.errors import UnusableDataError
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.nuisance import has_site_groups

DEFAULT_FOLD_COUNT = 5
MIN_TEST_PARTICIPANTS = 2  # a correlation or a ranking within a fold needs two
MAX_STRATA = 10  # a numeric target is stratified by its deciles


def make_folds(cohort: Cohort, fold_count: int, repeat_count: int, seed: int) -> np.ndarray:
    """Assign scans to folds, stratified by the target, with each group in one fold.

    Parameters
    ----------
    cohort : Cohort
        Without a target, the folds are stratified by the availability of SC.
    fold_count, repeat_count : int
        The number of folds in each repeat, and of repeats.
    seed : int
        The random seed.

    Returns
    -------
    folds : ndarray of shape (n_repeats, n_scans)
        The index of the fold in which each scan is tested.

    Raises
    ------
    UnusableDataError
        If there are too few participants or groups for `fold_count`.
    """
    groups = cohort.groups
    if has_site_groups(cohort) and fold_count == groups.max() + 1:  # leave one site out
        _check_sample_size(cohort, min(fold_count, DEFAULT_FOLD_COUNT))
        _check_training_sets(cohort, groups, fold_count)
        return np.tile(groups, (repeat_count, 1))
    _check_sample_size(cohort, fold_count)
    strata = _assign_strata(cohort, fold_count)
    samples = pd.DataFrame({"participant": cohort.participant_indices, "stratum": strata})
    unique_mask = ~samples.duplicated().to_numpy()
    rng = np.random.default_rng(seed)
    folds = np.empty((repeat_count, len(groups)), int)
    for repeat in folds:
        shuffled_groups = rng.permutation(groups.max() + 1)[groups]
        splits = StratifiedGroupKFold(fold_count).split(
            strata[unique_mask], strata[unique_mask], shuffled_groups[unique_mask]
        )
        for fold, (_, test) in enumerate(splits):
            repeat[np.isin(shuffled_groups, shuffled_groups[unique_mask][test])] = fold
        _check_training_sets(cohort, repeat, fold_count)
    return folds


def _assign_strata(cohort: Cohort, fold_count: int) -> np.ndarray:
    if cohort.task == "classification":
        return cohort.y
    if cohort.task == "regression":
        participants = cohort.participant_indices
        ranks = (
            pd.Series(cohort.y).groupby(participants).mean().rank(method="first").to_numpy(int) - 1
        )
        return (ranks * min(MAX_STRATA, len(ranks) // fold_count) // len(ranks))[participants]
    count_without_sc = len(set(cohort.participant_indices[~cohort.has_sc]))
    return cohort.has_sc * (count_without_sc >= fold_count)  # fewer cannot form a stratum


def _check_sample_size(cohort: Cohort, fold_count: int) -> None:
    scored = cohort.table if cohort.target else cohort.table[cohort.has_sc]
    if cohort.classes:
        class_sizes = scored.groupby("truth")["participant_id"].nunique()
        if class_sizes.min() < fold_count:
            size_list = ", ".join(f"{name}: {size}" for name, size in class_sizes.items())
            raise UnusableDataError(
                f"{fold_count} folds require at least {fold_count} participants in each class of "
                f"{cohort.target}; found {size_list}. Lower --folds, or select two classes with "
                "--contrast."
            )
    min_count = MIN_TEST_PARTICIPANTS * fold_count
    if (participant_count := scored["participant_id"].nunique()) < min_count:
        raise UnusableDataError(
            f"{fold_count} folds require at least {min_count} participants with FC and "
            f"{cohort.target or 'SC'}; found {participant_count}. Lower --folds, or add "
            "participants."
        )
    if (group_count := cohort.groups.max() + 1) < fold_count:
        raise UnusableDataError(
            f"{fold_count} folds require at least {fold_count} values of --keep-together; found "
            f"{group_count}. Lower --folds, or use smaller groups."
        )


def _check_training_sets(cohort: Cohort, folds: np.ndarray, fold_count: int) -> None:
    """Raise if a fold is empty, or if its training set lacks a class or SC."""
    labels = cohort.y if cohort.classes else cohort.has_sc if cohort.target is None else folds >= 0
    required_labels = range(len(cohort.classes)) or [True]
    for fold in range(fold_count):
        if fold not in folds or not np.isin(required_labels, labels[folds != fold]).all():
            raise UnusableDataError(
                f"The groups of --keep-together cannot form {fold_count} folds that are each "
                f"trained on {'every class' if cohort.classes else 'enough participants'}. Lower "
                "--folds, or use smaller groups."
            )
