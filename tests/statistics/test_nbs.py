import shutil
import subprocess

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform

from bids_app.statistics.design import build_design
from bids_app.statistics.glm import fit_glm
from bids_app.statistics.nbs import compute_maximum_scores, enhance_edges
from tests.conftest import skip_or_fail

EDGES = np.triu_indices(12, 1)


def test_enhance_edges_signed_statistics_equals_sum_over_thresholds():
    z = 1.5 * np.random.default_rng(0).normal(size=66) + 0.5
    expected = np.zeros((2, 66))
    for threshold in np.arange(0.1, 6, 0.1):
        for mask, offset in ((z >= threshold, z.mean()), (z <= -threshold, 0)):
            rows, columns = EDGES[0][mask], EDGES[1][mask]
            graph = coo_array((np.ones(len(rows)), (rows, columns)), shape=(12, 12))
            components = connected_components(graph, directed=False)[1][rows]
            sizes = np.bincount(components)[components]
            expected[0, mask] += sizes**0.75 * threshold**3 * 0.1
            expected[1, mask] += sizes**1.5 * max(threshold - offset, 0) ** 12 * 0.1
    scores = enhance_edges(z, EDGES)
    np.testing.assert_allclose(scores, expected, rtol=1e-5)
    np.testing.assert_allclose(compute_maximum_scores(z[None], EDGES)[:, 0], scores.max(axis=1))


def test_fit_glm_planted_subnetwork_nbs_finds_more_than_maximum_statistic():
    rng, edges = np.random.default_rng(0), np.triu_indices(40, 1)
    group, planted_mask = np.arange(60) % 2, edges[1] < 8
    features = rng.normal(size=(60, 780)) + 0.8 * np.outer(group, planted_mask)
    table = fit_glm(features, build_design(group), 199, edges=edges).table
    assert (table["p_nbs"][planted_mask] <= 0.05).sum() > (table["p_fwe"] <= 0.05).sum()
    assert (table["p_nbs"][~planted_mask] <= 0.05).sum() <= 2


def test_fit_glm_variable_mean_fc_nbs_finds_planted_subnetwork():
    rng, edges = np.random.default_rng(0), np.triu_indices(60, 1)
    group, planted_mask = np.arange(60) % 2, edges[1] < 7
    offsets = np.repeat(rng.normal(size=30), 2)[:, None]
    features = rng.normal(size=(60, 1770)) + offsets + 1.2 * np.outer(group, planted_mask)
    table = fit_glm(features, build_design(group), 199, edges=edges).table
    assert (table["p_nbs"][planted_mask] <= 0.05).mean() > 0.25


def test_fit_glm_shift_of_all_edges_nbs_finds_only_shifted_direction():
    rng, edges = np.random.default_rng(0), np.triu_indices(30, 1)
    group, shifted_mask = np.arange(60) % 2, edges[0] < 24
    features = rng.normal(size=(60, 435)) + 0.8 * np.outer(group, shifted_mask)
    table = fit_glm(features, build_design(group), 199, edges=edges).table
    assert (table["p_nbs"][shifted_mask] <= 0.05).mean() > 0.8
    assert not (table["p_nbs"][table["t"] < 0] <= 0.05).any()


def test_enhance_edges_small_study_equals_connectomestats(tmp_path):
    if not shutil.which("connectomestats"):
        skip_or_fail("MRtrix3's connectomestats is not on the PATH.")
    group = np.arange(20) % 2
    features = np.random.default_rng(0).normal(size=(20, 66)) + np.outer(group, EDGES[1] < 5)
    for index, row in enumerate(features):
        np.savetxt(tmp_path / f"{index}.csv", squareform(row), delimiter=",")
    (tmp_path / "inputs.txt").write_text("".join(f"{index}.csv\n" for index in range(20)))
    np.savetxt(tmp_path / "design.txt", np.column_stack([group, np.ones(20)]))
    (tmp_path / "contrast.txt").write_text("1 0\n")
    command = "connectomestats inputs.txt tfnbs design.txt contrast.txt out_ -notest -nthreads 0"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    t, z, enhanced = (
        np.loadtxt(tmp_path / f"out_{name}.csv", delimiter=",")[EDGES]
        for name in ("tvalue", "Zstat", "enhanced")
    )
    np.testing.assert_allclose(fit_glm(features, build_design(group), 0).table["t"], t, rtol=1e-4)
    scores = enhance_edges(z, EDGES, [(0.4, 3)])[0]
    # MRtrix3 does not multiply by the threshold step, and tests one sign.
    np.testing.assert_allclose(10 * scores * (z > 0), enhanced, rtol=1e-4)
