"""Tests of the statistics that `group --target` writes, against planted effects and SciPy."""

import re
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.metrics import recall_score, roc_auc_score

from bids_app import GroupSettings, load_results, run
from bids_app.errors import UsageError
from tests.io.cohorts import (
    NAMES,
    SC,
    simulate_run,
    write_cohort,
    write_description,
    write_matrix_file,
)

PLANTED_EDGES = {(NAMES[0], NAMES[1]), (NAMES[0], NAMES[2]), (NAMES[1], NAMES[2])}
PARTICIPANT_COUNT = 24


def run_analysis(root, **options):
    options = {"models": "none", "permutations": 299, "nprocs": 1, "analysis_label": "a"} | options
    settings = GroupSettings(bids_dir=root, output_dir=root.parent / "out", **options)
    return run(settings).analyses["a"]


def read_first_finding(analysis):
    page = (analysis.path / "report.html").read_text("utf-8")
    return " ".join(
        re.search(r'"finding"><strong>(.*?)</strong> <span>(.*?)</span>', page).groups()
    )


def get_significant_edges(analysis, measure="fc", test="t"):
    edges = analysis["statistics/edges"]
    rows = edges[(edges["measure"] == measure) & (edges["test"] == test) & (edges["p_fwe"] < 0.01)]
    return set(zip(rows["region_a"], rows["region_b"], strict=True))


def write_participants(root, table):
    table.to_csv(root / "participants.tsv", sep="\t", index=False, na_rep="n/a")


def write_study(root, with_sc=False):
    return write_cohort(root, PARTICIPANT_COUNT, with_signals=False, with_sc=with_sc)


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """Two groups, unadjusted, on an atlas with networks. One participant moves too much."""
    root = tmp_path_factory.mktemp("compared") / "input"
    table = write_cohort(root, PARTICIPANT_COUNT + 1, with_signals=False)
    write_participants(root, table.assign(mean_fd=[0.1] * PARTICIPANT_COUNT + [0.9]))
    networks = ["$planted$"] * 3 + ["<b>"] * 4 + ["other"] * 5
    atlas = pd.DataFrame({"index": range(1, 13), "name": NAMES, "network": networks})
    atlas = atlas.assign(x=np.linspace(-50, 50, 12), y=[-40, 0, 40] * 4, z=20)
    atlas.to_csv(root / "atlas-Toy_dseg.tsv", sep="\t", index=False)
    return run_analysis(root, target="group", adjust="none")


@pytest.fixture(scope="module")
def longitudinal_study(tmp_path_factory):
    """Only the treated participants change, from the session `pre` to `post`."""
    root = write_description(tmp_path_factory.mktemp("longitudinal") / "input")
    ids = [f"sub-{number:02d}" for number in range(PARTICIPANT_COUNT)]
    write_participants(
        root, pd.DataFrame({"participant_id": ids, "arm": ["control", "active"] * 12})
    )
    for number, participant_id in enumerate(ids):
        for session, has_effect in (("pre", False), ("post", number % 2)):
            fc = simulate_run(2 * number + (session == "post"), has_effect, volumes=400)[1]
            write_matrix_file(root, f"{participant_id}_ses-{session}_task-rest", fc)
    return root


def test_run_two_groups_edges_equal_scipy_and_find_planted_effect(compared):
    rows, columns = np.triu_indices(len(NAMES), 1)
    runs = [simulate_run(number, number % 2) for number in range(1, PARTICIPANT_COUNT + 1)]
    features = {
        "fc": np.arctanh([fc[rows, columns] for _, fc, _ in runs]),
        "sc": np.log1p([sc[rows, columns] for _, _, sc in runs]),
    }
    for measure, edges in compared["statistics/edges"].groupby("measure"):
        expected = stats.ttest_ind(features[measure][::2], features[measure][1::2])
        assert_allclose(edges["t"], expected.statistic, atol=1e-3)
        assert_allclose(edges["ci_low"], expected.confidence_interval().low, atol=1e-4)
        assert get_significant_edges(compared, measure) == PLANTED_EDGES
    strongest = compared["statistics/networks"].sort_values("p").iloc[0]
    assert strongest["network_a"] == strongest["network_b"] == "$planted$"
    assert read_first_finding(compared).startswith("Connectivity differs by group (patient versus")
    assert "scores" not in compared


def test_run_scan_measures_equal_formulas_and_are_tested(compared):
    results = load_results(compared.path.parents[1])
    _, fc, sc = simulate_run(3, True)
    selection = f"participant_id == 'sub-03' and region == '{NAMES[0]}'"
    strengths = results.graph_measures.query(selection).set_index("measure")["strength_positive"]
    assert_allclose(strengths[["fc", "sc"]], [fc[0, 1:].clip(0).sum(), sc[0].sum()], rtol=1e-5)
    coupling = results.coupling.query(selection)["coupling"].item()
    assert coupling == pytest.approx(stats.spearmanr(fc[0, 1:], sc[0, 1:]).statistic, rel=1e-5)

    values = results.graph_measures.query("measure == 'fc' and region.isna()")["modularity"]
    tests = compared["statistics/graph"]
    actual = tests.query("measure == 'fc' and metric == 'modularity'")["t"].item()
    assert actual == pytest.approx(stats.ttest_ind(values[::2], values[1::2]).statistic, rel=1e-3)
    assert (tests["metric"] == "coupling").sum() == 1 + len(NAMES)


def test_run_demographics_and_methods_state_sizes_and_exclusions(compared):
    table = compared["demographics"].set_index(["variable", "group"]).sort_index()
    ages = 20.5 + 30 * (np.arange(1, 25) % 2) + np.arange(1, 25) % 7
    assert table.loc[("age", "patient"), "mean"].item() == pytest.approx(ages[::2].mean())
    expected_p = stats.ttest_ind(ages[::2], ages[1::2]).pvalue
    assert table.loc[("age", "all"), "p"].item() == pytest.approx(expected_p, rel=1e-4)
    assert table.loc["excluded", "count"].to_dict() == {"all": 1, "control": 0, "patient": 1}
    text = (compared.path / "CITATION.md").read_text("utf-8")
    assert "24 participants (control: 12; patient: 12)" in text
    assert '1 for "Mean framewise displacement is 0.900 mm' in text
    assert "299 Freedman-Lane permutations" in text
    assert "cross-validation" not in text and "further step" not in text


def test_run_significant_results_are_drawn_or_skipped_without_nilearn(compared, monkeypatch):
    figures = compared.path / "figures"
    assert (
        "$planted$" in ElementTree.parse(figures / "significant-networks.svg").getroot().itertext()
    )
    assert ElementTree.parse(figures / "significant-edges.svg")
    monkeypatch.setitem(sys.modules, "nilearn.plotting", None)
    root = compared.path.parents[1]
    run(GroupSettings(bids_dir=root, output_dir=root, reports_only=True))
    page = (compared.path / "report.html").read_text("utf-8")
    assert page.count("skipped, because nilearn") == 2 and "<b>" not in page


@pytest.mark.parametrize(
    ("interaction", "expected_fraction", "expected_claim"),
    [(None, 0.5, "changes from pre to post"), ("arm", 1, "from pre to post depends on arm")],
)
def test_run_session_target_estimates_planted_change(
    longitudinal_study, interaction, expected_fraction, expected_claim
):
    analysis = run_analysis(longitudinal_study, target="session", interaction=interaction)
    estimate = analysis["statistics/edges"]["estimate"][0]
    assert estimate == pytest.approx(expected_fraction * np.arctanh(0.5), abs=0.06)
    assert expected_claim in read_first_finding(analysis)


def test_run_three_groups_tests_omnibus_and_each_against_control(tmp_path):
    table = write_study(root := tmp_path / "input")
    write_participants(root, table.assign(group=["a", "control", "b", "control"] * 6))
    analysis = run_analysis(root, target="group", adjust="none")
    assert get_significant_edges(analysis, test="F") == PLANTED_EDGES
    contrasts = analysis["statistics/edges"].query("test == 't'")[["class", "against"]]
    assert contrasts.drop_duplicates().to_numpy().tolist() == [["a", "control"], ["b", "control"]]


def test_run_null_target_reports_detectable_effect_and_draws_nothing(tmp_path):
    table = write_study(root := tmp_path / "input")
    write_participants(root, table.assign(score=np.random.default_rng(0).normal(size=len(table))))
    analysis = run_analysis(root, target="score", covariates="group")
    finding = read_first_finding(analysis)
    assert finding.startswith("Nothing is significant")
    assert re.search(r"80% power.*partial r of 0\.\d\d in FC edges", finding)
    assert not list(analysis.path.glob("figures/significant*"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"site": "copy"}, "nested in site"),
        ({"covariates": ("age", "months")}, "covariates are collinear"),
        ({"interaction": "site"}, "target that varies within participants"),
        ({"permutations": 5}, "Too few permutations"),
    ],
)
def test_run_untestable_design_names_cause_and_writes_other_results(tmp_path, options, cause):
    table = write_study(root := tmp_path / "input")
    write_participants(root, table.assign(copy=table["group"], months=12 * table["age"]))
    analysis = run_analysis(root, target="group", **options)
    assert cause in read_first_finding(analysis)
    assert {"demographics", "graph_measures"} <= set(analysis)


def test_run_cohort_without_fc_tests_sc(tmp_path):
    root = write_description(tmp_path / "input")
    ids = [f"sub-{number}" for number in range(PARTICIPANT_COUNT)]
    table = pd.DataFrame({"participant_id": ids, "group": ["control", "patient"] * 12})
    write_participants(root, table)
    for number, participant_id in enumerate(ids):
        write_matrix_file(root, participant_id, simulate_run(number, number % 2)[2], SC)
    analysis = run_analysis(root, target="group", models=())
    assert get_significant_edges(analysis, "sc") == PLANTED_EDGES
    assert "FC" not in (analysis.path / "CITATION.md").read_text("utf-8")


def test_run_site_groups_holds_out_and_scores_each_site(tmp_path):
    table = write_study(root := tmp_path / "input")
    table["site"] = [f"0{index // 4}" for index in range(len(table))]
    write_participants(root, table)
    analysis = run_analysis(
        root, target="group", keep_together="site", models="tangent-ridge", permutations=0
    )
    predictions = analysis["predictions"].query("model == 'tangent-ridge'").merge(table)
    assert len(predictions.groupby(["repeat", "fold", "site"])) == predictions["fold"].max() == 6
    scores = analysis["site_scores"].query("model == 'tangent-ridge'")
    for site, rows in predictions.groupby("site"):
        truth, weights = rows["truth"], {"sample_weight": rows["weight"]}
        expected = [
            roc_auc_score(truth, rows["probability_patient"], **weights),
            recall_score(truth, rows["prediction"], pos_label="patient", **weights),
            recall_score(truth, rows["prediction"], pos_label="control", **weights),
        ]
        actual = scores[scores["site"] == site].set_index("metric")["mean"]
        assert_allclose(actual[["auc", "sensitivity", "specificity"]], expected, rtol=1e-5)
    strongest = analysis["edge_weights"].nlargest(3, "weight")
    assert set(zip(strongest["region_a"], strongest["region_b"], strict=True)) == PLANTED_EDGES
    figure = ElementTree.parse(analysis.path / "figures" / "edge-weights.svg")
    assert "Positive weights favor patient" in figure.getroot().itertext()


def test_run_family_blocks_count_each_family_once(tmp_path):
    table = write_study(root := tmp_path / "input")
    numbers = np.arange(PARTICIPANT_COUNT)
    families = 2 * (numbers // 4) + numbers % 2  # pairs of participants of the same group
    write_participants(root, table.assign(family=families))
    analysis = run_analysis(root, target="group", adjust="none", keep_together="family")
    edge = analysis["statistics/edges"].iloc[0]
    z = np.arctanh([simulate_run(number, number % 2)[1][0, 1] for number in numbers + 1])
    means = pd.Series(z).groupby(families).mean().to_numpy()
    welch_t = stats.ttest_ind(means[::2], means[1::2], equal_var=False).statistic
    jackknife_factor = 6 / 5 * 11 / 12  # on Welch's variance, for 6 families in each group
    assert (edge["t"], edge["df"]) == pytest.approx((welch_t / jackknife_factor**0.5, 11), rel=1e-3)
    assert "a value of family as exchangeability" in (analysis.path / "CITATION.md").read_text()


def test_run_several_sites_exports_fc_without_site_offset(tmp_path):
    table = write_study(root := tmp_path / "input")
    write_participants(root, table.assign(site=["a"] * 12 + ["b"] * 12))
    for number, participant_id in enumerate(table["participant_id"][:12], 1):
        fc = (simulate_run(number, number % 2)[1] + 0.5) / 1.5
        write_matrix_file(root, f"{participant_id}_task-rest", fc)
    harmonized = run_analysis(root).harmonized.fc
    assert abs(np.mean(harmonized[:12] - harmonized[12:])) < 0.02  # the offset was 0.3
    assert np.mean(harmonized[::2, 0, 1] - harmonized[1::2, 0, 1]) > 0.25


def test_run_models_none_with_another_model_raises(longitudinal_study):
    with pytest.raises(UsageError, match="none must be the only value"):
        run_analysis(longitudinal_study, models=("none", "dsbgm"))
