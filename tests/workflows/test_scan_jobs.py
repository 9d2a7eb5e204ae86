import gzip
import os
import shutil
from dataclasses import replace

import pandas as pd
import pytest

from bids_app.errors import ExcludedError, MissingInputError, UnusableDataError
from bids_app.io.outputs import OutputSuffix
from bids_app.io.records import read_records
from bids_app.io.scans import BoldRun, DwiScan, DwiSeries, ImageFile
from bids_app.qc.checks import QCCheck, QCStatus, StageResult
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.scan_jobs import ScanJob


class Study:
    """One run, and a stage that writes a table for each atlas."""

    def __init__(self, directory):
        self.bids, self.out = directory / "bids", directory / "out"
        self.bids.mkdir()
        self.image.write_bytes(gzip.compress(b"voxels"))

    @property
    def image(self):
        return self.bids / "bold.nii.gz"

    def build_job(self, atlases=None, name="sub-01_task-a", metadata=None, **options):
        settings = ParticipantSettings(bids_dir=self.bids, output_dir=self.out, **options)
        scan = BoldRun(name=name, echoes=(ImageFile(self.image, metadata or {}),))
        return ScanJob(scan, settings, atlases or {"A": "1"})

    def run(self, callback=lambda: StageResult([]), **options):
        job = self.build_job(**options)

        def process(writer):
            for atlas in job.atlas_keys:
                writer.write_table(OutputSuffix.FC, pd.DataFrame({"r": [1]}), atlas=atlas)
            return callback()

        return job.run(process)

    def list_tables(self):
        return sorted(path.name.split("_stat")[0] for path in self.out.rglob("*.tsv"))


@pytest.fixture
def study(tmp_path):
    study = Study(tmp_path)
    assert not study.build_job().is_finished
    assert study.run() is None
    return study


def make_raising_callback(error):
    def callback():
        raise error

    return callback


def test_is_finished_moved_dataset_stays_true(study, tmp_path):
    study.bids = shutil.copytree(study.bids, tmp_path / "moved", copy_function=shutil.copy)
    assert study.build_job(nprocs=5, streamlines=10).is_finished


@pytest.mark.parametrize(
    "change",
    [
        {"trim": 0.1},
        {"metadata": {"RepetitionTime": 1}},
        {"atlases": {"A": "2"}},
        {"save": ("bold",)},
    ],
)
def test_is_finished_changed_setting_sidecar_or_atlas_is_false(study, change):
    assert not study.build_job(**change).is_finished


def test_is_finished_changed_image_with_same_size_and_mtime_is_false(study):
    original_stat = study.image.stat()
    study.image.write_bytes(gzip.compress(b"voxelz"))
    os.utime(study.image, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert study.image.stat().st_size == original_stat.st_size
    assert not study.build_job().is_finished


def test_is_finished_deleted_output_is_false(study):
    next(study.out.rglob("*.tsv")).unlink()
    assert not study.build_job().is_finished


def test_run_other_atlas_adds_results_and_other_settings_keep_them(study):
    study.run(atlases={"B": "1"})
    assert study.build_job(atlases={"A": "1", "B": "1"}).is_finished
    study.run(atlases={"B": "1"}, trim=0.1)
    assert study.list_tables() == ["sub-01_task-a_atlas-A", "sub-01_task-a_atlas-B"]
    assert not study.build_job(trim=0.1).is_finished


def test_run_failed_additional_output_keeps_results(study):
    assert study.run(make_raising_callback(MemoryError()), save=("bold",))
    assert study.build_job().is_finished


def test_is_finished_excluded_atlas_stays_false_after_other_atlas(study):
    study.run(make_raising_callback(ExcludedError("No region is in view.")), trim=0.1)
    study.run(atlases={"B": "1"}, trim=0.1)
    assert not study.build_job(trim=0.1).is_finished


def test_run_dwi_scan_with_added_series_replaces_connectome(study):
    def process(writer):
        writer.write_table(OutputSuffix.SC_COUNT, pd.DataFrame({"count": [1]}), atlas="A")
        return StageResult([])

    retained_names = ["sub-01_acq-b", "sub-01_ses-2_acq-a", "sub-01_acq-a"]
    for name in ["sub-01_acq-a_dir-AP", *retained_names]:
        scan = DwiScan(name=name, series=(DwiSeries(image=ImageFile(study.image, {})),))
        replace(study.build_job(), scan=scan).run(process)
    names = sorted([*retained_names, "sub-01_task-a"])
    assert sorted(record.name for record in read_records(study.out)) == names
    assert study.list_tables() == [f"{name}_atlas-A" for name in names]


def test_run_missing_input_keeps_results(study):
    study.image.unlink()
    study.image.symlink_to("annex/absent")
    with pytest.raises(MissingInputError, match="datalad get"):
        study.run()
    assert study.list_tables() == ["sub-01_task-a_atlas-A"]


@pytest.mark.parametrize(
    ("callback", "error", "status"),
    [
        (
            lambda: StageResult([QCCheck("Fit", QCStatus.FAIL, "Poor.")]),
            UnusableDataError,
            "failed",
        ),
        (make_raising_callback(ExcludedError("Too short.")), ExcludedError, "excluded"),
    ],
)
def test_run_first_attempt_fails_leaves_no_connectome(tmp_path, callback, error, status):
    study = Study(tmp_path)
    assert type(study.run(callback)) is error
    assert (study.list_tables(), read_records(study.out)[0].status) == ([], status)


def test_run_interrupted_rerun_keeps_earlier_results(study):
    with pytest.raises(KeyboardInterrupt):
        study.run(make_raising_callback(KeyboardInterrupt()), trim=0.1)
    assert study.build_job().is_finished
    assert not study.build_job(trim=0.1).is_finished


def test_run_failure_reason_has_relative_path(study):
    study.run(make_raising_callback(UnusableDataError(f"{study.image} is truncated.")), trim=0.1)
    assert (
        study.build_job().read_record().failed_rerun.result.failure_reason
        == "bold.nii.gz is truncated."
    )
