"""Real scans whose measured distortion is the ground truth for correction without a field map."""

from dataclasses import dataclass

import numpy as np

from benchmarks.harness import DATA
from benchmarks.validation.fieldmap_cases import FieldMapCase, Xa30
from bids_app.atlases import find_atlas, load_atlas
from bids_app.imaging.distortion.displacement import PhaseEncoding
from bids_app.imaging.registration.coregistration import coregister
from bids_app.imaging.sampling import build_world_grid, sample_volume, transform_points
from bids_app.imaging.volume import Volume
from bids_app.io.fieldmaps import read_phase_encoding, read_unweighted
from bids_app.io.outputs import DerivativeWriter
from bids_app.io.scans import AnatScan, ImageFile
from bids_app.qc.checks import QCStatus
from bids_app.qc.distortion import describe_no_correction
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.anatomy import load_anatomy, process_anatomy
from bids_app.workflows.participant.fieldmapless import correct_without_fieldmap

NO_FIELDMAP = describe_no_correction("the field map is withheld", QCStatus.SKIPPED)


@dataclass(frozen=True)
class MeasuredScan:
    """A scan's `reference`, and its measured displacement along the voxel axis of `encoding`."""

    name: str
    scan: ImageFile
    encoding: PhaseEncoding
    reference: Volume
    undistorted: Volume
    displacement_mm: np.ndarray

    def compute_removed_fraction(self, estimated_mm, brain_mask):
        """Return the decrease in mean absolute displacement. A translation is not counted."""
        after, before = (
            np.abs(values - np.median(values)).mean()
            for values in (
                (self.displacement_mm - estimated_mm)[brain_mask],
                self.displacement_mm[brain_mask],
            )
        )
        return 1 - after / before


def load_measured_scans():
    """Return xa30's BOLD run, measured by a phase map, and its DWI series, measured as a pair."""
    xa30, scans = Xa30(DATA), []
    for name, fieldmap, scan in (
        ("BOLD", xa30.phasediff, xa30.bold),
        ("AP b = 0", xa30.pair, xa30.ap),
        ("PA b = 0", xa30.pair, xa30.pa),
    ):
        distortion, encoding = FieldMapCase(fieldmap, scan).estimate(), read_phase_encoding(scan)
        reference = read_unweighted(scan)
        undistorted = distortion.correct(reference, encoding)
        displacement_mm = compute_displacement(distortion, encoding)
        scans.append(MeasuredScan(name, scan, encoding, reference, undistorted, displacement_mm))
    return scans


def compute_displacement(distortion, encoding):
    return distortion.field_hz.data * encoding.sign * encoding.displacement_mm_per_hz


def process_xa30_anatomy(directory):
    dataset = DATA / "images/bids/xa30"
    settings = ParticipantSettings(bids_dir=dataset, output_dir=directory, device="cpu")
    scan = AnatScan(name="sub-01", t1w=ImageFile(dataset / "sub-01/anat/sub-01_T1w.nii.gz", {}))
    writer = DerivativeWriter(directory, "anat", "sub-01")
    atlas = load_atlas(
        find_atlas("DK82", None), settings.template, settings.work_directory / "atlases"
    )
    process_anatomy(scan, [atlas], settings, writer)
    return load_anatomy(writer, [], settings)


def resample_anatomy(image, reference, coregistration):
    """Resample an image of the anatomy to the grid of `reference`."""
    to_anatomy = np.linalg.inv(coregistration.anatomy_to_reference)
    return sample_volume(image, transform_points(to_anatomy, build_world_grid(reference))).numpy()


def estimate_displacement(scan, reference, anatomy, coregistration=None):
    """Return the displacement that is applied, in mm along its voxel axis, and the check."""
    coregistration = coregistration or coregister(reference, anatomy)
    fit, _, result = correct_without_fieldmap(scan, reference, anatomy, coregistration, NO_FIELDMAP)
    displacement_mm = compute_displacement(fit.distortion, fit.encoding) if fit else 0
    return displacement_mm, result.checks[0]
