"""The weights of a linear predictive model on the edges, summarized over folds."""

import numpy as np
import pandas as pd

from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.families import label_edges
from bids_app.evaluation.metrics import EPSILON


def tabulate_edge_weights(cohort: Cohort, weights: np.ndarray) -> pd.DataFrame:
    """Average the weights over folds, each scaled to a root mean square of 1.

    `stability` is the fraction of folds with the sign of the mean. Of two classes only the second
    is listed, since the first has the opposite weights.

    Parameters
    ----------
    cohort : Cohort
    weights : ndarray of shape (n_folds, n_outputs, n_edges)
        In the order of the upper triangle.

    Returns
    -------
    DataFrame
        With the columns `region_a`, `region_b`, `class`, `weight` and `stability`.
    """
    root_mean_squares = np.sqrt(np.mean(weights**2, axis=2, keepdims=True))
    weights = weights / np.where(root_mean_squares > 0, root_mean_squares, EPSILON)
    means = weights.mean(axis=0)
    stabilities = np.mean(np.sign(weights) * np.sign(means) > 0, axis=0)
    edges = label_edges(cohort, np.triu_indices(len(cohort.regions), 1))
    tables = [
        edges.assign(**{"class": label}, weight=mean, stability=stability)
        for label, mean, stability in zip(cohort.classes or [None], means, stabilities, strict=True)
    ]
    return pd.concat(tables[1:] if len(tables) == 2 else tables, ignore_index=True)
