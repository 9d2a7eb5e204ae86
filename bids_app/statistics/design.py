"""The design of a group test: tested term, nuisance terms and exchangeability blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bids_app.statistics.linalg import RANK_TOLERANCE, center_within, compute_basis
from bids_app.statistics.permutations import DesignError, ExchangeabilityBlocks, encode_labels


@dataclass(frozen=True)
class Design:
    """A validated design. Row i of every array describes sample i.

    Attributes
    ----------
    target : ndarray of shape (samples, columns)
        The numeric target, or an indicator for each class but the first.
    classes : tuple of str
        The target's classes, the reference first. Empty for a numeric target.
    nuisance : ndarray of shape (samples, columns)
        Standardized site indicators, covariates and confounds, without an intercept.
    nuisance_terms : tuple of str
        Names of the terms that `nuisance` adjusts for.
    blocks : ExchangeabilityBlocks
        Participant, family and site of each sample.
    within_participants : bool
        Whether the effect is estimated from change within participants.
    moderator : ndarray of shape (samples, columns) or None
        Coded like `target`. If present, the tested term is its interaction with the target.
    moderator_classes : tuple of str
        The moderator's classes, the reference first. Empty for a numeric moderator.
    """

    target: np.ndarray
    classes: tuple[str, ...]
    nuisance: np.ndarray
    nuisance_terms: tuple[str, ...]
    blocks: ExchangeabilityBlocks
    within_participants: bool
    moderator: np.ndarray | None = None
    moderator_classes: tuple[str, ...] = ()


def build_design(
    target: ArrayLike,
    participants: ArrayLike | None = None,
    *,
    classes: Sequence[str] = (),
    covariates: pd.DataFrame | None = None,
    confounds: pd.DataFrame | None = None,
    sites: ArrayLike | None = None,
    families: ArrayLike | None = None,
    interaction: ArrayLike | None = None,
) -> Design:
    """Encode and validate a design.

    Parameters
    ----------
    target : array-like of shape (samples,)
        Numbers, or class labels.
    participants : array-like of shape (samples,), optional
        Participant labels. By default each sample is a participant.
    classes : sequence of str
        The classes, the reference first. By default the sorted values of a non-numeric target.
    covariates : DataFrame, optional
        Requested nuisance terms. Non-numeric columns are categorical.
    confounds : DataFrame, optional
        Automatic nuisance terms, such as mean FD. They may be missing, constant or redundant.
    sites, families : array-like of shape (samples,), optional
        Labels, categorical whatever their type. Missing sites form one further site.
    interaction : array-like of shape (samples,), optional
        A property of participants. The test is whether the change with the target depends on it.

    Raises
    ------
    DesignError
        If the target is constant, nested in site or determined by the nuisance terms, or if the
        covariates are collinear.
    """
    target_columns, classes = _encode_tested_term(target, classes, "target")
    sample_count = len(target_columns)
    blocks = ExchangeabilityBlocks.from_labels(
        np.arange(sample_count) if participants is None else participants, families, sites
    )
    covariate_terms = _encode_terms(covariates)
    _check_covariates(covariate_terms)
    site_terms = _encode_terms(pd.DataFrame({"site": pd.Categorical(blocks.sites)}))
    terms = _encode_terms(confounds) | covariate_terms
    for name, columns in site_terms.items():  # a covariate of the same name is kept as well
        terms[name] = np.hstack([columns, terms[name]]) if name in terms else columns

    within_participants = _varies_within(target_columns, blocks.participants)
    moderator, moderator_classes = None, ()
    if interaction is not None:
        moderator, moderator_classes = _encode_tested_term(interaction, (), "interaction term")
        _check_moderator(moderator, target_columns, blocks.participants)
        _check_estimable(moderator, site_terms, np.zeros(sample_count, int), "interaction term")
        within_participants = True
    else:
        groups = blocks.participants if within_participants else np.zeros(sample_count, int)
        _check_estimable(target_columns, site_terms, groups, "target")
        _check_estimable(target_columns, terms, groups, "target")
    nuisance = np.hstack([np.empty((sample_count, 0)), *terms.values()])
    return Design(
        target_columns,
        classes,
        nuisance,
        tuple(terms),
        blocks,
        within_participants,
        moderator,
        moderator_classes,
    )


def _encode_tested_term(
    values: ArrayLike, classes: Sequence[str], name: str
) -> tuple[np.ndarray, tuple]:
    series = pd.Series(values).infer_objects()
    if not len(classes) and not _is_numeric(series):
        classes = list(pd.Categorical(series).remove_unused_categories().categories)
    valid_mask = series.isin(classes) if len(classes) else np.isfinite(series.astype(float))
    if not valid_mask.all():
        raise DesignError(f"The {name} has {(~valid_mask).sum()} missing or invalid values.")
    if series.nunique() < 2:
        raise DesignError(f"The {name} has {series.nunique()} distinct value; 2 are required.")
    if not len(classes):
        return series.to_numpy(float)[:, None], ()
    return np.column_stack([series == label for label in classes[1:]]).astype(float), (*classes,)


def _is_numeric(series: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(series) and not pd.api.types.is_bool_dtype(series)


def _encode_terms(table: pd.DataFrame | None) -> dict[str, np.ndarray]:
    """Return the standardized columns of each term that varies.

    Missing numbers are replaced by the mean, and get an indicator column.
    """
    terms = {}
    for name, series in () if table is None else table.infer_objects().items():
        if _is_numeric(series):
            values = series.to_numpy(float, na_value=np.nan)
            known_mask = np.isfinite(values)
            mean = values[known_mask].mean() if known_mask.any() else 0.0
            columns = np.column_stack([np.where(known_mask, values, mean), known_mask])
        else:
            codes = encode_labels(series)
            columns = (codes[:, None] == np.arange(1, codes.max() + 1)).astype(float)
        columns = columns[:, np.ptp(columns, axis=0) > 1e-12 * np.abs(columns).max(axis=0)]
        if columns.size:
            terms[str(name)] = (columns - columns.mean(axis=0)) / columns.std(axis=0)
    return terms


def _varies_within(target: np.ndarray, participants: np.ndarray) -> bool:
    """Return whether half of the participants, or half of the target's variance, show change."""
    centered = target - target.mean(axis=0)
    changes = np.sum(center_within(centered, participants) ** 2, axis=1) / np.sum(centered**2)
    participant_changes = np.bincount(participants, changes)
    return bool(max(np.mean(participant_changes > RANK_TOLERANCE**2), changes.sum()) >= 0.5)


def _is_spanned(columns: np.ndarray, terms: list[np.ndarray], groups: np.ndarray) -> bool:
    """Return whether the terms and the group means explain all of `columns`."""
    centered = center_within(columns, groups)
    basis = compute_basis(center_within(np.hstack([columns[:, :0], *terms]), groups))
    residuals = centered - basis @ (basis.T @ centered)
    return bool(np.linalg.norm(residuals) <= RANK_TOLERANCE * np.linalg.norm(centered))


def _find_spanning_terms(
    columns: np.ndarray, terms: dict[str, np.ndarray], groups: np.ndarray
) -> list[str]:
    """Return the names of a minimal set of terms that explain all of `columns`, if any does."""
    if not _is_spanned(columns, list(terms.values()), groups):
        return []
    names = list(terms)
    for name in terms:
        if _is_spanned(columns, [terms[other] for other in names if other != name], groups):
            names.remove(name)
    return names


def _check_covariates(terms: dict[str, np.ndarray]) -> None:
    for name, columns in terms.items():
        other_terms = {other: terms[other] for other in terms if other != name}
        if names := _find_spanning_terms(columns, other_terms, np.zeros(len(columns), int)):
            raise DesignError(
                f"The covariates are collinear: {name} is determined by {', '.join(names)}. "
                f"Remove {name} from the covariates."
            )


def _check_estimable(
    columns: np.ndarray, terms: dict[str, np.ndarray], groups: np.ndarray, name: str
) -> None:
    names = _find_spanning_terms(columns, terms, groups)
    if names == ["site"]:
        raise DesignError(
            f"The {name} is nested in site: it does not vary within any site, so its effect "
            "cannot be separated from the site effect."
        )
    if names:
        raise DesignError(
            f"The {name} is collinear with {', '.join(names)}, so its effect cannot be separated "
            "from that of the nuisance terms."
        )


def _check_moderator(moderator: np.ndarray, target: np.ndarray, participants: np.ndarray) -> None:
    if not np.allclose(center_within(moderator, participants), 0):
        raise DesignError("The interaction term varies within participants; it must be constant.")
    if np.allclose(center_within(target, participants), 0):
        raise DesignError("An interaction requires a target that varies within participants.")
