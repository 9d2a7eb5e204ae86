"""Simulated and real scans with field maps, and accuracy metrics of their correction."""

import json
from dataclasses import dataclass, replace

import numpy as np

from bids_app.demo.scanner import READOUT_SECONDS, Protocol, Slab
from bids_app.demo.study import simulate_study
from bids_app.imaging.registration.affine import register_affine
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.io.fieldmaps import read_phase_encoding, read_unweighted
from bids_app.io.images import read_volume
from bids_app.io.outputs import get_sidecar_path
from bids_app.io.scans import FieldMap, ImageFile
from bids_app.workflows.participant.fieldmaps import estimate_distortion


def read_image_file(path):
    return ImageFile(path, json.loads(get_sidecar_path(path).read_text()))


def read_fieldmap(directory, kind):
    paths = sorted(directory.glob("*.nii.gz"))
    magnitudes = [path for path in paths if "_magnitude" in path.name]
    images = tuple(read_image_file(path) for path in paths if path not in magnitudes)
    return FieldMap(kind, images, next(iter(magnitudes), None))


@dataclass(frozen=True)
class FieldMapCase:
    """A scan and its field map. For a simulated scan, `slab` provides the true field."""

    fieldmap: FieldMap
    scan: ImageFile
    slab: Slab | None = None

    def estimate(self):
        return self.estimate_with_check()[0]

    def estimate_with_check(self, anatomy=None):
        reference = read_unweighted(self.scan)
        distortion, result = estimate_distortion(self.fieldmap, self.scan, reference, anatomy)
        return distortion, result.checks[0]

    def compute_errors(self, distortion):
        """Return the displacement error of each brain voxel, in voxels, after median removal."""
        undistorted = replace(self.slab, phase_encoding=None)
        brain = (
            undistorted.acquire(undistorted.render_image((0, 1, 1))[None], np.eye(4)[None])[
                0
            ].numpy()
            > 0.5
        )
        errors = (distortion.field_hz.data - self.slab.compute_field_hz(self.slab.grid).data)[brain]
        return abs(errors - np.median(errors)) * READOUT_SECONDS


def simulate_case(directory, kind, direction="j-", seed=0, voxel_mm=4.0):
    protocol = Protocol(
        modalities=("func",), volumes=2, fieldmap=kind, phase_encoding=direction, voxel_mm=voxel_mm
    )
    (ground_truth,) = simulate_study(directory, 1, protocol, seed=seed)
    scan = read_image_file(directory / "sub-01/func/sub-01_task-rest_bold.nii.gz")
    return FieldMapCase(
        read_fieldmap(directory / "sub-01/fmap", kind), scan, ground_truth.bold.slab
    )


class Xa30:
    """A real session with a phase-difference map, a BOLD run, and AP and PA diffusion series."""

    def __init__(self, data):
        directory = data / "images/bids/xa30/sub-01"
        self.t1w = read_volume(directory / "anat/sub-01_T1w.nii.gz")
        self.bold = read_image_file(directory / "func/sub-01_task-fa_bold.nii.gz")
        self.ap, self.pa = (
            read_image_file(path) for path in sorted(directory.glob("dwi/*.nii.gz"))
        )
        self.phasediff = read_fieldmap(directory / "fmap", "phasediff")
        self.pair = FieldMap("epi", (self.ap, self.pa))

    def estimate_both_fields(self):
        """Return the phase-difference and PEPOLAR fields in the brain voxels, in Hz."""
        distortions = [
            FieldMapCase(fieldmap, self.ap).estimate() for fieldmap in (self.phasediff, self.pair)
        ]
        corrected = distortions[1].correct(read_unweighted(self.ap), read_phase_encoding(self.ap))
        brain = compute_epi_mask(corrected).data
        return [distortion.field_hz.data[brain] for distortion in distortions]

    def compute_t1w_similarities(self, fieldmap, scan):
        """Return the mutual information with the T1w: corrected, uncorrected, and reversed."""
        distortion = FieldMapCase(fieldmap, scan).estimate()
        reference, encoding = read_unweighted(scan), read_phase_encoding(scan)
        images = (
            distortion.correct(reference, replace(encoding, sign=sign * encoding.sign))
            for sign in (1, 0, -1)
        )
        fits = (register_affine(image, self.t1w, dof=6, initial=np.eye(4)) for image in images)
        return [fit.similarity for fit in fits]
