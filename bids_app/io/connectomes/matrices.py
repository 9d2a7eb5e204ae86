"""Readers of the connectivity matrices and regional signals of each supported pipeline."""

import csv
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from bids_app.errors import UnusableDataError
from bids_app.io.connectomes.cifti import CIFTI_EXTENSIONS, read_parcellated_cifti
from bids_app.io.files import require_file

MAX_FILE_MB = 500  # a matrix of 5,000 regions, or 20,000 volumes of 1,000
MAT_CONNECTOME = re.compile(r"(?:atlas_)?([A-Za-z0-9]+)_(\w+)_connectivity")
MISSING_CELL = re.compile(r"(?i)(?<![^\t])(n/?a)?(?![^\t])")
CONFIGURATION_HASH = re.compile(r"_hash-[0-9A-Za-z+]+$")  # of XCP-D's --output-layout multiverse


@dataclass(frozen=True)
class LabeledArray:
    """A file's region `names` and `values`: (n_regions, n_regions) or (n_volumes, n_regions)."""

    path: Path
    names: tuple[str, ...]
    values: np.ndarray
    repetition_time: float | None = None  # from the header of a CIFTI time series


def read_signals(path: Path) -> LabeledArray:
    """Read regional time series.

    Parameters
    ----------
    path : Path
        A TSV, CSV or `.ptseries.nii` file.

    Returns
    -------
    LabeledArray
        float32 values of shape (n_volumes, n_regions). Infinite values and constant regions are
        NaN.
    """
    with _translate_read_errors(path):
        if path.name.endswith(CIFTI_EXTENSIONS):
            signals = _read_cifti(path)
        else:
            names, rows = _split_header(_read_lines(path))
            if names[0] == "":  # the row numbers that pandas and R write
                names, rows = names[1:], [row.partition("\t")[2] for row in rows]
            signals = LabeledArray(path, names, _parse_rows(rows, len(names)))
    values = signals.values
    values[np.isinf(values)] = np.nan
    values[:, np.fmax.reduce(values) == np.fmin.reduce(values)] = np.nan
    return signals


def read_matrix(path: Path) -> LabeledArray:
    """Read a square connectivity matrix.

    Parameters
    ----------
    path : Path
        A `.pconn.nii` file, or a table with an optional header and column of region names.

    Returns
    -------
    LabeledArray
        float32 values of shape (n_regions, n_regions), with the rows in column order.
    """
    with _translate_read_errors(path):
        if path.name.endswith(CIFTI_EXTENSIONS):
            return _read_cifti(path)
        names, rows = _split_header(_read_lines(path), is_square=True)
        if len(names) == len(rows) and names[0].lower() not in ("node", ""):
            return LabeledArray(path, names, _parse_rows(rows, len(names)))
        labels, _, numbers = zip(*(row.partition("\t") for row in rows), strict=True)
        names, labels = names[1:], _split_cells("\t".join(labels))
        if sorted(labels) != sorted(names):
            raise ValueError(
                f"its {len(labels)} row names do not match its {len(names)} column names"
            )
        values = _parse_rows(list(numbers), len(names))
        return LabeledArray(path, names, values[get_name_indices(labels, names)])


def remove_configuration_hash(name: str) -> str:
    """Return a column or region name without XCP-D's `_hash-<label>`."""
    return CONFIGURATION_HASH.sub("", name)


def list_mat_connectomes(path: Path) -> list[tuple[str, str]]:
    """Return the atlas and the measure of each matrix in a QSIRecon file."""
    from scipy.io import whosmat

    with _translate_read_errors(path):
        matches = (MAT_CONNECTOME.fullmatch(name) for name, *_ in whosmat(require_file(path)))
    return [(match[1], match[2]) for match in matches if match]


def read_mat_connectome(path: Path, atlas: str, measure: str) -> LabeledArray:
    """Read one matrix of a QSIRecon file. QSIPrep wrote the same without `atlas_`."""
    from scipy.io import loadmat

    keys = f"{atlas}_{measure}_connectivity", f"{atlas}_region_labels"
    with _translate_read_errors(path):
        variables = loadmat(path, variable_names=[p + key for key in keys for p in ("", "atlas_")])
        matrix, labels = (variables.get(f"atlas_{key}", variables.get(key)) for key in keys)
        labels = np.arange(len(matrix)) if labels is None else labels
        names = tuple(str(np.squeeze(label)).strip() for label in labels.ravel())
        if matrix.shape != (len(names), len(names)):
            raise ValueError(f"{keys[0]} is {matrix.shape}, for {len(names)} regions")
    return LabeledArray(path, names, matrix.astype(np.float32))


def get_name_indices(names: tuple[str, ...], ordered_names: tuple[str, ...]) -> np.ndarray:
    """Return the index in `names` of each of `ordered_names`."""
    index_by_name = {name: index for index, name in enumerate(names)}
    return np.array([index_by_name[name] for name in ordered_names])


def _read_cifti(path: Path) -> LabeledArray:
    names, values, repetition_time = read_parcellated_cifti(_check_size(path))
    return LabeledArray(path, _check_unique(names), values, repetition_time)


def _check_size(path: Path) -> Path:
    if require_file(path).stat().st_size > MAX_FILE_MB * 2**20:
        raise ValueError(f"it exceeds the size limit of {MAX_FILE_MB} MB")
    return path


def _check_unique(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise ValueError("two of its regions share a name")
    return names


def _read_lines(path: Path) -> list[str]:
    """Return a table's lines, separated by tabs. XCP-D 0.3 and earlier may have used commas."""
    text = _check_size(path).read_text("utf-8-sig").strip("\n")
    lines = (text if "\t" in text else text.replace(",", "\t")).split("\n")
    if len(lines) < 2:
        raise ValueError("it has no rows")
    return lines


def _split_header(lines: list[str], is_square: bool = False) -> tuple[tuple[str, ...], list[str]]:
    """Return the column names and the data rows. Without a header, columns are numbered from 0.

    A first line of numbers is a header only if they are distinct integers, as label values are,
    and it is not needed to make a matrix square.
    """
    cells = _split_cells(lines[0])
    try:
        numbers = np.array([cell.replace("n/a", "nan") for cell in cells], float)
    except ValueError:
        return _check_unique(cells), lines[1:]
    are_label_values = (numbers == numbers.round()).all() and len(set(numbers)) == len(numbers)
    if are_label_values and not (is_square and len(lines) == len(cells)):
        return cells, lines[1:]
    return tuple(map(str, range(len(cells)))), lines


@lru_cache  # every file of a cohort has the same header
def _split_cells(line: str) -> tuple[str, ...]:
    cells = next(csv.reader([line], delimiter="\t"))
    return tuple(remove_configuration_hash(cell.strip()) for cell in cells)


def _parse_rows(rows: list[str], column_count: int) -> np.ndarray:
    try:
        values = _parse_numbers([row.replace("n/a", "nan") if "/" in row else row for row in rows])
    except ValueError:  # pandas and R spell missing values in other ways, which are slow to find
        values = _parse_numbers([MISSING_CELL.sub("nan", row) for row in rows])
    if values.shape[1] != column_count:
        raise ValueError(f"it has {column_count} column names and {values.shape[1]} columns")
    return values


def _parse_numbers(rows: list[str]) -> np.ndarray:
    return np.loadtxt(rows, np.float32, comments=None, delimiter="\t", ndmin=2)


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    from scipy.io.matlab import MatReadError

    try:
        yield
    except (OSError, ValueError, IndexError, TypeError, zlib.error, MatReadError) as error:
        raise UnusableDataError(
            f"{path} cannot be read as numbers by region: {str(error).rstrip('.')}. Regenerate or "
            "restore the file, or exclude the scan with --exclude."
        ) from error
