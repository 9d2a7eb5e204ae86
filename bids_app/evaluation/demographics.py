"""The description of a sample by group: its size, exclusions, phenotypes and head motion."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

ALL_GROUPS = "all"
NUMBER_PATTERN = re.compile(r"(?<![\w.-])(\d+(?:\.\d+)?)(?!\w)")
COLUMNS = ["variable", "level", "group", "count", "mean", "sd", "min", "max", "p"]


def tabulate_demographics(
    variables: pd.DataFrame, participants: pd.Series, groups: pd.Series, excluded: pd.DataFrame
) -> pd.DataFrame:
    """Describe all participants, and each group.

    Parameters
    ----------
    variables : DataFrame
        A row for each scan. Numeric columns are averaged within participants; others are counted.
    participants : Series
        The participant ID of each scan.
    groups : Series of dtype category
        The group of each scan. Without categories, only all participants are described.
    excluded : DataFrame
        `participant_id`, `reason` and `group` (NaN if unknown) of the excluded participants.

    Returns
    -------
    DataFrame
        With `COLUMNS`. `count` is a number of participants, except in the rows of `scans`. `p`
        compares the groups by one-way ANOVA or Pearson's chi-squared test, if each participant is
        in one group.
    """
    is_between = groups.nunique() > 1 and groups.groupby(participants).nunique().max() == 1
    rows = []
    for group in (None, *groups.cat.categories):
        mask = participants.notna() if group is None else groups == group
        group_excluded = excluded if group is None else excluded[excluded["group"] == group]
        group_rows = _describe_group(variables[mask], participants[mask], group_excluded)
        rows += [row | {"group": ALL_GROUPS if group is None else group} for row in group_rows]
    table = pd.DataFrame(rows).reindex(columns=COLUMNS)
    if is_between:
        p = {name: _compare_groups(variables[name], participants, groups) for name in variables}
        table["p"] = table["variable"].map(p)
    order = np.argsort(pd.factorize(table["variable"])[0], kind="stable")
    return table.iloc[order].reset_index(drop=True)


def merge_reasons(reasons: pd.Series) -> pd.Series:
    """Give one text to reasons that differ only in their numbers, with the range of each number.

    >>> merge_reasons(pd.Series(["FD is 0.9 mm, over 0.5.", "FD is 0.6 mm, over 0.5."]))[0]
    'FD is 0.6 to 0.9 mm, over 0.5.'
    """

    def merge_texts(texts: pd.Series) -> str:
        parts = map(set, zip(*map(NUMBER_PATTERN.split, texts), strict=True))
        return "".join(
            f"{min(part, key=float)} to {max(part, key=float)}" if len(part) > 1 else part.pop()
            for part in parts
        )

    reasons = reasons.astype(str)
    return reasons.groupby(reasons.str.replace(NUMBER_PATTERN, "0", regex=True)).transform(
        merge_texts
    )


def _describe_group(
    variables: pd.DataFrame, participants: pd.Series, excluded: pd.DataFrame
) -> Iterator[dict[str, Any]]:
    yield {"variable": "participants", "count": participants.nunique()}
    yield {"variable": "scans", "count": len(participants)}
    for name, values in variables.items():
        if pd.api.types.is_numeric_dtype(values):
            means = values.groupby(participants).mean()
            sd = (means - means.min()).std()  # exactly 0 for equal values
            summary = {"mean": means.mean(), "sd": sd, "min": means.min()}
            yield {"variable": name, "count": means.count(), "max": means.max()} | summary
        else:
            for level, count in participants.groupby(values).nunique().items():
                yield {"variable": name, "level": level, "count": count}
    yield {"variable": "excluded", "count": excluded["participant_id"].nunique()}
    for reason, count in excluded.groupby("reason")["participant_id"].nunique().items():
        yield {"variable": "exclusion_reason", "level": reason, "count": count}


def _compare_groups(values: pd.Series, participants: pd.Series, groups: pd.Series) -> float:
    is_numeric = pd.api.types.is_numeric_dtype(values)
    table = pd.DataFrame({"value": values, "group": groups.astype(object)}).groupby(participants)
    table = table.agg({"value": "mean" if is_numeric else "first", "group": "first"}).dropna()
    if table.nunique().min() < 2:
        return np.nan
    if not is_numeric:
        counts = pd.crosstab(table["value"], table["group"])
        return stats.chi2_contingency(counts, correction=False).pvalue
    samples = [sample for _, sample in table.groupby("group")["value"]]
    varies = any(sample.nunique() > 1 for sample in samples)
    return stats.f_oneway(*samples).pvalue if varies else np.nan
