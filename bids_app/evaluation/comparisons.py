"""The table of model comparisons, with p-values corrected for their number."""

import numpy as np
import pandas as pd

UNINFORMED_MODELS = ("constant", "mean-sc")  # they read no FC, so they are at chance


def correct_comparisons(comparisons: pd.DataFrame, confound_models: list[str]) -> pd.DataFrame:
    """Add `p_fwe`: Holm's correction over the models with the same task, metric and reference.

    The confound models are a separate family, and so are the `UNINFORMED_MODELS`.

    Parameters
    ----------
    comparisons : DataFrame
        With the columns `task`, `model`, `against`, `metric` and `p`.
    confound_models : list of str
        The values of `model` that predict from a confound.

    Returns
    -------
    DataFrame
    """
    models = comparisons["model"]
    roles = [models.isin(confound_models), models.isin(UNINFORMED_MODELS)]
    families = comparisons.groupby(["task", "against", "metric", *roles])
    return comparisons.assign(p_fwe=families["p"].transform(correct_holm))


def correct_holm(p_values: pd.Series) -> pd.Series:
    """Return Holm's step-down adjusted p-values. NaN is not counted, and stays NaN."""
    ordered = p_values.dropna().sort_values()
    adjusted = (ordered * np.arange(len(ordered), 0, -1)).cummax().clip(upper=1)
    return adjusted.reindex(p_values.index)
