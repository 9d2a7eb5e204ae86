"""The site and session of each scan, and the confounds that an analysis adjusts for."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from bids_app.errors import UsageError
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.covariates import attach_covariates, encode_covariates
from bids_app.evaluation.nuisance import find_confounds, get_nuisance_table
from bids_app.io.phenotypes import PhenotypeColumn, Phenotypes

SITE_COLUMNS = ("site", "site_id", "scanner", "center", "centre")
SESSION_TARGETS = ("session", "session_id")


def add_sites(cohort: Cohort, phenotypes: Phenotypes, column_name: str | None) -> Cohort:
    """Add each scan's site, from `column_name` or the first of `SITE_COLUMNS` that varies."""
    if column_name:
        columns = [phenotypes.require_column(column_name, cohort.table)]
    else:
        candidates = (phenotypes.find_column(name, cohort.table) for name in SITE_COLUMNS)
        columns = list(filter(None, candidates))
    if not columns:
        return replace(cohort, table=cohort.table.assign(site=np.nan))
    varying = (column for column in columns if column.parse_values("classes").nunique() > 1)
    column = next(varying, columns[0])
    table = cohort.table.assign(site=column.parse_values("classes"))
    return replace(cohort, table=table, site_column=column.name)


def find_session_column(
    name: str, scans: pd.DataFrame, phenotypes: Phenotypes
) -> PhenotypeColumn | None:
    """Return the scans' session labels if `name` denotes them and is not a phenotype."""
    if name.casefold() not in SESSION_TARGETS:
        return None
    if name.casefold() == "session" and phenotypes.find_column(
        name, scans, include_phenotype_directory=True
    ):
        return None
    labels = scans["session_id"].astype(object).map(remove_session_prefix, na_action="ignore")
    return PhenotypeColumn("session", labels, Path("sessions"))


def remove_session_prefix(label: str) -> str:
    """Return a session label without `ses-`."""
    return label.removeprefix("ses-")


def require_sessions(column: PhenotypeColumn) -> None:
    """Raise a `UsageError` if no scan has a session label."""
    if len(column.text) and column.text.isna().all():
        raise UsageError("--target session requires scans with a ses- entity, and none has one.")


def adjust_cohort(cohort: Cohort, adjust: str) -> Cohort:
    """Choose the confounds by `adjust` (auto or none), and give each scan its nuisance terms."""
    cohort = replace(cohort, confounds=find_confounds(cohort) if adjust == "auto" else ())
    design = encode_covariates(get_nuisance_table(cohort))
    return replace(cohort, scans=attach_covariates(cohort.scans, design))
