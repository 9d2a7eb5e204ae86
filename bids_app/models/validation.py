"""Validation of the estimators' parameters and inputs."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.multiclass import type_of_target

from bids_app.errors import UnusableDataError
from bids_app.models.scans import Scan

ScanData = Sequence[Scan] | np.ndarray
RandomState = int | np.random.RandomState | None
MAX_CORRELATION = 1.001  # allows for rounding in single precision and in text files


class InvalidInputError(UnusableDataError, ValueError):
    """`X` or `y` is invalid: a `ValueError` in Python, and unusable data on the command line."""


def check_choice(value: Any, name: str, choices: Collection[str]) -> None:
    """Raise `ValueError` unless the parameter `name` has one of the values in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def check_device(device: str | torch.device) -> None:
    """Raise `ValueError` unless `device` is "auto" or a valid torch device."""
    try:
        torch.device("cpu" if device == "auto" else device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device must be auto, cpu or cuda; got {device!r}.") from error


def resolve_seed(random_state: RandomState) -> int:
    """Return an integer `random_state` unchanged; draw a seed from a generator or from None."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return check_random_state(random_state).randint(np.iinfo(np.int32).max)
    if not isinstance(random_state, Integral):
        raise TypeError(f"random_state must be an int, RandomState or None; got {random_state!r}.")
    return int(check_scalar(random_state, "random_state", Integral, min_val=0))


def check_scans(X: ScanData, n_regions: int | None = None) -> list[Scan]:
    """Return `X` as scans whose FC is Pearson's r between `n_regions` regions.

    By default `n_regions` is that of the first scan.
    """
    if isinstance(X, str) or not np.iterable(X):
        raise TypeError(f"X must be a sequence of Scan or of FC matrices; got {X!r}.")
    scans = [item if isinstance(item, Scan) else Scan(np.asarray(item)) for item in X]
    if not scans:
        raise InvalidInputError("X has 0 scans; at least 1 is required.")
    for index, scan in enumerate(scans):
        shape = scan.fc.shape
        if len(shape) != 2 or shape[0] != shape[1]:
            raise InvalidInputError(
                f"X must have shape (n_scans, n_regions, n_regions); X[{index}] has shape {shape}."
            )
        n_regions = n_regions or shape[0]
        if shape[0] != n_regions:
            raise InvalidInputError(
                f"Expected {n_regions} regions, but the FC of X[{index}] has shape {shape}. "
                "Use the same atlas for all scans."
            )
        if (maximum := np.fmax.reduce(np.abs(scan.fc), axis=None)) > MAX_CORRELATION:
            raise InvalidInputError(
                f"FC must be Pearson's r in [-1, 1], but X[{index}] has an absolute value of "
                f"{maximum:.3g}. Convert Fisher's z with numpy.tanh."
            )
    return scans


def check_target(y: ArrayLike | None, n_scans: int, task: str) -> np.ndarray:
    """Return `y` as an array of shape (n_scans,) that is a valid target for `task`."""
    if y is None:
        raise InvalidInputError(f"task={task!r} requires y to be passed, but the target y is None.")
    y = np.asarray(y)
    if y.shape != (n_scans,):
        raise InvalidInputError(f"The target y must have shape ({n_scans},); got {y.shape}.")
    if missing_count := pd.isna(y).sum():
        raise InvalidInputError(
            f"The target y contains {missing_count} NaN values. Exclude those scans."
        )
    if y.dtype == object:
        y = np.array(y.tolist())
    if task == "regression" and (y.dtype.kind not in "biuf" or np.isinf(y).any()):
        raise InvalidInputError(
            f"task='regression' requires finite numbers in the target y; got {np.unique(y)}."
        )
    if task == "classification" and type_of_target(y) == "continuous":
        raise InvalidInputError(
            "task='classification' requires class labels, but the target y is continuous. "
            "Use task='regression'."
        )
    if len(np.unique(y)) < 2:
        raise InvalidInputError(
            "The target y has 1 distinct value in the training scans; at least 2 are required. "
            "Add participants, or use fewer folds."
        )
    return y
