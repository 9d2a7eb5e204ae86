"""Reruns never lose results, and the derivatives of release 0.2.1 keep opening.

`fixtures/participant-0.2.1.tar.xz` was written by commit 606b547 from the simulated input of
`simulate_study(Path("bids"), 1, Protocol(volumes=100))`, with

    connectomap bids out participant --atlas DK82 atlas-Octants_space-<template>_dseg.nii.gz
        --streamlines 20000 --registration affine --save tractogram

where Octants divides the voxels of DK82 at the center of each axis. To keep the archive small, the
work directory and the report were removed, and each `.nii.gz` and `.tck` file was emptied.
"""

import json
import shutil
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bids_app.cli import main
from bids_app.errors import ExcludedError, UnusableDataError
from bids_app.io.hashing import compute_hash
from bids_app.io.outputs import OutputSuffix
from bids_app.io.records import get_record_path, read_record, read_records, write_record
from bids_app.io.scans import AnatScan, BoldRun, DwiScan, DwiSeries, ImageFile
from bids_app.qc.checks import StageResult
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant import level, pipeline, scan_jobs
from tests.io.cohorts import get_exclusion_reasons, load_cohort

ARCHIVE = Path(__file__).with_name("fixtures") / "participant-0.2.1.tar.xz"
RUN = "sub-01_task-rest"
FIGURE_COUNT = 14  # in the report that 606b547 wrote


@pytest.fixture
def root(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path / "out", filter="data")
    (tmp_path / "bids").mkdir()
    (tmp_path / "bids/image.nii").write_bytes(b"voxels")
    return tmp_path / "out"


def read_files(root, pattern="*"):
    return {path: path.read_bytes() for path in root.rglob(pattern) if path.is_file()}


def read_matrix(root, pattern):
    return pd.read_table(next(root.glob(f"sub-01/*/*{pattern}_relmat.tsv")), index_col="Node")


def build_job(root, name=RUN, atlas="Octants", scan=None, **options):
    bids_directory = root.with_name("bids")
    settings = ParticipantSettings(bids_dir=bids_directory, output_dir=root, **options)
    scan = scan or BoldRun(name=name, echoes=(ImageFile(bids_directory / "image.nii", {}),))
    return scan_jobs.ScanJob(scan, settings, {atlas: "hash"})


def rerun_job(root, name=RUN, error=None, **options):
    """Run a job that writes a random FC matrix on Octants, then raises `error` if there is one."""

    def process(writer):
        signals = np.random.default_rng(list(name.encode())).normal(size=(8, 50))
        names = [f"octant{index}" for index in range(1, 9)]
        writer.write_matrix(OutputSuffix.FC, np.corrcoef(signals), names, atlas="Octants")
        if "save" in options:
            writer.register_output(OutputSuffix.CLEAN_BOLD, space="T").write_bytes(b"denoised")
        if error:
            raise error
        return StageResult([])

    return build_job(root, name, **options).run(process)


def regenerate_report(root, *options):
    arguments = [root.with_name("bids"), root, "participant", "--reports-only", *options]
    assert main(list(map(str, arguments))) == 0


@pytest.mark.parametrize("atlas", ["DK82", "Octants"])
def test_load_cohort_release_0_2_1_reads_stored_numbers(root, atlas):
    (scan,) = load_cohort(root, atlas).cohort.scans
    fc = read_matrix(root, f"{atlas}_stat-pearsoncorrelation").to_numpy()
    sc = read_matrix(root, f"{atlas}_stat-count").to_numpy()
    upper = np.triu_indices(len(fc), 1)
    np.testing.assert_allclose(scan.fc[upper], fc[upper], atol=1e-6)
    np.testing.assert_allclose(scan.sc[upper], sc[upper], rtol=1e-6)


def test_reports_only_release_0_2_1_draws_every_figure_and_keeps_records(root):
    expected = read_files(root / "sub-01")
    regenerate_report(root)
    page = (root / "sub-01.html").read_text()
    assert page.count("<figure") >= FIGURE_COUNT
    assert "Structural connectome, Octants" in page
    assert read_files(root / "sub-01") == expected


def test_reports_only_dry_run_writes_nothing(root):
    shutil.rmtree(root / "logs")
    expected = read_files(root)
    regenerate_report(root, "--dry-run")
    assert read_files(root) == expected


@pytest.mark.parametrize("release", ["0.1.0", "0.2.1"])
def test_run_after_upgrade_keeps_other_atlas_with_its_settings(root, release):
    path = get_record_path(root, "func", RUN)
    path.write_text(path.read_text().replace('"0.2.1"', f'"{release}"'))
    expected = read_files(root, "*DK82*")
    assert not build_job(root).is_finished
    assert rerun_job(root, smoothing=4.0) is None
    assert read_files(root, "*DK82*") == expected
    for atlas, smoothing in [("DK82", 0), ("Octants", 4)]:
        assert load_cohort(root, atlas).selection.methods["func"]["--smoothing"] == smoothing
    assert build_job(root, smoothing=4.0).is_finished
    regenerate_report(root)
    assert "The results of DK82 are from a run with" in (root / "sub-01.html").read_text()


def test_run_other_settings_keeps_saved_bold_as_outdated(root):
    rerun_job(root, save=("bold",))
    rerun_job(root, smoothing=4.0)
    assert list(read_files(root, "*denoised_bold.nii.gz").values()) == [b"denoised"]
    assert not build_job(root, smoothing=4.0, save=("bold",)).is_finished


@pytest.mark.parametrize("error", [ExcludedError("Too short."), MemoryError()])
def test_run_failed_rerun_keeps_results_and_reports_it(root, error, caplog):
    expected = read_files(root / "sub-01/func") | read_files(root, "*.npz")
    assert rerun_job(root, error=error, fd_threshold=0.05)
    assert read_files(root / "sub-01/func") | read_files(root, "*.npz") == expected
    assert not list(root.rglob(".partial*"))
    assert load_cohort(root, "Octants").selection.methods["func"]["--fd-threshold"] == 0.5
    assert "Their earlier results are used" in caplog.text
    regenerate_report(root)
    assert "--fd-threshold 0.05" in (root / "sub-01.html").read_text()


def test_clear_failed_rerun_original_settings_removes_mark(root):
    rerun_job(root)
    rerun_job(root, error=ExcludedError("Too short."), fd_threshold=0.05)
    excluded = build_job(root, fd_threshold=0.05)
    assert excluded.is_finished
    excluded.clear_failed_rerun()
    assert excluded.read_record().failed_rerun.status == "excluded"
    build_job(root).clear_failed_rerun()
    assert build_job(root).read_record().failed_rerun is None


def test_load_cohort_rerun_excluded_for_one_participant_lists_it(root):
    for name in (RUN, "sub-02_task-rest"):
        rerun_job(root, name)
    rerun_job(root, fd_threshold=0.05)
    rerun_job(root, "sub-02_task-rest", ExcludedError("Too short."), fd_threshold=0.05)
    study = load_cohort(root, "Octants")
    assert study.cohort.table["participant_id"].tolist() == ["sub-01"]
    assert (
        "other settings or algorithms. Too short."
        in get_exclusion_reasons(study)["sub-02_task-rest"]
    )


def test_load_cohort_failed_rerun_on_changed_input_lists_it(root):
    for name in (RUN, "sub-02_task-rest"):
        rerun_job(root, name)
    (root.with_name("bids") / "image.nii").write_bytes(b"other voxels")
    rerun_job(root, "sub-02_task-rest", UnusableDataError("Truncated."))
    assert (
        "other input files"
        in get_exclusion_reasons(load_cohort(root, "Octants"))["sub-02_task-rest"]
    )


def test_load_cohort_mixed_algorithm_versions_raises(root, monkeypatch):
    rerun_job(root)
    monkeypatch.setitem(scan_jobs.ALGORITHM_VERSIONS, "anat", 99)
    assert not build_job(root).is_finished
    rerun_job(root, "sub-02_task-rest")
    with pytest.raises(UnusableDataError, match="algorithm version"):
        load_cohort(root, "Octants")


def test_is_finished_new_package_version_stays_true(root):
    rerun_job(root)
    write_record(root, replace(build_job(root).read_record(), software={"connectomap": "9.9"}))
    assert build_job(root).is_finished


def test_process_participant_failed_t1w_rerun_does_not_use_stored_anatomy(root, monkeypatch):
    def raise_error(*arguments):
        raise UnusableDataError("No brain.")

    monkeypatch.setattr(pipeline, "process_anatomy", raise_error)
    image = ImageFile(root.with_name("bids") / "image.nii", {})
    t1w = AnatScan(name="sub-01", t1w=image)
    scans = [t1w, BoldRun(name=RUN, echoes=(image,), anatomy=t1w)]
    with pytest.raises(UnusableDataError, match="which this scan needs, failed"):
        pipeline.process_participant("sub-01", [build_job(root, scan=scan) for scan in scans], [])
    assert [record.status for record in read_records(root)] == ["done"] * 3


def test_run_renamed_diffusion_scan_replaces_only_its_counterparts(root):
    def process(writer):
        writer.write_table(OutputSuffix.SC_COUNT, pd.DataFrame({"count": [1]}), atlas="Octants")
        return StageResult([])

    expected = read_files(root, "*DK82*")
    series = DwiSeries(image=ImageFile(root.with_name("bids") / "image.nii", {}))
    build_job(root, scan=DwiScan(name="sub-01_dir-AP", series=(series,))).run(process)
    assert read_files(root, "*DK82*") == expected
    assert not (root / "sub-01/dwi/sub-01_atlas-Octants_stat-count_relmat.tsv").exists()
    assert read_record(get_record_path(root, "dwi", "sub-01")).atlases == ["DK82"]


@pytest.mark.parametrize("is_migrated", [False, True])
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda content: content.pop("saved"), "missing field 'saved'"),
        (lambda content: content.update(color=1), "unknown field 'color'"),
        (lambda content: content["outcome"]["checks"][0].pop("name"), "missing field 'name'"),
        (lambda content: content.update(format_version=3), "format version 3"),
    ],
)
def test_read_record_invalid_schema_raises(root, is_migrated, edit, expected):
    path = get_record_path(root, "func", RUN)
    if is_migrated:
        write_record(root, read_record(path))
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
    with pytest.raises(UnusableDataError, match=expected):
        read_record(path)


def test_read_record_format_1_atlas_of_earlier_release_is_retained(root):
    path = get_record_path(root, "func", RUN)
    content = json.loads(path.read_text())
    del content["atlas_keys"]["DK82"]
    path.write_text(json.dumps(content))
    current, older = (read_record(path).get_results(atlas) for atlas in ("Octants", "DK82"))
    assert sorted(current.outputs + older.outputs) == content["outputs"]
    assert current.algorithm_versions != older.algorithm_versions


def test_compute_hash_renamed_fields_and_appended_optional_field_is_unchanged(root):
    @dataclass
    class RenamedImageFile:
        filename: Path
        sidecar: dict
        mask: Path | None = None

    arguments = root.with_name("bids") / "image.nii", {"RepetitionTime": 2}
    assert compute_hash(RenamedImageFile(*arguments)) == compute_hash(ImageFile(*arguments))


def test_process_with_lock_concurrent_jobs_run_sequentially(root, monkeypatch):
    events = []

    def process_participant(*arguments):
        events.append("start")
        time.sleep(0.2)
        events.append("end")

    monkeypatch.setattr(pipeline, "process_participant", process_participant)
    abandoned = root / "sub-01/log/.partial-99999999-staging"
    (abandoned / "sub-01").mkdir(parents=True)
    with ThreadPoolExecutor(2) as pool:
        list(
            pool.map(lambda _: level._process_with_lock("sub-01", [build_job(root)], []), range(2))
        )
    assert events == ["start", "end"] * 2
    assert not abandoned.exists()
