"""Encoding of the nuisance terms as `Scan.covariates`, which models regress out of features.

Every class gets a named indicator, so that a saved model can encode new scans in the same way.
Tests use `statistics.design` instead, whose columns are standardized and of full rank.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bids_app.models.scans import Scan

log = logging.getLogger(__name__)


def encode_covariates(covariates: pd.DataFrame) -> pd.DataFrame:
    """Return numeric columns unchanged, and text as indicator columns named `<name>=<value>`."""
    if covariates.columns.empty:
        return covariates
    return pd.get_dummies(covariates, prefix_sep="=").astype(float)


def encode_new_covariates(
    covariates: pd.DataFrame, training_columns: Sequence[str], normalize: Callable[[str], str]
) -> pd.DataFrame:
    """Encode the covariates of new scans with the columns of the training design.

    Parameters
    ----------
    covariates : DataFrame
        One row for each scan. Categorical columns have the dtype `object`.
    training_columns : sequence of str
        The columns that `encode_covariates` returned for the training scans.
    normalize : callable
        Maps all spellings of a value to one key.

    Returns
    -------
    design : DataFrame with `training_columns`
        The indicators of a missing or unseen class are NaN, so that it is not adjusted for.
    """
    spellings = {normalize(column): column for column in training_columns}
    design = encode_covariates(covariates)
    design = design.rename(columns=lambda column: spellings.get(normalize(column), column))
    for column in design.columns.difference(training_columns):
        log.warning("No training scan had %s, so it is not adjusted for.", column)
    design = design.reindex(columns=training_columns, fill_value=0.0)
    for name in covariates.select_dtypes(object):
        prefix = f"{normalize(name)}="
        indicators = [column for column in design if normalize(column).startswith(prefix)]
        design.loc[design[indicators].sum(axis=1) == 0, indicators] = np.nan
    return design


def attach_covariates(scans: list[Scan], design: pd.DataFrame) -> list[Scan]:
    """Return `scans` with the rows of `design` as their covariates."""
    if design.columns.empty:
        return scans
    rows = zip(scans, design.to_numpy(), strict=True)
    return [replace(scan, covariates=row) for scan, row in rows]
