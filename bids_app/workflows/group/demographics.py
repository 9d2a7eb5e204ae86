"""The demographics table, and the sample sizes and exclusions of the methods text."""

from contextlib import suppress
from itertools import product

import pandas as pd

from bids_app.errors import ConnectomapError
from bids_app.evaluation.cohort import ID_COLUMNS
from bids_app.evaluation.demographics import merge_reasons, tabulate_demographics
from bids_app.io.phenotypes import ColumnKind, normalize_value
from bids_app.workflows.group.analysis_writer import AnalysisWriter
from bids_app.workflows.group.confounds import find_session_column
from bids_app.workflows.group.group_data import GroupData

# Phenotypes that are described even if they are not covariates.
STANDARD_PHENOTYPES: dict[str, ColumnKind] = {
    "age": "numbers",
    "sex": "classes",
    "gender": "classes",
}
DESCRIPTION = (
    "The participants, in total and by group. A number is first averaged over each participant's "
    "scans. p compares the groups, by one-way ANOVA or a chi-squared test, and is not corrected."
)


def write_demographics(data: GroupData, writer: AnalysisWriter) -> None:
    """Write `demographics.tsv`, if any scan is analyzed."""
    cohort, participants = data.cohort, data.cohort.table["participant_id"]
    if not cohort.scans:
        return
    is_analyzed = data.excluded["participant_id"].isin(participants)
    excluded = data.excluded[~is_analyzed].drop_duplicates("participant_id", ignore_index=True)
    excluded = excluded.assign(
        reason=merge_reasons(excluded["reason"]), group=_find_groups(data, excluded[ID_COLUMNS])
    )
    groups = _find_groups(data, cohort.table[ID_COLUMNS])
    table = tabulate_demographics(_collect_variables(data), participants, groups, excluded)
    writer.directory.write_table("demographics", table, DESCRIPTION)
    writer.steps["cohort_size"] = {
        "participant_count": participants.nunique(),
        "scan_count": len(participants),
        "region_count": len(cohort.regions),
        "group_sizes": participants.groupby(groups, observed=True).nunique().to_dict(),
        "site_count": cohort.table["site"].nunique(),
        "exclusions": excluded["reason"].value_counts().to_dict(),
        "partly_excluded_count": data.excluded["participant_id"][is_analyzed].nunique(),
    }


def _collect_variables(data: GroupData) -> pd.DataFrame:
    cohort = data.cohort
    variables = {}
    for name, kind in STANDARD_PHENOTYPES.items():
        if name != str(cohort.target).casefold():
            variables[name] = _read_optional_phenotype(data, name, kind, cohort.table[ID_COLUMNS])
    if cohort.target and not cohort.classes:
        variables[cohort.target.casefold()] = cohort.table["truth"]
    variables |= {str(name).casefold(): values for name, values in cohort.covariates.items()}
    variables.pop(str(cohort.site_column).casefold(), None)
    variables |= {name: cohort.table[name] for name in ("site", "mean_fd", "minutes")}
    return pd.DataFrame(variables).dropna(axis=1, how="all")


def _find_groups(data: GroupData, scans: pd.DataFrame) -> pd.Series:
    """Return the class of each of `scans`, crossed with its class of the interaction."""
    cohort = data.cohort
    factors = [(cohort.interaction, cohort.interaction_classes), (cohort.target, cohort.classes)]
    columns, levels = [], []
    for name, classes in factors:
        if name and classes:
            spellings = {normalize_value(label): label for label in classes}
            values = _read_optional_phenotype(data, name, "classes", scans)
            columns.append(values.map(normalize_value, na_action="ignore").map(spellings))
            levels.append(classes)
    names = {labels: ", ".join(labels) for labels in product(*levels) if labels}
    groups = [names.get(labels) for labels in zip(*columns, strict=True)] or [None] * len(scans)
    return pd.Series(groups, scans.index, pd.CategoricalDtype(list(names.values())))


def _read_optional_phenotype(
    data: GroupData, name: str, kind: ColumnKind, scans: pd.DataFrame
) -> pd.Series:
    """Return a phenotype, or NaN if it is absent or invalid: no result depends on it."""
    with suppress(ConnectomapError):
        column = find_session_column(name, scans, data.phenotypes) or data.phenotypes.find_column(
            name, scans, include_phenotype_directory=name not in STANDARD_PHENOTYPES
        )
        if column:
            return column.parse_values(kind)
    return pd.Series(None, scans.index, object)
