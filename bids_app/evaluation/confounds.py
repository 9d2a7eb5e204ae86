"""Models that predict the target from one confound, or from the covariates alone."""

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.covariates import encode_covariates
from bids_app.evaluation.folds import DEFAULT_FOLD_COUNT, make_folds
from bids_app.evaluation.metrics import compute_correlation
from bids_app.evaluation.nuisance import find_confounds, has_site_groups, remove_adjustment
from bids_app.evaluation.scores import Evaluation, OutOfFold

CONFOUND_MODELS = {
    "site": "site-only",
    "mean_fd": "motion-only",
    "minutes": "duration-only",
    "missing_regions": "missing-regions-only",
    "without_t1w": "t1w-availability-only",
}


def get_confound_features(cohort: Cohort) -> dict[str, pd.DataFrame]:
    """Return the features of each confound model whose confound is known and varies."""
    tables = {CONFOUND_MODELS[name]: cohort.table[[name]] for name in find_confounds(cohort)}
    if (cohort.covariates.nunique() > 1).any():
        tables["covariates-only"] = cohort.covariates
    return {name: encode_covariates(table) for name, table in tables.items()}


def build_confound_evaluation(evaluation: Evaluation, seed: int) -> Evaluation:
    """Return an unadjusted evaluation in which the confound models can score above chance.

    A model of site cannot predict a held-out site, so under leave-site-out cross-validation the
    confound models get folds that split the sites.
    """
    cohort, folds = remove_adjustment(evaluation.cohort), evaluation.folds
    if has_site_groups(cohort):
        cohort = cohort.assign_groups(cohort.individual_indices)
        fold_count = min(evaluation.fold_count, DEFAULT_FOLD_COUNT)
        folds = make_folds(cohort, fold_count, len(folds), seed)
    return Evaluation(cohort, folds)


def compute_motion_correlation(cohort: Cohort) -> np.ndarray:
    """Return each edge's correlation, over participants, with mean framewise displacement."""
    motion, weights = cohort.table["mean_fd"].to_numpy(float), cohort.weights
    rows = []
    for region in range(len(cohort.regions)):
        edges = np.stack([scan.fc[region] for scan in cohort.scans], axis=1)
        rows.append(compute_correlation(motion, edges, weights * np.isfinite(edges + motion)))
    return np.array(rows)


def cross_validate_confound(evaluation: Evaluation, features: np.ndarray) -> OutOfFold:
    """Predict the target by a linear model of `features`.

    Parameters
    ----------
    evaluation : Evaluation
        The target and the folds.
    features : ndarray of shape (n_scans, n_columns)
        NaN where unknown.

    Returns
    -------
    dict of ndarray of shape (n_repeats, n_scans, ...)
        The out-of-fold `prediction` and, for classes, `probability`.
    """
    cohort = evaluation.cohort
    y, weights = cohort.y, cohort.weights
    fold_results = []
    for _, test in evaluation.iterate_test_sets():
        train = np.setdiff1d(np.arange(len(y)), test)
        model = make_pipeline(
            SimpleImputer(keep_empty_features=True),
            StandardScaler(),
            LogisticRegression(max_iter=1000) if cohort.classes else Ridge(),
        )
        fit_parameters = {f"{model.steps[-1][0]}__sample_weight": weights[train]}
        model.fit(features[train], y[train], **fit_parameters)
        fold_results.append({"prediction": model.predict(features[test])})
        if cohort.classes:
            fold_results[-1]["probability"] = model.predict_proba(features[test])
    return evaluation.gather_folds(fold_results)
