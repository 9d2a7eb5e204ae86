import itertools
import math

import numpy as np
import pytest

from bids_app.statistics.permutations import ExchangeabilityBlocks, generate_permutations


def draw_labelings(labels, participants, families=None, sites=None, **options):
    blocks = ExchangeabilityBlocks.from_labels(participants, families, sites)
    permutations = generate_permutations(labels, blocks, 3000, 0, **options)
    labelings = set(map(tuple, np.array(labels)[permutations.indices].tolist()))
    assert len(labelings) == permutations.distinct_count
    return labelings


def test_generate_permutations_sites_and_strata_keeps_labels_in_each_cell():
    labelings = draw_labelings(
        [0, 1] * 5, range(10), sites=list("aaaabbbbbb"), strata=[0, 0, 1, 1, 0, 0, 1, 1, 2, 2]
    )
    assert labelings == {sum(pairs, ()) for pairs in itertools.product([(0, 1), (1, 0)], repeat=5)}


def test_generate_permutations_pre_post_permutes_within_participants():
    labelings = draw_labelings([0, 1] * 5 + [0], np.arange(11) // 2)
    pairs = itertools.product([(0, 1), (1, 0)], repeat=5)
    assert labelings == {(*sum(combination, ()), 0) for combination in pairs}


def test_generate_permutations_unequal_session_counts_exchanges_whole_participants():
    participants = np.array([0, 0, 0, 1, 2, 2, 3, 4, 5, 5])
    labelings = draw_labelings(participants % 2, participants)
    cases = itertools.combinations(range(6), 3)
    assert labelings == {tuple(np.isin(participants, case).astype(int)) for case in cases}


def test_generate_permutations_bijective_exchanges_families_of_equal_size():
    families = np.repeat(range(8), [2, 2, 2, 2, 1, 1, 1, 1])
    assert len(draw_labelings(families % 2, range(12), families)) == math.comb(8, 4)
    assert len(draw_labelings(families % 2, range(12), families, bijective=True)) == 6 * 6
    blocks = ExchangeabilityBlocks.from_labels(range(12), families)
    indices = generate_permutations(families % 2, blocks, 50, 0, bijective=True).indices
    assert (np.sort(indices) == np.arange(12)).all()


def test_generate_permutations_discordant_families_preserves_family_composition():
    labelings = draw_labelings([0, 1, 0, 1, 1, 1, 0, 0], range(8), np.arange(8) // 2)
    assert len(labelings) == 12 * 4
    assert all(sorted(np.reshape(row, (4, 2)).sum(1)) == [0, 1, 1, 2] for row in labelings)


@pytest.mark.parametrize(
    ("sites", "count", "reason"),
    [
        ([0, 1] * 4, 100, "No permutation changes"),
        ([0, 0, 1, 1, 2, 2, 3, 3], 100, "allow 16 distinct"),
        (None, 5, "5 were requested"),
    ],
)
def test_generate_permutations_too_few_returns_skip_reason(sites, count, reason):
    blocks = ExchangeabilityBlocks.from_labels(range(8), sites=sites)
    permutations = generate_permutations([0, 1] * 4, blocks, count, 0)
    assert permutations.indices.shape == (0, 8)
    assert reason in permutations.skip_reason
