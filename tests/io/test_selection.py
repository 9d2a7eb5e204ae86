import json

import pytest
from numpy.testing import assert_allclose

from bids_app.errors import NothingSelectedError, UnusableDataError, UsageError
from tests.io.cohorts import (
    FC,
    NAMES,
    SIGNALS,
    get_exclusion_reasons,
    load_cohort,
    simulate_run,
    write_description,
    write_json_file,
    write_matrix_file,
    write_run,
    write_run_record,
    write_table_file,
)

SERIES, R, _ = simulate_run(1)
RUNS = [
    "sub-01_ses-1_task-rest_run-1",
    "sub-01_ses-1_task-rest_run-2",
    "sub-01_ses-2_task-rest_run-1",
    "sub-010_ses-1_task-rest_run-1",
]


@pytest.fixture
def root(tmp_path):
    return write_description(tmp_path / "input")


def list_included(group_data):
    return group_data.quality["name"][group_data.quality["included"]].tolist()


def write_connectomap_run(root, name, **record):
    write_run_record(root, name, [write_matrix_file(root, name, R)], **record)


@pytest.mark.parametrize(
    ("options", "expected_indices"),
    [
        ({"participant_label": ("sub-01",)}, [0, 1, 2]),
        ({"session_label": ("ses-2",)}, [2]),
        ({"exclude": ("01",)}, [3]),
        ({"exclude": ("sub-01_ses-1",)}, [2, 3]),
        ({"exclude": ("01_run-2", "010")}, [0, 2]),
    ],
)
def test_select_runs_labels_match_whole_entities(root, options, expected_indices):
    for name in RUNS:
        write_matrix_file(root, name, R)
    assert list_included(load_cohort(root, **options)) == [
        RUNS[index] for index in expected_indices
    ]


def test_select_runs_unmatched_exclusion_warns(root, caplog):
    write_matrix_file(root, RUNS[0], R)
    load_cohort(root, exclude=("1",))
    assert "--exclude 1 matches none" in caplog.text


def test_select_runs_filter_file_selects_run_and_denoising(root, tmp_path):
    for name in RUNS:
        write_matrix_file(root, name, R, FC.replace("_relmat", "_desc-a_relmat"))
        write_matrix_file(root, name, simulate_run(2)[1], FC.replace("_relmat", "_desc-b_relmat"))
    entities = {"datatype": "func", "suffix": "bold", "run": 2, "desc": "b", "echo": 1}
    (path := tmp_path / "filter.json").write_text(json.dumps({"bold": entities}))
    group_data = load_cohort(root, bids_filter_file=path)
    assert list_included(group_data) == [RUNS[1]]
    assert_allclose(group_data.cohort.scans[0].fc, simulate_run(2)[1], atol=1e-6)


def test_select_runs_several_versions_uses_most_common(root):
    write_matrix_file(root, RUNS[0], simulate_run(2)[1], f"space-A_{FC}")
    write_matrix_file(root, RUNS[0], R, f"space-B_{FC}")
    write_matrix_file(root, RUNS[3], R, f"space-B_{FC}")
    assert_allclose([scan.fc for scan in load_cohort(root).cohort.scans], [R, R], atol=1e-6)


@pytest.mark.parametrize(
    "options", [{"participant_label": ("02",)}, {"task_id": ("nback",)}, {"atlas": "Absent"}]
)
def test_select_runs_empty_selection_raises(root, options):
    write_matrix_file(root, RUNS[0], R)
    with pytest.raises(NothingSelectedError):
        load_cohort(root, **options)


def test_select_runs_mixed_tasks_require_task_id(root):
    write_matrix_file(root, "sub-01_task-rest", R)
    write_matrix_file(root, "sub-01_task-nback", R)
    with pytest.raises(UsageError, match="nback, rest"):
        load_cohort(root)
    assert list_included(load_cohort(root, task_id=("rest",))) == ["sub-01_task-rest"]


def test_select_runs_several_atlases_require_choice(root):
    write_matrix_file(root, "sub-01_task-rest", R)
    write_matrix_file(root, "sub-02_task-rest", R, FC.replace("Toy", "Other"))
    with pytest.raises(UsageError, match="Other, Toy"):
        load_cohort(root)
    assert "atlas Toy" in get_exclusion_reasons(load_cohort(root, "toy"))["sub-02_task-rest"]


def test_load_motion_limit_applies_per_run_and_duration_per_session(root):
    write_run(root, RUNS[0], SERIES[:50], MeanFramewiseDisplacement=0.1)
    write_run(root, RUNS[1], SERIES[:50], MeanFramewiseDisplacement=0.3)
    write_run(root, RUNS[2], SERIES[:50], MeanFramewiseDisplacement=0.1)
    write_run(root, RUNS[3], SERIES, MeanFramewiseDisplacement=0.56)
    group_data = load_cohort(root)
    assert list_included(group_data) == RUNS[:2]
    assert_allclose(group_data.cohort.table[["mean_fd", "minutes"]], [[0.2, 200 / 60]])
    assert "1.67 minutes" in get_exclusion_reasons(group_data)[RUNS[2]]
    assert "0.560 mm" in get_exclusion_reasons(group_data)[RUNS[3]]
    assert list_included(load_cohort(root, max_mean_fd=0.6, min_minutes=1)) == RUNS


def test_load_motion_in_participants_table_is_used(root):
    write_matrix_file(root, "sub-01_task-rest", R)
    write_matrix_file(root, "sub-02_task-rest", R)
    (root / "participants.tsv").write_text("participant_id\tmean_fd\nsub-01\t0.9\nsub-02\tn/a\n")
    assert list_included(load_cohort(root)) == ["sub-02_task-rest"]


def test_select_runs_connectomap_output_requires_done_record(root):
    write_connectomap_run(root, "sub-01_task-rest", mean_fd=0.2, minutes=5, tsnr=80)
    write_connectomap_run(
        root, "sub-02_task-rest", status="failed", reason="Coregistration failed."
    )
    write_matrix_file(root, "sub-03_task-rest", R)
    write_run_record(root, "sub-04_task-rest", [])
    group_data = load_cohort(root)
    assert list_included(group_data) == ["sub-01_task-rest"]
    assert group_data.quality["tsnr"][0] == 80
    assert get_exclusion_reasons(group_data) == {
        "sub-02_task-rest": "Coregistration failed.",
        "sub-03_task-rest": "Its processing did not finish.",
        "sub-04_task-rest": "The files of its connectome are missing.",
    }


@pytest.mark.parametrize(("signal", "scale"), [("mean", 1), ("trimmed", 2)])
def test_load_signals_match_fc_sidecar(root, signal, scale):
    name = "sub-01_task-rest"
    write_connectomap_run(root, name)
    write_json_file(root, name, FC.replace("tsv", "json"), Signal=signal, RepetitionTime=2)
    write_table_file(root, name, SIGNALS, SERIES, NAMES)
    write_table_file(root, name, SIGNALS.replace("mean", "trimmedmean"), 2 * SERIES, NAMES)
    assert_allclose(load_cohort(root).cohort.scans[0].runs[0].signals, scale * SERIES, atol=1e-6)


def test_select_runs_mixed_settings_raises_with_option(root):
    write_connectomap_run(root, "sub-01_task-rest", settings={"smoothing": 0, "save": []})
    write_connectomap_run(root, "sub-02_task-rest", settings={"smoothing": 0, "save": ["bold"]})
    write_connectomap_run(root, "sub-03_task-rest", settings={"smoothing": 8, "save": []})
    with pytest.raises(UnusableDataError, match=r"--smoothing is 0 in 2 .* but 8 in 1 .*sub-03"):
        load_cohort(root)
    assert len(load_cohort(root, exclude=("03",)).cohort.scans) == 2


def test_load_duplicate_scan_under_two_ids_warns(root, caplog):
    write_matrix_file(root, "sub-01_task-rest", R)
    write_matrix_file(root, "sub-02_task-rest", R)
    load_cohort(root)
    assert "1 pair of near-duplicate scans under different participant IDs" in caplog.text


def test_select_runs_mixed_pipelines_raises(root, tmp_path):
    write_matrix_file(root, "sub-01_task-rest", R)
    write_connectomap_run(tmp_path / "connectomap", "sub-02_task-rest")
    with pytest.raises(UnusableDataError, match="pipeline is"):
        load_cohort(root, output_dir=tmp_path / "connectomap")


def write_runs_with_steps(root, *steps_by_run):
    for number, steps in enumerate(steps_by_run):
        name = f"sub-{number}_task-rest"
        write_run_record(
            root, name, [write_matrix_file(root, name, simulate_run(number)[1])], steps=steps
        )
    return root


def test_select_runs_raw_and_preprocessed_inputs_raises(tmp_path):
    with pytest.raises(UnusableDataError, match=r"raw.* such as sub-1"):
        load_cohort(
            write_runs_with_steps(
                tmp_path / "connectomap", ["preprocessed_bold"], ["motion_correction"]
            )
        )


def test_select_runs_t1w_missing_in_some_runs_warns(tmp_path, caplog):
    group_data = load_cohort(
        write_runs_with_steps(tmp_path / "connectomap", ["coregistration"], ["epi_to_template"])
    )
    assert len(group_data.cohort.scans) == 2
    assert "sub-1_task-rest, were registered without a T1w" in caplog.text


def test_load_t1w_missing_in_some_runs_is_a_confound(tmp_path):
    root = write_runs_with_steps(tmp_path / "connectomap", ["coregistration"], ["epi_to_template"])
    (root / "participants.tsv").write_text("participant_id\tgroup\nsub-0\ta\nsub-1\tb\n")
    cohort = load_cohort(root, target="group").cohort
    assert (cohort.confounds, cohort.table["without_t1w"].tolist()) == (("without_t1w",), [0, 1])
