"""Scores of the held-out predictions within each site."""

import numpy as np
import pandas as pd

from bids_app.evaluation.deconfounding import ScoringAdjustment
from bids_app.evaluation.scores import Evaluation, OutOfFold

MIN_INTERVAL_PARTICIPANTS = 5  # a jackknife over fewer is unreliable
COLUMNS = ["site", "model", "metric", "mean", "ci_low", "ci_high", "participant_count"]


def tabulate_site_scores(evaluation: Evaluation, results: dict[str, OutOfFold]) -> pd.DataFrame:
    """Score each model in each site.

    A site's predictions are pooled over folds, and its scores averaged over repeats. The weights
    and the adjusted target are those of the overall scores.

    Parameters
    ----------
    evaluation : Evaluation
    results : dict
        The out-of-fold results, by model name.

    Returns
    -------
    DataFrame
        With `COLUMNS`. A score that a site cannot have, such as the AUC of one class, is NaN.
    """
    adjustment, cohort, tables = evaluation.adjustment, evaluation.cohort, []
    cohort = cohort.assign_groups(cohort.individual_indices)
    for site in sorted(set(cohort.table["site"].dropna())):
        mask = (cohort.table["site"] == site).to_numpy()
        site_evaluation = Evaluation(
            cohort.select(mask),
            np.zeros_like(evaluation.folds[:, mask]),
            ScoringAdjustment(adjustment.target[mask], adjustment.weight_factors[mask]),
        )
        scores = {
            model: site_evaluation.score({key: values[:, mask] for key, values in result.items()})
            for model, result in results.items()
        }
        table = site_evaluation.tabulate(scores)
        participant_count = site_evaluation.cohort.participant_count
        if participant_count < MIN_INTERVAL_PARTICIPANTS:
            table[["ci_low", "ci_high"]] = np.nan
        tables.append(table.assign(site=site, participant_count=participant_count))
    return pd.concat(tables, ignore_index=True)[COLUMNS]
