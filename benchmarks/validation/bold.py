"""The accuracy figures of docs/methods/bold.md: `python -m benchmarks.validation.bold`."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from benchmarks.harness import DATA
from benchmarks.participant_bold import compute_agreement, describe_homotopic_fc
from bids_app.atlases import find_atlas, load_atlas
from bids_app.cli import main
from bids_app.functional.depth import compute_depth, compute_voxel_weights
from bids_app.functional.filtering import BandpassFilter, build_denoising_operator
from bids_app.functional.regions import (
    compute_functional_connectivity,
    extract_regional_signals,
    find_region_members,
)
from bids_app.imaging.grids import get_mask_coordinates
from bids_app.imaging.registration.coregistration import coregister
from bids_app.imaging.registration.motion import build_reference
from bids_app.imaging.sampling import transform_points
from bids_app.imaging.volume import Volume
from bids_app.io.images import open_series
from bids_app.io.outputs import DerivativeWriter
from bids_app.io.scans import BoldRun, ImageFile
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant.anatomy import load_anatomy
from bids_app.workflows.participant.bold_alignment import align_raw
from bids_app.workflows.participant.bold_denoising import denoise_run

BIDS = DATA / "images/bids"
BAND = BandpassFilter(0.01, 0.16, 2.0)


def prepare_anatomy(study, participant, atlas, directory):
    main([str(BIDS / study), str(directory / study), "participant", "--anat-only", "--nprocs", "1"])
    settings = ParticipantSettings(bids_dir=BIDS / study, output_dir=directory / study)
    return load_anatomy(DerivativeWriter(directory / study, "anat", participant), [atlas], settings)


def evaluate_coregistration(name, image, anatomy, mismatched_anatomy):
    registration, points = coregister(image, anatomy), get_mask_coordinates(anatomy.mask)[::100]
    rotation = Rotation.from_euler("xyz", [30, -10, 15], degrees=True).as_matrix()
    misalignment, slab_offset = (
        from_matvec(rotation, [60.0, -60, 60]),
        from_matvec(np.eye(3), [0.0, 0, 14]),
    )
    variants = {
        "tilted": Volume(image.data, misalignment @ image.voxel_to_world),
        "tilted slab": Volume(
            image.data[:, :, 14:26], misalignment @ image.voxel_to_world @ slab_offset
        ),
    }
    row = {
        "scan": name,
        "matched r": registration.quality,
        "mismatched r": coregister(image, mismatched_anatomy).quality,
    }
    expected = transform_points(misalignment @ registration.anatomy_to_reference, points)
    for variant, volume in variants.items():
        moved = transform_points(coregister(volume, anatomy).anatomy_to_reference, points)
        row[f"{variant} (mm)"] = (moved - expected).norm(dim=1).mean().item()
    return row


def evaluate_corruption(regions, shared):
    """Add noise of five times the voxels' SD to a tenth of each region; return the error ratios."""
    rng, ratios = np.random.default_rng(0), []
    for time_series in regions:
        corrupted, count = time_series.copy(), time_series.shape[1] // 10
        noise = rng.normal(0, 5 * time_series.std(), (len(time_series), 1 if shared else count))
        corrupted[:, rng.choice(time_series.shape[1], count, replace=False)] += noise
        trimmed = [
            data @ compute_voxel_weights(data, compute_depth(data), None)
            for data in (corrupted, time_series)
        ]
        ratios.append(
            np.std(trimmed[0] - trimmed[1]) / np.std(corrupted.mean(1) - time_series.mean(1))
        )
    return f"median {np.median(ratios):.2f}, worst {max(ratios):.2f}"


def denoise_halves(denoised, extract_signals):
    """Denoise each half of the run separately, and return the regional signals of both."""
    confounds = denoised.model.confounds[denoised.model.regressor_names].bfill().to_numpy()
    halves = []
    for half in np.split(np.arange(len(confounds)), 2):
        sample_mask = denoised.model.sample_mask[half]
        operator = np.zeros((sample_mask.sum(), len(confounds)))
        operator[:, half] = build_denoising_operator(confounds[half], sample_mask, BAND)
        halves.append(extract_signals(denoised.raw_series.compute_percent_change(operator)))
    return halves


def validate_bold(directory):
    settings = ParticipantSettings(bids_dir=BIDS, output_dir=directory, device="cpu")
    atlas = load_atlas(find_atlas("DK82"), settings.template, directory / "cache")
    forrest = prepare_anatomy("studyforrest", "sub-02", atlas, directory)
    xa30 = prepare_anatomy("xa30", "sub-01", atlas, directory)

    bold = ImageFile(next(BIDS.glob("studyforrest/*/func/*_bold.nii.gz")), {"RepetitionTime": 2.0})
    run = BoldRun(name="sub-02", echoes=(bold,))
    aligned = align_raw(run, forrest, [atlas], settings)
    denoised = denoise_run(run, aligned, None, settings)
    members = find_region_members(forrest.regions["DK82"], atlas.indices, denoised.points)

    def extract_signals(time_series):
        options = {"depth": settings.depth, "trim": settings.trim, "min_coverage": 0.5}
        return extract_regional_signals(time_series, denoised.valid_voxel_mask, members, **options)

    full_run, halves = (
        extract_signals(denoised.time_series),
        denoise_halves(denoised, extract_signals),
    )
    for statistic in ("mean", "trimmed"):
        signals = getattr(full_run, statistic)
        joint_agreement = compute_agreement(
            *map(compute_functional_connectivity, np.array_split(signals, 2))
        )
        separate_agreement = compute_agreement(
            *(compute_functional_connectivity(getattr(half, statistic)) for half in halves)
        )
        fc, mean_fc = map(compute_functional_connectivity, (signals, full_run.mean))
        print(f"{statistic}: r with the mean's FC {compute_agreement(fc, mean_fc):.3f}")
        print(f"{statistic}: {describe_homotopic_fc(fc)}")
        print(f"  split-half r {joint_agreement:.2f}; denoised separately {separate_agreement:.2f}")
    regions = [denoised.time_series[:, voxels] for voxels in full_run.voxels if len(voxels) >= 10]
    for shared in (True, False):
        print(f"trimmed / mean error, {shared=}: {evaluate_corruption(regions, shared)}")

    multiband = build_reference(open_series(next(BIDS.glob("xa30/*/func/*_bold.nii.gz"))))
    dwi = open_series(next(BIDS.glob("xa30/*/dwi/*AP_dwi.nii.gz")))
    rows = [
        evaluate_coregistration("studyforrest BOLD", aligned.reference, forrest, xa30),
        evaluate_coregistration("xa30 BOLD", multiband, xa30, forrest),
        evaluate_coregistration(
            "xa30 b=0", Volume(dwi.read(0, 1)[0], dwi.voxel_to_world), xa30, forrest
        ),
    ]
    print(pd.DataFrame(rows).round(2).to_string(index=False))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        validate_bold(Path(temporary_directory))
