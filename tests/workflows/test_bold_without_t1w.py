"""Tests of `process_bold` without a T1w, where the template is the anatomical reference."""

import numpy as np
import pandas as pd
import pytest
from nibabel.affines import from_matvec
from nibabel.processing import resample_from_to
from nibabel.spatialimages import SpatialImage

from bids_app.atlases import find_atlas, load_atlas
from bids_app.demo.scanner import Protocol
from bids_app.demo.study import simulate_study
from bids_app.functional.strategies import MOTION_COLUMNS
from bids_app.io.outputs import DerivativeWriter
from bids_app.io.scans import ImageFile
from bids_app.qc.checks import QCStatus
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.bold import process_bold
from tests.workflows.bold_runs import ProcessedRun, make_bold_run, write_image_file

TEMPLATE = "MNI152NLin2009cAsym"


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    return load_atlas(find_atlas("DK82"), TEMPLATE, tmp_path_factory.mktemp("atlas"))


def extract_signals(directory, run, atlas, **options):
    settings = ParticipantSettings(bids_dir=directory, output_dir=directory / "out", **options)
    writer = DerivativeWriter(settings.output_dir, "func", run.name)
    processed = ProcessedRun(process_bold(run, None, [atlas], settings, writer), writer)
    return processed.result, processed.read_table("atlas-DK82_stat-trimmedmean_timeseries.tsv")


def test_process_bold_raw_run_without_t1w_is_registered_to_template(atlas, tmp_path):
    protocol = Protocol(modalities=("func",), volumes=60)
    participant = simulate_study(tmp_path / "bids", people=1, protocol=protocol)[0].person
    run = make_bold_run(ImageFile(next(tmp_path.rglob("*_bold.nii*")), {"RepetitionTime": 2.5}))
    result, signals = extract_signals(tmp_path, run, atlas, confounds=("dsbgm",))
    assert result.status is not QCStatus.FAIL and "epi_to_template" in result.steps
    correlations = (
        pd.concat([signals, pd.DataFrame(participant.signals)], axis=1).corr().iloc[:82, 82:]
    )
    assert (correlations.fillna(0).to_numpy().argmax(1) == np.arange(82)).mean() > 0.8


def test_process_bold_template_space_run_preserves_laterality(atlas, tmp_path):
    grid, rng = from_matvec(np.diag([-5.0, 5, 5]), [90, -126, -72]), np.random.default_rng(0)
    image = SpatialImage(atlas.labels.data, atlas.labels.voxel_to_world)
    labels = resample_from_to(image, ((37, 44, 37), grid), order=0).get_fdata()
    wave = np.sin(2 * np.pi * 0.05 * 2 * np.arange(40))
    planted = labels == atlas.indices[atlas.names.index("L_precentral")]
    data = 1000 + rng.normal(size=(*labels.shape, 40)) + 10 * planted[..., None] * wave
    confounds = tmp_path / "confounds.tsv"
    pd.DataFrame(np.zeros((40, 6)), columns=MOTION_COLUMNS).to_csv(confounds, sep="\t", index=False)
    run = make_bold_run(
        write_image_file(tmp_path / "bold.nii", data, grid), space=TEMPLATE, confounds=confounds
    )
    _, signals = extract_signals(tmp_path, run, atlas, confounds=("none",))
    assert signals.columns[signals.std() > 0.2].tolist() == ["L_precentral"]
    np.testing.assert_allclose(signals["L_precentral"][8:-8], wave[8:-8], atol=0.2)
