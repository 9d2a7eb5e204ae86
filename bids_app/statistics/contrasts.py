"""The linear models that a design implies, with repeated scans averaged.

A between-participant design has one observation for each participant. A within-participant design
has one for each participant and target value, and an intercept for each participant.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd

from bids_app.statistics.design import Design
from bids_app.statistics.linalg import average_within, multiply_columns
from bids_app.statistics.permutations import (
    ExchangeabilityBlocks,
    Permutations,
    encode_labels,
    generate_permutations,
    is_constant_within,
)

MAX_SCAN_COUNT_GROUP = 3  # means of 3 or more scans share a variance group


@dataclass(frozen=True)
class Contrast:
    """One hypothesis: the coefficients of `tested` are zero. Arrays have a row per observation.

    Attributes
    ----------
    tested, nuisance : ndarray of shape (observations, columns)
        With several tested columns, the test is an omnibus F-test.
    intercept_groups : ndarray
        Observations that share an intercept: a site, or a participant.
    variance_groups : ndarray
        Observations that share an error variance: a site, crossed with the number of scans.
    clusters : ndarray or None
        Dependent observations: a family, or a participant with more than two observations.
    participants : ndarray
        The participant of each observation.
    within_participants : bool
        Whether the intercept groups are the participants.
    effect_sd_factor : float or None
        Multiplies the residual SD in Cohen's d. None if the effect size is a partial correlation.
    target_class, moderator_class : str or None
        The classes compared with their references. None for a slope or an omnibus test.
    """

    tested: np.ndarray
    nuisance: np.ndarray
    intercept_groups: np.ndarray
    variance_groups: np.ndarray
    clusters: np.ndarray | None
    participants: np.ndarray
    within_participants: bool
    effect_sd_factor: float | None
    target_class: str | None = None
    moderator_class: str | None = None

    @property
    def is_omnibus(self) -> bool:
        """Whether several columns are tested together."""
        return self.tested.shape[1] > 1

    @property
    def units(self) -> np.ndarray:
        """The independent unit of each observation: its cluster, or else its participant."""
        return self.participants if self.clusters is None else self.clusters


def index_observations(design: Design) -> np.ndarray:
    """Return each sample's observation index, numbered in order of first appearance."""
    if design.within_participants:
        return encode_labels(np.column_stack([design.blocks.participants, design.target]))
    return design.blocks.participants


def build_contrasts(design: Design, *, one_vs_rest: bool = False) -> list[Contrast]:
    """Return the omnibus contrast, if several columns are tested, and then one for each column.

    With `one_vs_rest` and over two classes, return each class against all others instead.
    """
    scan_counts = np.bincount(index_observations(design))
    design = _average_design(design)
    blocks, tested, nuisance = design.blocks, design.target, design.nuisance
    if design.moderator is not None:
        # The change may depend on site and on each covariate, as in a model of difference scores.
        means = average_within(nuisance, blocks.participants)[blocks.participants]
        time = (tested - tested.mean(axis=0)) / np.maximum(tested.std(axis=0), np.finfo(float).tiny)
        nuisance = np.hstack([nuisance, time, multiply_columns(time, means)])
        tested = multiply_columns(tested, design.moderator)

    is_categorical = design.classes and (design.moderator is None or design.moderator_classes)
    sd_factor = np.sqrt(2) if design.within_participants else 1.0  # the SD of a difference
    scan_count_groups = np.minimum(scan_counts, MAX_SCAN_COUNT_GROUP)
    omnibus = Contrast(
        tested,
        nuisance,
        intercept_groups=blocks.participants if design.within_participants else blocks.sites,
        variance_groups=encode_labels(np.column_stack([blocks.sites, scan_count_groups])),
        clusters=_select_clusters(blocks),
        participants=blocks.participants,
        within_participants=design.within_participants,
        effect_sd_factor=sd_factor if is_categorical else None,
    )
    if one_vs_rest and omnibus.is_omnibus and design.moderator is None:
        indicators = np.column_stack([1 - tested.sum(axis=1), tested])
        return [
            replace(omnibus, tested=indicators[:, [column]], target_class=target_class)
            for column, target_class in enumerate(design.classes)
        ]
    class_pairs = product(design.classes[1:] or [None], design.moderator_classes[1:] or [None])
    contrasts = [
        replace(
            omnibus,
            tested=tested[:, [column]],
            nuisance=np.hstack([nuisance, np.delete(tested, column, axis=1)]),
            target_class=target_class,
            moderator_class=moderator_class,
        )
        for column, (target_class, moderator_class) in enumerate(class_pairs)
    ]
    return [omnibus, *contrasts] if omnibus.is_omnibus else contrasts


def permute_observations(design: Design, count: int, seed: int) -> Permutations:
    """Draw the permutations of the observations that are valid for the design's tested term."""
    design = _average_design(design)
    labels, participants = design.target, design.blocks.participants
    strata = participants if design.within_participants else None
    if design.moderator is not None:  # whole participants, with their sessions kept in order
        session_ranks = pd.Series(design.target[:, 0]).groupby(participants).rank().to_numpy()
        labels, strata = design.moderator, design.target if design.classes else session_ranks
    return generate_permutations(labels, design.blocks, count, seed, strata, bijective=True)


def _average_design(design: Design) -> Design:
    observations = index_observations(design)
    _, first_samples = np.unique(observations, return_index=True)
    return replace(
        design,
        target=(
            design.target[first_samples]
            if is_constant_within(design.target, observations)
            else average_within(design.target, observations)
        ),
        nuisance=average_within(design.nuisance, observations),
        blocks=design.blocks.select_samples(first_samples),
        moderator=None if design.moderator is None else design.moderator[first_samples],
    )


def _select_clusters(blocks: ExchangeabilityBlocks) -> np.ndarray | None:
    """Return the units that are independent, or None if the intercepts account for dependence."""
    families_are_sites = blocks.sites.any() and is_constant_within(blocks.families, blocks.sites)
    if not families_are_sites and blocks.families.max() < blocks.participants.max():
        return blocks.families
    return blocks.participants if np.bincount(blocks.participants).max() > 2 else None
