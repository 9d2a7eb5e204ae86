"""Selection of a BOLD run's reference image, and its coregistration to the anatomy."""

from dataclasses import replace

import numpy as np
import torch

from bids_app.errors import UnusableDataError
from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.registration.coregistration import Coregistration, coregister
from bids_app.imaging.registration.motion import build_reference
from bids_app.imaging.registration.sbref import register_sbref
from bids_app.imaging.volume import Volume
from bids_app.io.images import open_series
from bids_app.io.scans import BoldRun, ImageFile
from bids_app.qc.bold import check_sbref
from bids_app.qc.checks import StageResult


def select_reference(
    run: BoldRun, reference: Volume, device: torch.device
) -> tuple[Volume, np.ndarray | None, StageResult]:
    """Return the sbref if it matches, else `reference`; any conflicting affine; and the check."""
    checks, sbref_affine, use_sbref = [], None, False
    if run.sbref and _has_same_phase_encoding(run.sbref, run.echoes[0]):
        sbref = build_reference(open_series(run.sbref.path), device)
        registration = register_sbref(reference, sbref, device)
        if use_sbref := registration.is_valid:
            reference, sbref_affine = registration.image, registration.conflicting_affine
        filename, has_conflict = run.sbref.path.name, sbref_affine is not None
        checks.append(check_sbref(filename, registration.correlation, use_sbref, has_conflict))
    steps = {"motion_correction": {"single_band_reference": use_sbref}}
    return reference, sbref_affine, StageResult(checks, steps=steps)


def coregister_run(
    reference: Volume, sbref_affine: np.ndarray | None, anatomy: Anatomy, device: torch.device
) -> Coregistration:
    """Coregister; where the affines of the run and its sbref conflict, keep the better fit."""
    coregistration = coregister(reference, anatomy, device)
    if sbref_affine is None:
        return coregistration
    alternative = coregister(Volume(reference.data, sbref_affine), anatomy, device)
    if not alternative.quality > coregistration.quality:
        return coregistration
    sbref_to_run = reference.voxel_to_world @ np.linalg.inv(sbref_affine)
    anatomy_to_reference = sbref_to_run @ alternative.anatomy_to_reference
    return replace(alternative, anatomy_to_reference=anatomy_to_reference)


def require_same_handedness(
    run: BoldRun, reference: Volume, sbref_affine: np.ndarray | None
) -> None:
    """Raise if the affines of a run and of its sbref are mirror images of each other."""
    if sbref_affine is not None and np.linalg.det(sbref_affine @ reference.voxel_to_world) < 0:
        raise UnusableDataError(
            f"The affines of {run.echoes[0].path} and its sbref disagree on left and right, and "
            "there is no T1w to decide between them. Convert both again from DICOM."
        )


def _has_same_phase_encoding(sbref: ImageFile, bold: ImageFile) -> bool:
    """Return False only if the two sidecars give different values of PhaseEncodingDirection."""
    directions = {source.metadata.get("PhaseEncodingDirection") for source in (sbref, bold)}
    return len(directions - {None}) < 2
