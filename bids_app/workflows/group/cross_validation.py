"""Cross-validation of all models, in jobs of folds whose results are cached on disk."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.base import clone

from bids_app.device import compute_batch_size, select_device
from bids_app.evaluation.predictions import predict_target, score_predicted_sc
from bids_app.evaluation.scores import Evaluation
from bids_app.execution.executor import run_jobs
from bids_app.execution.jobs import Job, raise_first_error
from bids_app.execution.workers import WorkerPool
from bids_app.io import model_io
from bids_app.models.dsbgm.estimator import DSBGM
from bids_app.models.ensemble_training import complete_fits
from bids_app.models.estimator import ConnectomeEstimator
from bids_app.models.scans import Scan
from bids_app.settings import GroupSettings

# Part of every fold's cache key, with the model's `algorithm_version`. Increment it when code that
# all models share changes a result: covariate regression, calibration, or the scoring of a fold.
SHARED_ALGORITHM_VERSION = 1
# The training logs that a fitted model may have, and their columns.
LOGS = {
    "history_": ("epoch", "training_loss", "validation_loss"),
    "search_": ("eta1", "eta2", "validation_loss"),
}
BASE_MEMORY_GB = 1.5  # torch and a model of a small cohort
FC_COPY_COUNT = 9  # feature memory relative to the cohort's FC, measured for DSBGM on SC
BATCH_OVERHEAD_SCANS = 300  # memory of a mini-batch and its gradients, in scans

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fold:
    """One fold of one model: its `test_indices` and its cache `directory`."""

    repeat: int
    index: int
    test_indices: np.ndarray
    directory: Path

    def __str__(self) -> str:
        return f"repeat {self.repeat + 1}, fold {self.index + 1}"

    @property
    def model_path(self) -> Path:
        """The path of the fitted model, which is saved only in the first repeat."""
        return self.directory / "model.safetensors"

    @property
    def results_path(self) -> Path:
        """The path of the results. They are written last, and mark the fold as complete."""
        return self.directory / "results.safetensors"

    def get_training_scans(self, scans: Sequence[Scan]) -> list[Scan]:
        """Return the `scans` outside the test set."""
        indices = np.delete(np.arange(len(scans)), self.test_indices)
        return [scans[index] for index in indices.tolist()]

    def read_results(self, names: Sequence[str] = ()) -> dict[str, np.ndarray]:
        """Read the arrays with one row for each test scan: all, or those with these `names`."""
        stored = model_io.read_tensors(self.results_path)
        return {name: stored[name] for name in names or sorted(stored.keys() - LOGS.keys())}

    def read_logs(self, model: str) -> dict[str, pd.DataFrame]:
        """Read each of `LOGS` as a table with the columns `model`, `repeat` and `fold` first."""
        stored = model_io.read_tensors(self.results_path)
        labels = {"model": model, "repeat": self.repeat + 1, "fold": self.index + 1}
        return {
            name: pd.DataFrame(labels | dict(zip(columns, stored[name].T, strict=True)))
            for name, columns in LOGS.items()
        }


def cross_validate(
    models: dict[str, ConnectomeEstimator],
    scans: Sequence[Scan],
    evaluation: Evaluation,
    settings: GroupSettings,
    cache: model_io.FoldCache,
    pool: WorkerPool,
) -> dict[str, list[Fold]]:
    """Fit each model in each fold that is not cached.

    Parameters
    ----------
    models : dict of ConnectomeEstimator
        Unfitted estimators, by name.
    scans : sequence of Scan
        The models' input, in the order of the cohort.
    evaluation : Evaluation
        The folds and the target.
    settings : GroupSettings
        Determines how jobs are executed.
    cache : FoldCache
    pool : WorkerPool
        Workers to reuse.

    Returns
    -------
    folds : dict of list of Fold
        By model name, in the order of `evaluation.iterate_test_sets`.
    """
    y = evaluation.cohort.y if evaluation.cohort.target else None
    data_hash = joblib.hash((scans, y))
    folds: dict[str, list[Fold]] = {name: [] for name in models}
    for name, model in models.items():
        version = (SHARED_ALGORITHM_VERSION, model.algorithm_version)
        for index, (repeat, test) in enumerate(evaluation.iterate_test_sets()):
            key = joblib.hash((data_hash, name, version, model.get_params(), repeat, test))
            folds[name].append(
                Fold(repeat, index % evaluation.fold_count, test, cache.register_fold(key))
            )

    pending = {
        name: [fold for fold in folds[name] if not fold.results_path.exists()] for name in models
    }
    pending_count = sum(map(len, pending.values()))
    if cached_count := sum(map(len, folds.values())) - pending_count:
        log.info("%d folds are cached; %d remain to be fitted.", cached_count, pending_count)
    if pending_count:
        with cache.share_scans(scans) as path:
            job_size = _get_folds_per_job(scans, settings)
            jobs: dict[str, Job] = {}
            categories = []
            # Models alternate, so that the duration of each is known early for the remaining time.
            for start, name in product(range(0, pending_count, job_size), models):
                if batch := pending[name][start : start + job_size]:
                    job_name = f"Training {name} in {' and '.join(map(str, batch))}"
                    jobs[job_name] = (fit_folds, (models[name], batch, path, y))
                    categories.append(name)
            label, job_gb = "Folds of SC" if y is None else "Folds", _estimate_job_memory_gb(scans)
            errors = run_jobs(jobs, settings, label, job_gb, categories=categories, pool=pool)
            raise_first_error(errors)
    return folds


def fit_folds(
    model: ConnectomeEstimator, folds: Sequence[Fold], scans_path: Path, y: np.ndarray | None
) -> None:
    """Fit a clone of `model` in each fold, with batched training, and write the results."""
    scans = model_io.read_scans(scans_path)
    models = [clone(model) for _ in folds]
    fits = []
    for model, fold in zip(models, folds, strict=True):
        y_train = None if y is None else np.delete(y, fold.test_indices)
        fits.append(model.prepare_fit(fold.get_training_scans(scans), y_train))
    complete_fits(fits)
    for model, fold in zip(models, folds, strict=True):
        _write_results(model, fold, scans)


def _write_results(model: ConnectomeEstimator, fold: Fold, scans: Sequence[Scan]) -> None:
    """Write a fitted model's predictions of the fold's test scans, and its training logs."""
    test = [scans[index] for index in fold.test_indices]
    if model.task == "reconstruction":
        predicted = model.predict_sc(test).astype(np.float32)
        results = score_predicted_sc(predicted, test, fold.get_training_scans(scans))
        results |= {"sc": predicted} if fold.repeat == 0 else {}
    else:
        results = predict_target(model, test)
        if isinstance(model, DSBGM):
            results["saliency"] = model.saliency(test)
            if "sc" in model.modalities:
                results["saliency_sc"] = model.saliency(test, "sc")
                results["saliency_fc"] = results["saliency"] - results["saliency_sc"]
    for name, columns in LOGS.items():
        results[name] = pd.DataFrame(getattr(model, name, []), columns=columns).to_numpy(float)
    if fold.repeat == 0:
        model_io.write_model(fold.model_path, model)
    model_io.write_tensors(fold.results_path, results)


def _get_folds_per_job(scans: Sequence[Scan], settings: GroupSettings) -> int:
    """Return how many folds fit in the local GPU's memory; 1 on a CPU or a cluster."""
    if settings.use_plugin or (device := select_device(settings.device)).type == "cpu":
        return 1
    return compute_batch_size((len(scans) + BATCH_OVERHEAD_SCANS) * scans[0].fc.size, device)


def _estimate_job_memory_gb(scans: Sequence[Scan]) -> float:
    return BASE_MEMORY_GB + FC_COPY_COUNT * sum(scan.fc.nbytes for scan in scans) / 2**30
