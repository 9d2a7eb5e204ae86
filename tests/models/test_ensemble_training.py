from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bids_app.models import ensemble_training
from bids_app.models.ensemble_training import TRAINING_CONFIGS, complete_fits
from bids_app.models.registry import build_model
from bids_app.models.training import Schedule
from tests.models.cohorts import make_classification, make_regression, predict_task


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    for preset, config in TRAINING_CONFIGS.items():
        short_config = replace(
            config, schedule=Schedule(4, 1e-2, 1), batch_size=8, min_steps_per_epoch=1
        )
        monkeypatch.setitem(TRAINING_CONFIGS, preset, short_config)


@pytest.fixture
def task_counts(monkeypatch):
    """The number of tasks in each call of `train_ensembles`."""
    counts, train_ensembles = [], ensemble_training.train_ensembles
    monkeypatch.setattr(
        ensemble_training,
        "train_ensembles",
        lambda *tasks: counts.append(len(tasks)) or train_ensembles(*tasks),
    )
    return counts


def assert_batched_equals_single(cohorts, name="dsbgm-network", task="classification", **options):
    batched_models = [build_model(name, task, **options) for _ in cohorts]
    complete_fits(
        [model.prepare_fit(*cohort) for model, cohort in zip(batched_models, cohorts, strict=True)]
    )
    for model, (scans, y) in zip(batched_models, cohorts, strict=True):
        single_model = build_model(name, task, **options).fit(scans, y)
        histories = (pd.DataFrame(fitted.history_) for fitted in (model, single_model))
        np.testing.assert_allclose(*histories, rtol=1e-3)
        np.testing.assert_allclose(
            predict_task(model, scans), predict_task(single_model, scans), 0.01, 0.01
        )
    return batched_models


@pytest.mark.parametrize(
    ("task", "preset"),
    [("classification", "default"), ("reconstruction", "default"), ("regression", "paper")],
)
def test_complete_fits_unequal_fold_sizes_matches_single_fits(task_counts, task, preset):
    make_cohort = make_classification if task == "classification" else make_regression
    cohorts = [
        make_cohort(n_participants, seed) for seed, n_participants in enumerate((16, 18, 17))
    ]
    assert_batched_equals_single(cohorts, task=task, preset=preset)
    assert task_counts == [3, 1, 1, 1]


def test_complete_fits_uninformative_fold_stops_earlier(task_counts):
    scans, y = make_classification(16)
    scans = [replace(scan, sc=None) for scan in scans]
    signal, noise = assert_batched_equals_single([(scans, y), (scans, np.sort(y))])
    assert task_counts[0] == 2
    assert len(noise.history_) < len(signal.history_)


def test_complete_fits_tuning_batches_each_trial_across_folds(task_counts):
    assert_batched_equals_single([make_classification(16, 0), make_classification(16, 1)], tune=2)
    assert task_counts[:2] == [2, 2]


def test_complete_fits_different_batch_keys_trains_separately(task_counts):
    scans, y = make_classification(16)
    no_sc = [replace(scan, sc=None) for scan in scans]
    no_signals = [replace(scan, runs=()) for scan in scans]
    assert_batched_equals_single([(scans, y), make_classification(26), (no_sc, y), (no_signals, y)])
    assert set(task_counts) == {1}


def test_complete_fits_baseline_with_dropout_matches_single_fit():
    assert_batched_equals_single(
        [make_classification(16, 0), make_classification(16, 1)], "brainnetcnn-absolute"
    )


class MatmulCounter(TorchDispatchMode):
    """Counts the batched matrix products, which are the network's work."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function is torch.ops.aten.bmm.default
        return function(*args, **kwargs or {})


def test_complete_fits_three_folds_adds_no_operations_per_epoch(monkeypatch):
    def count_matmuls(folds, epochs):
        config = replace(TRAINING_CONFIGS["default"], schedule=Schedule(epochs, 1e-2, epochs))
        monkeypatch.setitem(TRAINING_CONFIGS, "default", config)
        model = ("dsbgm-no-linear", "classification")
        with MatmulCounter() as counter:
            complete_fits(
                [
                    build_model(*model).prepare_fit(*make_classification(12, seed))
                    for seed in range(folds)
                ]
            )
        return counter.count

    assert (
        count_matmuls(3, 2) - count_matmuls(3, 1) == count_matmuls(1, 2) - count_matmuls(1, 1) > 0
    )
