import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import squareform

from bids_app.statistics.connectivity import compute_coupling, extract_fc_edges, extract_sc_edges
from bids_app.statistics.networks import assign_networks, average_networks


def test_compute_coupling_ties_and_missing_region_equals_spearman():
    rng = np.random.default_rng(0)
    fc, sc = squareform(rng.uniform(-1, 1, 190)), squareform(rng.poisson(1, 190))
    fc[0] = fc[:, 0] = np.nan
    coupling = compute_coupling(fc, sc)
    assert np.isnan(coupling[0])
    for region in range(1, 20):
        mask = (sc[region] > 0) & (np.arange(20) > 0)
        assert coupling[region] == pytest.approx(
            stats.spearmanr(fc[region, mask], sc[region, mask])[0]
        )


@pytest.mark.parametrize("unit", [1, 1e-4])
def test_extract_sc_edges_rare_edge_is_omitted_and_others_are_log_counts(unit):
    counts = np.array([[1, 0, 5], [1, 0, 0], [9, 3, 7]])
    features = extract_sc_edges([squareform(row * unit) for row in counts])
    np.testing.assert_array_equal(features.edges, [[0, 1], [1, 2]])
    np.testing.assert_allclose(features.values, np.log(1 + counts[:, [0, 2]]), rtol=1e-5)


def test_assign_networks_mixed_names_uses_column_then_name_then_lobe():
    expected = {
        "7Networks_LH_Vis_1": "custom",
        "7Networks_RH_Default_pCunPCC_2": "Default",
        "17Networks_LH_VisCent_ExStr_1": "VisCent",
        "LH_SalVentAttn_Med_1": "SalVentAttn",
        "Thalamus_Left": "subcortical",
        "Left-Hippocampus": "subcortical",
        "Brain-Stem 1": "brainstem",
        "Right VI 1": "cerebellum",
        "Cerebelum_Crus1_L": "cerebellum",
        "lh_parahippocampal": "temporal",
        "Left Visual": "unknown",
    }
    regions = pd.DataFrame({"name": list(expected), "network": None, "lobe": ""})
    regions.loc[0, "network"], regions.loc[9, "lobe"] = "custom", "temporal"
    assert assign_networks(regions).fillna("unknown").tolist() == list(expected.values())


def test_average_networks_missing_edge_gives_means_of_fisher_z():
    fc = squareform(np.random.default_rng(0).uniform(-0.9, 0.9, 15))
    fc[0, 1] = fc[1, 0] = np.nan
    networks = pd.Series(["a", "b", "a", "b", "c", None])
    features, z = average_networks(extract_fc_edges([fc]), networks), np.arctanh(fc)
    assert features.pairs == [("a", "a"), ("a", "b"), ("a", "c"), ("b", "b"), ("b", "c")]
    between = np.nanmean(z[np.ix_([0, 2], [1, 3])])
    expected = [z[0, 2], between, z[[0, 2], 4].mean(), z[1, 3], z[[1, 3], 4].mean()]
    np.testing.assert_allclose(features.values[0], expected, atol=1e-6)
