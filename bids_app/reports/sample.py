"""The report's tables of demographics and of scores by site."""

from typing import Any

import pandas as pd

from bids_app.reports._drawing.axes import format_number
from bids_app.reports.glossary import get_column_label
from bids_app.reports.report_data import MAIN_METRIC, ReportData
from bids_app.reports.tables import Cell, Table, build_results_table

DEMOGRAPHICS_NOTE = (
    "Counts of participants, or mean (SD). A p-value compares the groups, and is not corrected."
)
SITE_NOTE = "The held-out predictions of each site, pooled over the folds."


def build_demographics_table(results: ReportData) -> list[Table]:
    """Return the demographics with a column for each group, as in a paper."""
    table = results.get_table("demographics")
    if table.empty:
        return []
    groups, has_tests, rows = list(table["group"].unique()), table["p"].notna().any(), []
    for (variable, level), values in table.groupby(["variable", "level"], sort=False, dropna=False):
        label = get_column_label(variable) + ("" if pd.isna(level) else f": {level}")
        texts = {row.group: _format_summary(row) for row in values.itertuples()}
        cells = [Cell(texts.get(group, "0"), "n") for group in groups]
        p = values["p"].iloc[0]
        cells += [Cell("" if pd.isna(p) else f"{p:.2g}", "n")] if has_tests else []
        rows.append((Cell(label, "long-text"), *cells))
    columns = ["Variable", *groups, *(["p"] if has_tests else [])]
    return [Table("Demographics", columns, rows, DEMOGRAPHICS_NOTE)]


def build_site_table(results: ReportData) -> list[Table]:
    """Return the main model's main score in each site."""
    if results.get_table("site_scores").empty:
        return []
    metric, model = MAIN_METRIC[results.summary["task"]], results.main_model
    table = results.select_rows("site_scores", model=model, metric=metric)
    title = f"{get_column_label(metric)} of {model} by site"
    return build_results_table(title, table.rename(columns={"mean": "estimate"}), SITE_NOTE)


def _format_summary(row: Any) -> str:
    if pd.isna(row.mean):
        return f"{row.count:,}"
    return f"{format_number(row.mean)} ({format_number(row.sd)})"
