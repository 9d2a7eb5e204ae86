import json

import pytest

from bids_app.errors import InvalidDatasetError, MissingInputError, NothingSelectedError, UsageError
from bids_app.io.discovery.selection import ScanSelection
from bids_app.settings import ParticipantSettings

T1W = "sub-01/anat/sub-01_T1w.nii.gz"
BOLD = "sub-01/func/sub-01_task-rest_bold.nii.gz"
FMAP = "sub-01/fmap/sub-01_"
PHASEDIFF = [f"{FMAP}{suffix}.nii.gz" for suffix in ("phasediff", "magnitude1")]


def write_dataset(root, *files, sidecars=None, pipeline=None):
    """Write empty files and JSON sidecars, which suffice because discovery reads no image."""
    description = {"Name": "test"} | ({"GeneratedBy": [{"Name": pipeline}]} if pipeline else {})
    contents = dict.fromkeys(files) | {"dataset_description.json": description} | (sidecars or {})
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(json.dumps(content) if content else "")
    return root


def build_selection(root, **options):
    return ScanSelection.from_settings(
        ParticipantSettings(bids_dir=root, output_dir=root / "out", **options)
    )


def find_scans(root, **options):
    return build_selection(root, **options).find_scans("sub-01")


def get_sidecar_name(image):
    return image.replace(".nii.gz", ".json")


def test_find_scans_inherited_metadata_prefers_nearest_sidecar(tmp_path):
    sidecars = {
        "task-rest_bold.json": {"RepetitionTime": 2, "EchoTime": 0.03},
        "task-other_bold.json": {"FlipAngle": 9},
        get_sidecar_name(BOLD): {"EchoTime": 0.02},
    }
    (run,) = find_scans(
        write_dataset(tmp_path, BOLD, "task-rest_events.tsv", sidecars=sidecars)
    ).runs
    assert run.echoes[0].metadata == {"RepetitionTime": 2, "EchoTime": 0.02}
    assert run.events == tmp_path / "task-rest_events.tsv"


def test_find_scans_multi_echo_files_form_one_magnitude_run(tmp_path):
    names = [
        *(f"run-01_echo-{e}_part-{p}_bold" for e in (1, 2) for p in ("mag", "phase")),
        *("dir-AP_bold", "dir-AP_sbref", "dir-PA_bold"),
    ]
    result = find_scans(
        write_dataset(tmp_path, *(f"sub-01/func/sub-01_task-a_{n}.nii.gz" for n in names))
    )
    assert {run.name: (len(run.echoes), bool(run.sbref)) for run in result.runs} == {
        "sub-01_task-a_dir-AP": (1, True),
        "sub-01_task-a_dir-PA": (1, False),
        "sub-01_task-a_run-01": (2, False),
    }


def test_find_scans_several_t1ws_prefers_same_session(tmp_path):
    t1ws = [f"sub-01/ses-{s}/anat/sub-01_ses-{s}_run-{r}_T1w.nii" for s in "ab" for r in (1, 2)]
    runs = [f"sub-01/ses-{s}/func/sub-01_ses-{s}_task-x_bold.nii" for s in "abc"]
    write_dataset(tmp_path, *t1ws, *runs)
    assert [run.anatomy.t1w.path for run in find_scans(tmp_path).runs] == [
        tmp_path / t1ws[index] for index in (0, 2, 0)
    ]
    assert [s.name for s in find_scans(tmp_path, session_label=("c",)).scans] == [
        "sub-01_ses-a",
        "sub-01_ses-c_task-x",
    ]


@pytest.mark.parametrize("suffix", ["roi", "mask"])
def test_find_scans_lesion_mask_is_detected(tmp_path, suffix):
    lesion = f"sub-01/anat/sub-01_label-lesion_{suffix}.nii.gz"
    assert find_scans(write_dataset(tmp_path, T1W, lesion)).anatomies[0].lesion == tmp_path / lesion


@pytest.mark.parametrize(
    "sidecars",
    [
        {get_sidecar_name(PHASEDIFF[0]): {"IntendedFor": "func/sub-01_task-rest_bold.nii.gz"}},
        {get_sidecar_name(PHASEDIFF[0]): {"IntendedFor": [f"bids::{BOLD}"]}},
        {
            get_sidecar_name(PHASEDIFF[0]): {"B0FieldIdentifier": "f"},
            get_sidecar_name(BOLD): {"B0FieldSource": "f"},
        },
    ],
)
def test_find_fieldmap_each_link_type_is_resolved(tmp_path, sidecars):
    write_dataset(tmp_path, BOLD, *PHASEDIFF, sidecars=sidecars)
    fieldmap = find_scans(tmp_path).runs[0].fieldmap
    assert (fieldmap.kind, fieldmap.magnitude) == ("phasediff", tmp_path / PHASEDIFF[1])
    assert find_scans(tmp_path, ignore=("fieldmaps",)).runs[0].fieldmap is None


@pytest.mark.parametrize(
    ("sidecars", "link"),
    [
        (
            {get_sidecar_name(PHASEDIFF[0]): {"IntendedFor": "func/sub-01_task-rst_bold.nii.gz"}},
            "task-rst",
        ),
        ({get_sidecar_name(BOLD): {"B0FieldSource": "nowhere"}}, "nowhere"),
    ],
)
def test_find_fieldmap_broken_link_raises(tmp_path, sidecars, link):
    with pytest.raises(MissingInputError, match=link):
        find_scans(write_dataset(tmp_path, BOLD, *PHASEDIFF, sidecars=sidecars))


def test_find_scans_opposite_dwi_series_form_one_scan_with_fieldmap(tmp_path):
    series = {
        f"sub-01/dwi/sub-01_acq-x_dir-{n}_dwi.nii.gz": d for n, d in [("AP", "j-"), ("PA", "j")]
    }
    sidecars = {
        get_sidecar_name(name): {"PhaseEncodingDirection": direction, "TotalReadoutTime": 0.05}
        for name, direction in series.items()
    }
    (scan,) = find_scans(
        write_dataset(tmp_path, *series, "dwi.bval", "dwi.bvec", sidecars=sidecars)
    ).dwis
    assert scan.name == "sub-01_acq-x"
    assert [(s.bval.name, len(s.fieldmap.images)) for s in scan.series] == [("dwi.bval", 2)] * 2


def test_find_fieldmap_scanner_derived_map_is_excluded(tmp_path):
    metadata = {
        "acq-ADC_dir-AP": {"PhaseEncodingDirection": "j-", "ImageType": ["DERIVED", "ADC"]},
        "dir-AP": {"PhaseEncodingDirection": "j-"},
        "dir-PA": {"PhaseEncodingDirection": "j"},
    }
    images = [f"sub-01/dwi/sub-01_{name}_dwi.nii.gz" for name in metadata]
    sidecars = dict(zip(map(get_sidecar_name, images), metadata.values(), strict=True))
    write_dataset(tmp_path, *images, sidecars=sidecars | {"dwi.json": {"TotalReadoutTime": 0.05}})
    pair = find_scans(tmp_path).dwis[0].series[-1].fieldmap.images
    assert [image.path for image in pair] == [tmp_path / name for name in images[1:]]


def test_find_fieldmap_invalid_file_name_is_ignored(tmp_path):
    write_dataset(tmp_path, BOLD, f"{FMAP}epi (copy).nii.gz")
    assert find_scans(tmp_path).runs[0].fieldmap is None


def test_find_scans_anat_only_with_task_id_returns_t1w(tmp_path):
    result = find_scans(write_dataset(tmp_path, T1W, BOLD), anat_only=True, task_id=("rest",))
    assert [scan.name for scan in result.scans] == ["sub-01"]


@pytest.mark.parametrize(
    ("entities", "count"),
    [({"run": 2}, 1), ({"run": "*"}, 2), ({"run": None}, 1), ({"run": ["1", None]}, 2)],
)
def test_find_scans_filter_file_selects_by_entity(tmp_path, entities, count):
    runs = [BOLD.replace("_bold", f"{run}_bold") for run in ("", "_run-01", "_run-02")]
    write_dataset(tmp_path, *runs, sidecars={"filter.json": {"bold": entities}})
    assert len(find_scans(tmp_path, bids_filter_file=tmp_path / "filter.json").runs) == count


def test_read_filters_unknown_entity_raises(tmp_path):
    write_dataset(tmp_path, BOLD, sidecars={"filter.json": {"bold": {"acq": "x"}}})
    with pytest.raises(UsageError, match="acquisition"):
        build_selection(tmp_path, bids_filter_file=tmp_path / "filter.json")


def test_find_scans_validates_only_selected_images(tmp_path):
    write_dataset(tmp_path, T1W, "sub-01/anat/notes.nii.gz", "sub-01/func/sub-01_bold.nii.gz")
    with pytest.raises(InvalidDatasetError, match="sub-01_bold"):
        find_scans(tmp_path)
    assert len(find_scans(tmp_path, anat_only=True).scans) == 1
    assert len(find_scans(tmp_path, skip_bids_validation=True).scans) == 2


def test_find_scans_duplicate_image_raises(tmp_path):
    with pytest.raises(InvalidDatasetError, match="Remove one"):
        find_scans(write_dataset(tmp_path, BOLD, BOLD.removesuffix(".gz")))


def test_find_scans_entities_in_root_path_are_ignored(tmp_path):
    root = write_dataset(tmp_path / "my_ses-9_task-z_space-x" / "func", T1W, BOLD)
    assert [scan.name for scan in find_scans(root).scans] == ["sub-01", "sub-01_task-rest"]


def test_list_participant_ids_unknown_label_raises(tmp_path):
    with pytest.raises(NothingSelectedError, match=r"no sub-1\..*sub-01"):
        build_selection(
            write_dataset(tmp_path, T1W), participant_label=("1",)
        ).list_participant_ids()


def test_list_participant_ids_parent_of_derivatives_raises(tmp_path):
    write_dataset(tmp_path / "derivatives/fmriprep", T1W)
    with pytest.raises(NothingSelectedError, match="derivatives has no sub-"):
        build_selection(
            write_dataset(tmp_path, T1W), derivatives=(tmp_path / "derivatives",)
        ).list_participant_ids()


@pytest.mark.parametrize("confounds", ["desc-confounds_timeseries", "desc-confounds_regressors"])
def test_find_scans_preprocessed_run_replaces_raw_run(tmp_path, confounds):
    run = "sub-01/func/sub-01_task-rest"
    spaces = [
        "T1w",
        "MNI152NLin6Asym_res-2",
        "MNI152NLin2009cAsym_res-1",
        "MNI152NLin2009cAsym_res-2",
    ]
    kinds = ["desc-preproc_bold", "desc-brain_mask"]
    images = [f"{run}_space-{space}_{kind}.nii.gz" for space in spaces for kind in kinds]
    derivatives_root = write_dataset(
        tmp_path / "done", *images, f"{run}_{confounds}.tsv", pipeline="fMRIPrep"
    )
    raw = write_dataset(tmp_path / "raw", T1W, BOLD, f"{run}_events.tsv")
    (result,) = find_scans(raw, derivatives=(derivatives_root,)).scans
    assert result.name == "sub-01_task-rest"
    assert [result.echoes[0].path, result.brain_mask] == [
        derivatives_root / name for name in images[-2:]
    ]
    assert (result.confounds.parent, result.events.parent) == (
        derivatives_root / "sub-01/func",
        raw / "sub-01/func",
    )


@pytest.mark.parametrize(
    ("entities", "endings"),
    [
        ("run-1", ["{}_desc-preproc_bold", "{}_desc-brain_mask", "desc-confounds_timeseries"]),
        (
            "run-01_part-mag",
            ["{}_desc-preproc_bold", "{}_desc-brain_mask", "desc-confounds_timeseries"],
        ),
        ("run-01_bold", ["{}_preproc", "{}_brainmask", "confounds"]),
    ],
)
def test_find_scans_legacy_fmriprep_names_replace_raw_run(tmp_path, entities, endings):
    names = [
        f"sub-01/func/sub-01_task-rest_{entities}_{ending.format('space-MNI152NLin6Asym')}.{kind}"
        for ending, kind in zip(endings, ["nii.gz", "nii.gz", "tsv"], strict=True)
    ]
    derivatives_root = write_dataset(tmp_path / "done", *names, pipeline="fMRIPrep")
    sidecars = {"task-rest_bold.json": {"RepetitionTime": 2}}
    raw = write_dataset(
        tmp_path / "raw", T1W, BOLD.replace("_bold", "_run-01_bold"), sidecars=sidecars
    )
    (run,) = find_scans(raw, derivatives=(derivatives_root,)).scans
    assert [run.echoes[0].path, run.brain_mask, run.confounds] == [
        derivatives_root / name for name in names
    ]
    assert (run.name, run.echoes[0].metadata) == ("sub-01_task-rest_run-01", {"RepetitionTime": 2})


@pytest.mark.parametrize("space", ["T1w", "MNI152NLin6Asym"])
def test_find_scans_preprocessed_run_retains_raw_lesion_mask(tmp_path, space):
    lesion = "sub-01/anat/sub-01_label-lesion_roi.nii.gz"
    images = [
        T1W.replace("_", "_desc-preproc_"),
        BOLD.replace("_b", f"_space-{space}_desc-preproc_b"),
    ]
    derivatives_root, raw = (
        write_dataset(tmp_path / "done", *images),
        write_dataset(tmp_path / "raw", T1W, BOLD, lesion),
    )
    anatomy, run = find_scans(raw, derivatives=(derivatives_root,)).scans
    assert (run.space, run.anatomy, anatomy.lesion) == (space, anatomy, raw / lesion)
    assert (anatomy.lesion_t1w or anatomy.t1w.path) == raw / T1W


def test_find_scans_preprocessed_dwi_without_t1w_uses_raw_lesion_anatomy(tmp_path):
    lesion = "sub-01/anat/sub-01_label-lesion_roi.nii.gz"
    derivatives_root = write_dataset(
        tmp_path / "done", "sub-01/dwi/sub-01_space-ACPC_desc-preproc_dwi.nii.gz"
    )
    raw = write_dataset(tmp_path / "raw", T1W, lesion)
    anatomy, scan = find_scans(raw, derivatives=(derivatives_root,)).scans
    assert (scan.anatomy, scan.anatomy_is_raw, anatomy.lesion) == (anatomy, True, raw / lesion)


@pytest.mark.parametrize(("space", "in_t1w"), [("T1w", ""), ("ACPC", "space-ACPC_")])
def test_find_scans_qsiprep_series_use_qsiprep_t1w(tmp_path, space, in_t1w):
    t1w = f"sub-01/anat/sub-01_{in_t1w}desc-preproc_T1w.nii.gz"
    other = "sub-01/anat/sub-01_space-MNI152NLin2009cAsym_desc-preproc_T1w.nii.gz"
    dwi = [f"sub-01/dwi/sub-01_space-{space}_desc-preproc_dwi.{e}" for e in ("nii.gz", "b", "bvec")]
    derivatives_root = write_dataset(tmp_path / "done", t1w, other, *dwi, pipeline="QSIPrep")
    (scan,) = find_scans(derivatives_root).dwis
    assert (scan.anatomy.t1w.path, scan.series[0].b_table) == (
        derivatives_root / t1w,
        derivatives_root / dwi[1],
    )
    participant = find_scans(
        write_dataset(tmp_path / "raw", T1W, BOLD), derivatives=(derivatives_root,)
    )
    assert [anatomy.name for anatomy in participant.anatomies] == ["sub-01", "sub-01_rec-qsiprep"]


def test_find_scans_two_unnamed_pipelines_raises(tmp_path):
    t1w, ending = T1W.replace("_T1w", "_desc-preproc_T1w"), "_space-T1w_desc-preproc"
    scans = [BOLD.replace("_bold", f"{ending}_bold"), f"sub-01/dwi/sub-01{ending}_dwi.nii.gz"]
    derivatives_root = tuple(
        write_dataset(tmp_path / name, t1w, scan) for name, scan in zip("ab", scans, strict=True)
    )
    with pytest.raises(InvalidDatasetError, match="GeneratedBy"):
        find_scans(write_dataset(tmp_path / "raw", T1W), derivatives=derivatives_root)
