import bct
import numpy as np
import pandas as pd
import pytest

from bids_app.statistics.graph import compute_graph_measures
from bids_app.statistics.modularity import find_modules

MODULES = np.arange(70) % 4


@pytest.fixture(scope="module")
def fc():
    rng = np.random.default_rng(0)
    signals = rng.normal(size=(70, 60)) + rng.random((70, 1)) * rng.normal(size=(4, 60))[MODULES]
    matrix = np.corrcoef(signals)
    return (matrix + matrix.T) / 2 * (1 - np.eye(70))


def test_compute_graph_measures_sparse_and_dense_graphs_equals_bctpy(fc):
    densities, expected = (0.03, 0.12, 0.4), []
    for density in densities:
        graph = bct.binarize(bct.threshold_proportional(fc, density))
        expected.append(
            {
                "clustering": bct.clustering_coef_bu(graph),
                "local_efficiency": bct.efficiency_bin(graph, local=True),
                "betweenness": bct.betweenness_bin(graph) / (69 * 68),
                "global_efficiency": bct.efficiency_bin(graph),
                "path_length": bct.charpath(bct.distance_bin(graph), include_infinite=False)[0],
            }
        )
    measures = compute_graph_measures([fc], densities=densities)
    for name in expected[0]:
        actual = (measures.whole_brain | measures.regional)[name][0]
        np.testing.assert_allclose(actual, np.mean([row[name] for row in expected], axis=0))


def test_compute_graph_measures_signed_weights_equals_bctpy_and_formula(fc):
    measures = compute_graph_measures([fc], pd.Series(MODULES))
    positive, negative, _, _ = bct.strengths_und_sign(fc)
    np.testing.assert_allclose(measures.regional["strength_positive"][0], positive)
    np.testing.assert_allclose(measures.regional["strength_negative"][0], np.abs(negative))
    participation, _ = bct.participation_coef_sign(fc, MODULES)
    np.testing.assert_allclose(measures.regional["participation"][0], participation)
    same_mask = MODULES[:, None] == MODULES
    within = fc.clip(0)[same_mask & ~np.eye(70, dtype=bool)].mean()
    expected = 1 - fc.clip(0)[~same_mask].mean() / within
    assert measures.whole_brain["system_segregation"][0] == pytest.approx(expected)


def test_find_modules_signed_weights_reaches_modularity_of_bctpy(fc):
    modules, modularity = find_modules(fc)
    assert modularity == pytest.approx(bct.modularity_und_sign(fc, modules)[1])
    assert modularity >= 0.99 * bct.community_louvain(fc, B="negative_asym", seed=0)[1]


def test_compute_graph_measures_missing_region_equals_smaller_graph(fc):
    incomplete = fc.copy()
    incomplete[0] = incomplete[:, 0] = np.nan
    measures = compute_graph_measures(
        [incomplete, np.full_like(fc, np.nan), 0 * fc], thread_count=2
    )
    for name, expected in compute_graph_measures([fc[1:, 1:]]).regional.items():
        np.testing.assert_allclose(measures.regional[name][0], [np.nan, *expected[0]])
    np.testing.assert_equal(measures.whole_brain["global_efficiency"][1:], [np.nan, 0])
