"""Write phantom BOLD runs, process them, and read their derivatives."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd

from bids_app.io.outputs import DerivativeWriter, OutputSuffix, get_sidecar_path
from bids_app.io.scans import BoldRun, ImageFile
from bids_app.qc.checks import StageResult
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.bold import process_bold
from tests.functional.phantom import GRID, NAMES, compute_planted_signals, make_anatomy

ATLAS = SimpleNamespace(name="Eight", names=NAMES, indices=np.arange(1, 9))


@dataclass(frozen=True)
class ProcessedRun:
    result: StageResult
    writer: DerivativeWriter

    def read_table(self, output, atlas="Eight"):
        return pd.read_csv(self.writer.get_path(output, atlas=atlas), sep="\t")

    def read_sidecar(self, output):
        return json.loads(get_sidecar_path(self.writer.get_path(output, atlas="Eight")).read_text())

    @property
    def fc(self):
        return self.read_table(OutputSuffix.FC).set_index("Node").to_numpy()

    @property
    def signals(self):
        return self.read_table(OutputSuffix.TRIMMED_SIGNALS).to_numpy()

    def correlate_with_planted(self, start_time=0.0, repetition_time=2.0):
        """Return each region's correlation with its planted signal."""
        signals = pd.DataFrame(self.signals)
        planted = compute_planted_signals(start_time + repetition_time * np.arange(len(signals)))
        return signals.corrwith(pd.DataFrame(planted)).to_numpy()

    def get_check(self, name):
        return next(check for check in self.result.checks if check.name == name)


def write_image_file(path, data, grid=GRID, header_seconds=1.0, **metadata):
    image = nib.Nifti1Image(data, grid)
    image.header["pixdim"][4] = header_seconds
    image.to_filename(path)
    return ImageFile(path, {"RepetitionTime": 2.0} | metadata)


def make_bold_run(*echoes, **fields):
    return BoldRun(name="sub-01_task-test", echoes=echoes, **fields)


def process_run(directory, run, anatomy=None, atlases=(ATLAS,), **options):
    options = {"device": "cpu"} | options
    settings = ParticipantSettings.from_preset(
        bids_dir=directory, output_dir=directory / "out", **options
    )
    writer = DerivativeWriter(settings.output_dir, "func", run.name)
    return ProcessedRun(
        process_bold(run, anatomy or make_anatomy(), list(atlases), settings, writer), writer
    )
