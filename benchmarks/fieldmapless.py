"""Distortion correction without a field map, compared with ANTs' SyN along one axis.

Both start from the same rigid registration. The ground truth is the withheld field map.
"""

from functools import partial

import nibabel as nib
import numpy as np

from benchmarks.harness import BenchmarkRow, measure_cost, run_peer
from benchmarks.validation.fieldmapless_cases import (
    estimate_displacement,
    load_measured_scans,
    process_xa30_anatomy,
    resample_anatomy,
)
from bids_app.imaging.registration.coregistration import coregister
from bids_app.imaging.segmentation.masks import compute_epi_mask


def estimate_with_ants(reference, brain, directory):
    """The affine maps the voxel axes to ITK's LPS axes, along which ANTs restricts the warp."""
    paths = [directory / f"{name}.nii" for name in ("epi", "t1w", "displacement")]
    affine = np.diag([*(reference.voxel_mm * [-1, -1, 1]), 1])
    epi_brain = reference.data * compute_epi_mask(reference).data
    for path, data in zip(paths[:2], (epi_brain, brain), strict=True):
        nib.save(nib.Nifti1Image(data.astype(np.float32), affine), path)
    cost = run_peer("ants_unwarp", *paths)
    return nib.load(paths[2]).get_fdata(), cost


def run_benchmark(directory):
    anatomy = process_xa30_anatomy(directory)
    for case in load_measured_scans()[:2]:
        coregistration = coregister(case.reference, anatomy)
        brain = resample_anatomy(anatomy.brain, case.reference, coregistration)
        (displacement_mm, _), cost = measure_cost(
            partial(estimate_displacement, case.scan, case.reference, anatomy, coregistration)
        )
        for name, (estimated_mm, step_cost) in {
            "connectomap": (displacement_mm, cost),
            "ANTs SyN": estimate_with_ants(case.reference, brain, directory),
        }.items():
            accuracy = f"removes {case.compute_removed_fraction(estimated_mm, brain > 0):.0%}"
            stage = "Distortion without a field map"
            yield BenchmarkRow(stage, f"xa30, {case.name}", name, step_cost, accuracy)
