"""File names and formats of particular releases of XCP-D, giga_connectome and QSIPrep."""

import json

import numpy as np
import pandas as pd
import pytest
from nibabel import cifti2
from numpy.testing import assert_allclose
from scipy.io import savemat

from bids_app.errors import UnusableDataError
from tests.io.cohorts import (
    FC,
    NAMES,
    SIGNALS,
    get_exclusion_reasons,
    get_run_path,
    load_cohort,
    simulate_run,
    write_description,
    write_json_file,
    write_matrix_file,
    write_table_file,
)

RUN = "sub-01_task-rest"
SERIES, CORRELATION, COUNTS = simulate_run(0)
CIFTI_NAMES = [f"7Networks_{name}" for name in NAMES]
PTSERIES = "space-fsLR_seg-Toy_den-91k_stat-mean_timeseries.ptseries.nii"
PCONN = "space-fsLR_seg-Toy_den-91k_stat-pearsoncorrelation_boldmap.pconn.nii"
STRATEGIES = ["denoiseScrubbing.2", "denoiseScrubbing.5", "denoiseScrubbing.5+gsr"]


@pytest.fixture
def root(tmp_path):
    return write_description(tmp_path / "input")


def write_giga_matrix(root, run, strategy):
    ending = f"seg-Toy_meas-PearsonCorrelation_desc-{strategy}_relmat.tsv"
    write_table_file(root, run, ending, simulate_run(STRATEGIES.index(strategy))[1])


def write_multiverse_run(root, run, label, mean_fd):
    run, suffix = f"{run}_hash-{label}", f"_hash-{label}"
    names, column = [name + suffix for name in NAMES], [f"framewise_displacement{suffix}"]
    write_matrix_file(root, run, CORRELATION, names=names)
    write_table_file(root, run, SIGNALS, SERIES, names)
    write_json_file(root, run, SIGNALS.replace("tsv", "json"), RepetitionTime=2)
    write_table_file(root, run, "motion.tsv", np.full(100, mean_fd), column)
    write_table_file(root, run, "outliers.tsv", (np.arange(100) < 4).astype(int), column)


def write_cifti(root, ending, values, step=2.0):
    vertices = (cifti2.BrainModelAxis.from_surface([n], 12, "CortexLeft") for n in range(12))
    parcels = cifti2.ParcelsAxis.from_brain_models(list(zip(CIFTI_NAMES, vertices, strict=True)))
    rows = parcels if ending == PCONN else cifti2.SeriesAxis(0, step, len(values))
    cifti2.Cifti2Image(values, (rows, parcels)).to_filename(get_run_path(root, RUN, ending))


def test_load_dotted_strategies_across_participants_raises(root):
    write_giga_matrix(root, RUN, STRATEGIES[0])
    write_giga_matrix(root, "sub-02_task-rest", STRATEGIES[1])
    with pytest.raises(UnusableDataError, match=r"denoiseScrubbing\.2.*denoiseScrubbing\.5"):
        load_cohort(root)


@pytest.mark.parametrize("seed", range(3))
def test_load_dotted_strategy_in_filter_file_is_selected(root, tmp_path, seed):
    for strategy in STRATEGIES:
        write_giga_matrix(root, RUN, strategy)
    (tmp_path / "filter.json").write_text(json.dumps({"bold": {"desc": STRATEGIES[seed]}}))
    (scan,) = load_cohort(root, bids_filter_file=tmp_path / "filter.json").cohort.scans
    assert_allclose(scan.fc, simulate_run(seed)[1], atol=1e-6)


def test_load_multiverse_layout_keeps_motion_censoring_and_names(root):
    write_multiverse_run(root, RUN, "1a2b+3c4d", mean_fd=0.1)
    write_multiverse_run(root, "sub-02_task-rest", "1a2b+3c4d", mean_fd=1.5)
    group_data = load_cohort(root)
    assert group_data.cohort.region_names == NAMES
    assert "1.500 mm" in get_exclusion_reasons(group_data)["sub-02_task-rest"]
    assert_allclose(group_data.cohort.table[["mean_fd", "minutes"]], [[0.1, 96 * 2 / 60]])


def test_load_two_hashes_of_one_run_reads_one_with_matching_motion(root):
    write_multiverse_run(root, RUN, "aa", mean_fd=0.1)
    write_multiverse_run(root, RUN, "bb", mean_fd=0.2)
    write_multiverse_run(root, "sub-02_task-rest", "bb", mean_fd=0.3)
    assert_allclose(load_cohort(root).cohort.table["mean_fd"], [0.2, 0.3])


def test_load_xcp_d_confound_strategies_across_participants_raises(root):
    for run, strategy in [(RUN, "36P"), ("sub-02_task-rest", {"name": "acompcor"})]:
        write_matrix_file(root, run, CORRELATION)
        write_json_file(root, run, "desc-denoised_bold.json", NuisanceParameters=strategy)
    with pytest.raises(UnusableDataError, match=r'NuisanceParameters is "36P".*"acompcor"'):
        load_cohort(root)


def test_load_surface_and_volume_runs_across_participants_raises(root):
    write_matrix_file(root, RUN, CORRELATION, f"space-fsLR_{FC}")
    write_matrix_file(root, "sub-02_task-rest", CORRELATION, f"space-MNI152NLin6Asym_{FC}")
    with pytest.raises(UnusableDataError, match=r'"surface".*"volume"'):
        load_cohort(root)


@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_load_headerless_tables_keep_their_first_row(root, delimiter):
    matrix_path = get_run_path(root, RUN, "atlas-Toy_measure-pearsoncorrelation_conmat.tsv")
    np.savetxt(matrix_path, CORRELATION, delimiter=delimiter)
    np.savetxt(get_run_path(root, RUN, "atlas-Toy_timeseries.tsv"), SERIES, delimiter=delimiter)
    write_json_file(root, RUN, "atlas-Toy_timeseries.json", RepetitionTime=2)
    get_run_path(root, RUN, "desc-linc_qc.csv").write_text("sub,meanFD\n01,0.25\n")
    cohort = load_cohort(root).cohort
    assert_allclose(cohort.scans[0].fc, CORRELATION, atol=1e-6)
    assert_allclose(cohort.scans[0].runs[0].signals, SERIES, atol=1e-6)
    assert cohort.table["mean_fd"].item() == 0.25


@pytest.mark.parametrize(
    ("suffix", "measure"),
    [
        ("msmtconnectome", "sift_radius2_count"),
        ("dhollanderconnectome", "radius2_count"),
        ("gqinetwork", "count_end"),
    ],
)
def test_load_qsiprep_mat_names_are_read(root, suffix, measure):
    write_matrix_file(root, RUN, CORRELATION)
    path = get_run_path(root, "sub-01", f"space-T1w_desc-preproc_space-T1w_{suffix}.mat")
    savemat(path, {f"Toy_{measure}_connectivity": COUNTS, "Toy_region_labels": np.array(NAMES)})
    assert_allclose(load_cohort(root).cohort.scans[0].sc, COUNTS)


def test_load_qsiprep_workflows_across_participants_raises(root):
    for participant, suffix in [("sub-01", "msmtconnectome"), ("sub-02", "dhollanderconnectome")]:
        path = get_run_path(root, participant, f"space-T1w_{suffix}.mat")
        savemat(path, {"Toy_radius2_count_connectivity": COUNTS})
    with pytest.raises(UnusableDataError, match=r"msmtconnectome.*dhollanderconnectome"):
        load_cohort(root)


@pytest.mark.parametrize("endings", [[PTSERIES], [PCONN], [PTSERIES, PCONN]])
def test_load_cifti_files_give_fc_with_the_atlas_labels_and_networks(root, endings):
    for ending in endings:
        write_cifti(root, ending, CORRELATION if ending == PCONN else SERIES)
    networks = ["Vis", "Default"] * 6
    atlas = {"index": range(1, 13), "label": NAMES, "label_7network": CIFTI_NAMES}
    pd.DataFrame(atlas | {"network_label": networks}).to_csv(
        root / "atlas-Toy_dseg.tsv", sep="\t", index=False
    )
    cohort = load_cohort(root).cohort
    assert (cohort.region_names, cohort.regions["network"].tolist()) == (NAMES, networks)
    assert_allclose(cohort.scans[0].fc, CORRELATION, atol=1e-6)
    assert [run.repetition_time for run in cohort.scans[0].runs] == [2] * (PTSERIES in endings)


def test_load_cifti_and_tsv_reads_one_run_with_the_tsv_names(root, caplog):
    write_matrix_file(root, RUN, CORRELATION, f"space-fsLR_{FC}")
    write_cifti(root, PCONN, simulate_run(1)[1])
    write_cifti(root, PTSERIES, SERIES, step=1.0)
    write_json_file(root, RUN, PTSERIES.replace("ptseries.nii", "json"), RepetitionTime=3)
    (scan,) = load_cohort(root).cohort.scans
    assert_allclose(scan.fc, CORRELATION, atol=1e-6)
    assert_allclose(scan.runs[0].signals, SERIES, atol=1e-6)
    assert (scan.runs[0].repetition_time, "several versions" in caplog.text) == (3, False)


@pytest.mark.parametrize("retained_fraction", [0, 0.1, 0.9])
def test_load_truncated_cifti_names_the_file(root, retained_fraction):
    write_cifti(root, PTSERIES, SERIES)
    content = get_run_path(root, RUN, PTSERIES).read_bytes()
    get_run_path(root, RUN, PTSERIES).write_bytes(content[: int(retained_fraction * len(content))])
    with pytest.raises(UnusableDataError, match=r"ptseries\.nii cannot be read"):
        load_cohort(root)
