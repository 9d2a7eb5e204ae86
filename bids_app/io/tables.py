"""A tolerant reader of user-supplied tables, and writers of BIDS TSV files."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from bids_app.errors import InvalidDatasetError
from bids_app.io.files import require_file, write_atomically

MAX_TABLE_MB = 200  # 100,000 participants with 300 columns
ROW_CHUNK_SIZE = 20_000  # bounds the memory of the formatted cells
SEPARATORS = "\t,;| "
MISSING_VALUES = {"", "n/a", "na", "nan", "null", "#n/a"}
FORMULA_START = re.compile(r"^(?=[=@]|[+-].*[(!|])")  # a cell that a spreadsheet would evaluate


def read_table(path: Path, required: Sequence[str] = ()) -> pd.DataFrame:
    """Read a delimited table, detecting its encoding, separator and header row.

    Title rows and empty rows are skipped.

    Parameters
    ----------
    path : Path
        A table separated by tabs, commas, semicolons, vertical bars or spaces.
    required : sequence of str, optional
        Columns that identify the header row, matched regardless of case and renamed to this
        spelling. By default, the header is the first row with several cells.

    Returns
    -------
    DataFrame
        Stripped text, with NaN for missing values.
    """
    text = _read_text(path)
    header_index, separator = _find_header(path, text, required)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        rows = [[cell.strip() for cell in row] for row in reader][header_index:]
    except csv.Error as error:
        raise InvalidDatasetError(
            f"{path} has a quotation mark that is not closed ({error}). Close or remove it."
        ) from error
    column_count = max(map(len, rows))
    padded_rows = [row + [""] * (column_count - len(row)) for row in rows if any(row)]
    cells = pd.DataFrame(padded_rows, dtype=object)
    required_names = {_normalize_name(name): name for name in required}
    header = [required_names.get(_normalize_name(name), name) for name in cells.iloc[0]]
    table = cells.iloc[1:].set_axis(header, axis=1).reset_index(drop=True)
    table = table.mask(table.map(str.lower).isin(MISSING_VALUES))
    _check_header(path, table)
    return table.drop(columns="", errors="ignore")


def find_column(table: pd.DataFrame, name: str) -> str | None:
    """Return the column `name`, else its only case-insensitive match, else None."""
    matches = [column for column in table if _normalize_name(column) == _normalize_name(name)]
    return name if name in matches else matches[0] if len(matches) == 1 else None


def parse_numbers(column: pd.Series, path: Path) -> pd.Series:
    """Convert text with decimal points or decimal commas to finite floats.

    Parameters
    ----------
    column : Series
        Text values; NaN is preserved.
    path : Path
        The source file, for error messages.
    """
    text = column.dropna().astype(str)
    with_comma = text[text.str.contains(",")]
    if len(with_comma) and with_comma.str.fullmatch(r"-?[1-9]\d{0,2},\d{3}").all():
        raise InvalidDatasetError(
            f"In {path}, column {column.name} has values such as {with_comma.iloc[0]!r}, whose "
            "comma may mark decimals or thousands. Use a decimal point, and no thousands "
            "separator."
        )
    normalized = text.str.replace(",", ".").str.replace("\N{MINUS SIGN}", "-")
    numbers = pd.to_numeric(normalized, errors="coerce").astype(float)
    if len(invalid_values := text[~np.isfinite(numbers)]):
        raise InvalidDatasetError(
            f"In {path}, column {column.name} must be numeric but has "
            f"{', '.join(map(repr, invalid_values.unique()[:5]))}. Write each value as a number, "
            "or as n/a."
        )
    return numbers.reindex(column.index)


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write a table without its index; missing values are `n/a`.

    Text that a spreadsheet would evaluate gets a leading space, which `read_table` strips.
    """
    with _open_tsv(path) as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(map(_escape_formula, table.columns))
        for start in range(0, len(table), ROW_CHUNK_SIZE):
            chunk = table.iloc[start : start + ROW_CHUNK_SIZE]
            writer.writerows(
                zip(*(_format_cells(cells) for _, cells in chunk.items()), strict=True)
            )


def write_matrix(path: Path, matrix: np.ndarray, names: Sequence[str]) -> None:
    """Write a matrix with a first column `Node`, and region names on both axes.

    Parameters
    ----------
    path : Path
        The output file.
    matrix : ndarray of shape (n_regions, n_regions)
        Written with 7 significant digits; NaN is `n/a`.
    names : sequence of str
        Region names, in the order of `matrix`.
    """
    # A group analysis writes thousands of these, which pandas would format cell by cell.
    row_format = "\t%.7g" * len(names) + "\n"
    labels = [_escape_formula(name) for name in names]
    with _open_tsv(path) as file:
        csv.writer(file, delimiter="\t", lineterminator="\n").writerow(["Node", *labels])
        label_writer = csv.writer(file, delimiter="\t", lineterminator="")
        for label, row in zip(labels, matrix, strict=True):
            label_writer.writerow([label])
            file.write((row_format % tuple(row.tolist())).replace("nan", "n/a"))


def read_derivative_table(path: Path, text_columns: Sequence[str]) -> pd.DataFrame:
    """Read the output of `write_table`. `text_columns` remain text even if they look numeric."""
    return pd.read_csv(
        path,
        sep="\t",
        dtype=dict.fromkeys(text_columns, str),
        keep_default_na=False,
        na_values=["n/a"],
        skipinitialspace=True,
    )


@contextmanager
def _open_tsv(path: Path) -> Iterator[TextIO]:
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        yield file


def _format_cells(column: pd.Series) -> Sequence[object]:
    """Format a column like `DataFrame.to_csv`, which is four times slower."""
    if column.dtype.kind == "f":
        numbers = column.to_numpy(float, na_value=np.nan).tolist()
        return ("%.7g " * len(numbers) % tuple(numbers)).replace("nan", "n/a").split()
    cells = np.where(column.isna(), "n/a", column.to_numpy(object)).tolist()
    escaped = {text: _escape_formula(text) for text in set(map(str, cells))}
    return [escaped[cell] if isinstance(cell, str) else cell for cell in cells]


def _escape_formula(value: object) -> object:
    return FORMULA_START.sub(" ", value) if isinstance(value, str) else value


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def _read_text(path: Path) -> str:
    if require_file(path).stat().st_size > MAX_TABLE_MB * 2**20:
        raise InvalidDatasetError(
            f"{path} exceeds the size limit of {MAX_TABLE_MB} MB. Remove unused columns."
        )
    try:
        return path.read_text(json.detect_encoding(path.read_bytes()[:4]))
    except UnicodeError as error:
        raise InvalidDatasetError(
            f"{path} is not text in the UTF-8 encoding. Save it as UTF-8 TSV or CSV."
        ) from error


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[int, str]:
    """Return the index of the header row, and the separator."""
    lines = text.split("\n", 50)[:50]
    required_names = set(map(_normalize_name, required))
    candidates = []
    for separator in SEPARATORS:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):  # with another separator, a wide row exceeds the cell size limit
            for line, row in enumerate(reader):
                names = [_normalize_name(cell) for cell in row if cell.strip()]
                if names and required_names <= set(names):
                    # A single cell or space-separated words may be a title, so they rank last.
                    candidates.append((len(names) == 1, separator == " ", line, separator))
    if not candidates:
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InvalidDatasetError(
            f"{path} has no header row with the columns {', '.join(required) or 'of a table'}; it "
            f"starts with {first[:200]!r}. Add or rename these columns."
        )
    return min(candidates, key=lambda candidate: candidate[:3])[2:]


def _check_header(path: Path, table: pd.DataFrame) -> None:
    duplicates = [name for name, count in Counter(table.columns).items() if name and count > 1]
    if duplicates:
        raise InvalidDatasetError(f"{path} has two columns named {duplicates[0]}. Rename one.")
    # A first column with no name is the row number that R and pandas add.
    unnamed = table.iloc[:, 1:].loc[:, table.columns[1:] == ""].notna().any(axis=1)
    if unnamed.any():
        row = ", ".join(table[unnamed].iloc[0].dropna()[:4])
        raise InvalidDatasetError(
            f"In {path}, the row that starts {row!r} has a value under no column name. Name the "
            "column, or quote values that contain the separator."
        )
