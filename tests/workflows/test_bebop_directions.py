"""The tables of group-level arrows, and what the report says of them."""

import re
from dataclasses import replace

import pytest

from bids_app.io.analyses import AnalysisDirectory
from bids_app.reports.figures.directed import plot_network_arrows, plot_region_arrows
from bids_app.reports.headlines import describe_arrow_test
from bids_app.reports.report_data import ReportData
from bids_app.settings import GroupSettings
from bids_app.workflows.group.bebop_directions import write_directions
from tests.models.bebop.samples import CHAIN, compute_mixing, make_cohort, make_scan, simulate_runs


def build_report_data(directory, weights, participant_count, mean_map=CHAIN - CHAIN.T):
    """Analyze 24 scans of `participant_count` participants, with regions in two networks."""
    scans = [
        make_scan(run.signals, f"sub-{index % participant_count}")
        for index, run in enumerate(simulate_runs(compute_mixing(weights), 24))
    ]
    cohort = make_cohort(scans)
    regions = cohort.regions.reindex(columns=["name", "x", "y", "z"])
    cohort = replace(cohort, regions=regions.assign(network=["early", "early", "late", "late"]))
    analysis = AnalysisDirectory(directory)
    analysis.write_table("regions", cohort.regions, "The atlas.")
    step = write_directions(
        cohort, mean_map, GroupSettings(bids_dir=directory, output_dir=directory), analysis
    )
    results = ReportData(directory, analysis)
    vars(results)["summary"] = {"steps": {"bebop_directions": step}}
    return results


def test_write_directions_planted_chain_is_tabulated_and_drawn(tmp_path):
    results = build_report_data(tmp_path, CHAIN, 12)
    expected_columns = ["from", "to", "direction", "surrogate_direction", "excess", "p_fwe"]
    assert list(results.get_table("directions"))[:6] == expected_columns
    assert describe_arrow_test(results).startswith("3 arrows between regions and 1 between net")
    region_arrows, network_arrows = (
        re.findall(r"(\w+) \(\d\) → (\w+)", plot(results).drawing.to_document())
        for plot in (plot_region_arrows, plot_network_arrows)
    )
    assert sorted(region_arrows) == [("r0", "r1"), ("r1", "r2"), ("r2", "r3")]
    assert network_arrows == [("early", "late")]


def test_write_directions_contradicting_mean_map_withholds_arrows(tmp_path):
    contradicted = CHAIN * [1, 1, -1, 1]  # reverses the connection from r1 to r2
    results = build_report_data(tmp_path, CHAIN, 12, contradicted - contradicted.T)
    assert sorted(results.select_arrows("directions")["from"]) == ["r0", "r2"]
    assert results.select_arrows("network_directions").empty


@pytest.mark.parametrize(
    ("weights", "participant_count", "expected"),
    [(CHAIN + CHAIN.T, 24, "No arrow passes"), (CHAIN, 4, "were not tested")],
)
def test_write_directions_without_evidence_draws_no_arrow(
    tmp_path, weights, participant_count, expected
):
    results = build_report_data(tmp_path, weights, participant_count)
    assert expected in describe_arrow_test(results)
    assert plot_region_arrows(results) is None and plot_network_arrows(results) is None
