"""Permutations restricted by multi-level exchangeability blocks (Winkler et al., 2015).

Samples form a tree: family, participant, sample. Every sample has a stratum: its site, crossed
with any further strata. A permutation exchanges sibling subtrees of equal shape, where the shape
includes the strata. Permutation within site, within participants, of whole participants and of
whole families are all cases of this rule.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

ALPHA = 0.05  # the significance level of every test
MIN_PERMUTATION_COUNT = 20  # including the identity: with fewer, p <= 0.05 is impossible


class DesignError(ValueError):
    """A design that cannot be tested. The message names the cause."""


@dataclass(frozen=True)
class ExchangeabilityBlocks:
    """Integer codes of each sample's participant, family and site, each of shape (samples,).

    A participant belongs to one family. Families and participants may span sites.
    """

    participants: np.ndarray
    families: np.ndarray
    sites: np.ndarray

    @classmethod
    def from_labels(
        cls,
        participants: ArrayLike,
        families: ArrayLike | None = None,
        sites: ArrayLike | None = None,
    ) -> "ExchangeabilityBlocks":
        """Encode labels of any type. The default is one family per participant, and one site."""
        codes = encode_labels(participants)
        return cls(
            codes,
            codes if families is None else encode_labels(families),
            np.zeros_like(codes) if sites is None else encode_labels(sites),
        )

    def select_samples(self, indices: np.ndarray) -> "ExchangeabilityBlocks":
        """Return the blocks of a subset of the samples, given as indices or a mask."""
        return self.from_labels(
            self.participants[indices], self.families[indices], self.sites[indices]
        )


@dataclass(frozen=True)
class Permutations:
    """Rows of sample indices: `labels[indices[i]]` is the i-th permuted target.

    `distinct_count` is the number of distinct label vectors that the blocks allow, including the
    observed one. If no test is possible, `indices` has no rows and `skip_reason` says why.
    """

    indices: np.ndarray
    distinct_count: int
    skip_reason: str | None = None


def encode_labels(labels: ArrayLike) -> np.ndarray:
    """Return codes from 0 for the distinct values, or rows, of `labels`. NaN is one value."""
    values = np.asarray(labels)
    codes = np.zeros(len(values), int)
    for column in np.atleast_2d(values.T):
        column_codes = 1 + pd.factorize(column)[0]
        codes = pd.factorize(codes * (len(values) + 1) + column_codes)[0]
    return codes


def is_constant_within(labels: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether every group has a single label."""
    pairs = encode_labels(np.column_stack([encode_labels(labels), encode_labels(groups)]))
    return len(np.unique(pairs)) == len(pd.unique(groups))


def generate_permutations(
    labels: ArrayLike,
    blocks: ExchangeabilityBlocks,
    count: int,
    seed: int,
    strata: ArrayLike | None = None,
    *,
    bijective: bool = False,
) -> Permutations:
    """Draw random permutations of the samples that respect the exchangeability blocks.

    Parameters
    ----------
    labels : array-like of shape (samples,) or (samples, columns)
        The target, of any type.
    blocks : ExchangeabilityBlocks
        Participant, family and site of each sample. No label leaves its site.
    count : int
        Number of permutations, drawn uniformly with replacement.
    seed : int
        Seed of the random generator.
    strata : array-like of shape (samples,), optional
        Further strata that no label leaves, such as cross-validation folds.
    bijective : bool
        By default, families or participants that each have a single label exchange it whatever
        their sample counts, so a row can repeat an index. If true, only blocks of equal shape
        are exchanged and every row is a bijection, as permuting residuals requires.

    Returns
    -------
    Permutations
        With `indices` of shape (count, samples), or (0, samples) and a `skip_reason`.
    """
    codes = encode_labels(labels)
    sample_strata = blocks.sites
    if strata is not None:
        sample_strata = encode_labels(np.column_stack([blocks.sites, encode_labels(strata)]))

    levels = [blocks.families, blocks.participants, np.arange(len(codes))]
    while not bijective and len(levels) > 1 and is_constant_within(codes, levels[-2]):
        levels.pop()
    _, leaf_samples, sample_leaves = np.unique(levels[-1], return_index=True, return_inverse=True)
    leaf_strata = _encode_children(levels[-1], sample_strata, keep_duplicates=False)[leaf_samples]
    levels = [encode_labels(level[leaf_samples]) for level in levels]

    shapes = _encode_subtrees(levels, leaf_strata)
    labeled_leaves = encode_labels(np.column_stack([leaf_strata, codes[leaf_samples]]))
    distinct_count = _count_labelings(levels, shapes, _encode_subtrees(levels, labeled_leaves))
    if skip_reason := _get_skip_reason(distinct_count, count):
        return Permutations(np.empty((0, len(codes)), np.int32), distinct_count, skip_reason)

    def sort_leaves(ranks: list[np.ndarray]) -> np.ndarray:
        keys = [
            shape * len(leaf_samples) + rank[level]
            for level, shape, rank in zip(levels, shapes, ranks, strict=True)
        ]
        return np.lexsort(keys[::-1])

    generator = np.random.default_rng(seed)
    node_counts = [level.max() + 1 for level in levels]
    destinations = sort_leaves([np.arange(node_count) for node_count in node_counts])
    sample_positions = np.argsort(destinations)[sample_leaves]
    indices = np.empty((count, len(codes)), np.int32)
    for row in indices:
        sources = sort_leaves([generator.permutation(node_count) for node_count in node_counts])
        row[:] = leaf_samples[sources[sample_positions]]
    return Permutations(indices, distinct_count)


def _encode_children(
    parents: np.ndarray, children: np.ndarray, *, keep_duplicates: bool = True
) -> np.ndarray:
    """Return a code for each row that is equal for parents with equal collections of children."""
    members = defaultdict(list)
    for parent, child in zip(parents.tolist(), children.tolist(), strict=True):
        members[parent].append(child)
    codes: dict[tuple[int, ...], int] = {}
    parent_codes = {
        parent: codes.setdefault(
            tuple(sorted(values if keep_duplicates else set(values))), len(codes)
        )
        for parent, values in members.items()
    }
    return np.array([parent_codes[parent] for parent in parents.tolist()])


def _encode_subtrees(levels: list[np.ndarray], leaf_codes: np.ndarray) -> list[np.ndarray]:
    """Return, for each level and leaf, a code that is equal for isomorphic subtrees."""
    codes = [leaf_codes]
    for level in levels[-2::-1]:
        codes.insert(0, _encode_children(level, codes[0]))
    return codes


def _count_labelings(
    levels: list[np.ndarray], shapes: list[np.ndarray], labelings: list[np.ndarray]
) -> int:
    """Multiply the multinomial coefficients of all sets of exchangeable siblings."""
    total = 1
    parents = [np.zeros_like(levels[0]), *levels[:-1]]
    for parent, level, shape, labeling in zip(parents, levels, shapes, labelings, strict=True):
        _, first_leaves = np.unique(level, return_index=True)
        nodes = np.column_stack([parent, shape, labeling])[first_leaves].tolist()
        sibling_counts = Counter(tuple(node[:2]) for node in nodes).values()
        duplicate_counts = Counter(map(tuple, nodes)).values()
        orderings = math.prod(map(math.factorial, sibling_counts))
        total *= orderings // math.prod(map(math.factorial, duplicate_counts))
    return total


def _get_skip_reason(distinct_count: int, requested_count: int) -> str | None:
    if distinct_count == 1:
        return (
            "No permutation changes the target: it is constant within every exchangeability "
            "block (site, family or fold)."
        )
    if distinct_count < MIN_PERMUTATION_COUNT:
        return (
            f"Too few permutations: the exchangeability blocks allow {distinct_count} distinct "
            f"ones, and p <= 0.05 requires at least {MIN_PERMUTATION_COUNT}."
        )
    if requested_count < MIN_PERMUTATION_COUNT - 1:
        return (
            f"Too few permutations: {requested_count} were requested, and p <= 0.05 requires at "
            f"least {MIN_PERMUTATION_COUNT - 1}."
        )
    return None
