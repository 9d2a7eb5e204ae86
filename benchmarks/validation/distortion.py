"""The accuracy of distortion correction: on planted fields, and on a real session."""

import tempfile
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.diffusion.files import make_dwi_scan
from benchmarks.diffusion.implementations import CPU, find_dwi_series
from benchmarks.harness import DATA
from benchmarks.validation.fieldmap_cases import FieldMapCase, Xa30, simulate_case
from benchmarks.validation.fieldmapless_cases import (
    estimate_displacement,
    load_measured_scans,
    process_xa30_anatomy,
    resample_anatomy,
)
from bids_app.diffusion.acquisition import resample_acquisitions
from bids_app.diffusion.tensor import fit_tensors
from bids_app.imaging.grids import get_mask_coordinates, resample_to_voxel_size
from bids_app.imaging.registration.coregistration import coregister
from bids_app.imaging.sampling import transform_points
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.imaging.volume import Volume
from bids_app.io.fieldmaps import DIRECTIONS, read_phase_encoding
from bids_app.io.images import open_series
from bids_app.io.scans import ImageFile
from bids_app.workflows.participant.dwi_correction import correct_scan
from bids_app.workflows.participant.fieldmaps import METHODS

FIRST_SEED = 100  # heads that no test uses


def validate_simulated_fields():
    errors = {fieldmap_type: [] for fieldmap_type in METHODS}
    for seed, (fieldmap_type, direction) in enumerate(product(METHODS, DIRECTIONS), FIRST_SEED):
        with tempfile.TemporaryDirectory() as directory:
            case = simulate_case(Path(directory), fieldmap_type, direction, seed)
            errors[fieldmap_type].append(case.compute_errors(case.estimate()))
    for fieldmap_type, case_errors in errors.items():
        pooled = np.concatenate(case_errors)
        print(
            f"{METHODS[fieldmap_type]}: error in voxels: mean {pooled.mean():.3f}, "
            f"99th percentile {np.percentile(pooled, 99):.3f}, maximum {pooled.max():.3f}"
        )


def validate_real_session():
    xa30 = Xa30(DATA)
    from_phase, from_pair = xa30.estimate_both_fields()
    print(
        f"Pair against phase difference: r {np.corrcoef(from_phase, from_pair)[0, 1]:.2f}, "
        f"slope {np.polyfit(from_phase, from_pair, 1)[0]:.2f}"
    )
    for name, fieldmap, scan in (
        ("BOLD", xa30.phasediff, xa30.bold),
        ("AP", xa30.pair, xa30.ap),
        ("PA", xa30.pair, xa30.pa),
    ):
        scores = np.round(xa30.compute_t1w_similarities(fieldmap, scan), 3)
        print(f"{name} against the T1w (corrected, uncorrected, reversed): {scores}")

    # The weighted volumes are not used in the fit.
    distortion = FieldMapCase(xa30.pair, xa30.ap).estimate()
    before = [compute_mean_dwi(scan) for scan in (xa30.ap, xa30.pa)]
    after = [
        distortion.correct(volume, read_phase_encoding(scan))
        for volume, scan in zip(before, (xa30.ap, xa30.pa), strict=True)
    ]
    brain = compute_epi_mask(before[0]).data | compute_epi_mask(before[1]).data
    for name, (ap, pa) in {"before": before, "after": after}.items():
        print(f"AP against PA, {name}: r {np.corrcoef(ap.data[brain], pa.data[brain])[0, 1]:.2f}")


def validate_fieldmapless(anatomy):
    for case in load_measured_scans():
        coregistration = coregister(case.reference, anatomy)
        brain_mask = resample_anatomy(anatomy.brain, case.reference, coregistration) > 0
        scan = ImageFile(case.scan.path, {})  # the axis is withheld too
        estimated_mm, check = estimate_displacement(scan, case.reference, anatomy, coregistration)
        fraction = case.compute_removed_fraction(estimated_mm, brain_mask)
        print(f"{case.name}: removes {fraction:.0%}. {check.reason}")
        print(
            "  Already corrected:", estimate_displacement(scan, case.undistorted, anatomy)[1].reason
        )


def validate_fa_agreement(anatomy):
    """Process AP and PA apart, and compare their FA at points of the T1w, 3 mm apart."""
    brain = resample_to_voxel_size(anatomy.mask, 3.0)
    points = get_mask_coordinates(brain.with_data(brain.data > 0.5))
    for unwarp in (False, True):
        fa_maps, fov_masks = [], []
        for series in find_dwi_series("xa30"):
            corrected = correct_scan(make_dwi_scan(series), CPU, anatomy, unwarp=unwarp)
            coregistration = corrected.coregistration or coregister(corrected.reference, anatomy)
            dwi_points = transform_points(coregistration.anatomy_to_reference, points)
            signal, gradients = resample_acquisitions(corrected.acquisitions, dwi_points)
            fa_maps.append(fit_tensors(signal, gradients, CPU).fa)
            fov_masks.append(corrected.acquisitions[0].compute_fov_mask(dwi_points))
        correlation = np.corrcoef(np.array(fa_maps)[:, np.all(fov_masks, axis=0)])[0, 1]
        print(f"FA of AP against PA, unwarp={unwarp}: r {correlation:.3f}")


def compute_mean_dwi(image):
    series = open_series(image.path)
    return Volume(series.read(1, series.volume_count).mean(0), series.voxel_to_world)


if __name__ == "__main__":
    validate_simulated_fields()
    validate_real_session()
    with tempfile.TemporaryDirectory() as output_directory:
        xa30_anatomy = process_xa30_anatomy(Path(output_directory))
    validate_fieldmapless(xa30_anatomy)
    validate_fa_agreement(xa30_anatomy)
