"""Grouped sums and column spaces of (rows, columns) arrays. Groups are integer codes from 0."""

import numpy as np
from scipy import sparse

RANK_TOLERANCE = 1e-6  # a standardized column with a smaller residual norm is collinear


def sum_within(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the sum of the rows of each group, of shape (groups, columns)."""
    if not groups.any():
        return values.sum(axis=0, keepdims=True)
    row_count = len(groups)
    entries = np.ones(row_count, np.float32), groups, np.arange(row_count + 1)
    return sparse.csc_array(entries, shape=(groups.max() + 1, row_count)) @ values


def average_within(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the mean of each group's finite values, or NaN if it has none."""
    if np.array_equal(groups, np.arange(len(groups))):
        return values
    finite_mask = np.isfinite(values)
    sums = sum_within(np.where(finite_mask, values, 0), groups)
    with np.errstate(invalid="ignore"):
        return sums / sum_within(finite_mask, groups)


def center_within(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Subtract each group's mean from its rows."""
    means = sum_within(values, groups) / np.maximum(np.bincount(groups), 1)[:, None]
    return values - means[groups]


def compute_basis(columns: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the span of standardized `columns`."""
    columns = columns[:, np.linalg.norm(columns, axis=0) > RANK_TOLERANCE]
    vectors, singular_values, _ = np.linalg.svd(columns, full_matrices=False)
    return vectors[:, singular_values > RANK_TOLERANCE * singular_values.max(initial=1)]


def multiply_columns(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the product of every column of `first` with every column of `second`."""
    return (first[:, :, None] * second[:, None]).reshape(len(first), -1)
