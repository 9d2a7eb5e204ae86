"""Missing regions and near-duplicate scans, from the files to the tables of an analysis."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bids_app.cli import main
from bids_app.evaluation.missing_regions import select_shared_regions
from bids_app.io.analyses import AnalysisDirectory
from tests.io.cohorts import (
    NAMES,
    get_exclusion_reasons,
    load_cohort,
    simulate_run,
    write_cohort,
    write_description,
    write_run,
)

OPTIONS = ("--target", "group", "--models", "tangent-ridge", "--folds", "3", "--permutations", "0")


def run_analysis(bids_dir, output_dir, *options):
    assert main([str(bids_dir), str(output_dir), "group", "--nprocs", "1", *map(str, options)]) == 0
    return AnalysisDirectory(output_dir / "group" / "group")


def write_incomplete_run(root, number, missing_regions):
    signals = simulate_run(number, number % 2)[0]
    signals[:, missing_regions] = np.nan
    write_run(root, f"sub-{number:02d}_task-rest", signals)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Half of the patients lack three regions, sub-02 lacks ten, and sub-24 copies sub-13."""
    root = tmp_path_factory.mktemp("input")
    write_cohort(root, participant_count=24, with_sc=False)
    for number in range(1, 13, 2):
        write_incomplete_run(root, number, slice(9, None))
    write_incomplete_run(root, 2, slice(2, None))
    write_incomplete_run(root, 4, 4)
    write_run(root, "sub-24_task-rest", simulate_run(13, True)[0][4:])
    return run_analysis(root, tmp_path_factory.mktemp("output"), *OPTIONS)


def test_group_regions_missing_in_many_scans_are_dropped_for_all(trained):
    assert trained.read_table("regions")["name"].tolist() == NAMES[:9]
    coverage = trained.read_table("region_coverage")
    assert coverage["missing_scans"].tolist() == [0, 0, 0, 0, 1, 0, 0, 0, 0, 6, 6, 6]
    scans = trained.read_table("scans").query("missing_regions > 0")
    assert scans["participant_id"].tolist() == ["sub-04"]
    assert np.load(trained.path.parent / "atlas-Toy_connectomes.npz")["fc"].shape == (23, 12, 12)


def test_group_scan_with_too_few_regions_is_excluded_and_counted(trained):
    quality = AnalysisDirectory(trained.path.parent).read_table("quality")
    assert quality["missing_regions"][:6].tolist() == [3, 10, 3, 1, 3, 0]
    assert quality["participant_id"][~quality["included"]].tolist() == ["sub-02"]
    assert "Only 2 of the analysis's 9 regions" in trained.read_table("excluded")["reason"].item()


def test_group_near_duplicate_is_listed_and_stays_in_one_fold(trained):
    pairs = trained.read_table("duplicates")[["name", "duplicate_of"]]
    assert pairs.to_numpy().tolist() == [["sub-24_task-rest", "sub-13_task-rest"]]
    rows = trained.read_table("predictions").query("participant_id in ['sub-13', 'sub-24']")
    assert (rows.groupby("repeat")["fold"].nunique() == 1).all()


def test_apply_incomplete_and_duplicate_scans_are_excluded_and_recognized(trained, tmp_path):
    root = write_description(tmp_path / "new")
    write_incomplete_run(root, 50, slice(3, None))
    write_incomplete_run(root, 51, slice(9, None))
    write_run(root, "sub-52_task-rest", simulate_run(15, True)[0][:-4])
    applied = run_analysis(root, tmp_path / "output", "--apply", trained.path)

    assert applied.read_table("excluded")["participant_id"].tolist() == ["sub-50"]
    folds = applied.read_table("predictions").groupby("participant_id")["fold"].first()
    training_rows = trained.read_table("predictions").query("participant_id == 'sub-15'")
    assert folds.index.tolist() == ["sub-51", "sub-52"]
    assert_allclose(folds, [np.nan, training_rows["fold"].iloc[0]])
    assert applied.read_table("duplicates")["duplicate_of"].tolist() == ["sub-15_task-rest"]


def test_apply_new_sessions_of_training_participants_are_held_out(trained, tmp_path):
    """The sessions are more similar than unrelated scans, and less than copies."""
    numbers = range(14, 23)
    for number in numbers:
        signals = (
            simulate_run(number, number % 2)[0] + 0.8 * simulate_run(100 + number, number % 2)[0]
        )
        write_run(write_description(tmp_path / "new"), f"sub-{number}_ses-2_task-rest", signals)
    applied = run_analysis(tmp_path / "new", tmp_path / "output", "--apply", trained.path)
    assert "training participants" in set(applied.read_table("duplicates")["found_in"])
    folds, expected = (
        analysis.read_table("predictions").groupby("participant_id")["fold"].first()
        for analysis in (applied, trained)
    )
    assert_allclose(folds, expected[folds.index])


def test_apply_all_scans_incomplete_is_refused(trained, tmp_path, capsys):
    for number in range(50, 53):
        write_incomplete_run(write_description(tmp_path / "new"), number, slice(3, None))
    arguments = [tmp_path / "new", tmp_path / "output", "group", "--apply", trained.path]
    assert main(list(map(str, arguments))) == 65
    assert "Only 3 of the analysis's 9 regions" in capsys.readouterr().err


def test_load_training_data_duplicate_across_families_joins_them(tmp_path):
    table = write_cohort(tmp_path / "input", participant_count=12, with_sc=False)
    table["family"] = np.arange(12) // 2
    table.to_csv(tmp_path / "input" / "participants.tsv", sep="\t", index=False)
    write_run(tmp_path / "input", "sub-03_task-rest", simulate_run(1, True)[0][4:])
    cohort = load_cohort(tmp_path / "input", target="group", keep_together="family").cohort
    assert cohort.groups.tolist() == [0, 0, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert cohort.individual_indices[:4].tolist() == [0, 1, 0, 2]


def test_load_training_data_same_partial_coverage_in_all_scans_excludes_none(tmp_path):
    write_cohort(tmp_path / "input", participant_count=6, with_sc=False)
    for number in range(1, 7):
        write_incomplete_run(tmp_path / "input", number, slice(5, None))
    data = load_cohort(tmp_path / "input", target="group")
    assert (get_exclusion_reasons(data), data.cohort.region_names) == ({}, NAMES[:5])


def test_select_shared_regions_scattered_gaps_keeps_at_least_half():
    missing_mask = np.random.default_rng(0).random((200, 100)) < 0.15
    assert select_shared_regions(missing_mask).sum() >= 50


def test_load_training_data_atlas_network_column_is_kept(tmp_path):
    write_cohort(tmp_path / "input", participant_count=2, with_sc=False)
    networks = ["Visual", "Default"] * 6
    atlas = pd.DataFrame({"index": range(1, 13), "label": NAMES, "Network": networks})
    atlas.to_csv(tmp_path / "input" / "atlas-Toy_dseg.tsv", sep="\t", index=False)
    assert load_cohort(tmp_path / "input").cohort.regions["network"].tolist() == networks
