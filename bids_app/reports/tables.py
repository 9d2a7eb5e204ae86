"""The sortable tables of a group report."""

from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import quote

import numpy as np
import pandas as pd

from bids_app.io.outputs import get_report_path
from bids_app.qc.metrics import QUALITY_METRICS
from bids_app.reports._drawing.axes import MINUS, format_number
from bids_app.reports.glossary import STAGE_LABELS, STATUS_ORDER, format_p_value, get_column_label
from bids_app.reports.report_data import ReportData

OUTLIER_Z = 3.5  # Iglewicz and Hoaglin's threshold for the modified z-score
MIN_SCANS_FOR_OUTLIERS = 5
MAX_ROWS = 2000  # with more, a browser is slow to sort and filter


@dataclass(frozen=True)
class Cell:
    """A table cell. If `value` is set, the column sorts by it instead of by `text`."""

    text: str
    style: str = ""
    value: float | None = None
    link: str = ""


@dataclass(frozen=True)
class Table:
    """A titled table of cells, with a footnote."""

    title: str
    columns: list[str]
    rows: list[tuple[Cell, ...]]
    note: str = ""

    @property
    def visible_rows(self) -> list[tuple[Cell, ...]]:
        """The first `MAX_ROWS` rows, which the report displays."""
        return self.rows[:MAX_ROWS]


def flag_outliers(values: pd.Series) -> pd.Series:
    """Flag outliers by modified z-score, one-sided if the metric `values.name` has a worse side.

    If the median absolute deviation is 0, the mean absolute deviation is used.
    """
    deviation = values - values.median()
    absolute_deviation = deviation.abs()
    # Both factors give the standard deviation of a normal distribution.
    robust_std = 1.4826 * absolute_deviation.median() or 1.2533 * absolute_deviation.mean()
    metric = QUALITY_METRICS.get(str(values.name))
    one_sided = {"high": deviation, "low": -deviation, None: absolute_deviation}
    is_outlier = one_sided[metric.worse if metric else None] > OUTLIER_Z * robust_std
    return is_outlier & (values.count() >= MIN_SCANS_FOR_OUTLIERS)


def select_metric_columns(scans: pd.DataFrame) -> pd.DataFrame:
    """Return the numeric columns that have at least one value."""
    return scans.select_dtypes("number").dropna(axis=1, how="all")


def build_quality_tables(results: ReportData) -> list[Table]:
    """Return one table per stage, sorted by severity and then by outlier count."""
    if results.quality.empty:
        return []
    by_stage = dict(list(results.quality.groupby("stage")))
    tables = (
        _build_quality_table(results, stage, by_stage[stage])
        for stage in STAGE_LABELS
        if stage in by_stage
    )
    return [table for table in tables if len(table.columns) > 1]


def build_results_table(title: str, table: pd.DataFrame, note: str = "") -> list[Table]:
    """Return a list with `table` without its empty columns, or an empty list if it has no row."""
    table = table.dropna(axis=1, how="all")
    estimate_column = "estimate" if "estimate" in table else "difference"
    columns = (
        _build_number_cells(table[name], table[estimate_column if name.startswith("ci_") else name])
        if table[name].dtype.kind in "fi"
        else _build_text_cells(table[name])
        for name in table
    )
    rows = list(zip(*columns, strict=True))
    return [Table(title, list(map(get_column_label, table)), rows, note)] if rows else []


def _build_quality_table(results: ReportData, stage: str, scans: pd.DataFrame) -> Table:
    values = select_metric_columns(scans)
    flags = values.apply(flag_outliers)
    by_status = scans["status"].map({"failed": "fail", "excluded": "excluded"})
    statuses = by_status.astype(object).fillna(scans["verdict"])
    ranks = statuses.map({status: rank for rank, status in enumerate(STATUS_ORDER)})
    columns = {"Scan": [_build_link_cell(results, scan) for _, scan in scans.iterrows()]}
    if ranks.notna().any():
        columns["Status"] = [
            Cell("n/a", value=rank) if np.isnan(rank) else Cell(status, "status", rank)
            for status, rank in zip(statuses, ranks, strict=True)
        ]
    columns |= {
        get_column_label(name): _build_number_cells(values[name], values[name], flags[name])
        for name in values
    }
    if scans["reason"].notna().any():
        columns["Reason"] = _build_text_cells(scans["reason"].fillna(""))
    rows = list(zip(*columns.values(), strict=True))
    order = np.lexsort([-flags.sum(axis=1), ranks.fillna(len(STATUS_ORDER))])
    note = (
        f"{flags.any(axis=1).sum():,} of {len(scans):,} have an outlier (!): a value over "
        f"{OUTLIER_Z} robust standard deviations from the median, on the worse side. This "
        "alone does not exclude a scan."
    )
    note = note if len(scans) >= MIN_SCANS_FOR_OUTLIERS and values.size else ""
    return Table(f"{STAGE_LABELS[stage]} scans", list(columns), [rows[i] for i in order], note)


def _build_link_cell(results: ReportData, scan: pd.Series) -> Cell:
    """Link to the scan's section of its participant's report, where there is one."""
    page = get_report_path(results.root, scan["participant_id"])
    url = f"../../{quote(page.name)}#{quote(scan['name'])}_{scan['stage']}"
    return Cell(scan["name"], link=url if page.exists() else "")


def _build_number_cells(
    values: pd.Series, reference: pd.Series, flags: Iterable[bool] | None = None
) -> list[Cell]:
    flags = [False] * len(values) if flags is None else flags
    cells = zip(_format_aligned(values, reference), flags, values, strict=True)
    return [Cell(text, "n outlier" if flag else "n", value) for text, flag, value in cells]


def _format_aligned(values: pd.Series, reference: pd.Series) -> list[str]:
    """Format a column with fixed decimals: three significant digits of the median `reference`."""
    if values.name in ("p", "p_fdr", "p_fwe", "p_nbs", "p_study"):
        return [format_p_value(p).removeprefix("p").lstrip(" =") for p in values]
    magnitudes = reference[np.isfinite(reference) & (reference != 0)].abs()
    is_integer = (magnitudes % 1 == 0).all()
    decimals = 0 if is_integer else int(np.clip(2 - np.floor(np.log10(magnitudes.median())), 0, 4))
    return [
        f"{value:,.{decimals}f}".replace("-", MINUS) if np.isfinite(value) else format_number(value)
        for value in values
    ]


def _build_text_cells(values: pd.Series) -> list[Cell]:
    return [
        Cell(str(value), "long-text" * (len(str(value)) > 40)) for value in values.fillna("n/a")
    ]
