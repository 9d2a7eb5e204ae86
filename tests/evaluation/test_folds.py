import numpy as np
import pandas as pd
import pytest

from bids_app.errors import UnusableDataError
from bids_app.evaluation.folds import make_folds
from tests.evaluation.designs import make_cohort, make_labels


@pytest.mark.parametrize("seed", range(5))
def test_make_folds_participants_and_groups_stay_in_one_fold(seed):
    rng = np.random.default_rng(seed)
    participants = np.sort(rng.integers(0, 60, 100))
    families = rng.integers(0, 25, 60)[participants]
    folds = make_folds(
        make_cohort(make_labels(participants % 2), participants, families), 5, 2, seed
    )
    assert (pd.DataFrame(folds.T).groupby(families).nunique() == 1).all(axis=None)
    assert all(set(repeat) == set(range(5)) for repeat in folds)


def test_make_folds_rare_class_is_stratified_and_repeats_differ():
    cohort = make_cohort(make_labels(np.arange(100) < 10))
    folds = make_folds(cohort, 5, 2, seed=0)
    assert np.bincount(folds[1, :10]).tolist() == [2] * 5
    assert np.bincount(folds[1]).tolist() == [20] * 5
    assert (folds[0] != folds[1]).any()
    assert (folds == make_folds(cohort, 5, 2, seed=0)).all()
    assert (folds != make_folds(cohort, 5, 2, seed=1)).any()


def test_make_folds_numeric_target_is_stratified():
    (folds,) = make_folds(make_cohort(np.arange(50.0) ** 2), 5, 1, seed=0)
    assert (np.sort(folds.reshape(10, 5)) == np.arange(5)).all()


@pytest.mark.parametrize(
    ("cohort", "message"),
    [
        (make_cohort(make_labels(np.arange(30) < 4)), "a: 26, b: 4"),
        (
            make_cohort(make_labels(np.arange(30) < 8), participants=np.arange(30) // 2),
            "a: 11, b: 4",
        ),
        (make_cohort(np.arange(9.0)), "at least 10 participants"),
        (make_cohort(np.arange(30.0), groups=np.arange(30) % 4), "found 4"),
        (make_cohort(make_labels(np.arange(30) < 5), groups=np.arange(30) // 5), "every class"),
    ],
)
def test_make_folds_too_few_participants_or_groups_raises_with_counts(cohort, message):
    with pytest.raises(UnusableDataError, match=message):
        make_folds(cohort, 5, 1, seed=0)
