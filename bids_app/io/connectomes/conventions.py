"""Conversion of any pipeline's matrices to FC as Pearson's r and SC as symmetric weights."""

import numpy as np

from bids_app.errors import UnusableDataError
from bids_app.evaluation.sessions import correlate_time_series
from bids_app.io.connectomes.matrices import LabeledArray
from bids_app.io.names import parse_name

MAX_FISHER_Z = 20  # the z of the correlation nearest to 1 in double precision
MIN_DIAGONAL_Z = 2.5  # just below arctanh(0.99), to which a diagonal of 1 is commonly clipped
ROUNDING_TOLERANCE = 2e-3  # of half precision, the coarsest in which correlations are shared


def compare_with_signals(matrix: LabeledArray, signals: LabeledArray | None) -> bool | None:
    """Return whether an ambiguous `matrix` is nearer to the z of its `signals` than to their r.

    The result is None if `matrix` is not ambiguous, or if it has no signals of the same regions.
    """
    if not signals or signals.names != matrix.names:
        return None
    if _has_unit_diagonal(matrix) or _is_certainly_fisher_z(matrix):
        return None
    r, values = correlate_time_series(signals.values), _fill_triangles(matrix.values)
    return bool(np.nansum(abs(np.tanh(values) - r) - abs(values - r)) < 0)


def find_fisher_z(runs: list[tuple[LabeledArray, bool | None]]) -> np.ndarray:
    """Detect which runs store FC as Fisher's z.

    The file name or a value beyond 1 identifies z. Weak connections are within [-1, 1] in both
    conventions: such a matrix is compared with the correlation of its signals, or else follows the
    majority of the matrices with the same type of diagonal.

    Parameters
    ----------
    runs : list[tuple[LabeledArray, bool or None]]
        The matrix of each run, and the result of `compare_with_signals`.

    Returns
    -------
    ndarray of shape (n_runs,)
        True where the matrix is Fisher's z.
    """
    is_z = np.array([_is_certainly_fisher_z(matrix) for matrix, _ in runs], bool)
    has_unit_diagonal = np.array([_has_unit_diagonal(matrix) for matrix, _ in runs], bool)
    is_z[has_unit_diagonal] |= 2 * is_z[has_unit_diagonal].sum() > has_unit_diagonal.sum()
    certain_count = is_z[~has_unit_diagonal].sum()
    for index in np.flatnonzero(~is_z & ~has_unit_diagonal):
        matrix, is_nearer_to_z = runs[index]
        if is_nearer_to_z is not None:
            is_z[index] = is_nearer_to_z
        elif 0 < 2 * certain_count < (~has_unit_diagonal).sum():
            raise UnusableDataError(
                f"{matrix.path} may contain r or Fisher's z: its values are within [-1, 1], but "
                f"those of {certain_count} similar matrices are not. Set the diagonal of r "
                "matrices to 1, or name the z files stat-fisherz."
            )
        else:
            is_z[index] = certain_count > 0
    return is_z


def convert_to_fc(matrix: LabeledArray, is_fisher_z: bool) -> np.ndarray:
    """Return Pearson's r with a diagonal of 1. A region with no correlation is NaN throughout."""
    fc = _fill_triangles(matrix.values)
    if (np.isfinite(fc) & (np.abs(fc) > MAX_FISHER_Z)).any():
        raise UnusableDataError(
            f"{matrix.path} contains neither correlations nor their Fisher z: its values exceed "
            f"{MAX_FISHER_Z}. Write Pearson's r, or exclude the scan with --exclude."
        )
    fc = np.tanh(fc) if is_fisher_z else fc.clip(-1, 1)
    if (np.abs(fc - fc.T) > ROUNDING_TOLERANCE).any():
        raise UnusableDataError(
            f"{matrix.path} is not symmetric, so it is not a correlation matrix. Check that its "
            "rows and columns are in the same order, or exclude the scan with --exclude."
        )
    missing = ~(np.abs(fc) > 0).any(1)
    np.fill_diagonal(fc, 1)
    fc[missing] = fc[:, missing] = np.nan
    return fc


def convert_to_sc(matrix: LabeledArray) -> np.ndarray:
    """Return symmetric weights with a diagonal of 0. Directed counts are averaged."""
    sc = _fill_triangles(matrix.values)
    if (sc < 0).any() or np.isinf(sc).any():
        raise UnusableDataError(
            f"{matrix.path} has negative or infinite weights. Write SC as counts or densities, or "
            "exclude the scan with --exclude."
        )
    np.fill_diagonal(sc, np.where(np.isnan(sc).sum(1) == len(sc) - 1, np.nan, 0))
    return (sc + sc.T) / 2


def _is_certainly_fisher_z(matrix: LabeledArray) -> bool:
    values = matrix.values  # giga_connectome may put any number on the diagonal of r
    exceeds_one = np.abs(values) > 1 + ROUNDING_TOLERANCE
    has_large_edge = exceeds_one.sum() > exceeds_one.trace()
    has_large_diagonal = np.fmin.reduce(values.diagonal()) > MIN_DIAGONAL_Z
    return bool(_is_named_fisher_z(matrix.path.name) or has_large_edge or has_large_diagonal)


def _is_named_fisher_z(name: str) -> bool:
    """Search only the entities that describe the values: a participant may be named Fisher."""
    entities = parse_name(name.lower())
    stat = entities.get("stat") or entities.get("meas") or entities.get("measure", "")
    return "fisher" in stat + entities.get("desc", "") or stat.endswith("z")


def _has_unit_diagonal(matrix: LabeledArray) -> bool:
    diagonal = matrix.values.diagonal()
    return bool(2 * (abs(diagonal - 1) < ROUNDING_TOLERANCE).sum() > np.isfinite(diagonal).sum())


def _fill_triangles(values: np.ndarray) -> np.ndarray:
    """Return a copy with a diagonal of 0, mirrored if only one triangle is filled in."""
    matrix = values.copy()
    np.fill_diagonal(matrix, 0)
    is_nonzero, lower = np.abs(matrix) > 0, np.tri(len(matrix), dtype=bool)
    if not (is_nonzero & lower).any():
        return np.where(lower, matrix.T, matrix)
    return matrix if (is_nonzero & ~lower).any() else np.where(lower, matrix, matrix.T)
