"""Entity order, run indices, cohorts, hashes, UNIT1, incomplete derivatives and unused images."""

import pytest

from bids_app.errors import InvalidDatasetError, MissingInputError, UnusableDataError
from tests.io.test_discovery import BOLD, FMAP, T1W, find_scans, write_dataset

FUNC = "sub-01/func/sub-01_"
UNIT1 = T1W.replace("T1w", "UNIT1")
MINIMAL = [
    "sub-01/anat/sub-01_desc-preproc_T1w.nii.gz",
    f"{FUNC}task-rest_desc-coreg_boldref.nii.gz",
    f"{FUNC}task-rest_desc-hmc_boldref.nii.gz",
]


def list_fmriprep_files(entities, space="space-MNI152NLin2009cAsym"):
    return [
        f"{FUNC}{entities}_{space}_desc-preproc_bold.nii.gz",
        f"{FUNC}{entities}_{space}_desc-brain_mask.nii.gz",
        f"{FUNC}{entities}_desc-confounds_timeseries.tsv",
    ]


def list_run_files(run, root):
    paths = run.echoes[0].path, run.brain_mask, run.confounds
    return [path.relative_to(root).as_posix() for path in paths]


def get_reasons(participant):
    return {image.path: image.reason for image in participant.unused_images}


@pytest.mark.parametrize("is_preprocessed", [False, True])
def test_find_scans_run_index_collision_keeps_both_runs(tmp_path, is_preprocessed):
    names = ["task-a_run-01", "task-a_run-1", "task-b_run-01"]
    raw = write_dataset(tmp_path / "raw", *(f"{FUNC}{name}_bold.nii.gz" for name in names))
    renamed = [*names[:2], "task-b_run-1"]
    derivatives_root = write_dataset(
        tmp_path / "done", *(f for name in renamed for f in list_fmriprep_files(name))
    )
    runs = find_scans(raw, derivatives=(derivatives_root,) if is_preprocessed else ()).runs
    assert [run.name for run in runs] == [f"sub-01_{name}" for name in names]
    assert [len(run.echoes) for run in runs] == [1, 1, 1]
    if is_preprocessed:
        expected = [list_fmriprep_files(name) for name in renamed]
        assert [list_run_files(run, derivatives_root) for run in runs] == expected


@pytest.mark.parametrize(
    "entities", ["task-a_dir-AP_rec-x_run-1", "hash-0a1b+2c_task-a_rec-x_dir-AP_run-01"]
)
def test_find_scans_reordered_or_hashed_entities_replace_raw_run(tmp_path, entities):
    name = "task-a_rec-x_dir-AP_run-01"
    raw = write_dataset(tmp_path / "raw", f"{FUNC}{name}_bold.nii.gz")
    derivatives_root = write_dataset(tmp_path / "done", *list_fmriprep_files(entities))
    participant = find_scans(raw, derivatives=(derivatives_root,))
    (run,) = participant.runs
    assert run.name == f"sub-01_{name}"
    assert list_run_files(run, derivatives_root) == list_fmriprep_files(entities)
    assert "preprocessed version" in get_reasons(participant)[f"{FUNC}{name}_bold.nii.gz"]


def test_find_scans_two_hashes_requires_filter(tmp_path):
    first, second = (list_fmriprep_files(f"hash-{label}_task-a") for label in ("aa", "bb"))
    write_dataset(tmp_path, *first, *second, sidecars={"f.json": {"bold": {"hash": ["bb", None]}}})
    with pytest.raises(InvalidDatasetError, match=r"hash-aa.*hash-bb.*--bids-filter-file"):
        find_scans(tmp_path)
    (run,) = find_scans(tmp_path, bids_filter_file=tmp_path / "f.json").runs
    assert list_run_files(run, tmp_path) == second


def test_find_scans_raw_names_differing_in_order_raises(tmp_path):
    write_dataset(
        tmp_path, f"{FUNC}task-a_rec-x_dir-AP_bold.nii", f"{FUNC}task-a_dir-AP_rec-x_bold.nii"
    )
    with pytest.raises(InvalidDatasetError, match="Remove one"):
        find_scans(tmp_path, skip_bids_validation=True)


def test_find_scans_template_with_cohort_selects_that_cohort(tmp_path):
    first, second = (
        list_fmriprep_files("task-a", f"space-MNIPediatricAsym_cohort-{cohort}_res-2")
        for cohort in (1, 2)
    )
    write_dataset(tmp_path, *first, *second)
    with pytest.raises(UnusableDataError, match=r"MNIPediatricAsym\+2.*--template"):
        find_scans(tmp_path)
    write_dataset(tmp_path, *list_fmriprep_files("task-a"))
    (run,) = find_scans(tmp_path, template="MNIPediatricAsym+2").runs
    assert (run.space, list_run_files(run, tmp_path)) == ("MNIPediatricAsym+2", second)


def test_find_scans_unit1_is_used_unless_there_is_a_t1w(tmp_path):
    assert (
        find_scans(write_dataset(tmp_path, UNIT1, BOLD)).runs[0].anatomy.t1w.path
        == tmp_path / UNIT1
    )
    participant = find_scans(write_dataset(tmp_path, T1W))
    assert participant.runs[0].anatomy.t1w.path == tmp_path / T1W
    assert get_reasons(participant) == {UNIT1: "the anatomy is taken from sub-01_T1w.nii.gz"}


def test_find_scans_minimal_fmriprep_output_names_missing_series(tmp_path):
    derivatives_root = write_dataset(tmp_path / "done", *MINIMAL)
    with pytest.raises(MissingInputError, match=r"task-rest.*desc-preproc_bold.*--level full"):
        find_scans(derivatives_root)
    assert len(find_scans(derivatives_root, anat_only=True).anatomies) == 1
    participant = find_scans(
        write_dataset(tmp_path / "raw", T1W, BOLD), derivatives=(derivatives_root,)
    )
    assert participant.runs[0].space is None
    assert ["--level minimal" in image.reason for image in participant.unused_images] == [True]


def test_find_scans_unused_images_are_listed_with_reasons(tmp_path):
    expected = {
        "sub-01/anat/sub-01_T2w.nii.gz": "no step reads anat/*_T2w",
        "sub-01/perf/sub-01_asl.nii.gz": "no step reads perf/*_asl",
        f"{FUNC}task-rest_part-phase_bold.nii.gz": "part-phase",
        f"{FUNC}task-other_bold.nii.gz": "not selected",
        f"{FMAP}phasediff.nii.gz": "IntendedFor",
    }
    reasons = get_reasons(
        find_scans(write_dataset(tmp_path, T1W, BOLD, *expected), task_id=("rest",))
    )
    assert reasons.keys() == expected.keys()
    assert all(text in reasons[path] for path, text in expected.items())
