"""Cross-validate models on the real cohorts: `python -m benchmarks.validation.dsbgm [options]`.

This gives the figures of docs/methods/dsbgm.md. All targets and models of a cohort share its folds,
and nothing is adjusted for site or motion.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.metrics import accuracy_score, f1_score, precision_score, roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold

from benchmarks.harness import DATA
from benchmarks.models.real_cohorts import load_real_cohort
from bids_app.evaluation.predictions import score_predicted_sc
from bids_app.models.ensemble_training import TRAINING_CONFIGS
from bids_app.models.estimator import ConnectomeEstimator, Task
from bids_app.models.registry import REFERENCES, build_model, select_models
from bids_app.models.scans import Scan

TARGETS = {
    "abide1": ("diagnosis", "sex", "age", "fsiq"),
    "cni_adhd": ("diagnosis", "sex", "age", "fsiq"),
    "cnp_adhd": ("diagnosis", "sex", "age"),
    "nki196": ("sex", "age", "fsiq", "sc"),
}
TASKS: dict[str, Task] = {"age": "regression", "fsiq": "regression", "sc": "reconstruction"}


def iterate_splits(
    table: pd.DataFrame, fold_count: int, seeds: list[int]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield training and test indices, grouped by participant and stratified by class columns."""
    strata = table.filter(["diagnosis", "group", "sex"]).sum(axis=1)
    for seed in seeds:
        splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=seed)
        yield from splitter.split(table, strata, table["participant_id"])


def score_model(
    model: ConnectomeEstimator, training: list[Scan], test: list[Scan], y_true: np.ndarray
) -> dict[str, float]:
    """Return the metrics of a fitted `model` on the `test` scans."""
    if model.task == "reconstruction":
        predicted = model.predict_sc(test)
        scores = score_predicted_sc(predicted, test, training)
        edges = np.triu_indices(model.n_regions_, 1)
        means = predicted.mean(0)[edges], np.mean([scan.sc for scan in test], 0)[edges]
        return {"r_of_means": np.corrcoef(means)[0, 1]} | {k: v.mean() for k, v in scores.items()}
    if model.task == "regression":
        return {"mae": np.abs(model.predict(test) - y_true).mean()}
    probabilities = model.predict_proba(test)
    y_pred = model.predict_from_proba(probabilities)
    return {
        "auc": roc_auc_score(y_true, probabilities[:, 1]),
        "accuracy": accuracy_score(y_true, y_pred),
        "precision": precision_score(y_true, y_pred, average="macro", zero_division=0),
        "f1": f1_score(y_true, y_pred, average="macro"),
    }


def cross_validate_target(cohort: str, target: str, options: argparse.Namespace) -> pd.DataFrame:
    """Return the metrics of each model in each fold."""
    scans, table = load_real_cohort(DATA, cohort)
    y = table.get(target, pd.Series(0, table.index))
    task, has_sc = TASKS.get(target, "classification"), scans[0].sc is not None
    names = [*REFERENCES[task], *select_models(options.models, task, options.preset, has_sc)]
    settings = {name: getattr(options, name) for name in ("preset", "device", "modalities")}
    rows = []
    for fold, split in enumerate(iterate_splits(table, options.folds, options.seeds)):
        y_train, y_test = (y[indices].dropna() for indices in split)
        training, test = ([scans[index] for index in part.index] for part in (y_train, y_test))
        for name in names:
            model = build_model(name, task, target=target, **settings).fit(training, y_train)
            scores = score_model(model, training, test, y_test.to_numpy())
            rows.append({"model": name, "fold": fold} | scores)
    return pd.DataFrame(rows)


def summarize_folds(scores: pd.DataFrame, fold_count: int) -> pd.DataFrame:
    """Return mean metrics, and the standard error of the first metric's difference from dsbgm.

    The standard error has Nadeau and Bengio's correction for overlapping training sets.
    """
    summary = scores.drop(columns="fold").groupby("model", sort=False).mean()
    by_fold = scores.pivot_table(summary.columns[0], "fold", "model")
    differences = by_fold.sub(by_fold.get("dsbgm", np.nan), axis=0)
    variance = differences.var() * (1 / len(differences) + 1 / (fold_count - 1))
    return summary.assign(difference_se=np.sqrt(variance))


def main() -> None:
    """Print a table for each study."""
    studies = [f"{cohort}:{target}" for cohort in TARGETS for target in TARGETS[cohort]]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", nargs="+", default=studies, metavar="COHORT:TARGET")
    parser.add_argument("--models", nargs="+", default=["dsbgm", "dsbgm-network"])
    parser.add_argument("--modalities", nargs="+", default=["fc"])
    parser.add_argument("--preset", default="default", choices=TRAINING_CONFIGS)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1], help="one for each repeat")
    parser.add_argument("--epochs", type=int, help="replaces the preset's maximum")
    options = parser.parse_args()
    if options.epochs:
        config = TRAINING_CONFIGS[options.preset]
        schedule = replace(config.schedule, epochs=options.epochs)
        TRAINING_CONFIGS[options.preset] = replace(config, schedule=schedule)
    for study in options.studies:
        scores = cross_validate_target(*study.split(":"), options)
        summary = summarize_folds(scores, options.folds)
        print(study, summary.round(3).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    main()
