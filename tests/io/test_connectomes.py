import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.io import savemat

from bids_app.errors import InvalidDatasetError, MissingInputError, UnusableDataError
from tests.io.cohorts import (
    FC,
    NAMES,
    SC,
    SIGNALS,
    get_exclusion_reasons,
    get_run_path,
    load_cohort,
    simulate_run,
    write_description,
    write_json_file,
    write_matrix_file,
    write_run,
    write_table_file,
)

RUN = "sub-01_task-rest"
SERIES, R, COUNTS = simulate_run(1)
PERMUTATION = np.random.default_rng(0).permutation(len(NAMES))
OFF_DIAGONAL = ~np.eye(len(NAMES), dtype=bool)


@pytest.fixture
def root(tmp_path):
    return write_description(tmp_path / "données dérivées")


def load_single_scan(root, **options):
    (scan,) = load_cohort(root, **options).cohort.scans
    return scan


def compute_fisher_z(r, diagonal=0):
    return np.where(OFF_DIAGONAL, np.arctanh(r * OFF_DIAGONAL), diagonal)


@pytest.mark.parametrize(
    ("matrix", "signals"),
    [
        ("atlas-A_stat-pearsoncorrelation_relmat", "atlas-A_stat-mean_timeseries"),
        ("seg-A_stat-pearsoncorrelation_relmat", "seg-A_stat-mean_timeseries"),
        ("atlas-A_measure-pearsoncorrelation_conmat", "atlas-A_timeseries"),
    ],
)
def test_load_xcp_d_naming_variants_give_same_scan(root, matrix, signals):
    write_matrix_file(root, RUN, R, f"space-MNI152NLin6Asym_{matrix}.tsv")
    write_table_file(root, RUN, f"space-MNI152NLin6Asym_{signals}.tsv", SERIES, NAMES)
    write_json_file(
        root, RUN, "space-MNI152NLin6Asym_res-2_desc-denoised_bold.json", RepetitionTime=2.5
    )
    scan = load_single_scan(root)
    assert_allclose(scan.fc, R, atol=1e-6)
    assert_allclose(scan.runs[0].signals, SERIES, atol=1e-6)
    assert (scan.runs[0].name, scan.runs[0].repetition_time) == (RUN, 2.5)


@pytest.mark.parametrize("is_interpolated", [True, False])
def test_load_xcp_d_censored_volumes_are_nan(root, is_interpolated):
    outliers = np.isin(np.arange(100), [3, 4, 50])
    write_run(root, RUN, SERIES if is_interpolated else SERIES[~outliers])
    write_table_file(root, RUN, "outliers.tsv", outliers.astype(int), ["framewise_displacement"])
    write_table_file(root, RUN, "space-MNI_desc-linc_qc.tsv", [["01", 0.21]], ["sub", "mean_fd"])
    cohort = load_cohort(root).cohort
    expected = np.where(outliers[:, None], np.nan, SERIES)
    assert_allclose(cohort.scans[0].runs[0].signals, expected, atol=1e-6)
    assert_allclose(cohort.table[["mean_fd", "minutes"]], [[0.21, 97 * 2 / 60]])


def test_load_outliers_length_mismatch_raises(root):
    write_run(root, RUN, SERIES)
    write_table_file(root, RUN, "outliers.tsv", np.zeros(90), ["framewise_displacement"])
    with pytest.raises(UnusableDataError, match="100 volumes"):
        load_cohort(root)


def test_load_xcp_d_concatenations_and_subsamples_are_skipped(root):
    other = simulate_run(2)[1]
    write_matrix_file(root, f"{RUN}_dir-AP_run-1", R)
    write_matrix_file(root, f"{RUN}_dir-PA_run-1", other)
    write_matrix_file(root, RUN, simulate_run(3)[1])
    write_matrix_file(
        root, f"{RUN}_dir-AP_run-1", simulate_run(4)[1], FC.replace("_rel", "_desc-50volumes_rel")
    )
    group_data = load_cohort(root)
    expected = np.tanh((compute_fisher_z(R) + compute_fisher_z(other)) / 2) + np.eye(len(R))
    assert_allclose(group_data.cohort.scans[0].fc, expected, atol=1e-6)
    assert group_data.cohort.table["name"].tolist() == [f"{RUN}_run-1"]


def write_giga_run(root, name, signals, fc, scrubbed=0):
    write_table_file(root, name, "seg-S_meas-PearsonCorrelation_desc-denoiseSimple_relmat.tsv", fc)
    write_table_file(root, name, "seg-S_desc-denoiseSimple_timeseries.tsv", signals)
    sidecar = {"SamplingFrequency": 0.5, "MeanFramewiseDisplacement": 0.1}
    sidecar["NumberOfVolumesDiscardedByMotionScrubbing"] = scrubbed
    write_json_file(root, name, "desc-denoiseSimple_timeseries.json", **sidecar)


def test_load_giga_connectome_diagonal_is_ignored(root):
    write_giga_run(root, RUN, SERIES, np.where(OFF_DIAGONAL, R, np.linspace(0.1, 1.4, len(R))))
    cohort = load_cohort(root).cohort
    assert_allclose(cohort.scans[0].fc, R, atol=1e-6)
    assert cohort.scans[0].runs[0].repetition_time == 2
    assert cohort.table["mean_fd"].tolist() == [0.1]


def test_load_unlisted_scrubbed_volumes_omits_signals(root):
    write_giga_run(root, RUN, SERIES, R, scrubbed=4)
    assert load_single_scan(root).runs == ()


def test_load_numbered_regions_with_one_missing_raises(root):
    write_giga_run(root, RUN, SERIES, R)
    write_giga_run(root, "sub-02_task-rest", SERIES, R)
    write_giga_run(root, "sub-03_task-rest", SERIES[:, 1:], R[1:, 1:])
    with pytest.raises(UnusableDataError, match=r"sub-03.*11 regions"):
        load_cohort(root)


@pytest.mark.parametrize(("prefix", "labels"), [("atlas_", object), ("", str)])
def test_load_qsirecon_sc_is_aligned_by_region_name(root, tmp_path, prefix, labels):
    write_matrix_file(root, RUN, R)
    qsirecon = write_description(tmp_path / "qsirecon", "qsirecon")
    workflow = write_description(qsirecon / "derivatives" / "qsirecon-MRtrix3_act-HSVS", "qsirecon")
    variables = {
        "toy_region_labels": np.array(NAMES, labels)[PERMUTATION],
        "toy_radius2_meanlength_connectivity": COUNTS * 0 + 50,
        "toy_sift_radius2_count_connectivity": np.triu(COUNTS[PERMUTATION][:, PERMUTATION]),
        "other_sift_radius2_count_connectivity": np.ones((3, 3)),
    }
    path = get_run_path(workflow, "sub-01", "space-ACPC_connectivity.mat")
    savemat(path, {prefix + k: v for k, v in variables.items()}, long_field_names=True)
    assert_allclose(load_single_scan(root, derivatives=(qsirecon,)).sc, COUNTS)


@pytest.mark.parametrize("diagonal", [0, 1, np.inf, np.nan, 7.25])
def test_load_fisher_z_is_converted_to_r(root, diagonal):
    weak = np.corrcoef(np.random.default_rng(0).standard_normal((len(NAMES), 100)))
    for index, r in enumerate([R, R, weak]):
        write_matrix_file(root, f"sub-{index}_task-rest", compute_fisher_z(r, diagonal))
    assert_allclose([scan.fc for scan in load_cohort(root).cohort.scans], [R, R, weak], atol=1e-6)


def test_load_fisher_z_in_one_run_leaves_others_unchanged(root):
    for index, matrix in enumerate([R, R, compute_fisher_z(R)]):
        write_matrix_file(root, f"sub-{index}_task-rest", matrix)
    assert_allclose([scan.fc for scan in load_cohort(root).cohort.scans], [R] * 3, atol=1e-6)


def test_load_r_with_zero_diagonal_is_unchanged(root):
    write_matrix_file(root, RUN, R * OFF_DIAGONAL)
    assert_allclose(load_single_scan(root).fc, R, atol=1e-6)


def test_load_weak_fisher_z_is_detected_from_signals(root):
    signals = np.random.default_rng(0).standard_normal((100, len(NAMES)))
    write_run(root, RUN, signals)
    write_matrix_file(root, RUN, compute_fisher_z(np.corrcoef(signals.T)))
    assert_allclose(load_single_scan(root).fc, np.corrcoef(signals.T), atol=1e-6)


def test_load_ambiguous_r_or_z_raises(root):
    for index, matrix in enumerate([R * OFF_DIAGONAL, R * OFF_DIAGONAL, compute_fisher_z(R)]):
        write_matrix_file(root, f"sub-{index}_task-rest", matrix)
    with pytest.raises(UnusableDataError, match="r or Fisher"):
        load_cohort(root)


def test_load_permuted_regions_follow_atlas_table(root):
    table = pd.DataFrame({"index": range(13), "label": ["background", *NAMES], "x": range(13)})
    (root / "atlases/atlas-Toy").mkdir(parents=True)
    table.to_csv(root / "atlases/atlas-Toy/atlas-Toy_dseg.tsv", sep="\t", index=False)
    names = [NAMES[index] for index in PERMUTATION]
    write_run(root, RUN, SERIES)
    write_table_file(root, RUN, SIGNALS, SERIES[:, PERMUTATION], names)
    path = write_matrix_file(root, RUN, R[PERMUTATION][:, PERMUTATION], names=names)
    header, *rows = path.read_text().splitlines()
    path.write_text("\r\n".join([header, *reversed(rows)]), "utf-8-sig")
    cohort = load_cohort(root).cohort
    assert cohort.region_names == NAMES
    assert cohort.regions["x"].tolist() == list(range(1, 13))
    assert_allclose(cohort.scans[0].fc, R, atol=1e-6)
    assert_allclose(cohort.scans[0].runs[0].signals, SERIES, atol=1e-6)


def test_load_matrix_of_different_atlas_raises(root):
    write_matrix_file(root, "sub-01_task-rest", R, names=[f"other{n}" for n in range(len(NAMES))])
    write_matrix_file(root, "sub-02_task-rest", R)
    write_matrix_file(root, "sub-03_task-rest", R)
    with pytest.raises(UnusableDataError, match=r"sub-01.*another atlas"):
        load_cohort(root)
    assert len(load_cohort(root, exclude=("01",)).cohort.scans) == 2


@pytest.mark.parametrize("spelling", ["n/a", "", "NA", "NaN", "0"])
def test_load_missing_region_is_nan_at_same_index(root, spelling):
    expected, signals = R.copy(), SERIES.copy()
    expected[-1] = expected[:, -1] = signals[:, -1] = np.nan
    write_run(root, RUN, signals)
    for path in (get_run_path(root, RUN, FC), get_run_path(root, RUN, SIGNALS)):
        path.write_text(path.read_text().replace("n/a", spelling))
    scan = load_single_scan(root)
    assert_allclose(scan.fc, expected, atol=1e-6)
    assert_allclose(scan.runs[0].signals, signals, atol=1e-6)


def test_load_edge_missing_in_one_run_uses_other_run(root):
    incomplete_fc = simulate_run(2)[1]
    incomplete_fc[0] = incomplete_fc[:, 0] = np.nan
    write_matrix_file(root, f"{RUN}_run-1", R)
    write_matrix_file(root, f"{RUN}_run-2", incomplete_fc)
    assert_allclose(load_single_scan(root).fc[0], R[0], atol=1e-6)


def test_load_signals_only_computes_fc(root):
    write_table_file(root, RUN, SIGNALS, SERIES, NAMES)
    (root / "task-rest_bold.json").write_text(json.dumps({"RepetitionTime": 3}))
    scan = load_single_scan(root)
    assert_allclose(scan.fc, R, atol=1e-6)
    assert scan.runs[0].repetition_time == 3


def test_load_fc_and_sc_are_paired_by_session(root):
    write_matrix_file(root, "sub-01_ses-1_task-rest", R)
    write_matrix_file(root, "sub-01_ses-2_task-rest", R)
    write_matrix_file(root, "sub-01_ses-2", COUNTS, SC)
    write_matrix_file(root, "sub-01_ses-3", COUNTS, SC)
    group_data = load_cohort(root)
    assert group_data.cohort.has_sc.tolist() == [False, True]
    assert "no usable FC" in get_exclusion_reasons(group_data)["sub-01_ses-3"]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: text[: text.rindex("\n", 0, -1)],
        lambda text: text.replace("0.", "0,"),
        lambda text: text.replace("R_region5", "R_region4"),
    ],
)
def test_load_corrupt_matrix_raises_with_file_name(root, corrupt):
    path = write_matrix_file(root, RUN, R)
    path.write_text(corrupt(path.read_text()))
    with pytest.raises(UnusableDataError, match=path.name):
        load_cohort(root)


@pytest.mark.parametrize(
    ("name", "ending", "matrix", "message"),
    [
        (RUN, FC, np.cov(100 * SERIES.T), "neither correlations"),
        (RUN, FC, R[PERMUTATION], "not symmetric"),
        ("sub-01", SC, -COUNTS, "negative"),
    ],
)
def test_load_invalid_matrix_values_raises(root, name, ending, matrix, message):
    write_matrix_file(root, name, matrix, ending)
    with pytest.raises(UnusableDataError, match=message):
        load_cohort(root)


def test_load_empty_mat_file_raises_with_file_name(root):
    get_run_path(root, "sub-01", "connectivity.mat").touch()
    with pytest.raises(UnusableDataError, match=r"connectivity\.mat"):
        load_cohort(root)


def test_load_broken_symlink_suggests_datalad_get(root):
    get_run_path(root, RUN, FC).symlink_to(root / ".git/annex/absent")
    with pytest.raises(MissingInputError, match="datalad get"):
        load_cohort(root)


def test_load_repetition_time_in_milliseconds_raises(root):
    write_run(root, RUN, SERIES, RepetitionTime=2000)
    with pytest.raises(InvalidDatasetError, match="milliseconds"):
        load_cohort(root)
